import gc

import pytest
import tiny
import torch
from hypothesis import settings
from threadpoolctl import threadpool_limits

import splitaudit
from splitaudit.channels import probing
from splitaudit.common.wire import CHANNELS
from splitaudit.corpus.synthetic import generate_synthetic_records

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

SLOWEST_FILES = (
    "test_pretrained",
    "test_decoys",
    "test_sweep_processes",
    "test_benchmarks",
    "test_examples",
    "test_sampling",
    "test_audit",
    "test_sweeps",
    "test_verdict",
    "test_training",
    "test_secret_policy",
    "test_families",
    "test_keyed_wires",
    "test_trainable",
)


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that the workers end together."""
    items.sort(key=lambda item: (*SLOWEST_FILES, item.path.stem).index(item.path.stem))


def pytest_collection_finish():
    """The imported modules are never garbage, and each full collection would traverse them."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Only the product's cache moves. Downloaded models stay where they are."""
    directory = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPLITAUDIT_CACHE", str(directory))
        yield directory


@pytest.fixture(scope="session", autouse=True)
def single_thread():
    """Tiny models run faster on one thread, and each worker has one core."""
    with threadpool_limits(1):
        torch.set_num_threads(1)
        yield


@pytest.fixture(autouse=True)
def optional_trained_probes(request, monkeypatch):
    """The trained probes would take most of each small audit's time, so a test must ask for them."""
    if not request.node.get_closest_marker("trained_probes"):
        monkeypatch.delitem(probing.QUICK_SUITE.probes, "trained-probes")
        monkeypatch.delitem(probing.CALIBRATION_PROBES, "trained-probes")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """A Llama whose context holds a whole support chat, and whose vocabulary has the merges that llama.cpp needs."""
    directory, tokenizer = tmp_path_factory.mktemp("llama"), tiny.build_merging_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}<{{ message.role }}>{{ message.content }}\n{% endfor %}"
    tokenizer.save_pretrained(directory)
    tiny.build_model("llama", vocab_size=len(tokenizer), max_position_embeddings=1024).save_pretrained(directory)
    return directory


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Documents of mixed lengths, so that batches need padding."""
    path = tmp_path_factory.mktemp("data") / "records.txt"
    records = generate_synthetic_records(120, seed=7)
    path.write_text("\n".join(record[8 : 26 + index % 24] for index, record in enumerate(records)))
    return path


@pytest.fixture(scope="session")
def keys(tmp_path_factory):
    directory = tmp_path_factory.mktemp("keys")
    splitaudit.keys(directory)
    return directory


@pytest.fixture
def run_options(model, data):
    """The options of a small run."""
    return {"model": model, "cut": "1:3", "data": data, "steps": 6, "batch": 3, "documents": 16}


@pytest.fixture
def three_channel_options(run_options):
    """A small audit of the three channels that carry the messages themselves."""
    return run_options | {"waive": dict.fromkeys(CHANNELS[3:], "not under test")}
