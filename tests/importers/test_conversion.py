"""`convert`, for vLLM's hidden states and for plain arrays."""

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import save_file

import splitaudit
from splitaudit import InputError
from splitaudit.capture.view import View
from splitaudit.models.block_identification import find_closer_block
from splitaudit.models.parts import find_blocks

SEQUENCES = [tiny.draw_token_ids(10 + index, seed=index) for index in range(12)]


@pytest.fixture(scope="module")
def hidden_states():
    """For each sequence, `[length, block_count + 1, width]`: the residual stream after each number of blocks."""
    model, outputs, results = tiny.build_model().requires_grad_(False), [], []
    find_blocks(model)[-1].register_forward_hook(lambda _, args, output: outputs.append(output))
    for token_ids in SEQUENCES:
        states = model(token_ids[None], output_hidden_states=True).hidden_states
        results.append(torch.cat([*states[:-1], outputs[-1]]).transpose(0, 1))
    return results


def write_vllm_export(directory, hidden_states, layer_ids):
    directory.mkdir()
    for index, (states, token_ids) in enumerate(zip(hidden_states, SEQUENCES, strict=True)):
        tensors = {"hidden_states": states[:, layer_ids].bfloat16().contiguous(), "token_ids": token_ids}
        save_file(tensors, directory / f"{index}-8f3a.safetensors")
        (directory / f"{index}-8f3a.safetensors.lock").touch()
    return directory


def write_arrays(path, rows, token_ids):
    if path.suffix == ".safetensors":
        save_file({"activation": rows - 1, "residual": torch.ones(rows.shape), "input_ids": token_ids}, path)
    elif path.suffix == ".npz":
        np.savez(path, activation=rows[None].numpy(), input_ids=token_ids[None].numpy().astype(np.uint32))
    else:
        np.save(path, rows.numpy().astype(">f4")) if path.suffix == ".npy" else rows.numpy().tofile(path)
        path.with_suffix(".tokens").write_text(f"\ufeff{token_ids.tolist()}\r\n", encoding="utf-8")


@pytest.mark.parametrize(
    ("layer_ids", "cut", "messages"),
    [
        ([2], "2", ["activation"]),
        ([0, 1, 2, 3], "1:3", ["activation", "response"]),
        ([0, 4], "0", ["activation", "response"]),
    ],
)
def test_vllm_export_is_read_at_the_cut(model, hidden_states, tmp_path, layer_ids, cut, messages):
    export = write_vllm_export(tmp_path / "export", hidden_states, layer_ids)
    assert splitaudit.convert(export, format="vLLM", model=model, cut=cut, out=tmp_path / "capture") == len(SEQUENCES)
    assert [*View(tmp_path / "capture").rows] == messages
    report = splitaudit.audit(capture=tmp_path / "capture", only="forward")
    assert (report.channels["forward"].readings[0].recovered["tokens"].rate, report.flags) == (1, [])


@pytest.mark.parametrize("layer_id", [1, 3])
def test_export_that_is_off_by_one_layer_is_refused_with_the_matching_cut(model, hidden_states, tmp_path, layer_id):
    export = write_vllm_export(tmp_path / "export", hidden_states, [layer_id])
    write_arrays(tmp_path / "one.npz", hidden_states[0][:, layer_id], SEQUENCES[0])
    for path, export_format in ((export, "vllm"), (tmp_path / "one.npz", "arrays")):
        with pytest.raises(InputError, match=f"Give --cut {layer_id}"):
            splitaudit.convert(path, format=export_format, model=model, cut=2, out=tmp_path / "capture")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["export", "one.npz"]


def test_adjacent_deep_block_is_told_apart_at_a_high_cosine():
    assert find_closer_block([0.9, 0.99, 0.9999], 1) == 2
    assert find_closer_block([0.9, 0.95, 0.96], 1) is None


@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".npy", ".f32"])
def test_each_array_layout_gives_the_tokens_in_numeric_file_order(model, hidden_states, tmp_path, suffix):
    for index, (states, token_ids) in enumerate(zip(hidden_states, SEQUENCES, strict=True)):
        write_arrays(tmp_path / f"request{index}{suffix}", states[:, 2].contiguous(), token_ids)
    splitaudit.convert(tmp_path, format="arrays", model=model, cut=2, out=tmp_path / "capture")
    recovered = splitaudit.recover(tmp_path / "capture")
    assert [sequence.token_ids for sequence in recovered] == [token_ids.tolist() for token_ids in SEQUENCES]


@pytest.mark.parametrize(
    ("name", "write_file", "message"),
    [
        ("bad.f32", lambda path: path.write_bytes(bytes(100)), r"\[tokens, 64\] in float32"),
        ("bad.npy", lambda path: np.save(path, np.zeros((5, 63))), r"activation \[5, 63\].*\[tokens, 64\]"),
        ("bad.npy", lambda path: np.save(path, np.array([{}], object)), "without pickle"),
        ("bad.npz", lambda path: np.savez(path, activation=np.array([{}], object)), "without pickle"),
        ("bad.npz", lambda path: path.write_text("text"), "no .npz file"),
        ("bad.npy", lambda path: np.save(path, np.full((5, 64), np.nan)), "NaN"),
        ("bad.safetensors", lambda path: path.write_text("text"), "no .safetensors file"),
        ("bad.npz", lambda path: np.savez(path, activation=np.ones((5, 64)), input_ids=np.arange(4)), r"\[1, 5\]"),
        ("bad.npz", lambda path: np.savez(path, activation=np.ones((3, 64)), input_ids=[1, 2, 999]), "below 257"),
    ],
)
def test_file_that_does_not_fit_is_named_and_nothing_is_written(model, tmp_path, name, write_file, message):
    np.save(tmp_path / "a.npy", np.ones((5, 64)))
    write_file(tmp_path / name)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        splitaudit.convert(tmp_path, format="arrays", model=model, cut=2, out=tmp_path / "capture")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.npy", name]
