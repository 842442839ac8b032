import json
from collections import Counter

import pytest
import tiny
import torch
from transformers import LlamaConfig

import splitaudit
from splitaudit import InputError
from splitaudit.attacks.recovery import load_attacker
from splitaudit.config.objects import SystemConfig
from splitaudit.config.options import AuditOptions
from splitaudit.corpus.documents import Document
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.models import device_map
from splitaudit.models.loading import load_meta_model
from splitaudit.runtime import memory_plan
from splitaudit.runtime.batch import Batch
from splitaudit.runtime.deployment import connect_client


def create_system(**options):
    return SystemConfig.from_options(AuditOptions.parse({"data": "unused.txt", "device": "cpu"} | options))


@pytest.fixture
def large_model(tmp_path, monkeypatch):
    """The configuration alone of a model with 8.0B weights, on a device that computes in bfloat16."""
    LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8).save_pretrained(tmp_path)
    monkeypatch.setattr(memory_plan, "choose_search_dtype", lambda device: torch.bfloat16)
    return tmp_path


@pytest.mark.parametrize(
    ("gibibytes", "options", "expected"),
    [
        (256, {}, ("all", "auto", 0)),
        (80, {}, ("lora", "auto", 1)),
        (24, {}, ("lora", "bfloat16", 2)),
        (24, {"mode": "inference"}, ("all", "bfloat16", 1)),
        (160, {"tune": "all"}, ("all", "auto", 0)),
    ],
)
def test_defaults_fall_back_to_lora_and_then_to_bfloat16(large_model, monkeypatch, gibibytes, options, expected):
    monkeypatch.setattr(memory_plan, "get_memory_capacity", lambda device: gibibytes * 2**30)
    system, notes = memory_plan.fit_to_memory(create_system(model=large_model, cut=16, **options), is_audit=True)
    assert (system.tune, system.dtype, len(notes)) == expected


@pytest.mark.parametrize(
    ("gibibytes", "options", "remedy"),
    [
        (80, {"tune": "all"}, "Use --tune lora --dtype bfloat16, or a machine"),
        (24, {"mode": "inference", "dtype": "float32"}, "Use --dtype bfloat16, or a machine"),
        (8, {}, "need about 15.0 GiB in this run, and cpu has 8.0 GiB. Use a machine"),
    ],
)
def test_run_that_cannot_fit_is_refused_before_any_weights_load(
    large_model, data, monkeypatch, gibibytes, options, remedy
):
    monkeypatch.setattr(memory_plan, "get_memory_capacity", lambda device: gibibytes * 2**30)
    tiny.build_tokenizer().save_pretrained(large_model)
    with pytest.raises(InputError, match=remedy) as error:
        splitaudit.audit(model=large_model, cut=16, data=data, device="cpu", **options)
    assert len(error.value.args) == 1


@pytest.mark.parametrize(("gpu_count", "expected_counts"), [(1, {"cpu": 20}), (2, {"cuda:1": 20})])
def test_blocks_that_exceed_a_gpu_go_to_the_next_device(large_model, monkeypatch, gpu_count, expected_counts):
    """The embeddings and the head take 1.96 GiB, and a block 0.41, so 12 blocks fit in 60% of 12 GiB."""
    gpu = torch.device("cuda")
    for module in (memory_plan, device_map):
        monkeypatch.setattr(module, "get_memory_capacity", lambda device: 12 * 2**30)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(memory_plan, "choose_device", lambda name: gpu)
    system, notes = memory_plan.fit_to_memory(create_system(model=large_model, cut=16), is_audit=True)
    assert (system.tune, system.dtype) == ("lora", "bfloat16") and "cannot hold all blocks" in notes[-1]
    model = load_meta_model(str(large_model))
    assert Counter(map(str, device_map.plan_device_map(model, gpu, torch.bfloat16).values())) == expected_counts
    assert not device_map.plan_device_map(model, gpu, torch.bfloat16, range(16, 32))


def test_train_says_that_it_chose_lora_and_stores_the_choice(run_options, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(memory_plan, "get_memory_capacity", lambda device: 8 * tiny.build_model().num_parameters())
    result = splitaudit.train(**run_options, device="cpu", out=tmp_path)
    assert "trains LoRA adapters" in caplog.text and (result.model / "adapter_config.json").exists()
    assert json.loads((tmp_path / "run.json").read_text())["tune"] == "lora"


@pytest.mark.parametrize(
    ("options", "is_shared"),
    [({"mode": "inference"}, True), ({"tune": "lora"}, True), ({"tune": "server"}, True), ({}, False)],
)
def test_client_shares_the_attackers_weights_only_if_they_stay_frozen(model, options, is_shared):
    knowledge = load_attacker(model, tiny.build_tokenizer(), "2", "cpu")
    dtype = str(knowledge.embeddings.dtype).removeprefix("torch.")
    with connect_client(create_system(model=model, cut=2, dtype=dtype, **options), SecureGenerator()) as client:
        embeddings = client.model.body.get_input_embeddings().weight
        assert (embeddings.data_ptr() == knowledge.embeddings.data_ptr()) == is_shared
        expected = {name: weights.clone() for name, weights in knowledge.model.named_parameters()}
        if "mode" not in options:
            client.train(Batch.from_documents([Document((1, 2, 3))], "cpu"), 0, 0)
    torch.testing.assert_close(dict(knowledge.model.named_parameters()), expected, rtol=0, atol=0)
    assert not any(weights.requires_grad for weights in knowledge.model.parameters())
