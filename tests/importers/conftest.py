import pytest
import tiny
from gguf_writer import write_gguf


@pytest.fixture(scope="session")
def llama():
    return tiny.build_model("llama", vocab_size=259).requires_grad_(False)


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.build_merging_tokenizer()


@pytest.fixture(scope="session")
def gguf_path(tmp_path_factory, llama, tokenizer):
    return write_gguf(llama, tokenizer, tmp_path_factory.mktemp("gguf") / "tiny.gguf")
