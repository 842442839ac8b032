"""A spread of the check in benchmarks/families.py, and the mechanisms that unusual families need."""

import families
import pytest
import tiny
import torch
from transformers import DynamicCache

import splitaudit
from splitaudit import InputError
from splitaudit.corpus.documents import Document
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.models.candidate_forward import CandidateForward
from splitaudit.models.generation_cache import create_generation_cache
from splitaudit.models.loading import load_model
from splitaudit.models.parity import check_parity
from splitaudit.models.parts import ClientModel, ClientPrefix, RowHistory, ServerModel, find_blocks
from splitaudit.runtime.batch import Batch
from splitaudit.runtime.client import Client
from splitaudit.runtime.connection import Connection, LocalLink
from splitaudit.runtime.protocol import Open, TrainingConfig
from splitaudit.runtime.replicas import Replicas
from splitaudit.runtime.server import Server


@pytest.mark.parametrize("family", ["nemotron_h", "llama4", "mistral3", "qwen3_vl", "zamba2", "qwen4_text"])
def test_family_is_read_trained_and_generated_with(tmp_path, family):
    outcome = families.check_family(family, tmp_path)
    assert outcome.status == "read", outcome.detail


@pytest.mark.parametrize("family", ["olmo2", "mamba2"])
def test_random_blocks_that_normalize_their_output_are_read(tmp_path, family):
    model = families.build_family_model(family)
    input_ids = tiny.draw_token_ids(2, 8)
    assert model.get_input_embeddings()(input_ids).norm() < 0.2 * ClientPrefix(model, 2)(input_ids=input_ids).norm()
    outcome = families.check_family(family, tmp_path)
    assert outcome.status == "read", outcome.detail


@pytest.mark.parametrize(
    ("family", "overrides", "cause"),
    [
        ("gemma4_text", {"hidden_size_per_layer_input": 16}, "receives `per_layer_input`, which depends on the text"),
        ("dory", {}, "block 2 runs 2 times"),
        ("xlnet", {}, r"has the shape \[12, 2, 64\]"),
        ("hrm_text", {}, "does not run one list of blocks"),
        ("xlm", {}, "spreads each block over several lists"),
        ("xmod", {}, "reads a submodule of a block"),
        ("bert", {"is_decoder": False}, "is not causal"),
    ],
)
def test_model_that_cannot_be_cut_is_refused_with_the_cause(family, overrides, cause):
    with pytest.raises(InputError, match=cause):
        check_parity(families.build_family_model(family, **overrides), range(2, 3))


@pytest.mark.parametrize("family", ["gemma4", "longcat_flash", "whisper"])
def test_blocks_are_found_and_the_split_model_equals_the_unsplit_one(family):
    model = families.build_family_model(family)
    assert len(find_blocks(model)) == families.DEPTH
    check_parity(model, range(2, 3))


@pytest.mark.parametrize("family", ["qwen4_text", "deepseek_v4"])
def test_several_residual_streams_cross_the_cut_as_one_wide_row(family):
    model = families.build_family_model(family)
    check_parity(model, range(2, 3))
    activation = ClientPrefix(model, 2)(input_ids=tiny.draw_token_ids(2, 8))
    assert activation.shape == (2, 8, ServerModel(model, range(2, 3)).width) == (2, 8, 4 * families.WIDTH)


@pytest.mark.parametrize("server_block_range", [range(0, 2), range(1, 4)], ids=str)
@pytest.mark.parametrize(
    ("family", "cache_class"),
    [("mamba2", DynamicCache), ("nemotron_h", DynamicCache), ("falcon_h1", DynamicCache), ("openai-gpt", RowHistory)],
)
def test_split_generation_equals_uncached_greedy_decoding(family, cache_class, server_block_range):
    model = families.build_family_model(family, initializer_range=0.2)
    model.generation_config.eos_token_id = None
    server, config = Server(model, server_block_range), TrainingConfig()
    servers = Replicas([Connection(LocalLink(server), server.hello)])
    servers.send_request(Open(mode="inference", plan=config))
    client = Client(ClientModel(model, server_block_range), servers, DefensePipeline(), config, SecureGenerator())
    token_ids = tiny.draw_token_ids(2, 6)

    answers = client.generate(Batch.from_documents([Document(tuple(row)) for row in token_ids.tolist()], "cpu"), 5)

    for _ in range(5):
        token_ids = torch.cat([token_ids, model(token_ids, use_cache=False).logits[:, -1:].argmax(-1)], 1)
    assert answers == token_ids[:, 6:].tolist()
    assert isinstance(create_generation_cache(server.model), cache_class)


@pytest.mark.parametrize("family", ["mamba2", "nemotron_h"])
def test_generation_of_a_compiled_recurrent_model_is_recorded(tmp_path, family):
    model, input_ids = families.build_family_model(family), tiny.draw_token_ids(8, 12)
    model.get_input_embeddings().weight.data.normal_()
    directory = families.save_family_model(model, tmp_path / "model")
    model.forward = torch.compile(model.forward, backend="eager", fullgraph=True)
    with splitaudit.record(tmp_path / "capture", model=directory, cut=2, mode="inference").attach(model):
        generated = model.generate(input_ids, attention_mask=torch.ones_like(input_ids), max_new_tokens=3)
    assert [line.token_ids for line in splitaudit.recover(tmp_path / "capture")] == generated[:, :-1].tolist()


def test_multimodal_class_is_used_if_the_causal_class_misses_weights(tmp_path):
    model, input_ids = families.build_family_model("emu3"), tiny.draw_token_ids(2, 8)
    loaded_model = load_model(str(families.save_family_model(model, tmp_path)), torch.device("cpu"), torch.float32)
    torch.testing.assert_close(loaded_model(input_ids).logits, model(input_ids).logits)


def test_generation_without_a_cache_refuses_a_defense_of_embeddings(tmp_path):
    directory = families.save_family_model(families.build_family_model("openai-gpt"), tmp_path)
    with pytest.raises(InputError, match="recomputes earlier rows"):
        splitaudit.generate(model=directory, cut=2, prompt="Dear", answer_tokens=2, defense="dchi")


def test_model_that_rejects_a_tree_mask_runs_candidates_as_sequences():
    scorer = CandidateForward(families.build_family_model("zamba2"), 2)
    scorer.check_tree_support(8)
    assert not scorer.uses_trees


def test_rwkv_weights_are_not_rescaled_in_place(tmp_path):
    model = families.build_family_model("rwkv", rescale_every=1)
    loaded_model = load_model(str(families.save_family_model(model, tmp_path)), torch.device("cpu"), torch.float32)
    check_parity(loaded_model, range(2, 3))
    torch.testing.assert_close(loaded_model.state_dict(), model.state_dict())
