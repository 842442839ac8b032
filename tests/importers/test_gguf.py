"""A GGUF file as a model, and llama.cpp's placement of its blocks. These tests do not need llama.cpp."""

import sys

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import splitaudit
from splitaudit import InputError
from splitaudit.importers.placement import place_blocks
from splitaudit.models.loading import load_model
from splitaudit.models.tokenizer_loading import load_tokenizer


def test_gguf_file_gives_the_weights_and_the_tokenizer(gguf_path, llama, tokenizer):
    token_ids = tiny.draw_token_ids(2, 20)
    loaded = load_model(str(gguf_path), torch.device("cpu"), torch.float32)
    torch.testing.assert_close(loaded(token_ids).logits, llama(token_ids).logits, atol=0.02, rtol=0)
    assert load_tokenizer(str(gguf_path))("the thin é").input_ids == tokenizer("the thin é").input_ids


def test_gguf_file_is_audited_verified_trained_and_generated_with(gguf_path, data, tmp_path):
    options = {"model": gguf_path, "data": data, "documents": 8}
    report = splitaudit.audit(**options, ngl=3, only="forward", out=tmp_path / "audit")
    assert (report.setup.cut, report.setup.mode) == ("2", "inference")
    assert report.channels["forward"].readings[0].recovered["tokens"].rate == 1
    assert splitaudit.verify(tmp_path / "audit").ok
    for tune in ("all", "lora"):
        trained = splitaudit.train(**options, cut=2, steps=1, tune=tune, out=tmp_path / tune)
        assert len(splitaudit.generate(model=trained.model, cut=2, prompt="Dear", answer_tokens=2)) == 1


@pytest.mark.parametrize("size", [None, 0, 10, 3000, 100_000])
def test_missing_or_truncated_file_is_an_input_error(gguf_path, tmp_path, size):
    if size is not None:
        (tmp_path / "part.gguf").write_bytes(gguf_path.read_bytes()[:size])
    with pytest.raises(InputError, match=r"part\.gguf"):
        splitaudit.generate(model=tmp_path / "part.gguf", cut=2, prompt="Dear")


@pytest.mark.parametrize(("module", "extra"), [("gguf", "gguf"), ("llama_cpp", "llama-cpp")])
def test_missing_extra_gives_the_install_command(gguf_path, data, tmp_path, monkeypatch, module, extra):
    (tmp_path / "new.gguf").write_bytes(gguf_path.read_bytes())
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"pip install 'splitaudit\[{extra}\]'"):
        splitaudit.audit(model=tmp_path / "new.gguf", data=data, cut=2, runtime="llama.cpp")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ngl": 1}, "only the output head"),
        ({"ngl": 0}, "offloads nothing"),
        ({"ngl": 3, "cut": 2}, "either --ngl or --cut"),
        ({"cut": 2, "tensor_split": "1,1"}, "with --ngl"),
        ({"ngl": 3, "tensor_split": "1,x"}, "--tensor-split"),
        ({"cut": 2, "runtime": "llama.cpp", "mode": "training"}, "only infers"),
        ({"cut": 2, "runtime": "llama.cpp", "model": "org/name"}, "FILE.gguf"),
    ],
)
def test_invalid_placement_names_the_cause(gguf_path, data, options, message):
    with pytest.raises(InputError, match=message):
        splitaudit.audit(**{"model": gguf_path, "data": data} | options)


@given(st.integers(1, 80), st.integers(2, 99), st.lists(st.integers(0, 9), min_size=1, max_size=5).filter(any))
def test_workers_partition_the_offloaded_blocks(block_count, offloaded_count, tensor_split):
    workers = place_blocks(block_count, offloaded_count, tensor_split)
    first_block = max(block_count + 1 - offloaded_count, 0)
    assert [block for worker in workers for block in worker.blocks] == [*range(first_block, block_count)]
    assert [worker for worker in workers if worker.holds_head] == workers[-1:]
    assert all(tensor_split[worker.number - 1] for worker in workers)
