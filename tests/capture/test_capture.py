"""Writing a capture, reading it back, and rejecting invalid steps and files."""

import json
import shutil

import pytest
import tiny
import torch
from safetensors.torch import save_file

import splitaudit
from splitaudit import InputError
from splitaudit.capture import recorder
from splitaudit.capture.truth_reader import read_truth
from splitaudit.capture.view import View

ACTIVATION = torch.randn(2, 5, 8)
INPUT_IDS = tiny.draw_token_ids(2, 5)


def record_steps(path, step_count=3):
    with splitaudit.record(path) as capture:
        for step in range(step_count):
            capture.add(activation=ACTIVATION + step, input_ids=INPUT_IDS + step)
    return path


def test_view_reads_steps_in_order_across_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_SHARD_STEPS", 5)
    view = View(record_steps(tmp_path / "capture", step_count=12))
    assert len(list((tmp_path / "capture" / "view").iterdir())) == 3
    activations = torch.stack([frames.messages["activation"] for frames in view])
    assert torch.equal(activations, torch.cat([ACTIVATION + step for step in range(12)]))
    assert [truth.tokens.tolist() for truth in read_truth(view)][-2:] == (INPUT_IDS + 11).tolist()


def test_view_drops_padding_and_counts_positions_from_first_token(tmp_path):
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 0, 0, 0]])
    with splitaudit.record(tmp_path / "capture") as capture:
        capture.add(activation=ACTIVATION.numpy(), attention_mask=mask, input_ids=INPUT_IDS)
    view = View(tmp_path / "capture")
    assert [frames.positions.tolist() for frames in view] == [[0, 1, 2], [0, 1]]
    assert [truth.tokens.tolist() for truth in read_truth(view)] == [
        INPUT_IDS[0, 2:].tolist(),
        INPUT_IDS[1, :2].tolist(),
    ]


def test_add_copies_tensors(tmp_path):
    rows = ACTIVATION.clone()
    with splitaudit.record(tmp_path / "capture") as capture:
        capture.add(activation=rows)
        rows.zero_()
    assert torch.equal(next(iter(View(tmp_path / "capture"))).messages["activation"], ACTIVATION[0])


def test_view_excludes_truth_and_capture_is_owner_only(tmp_path):
    path = record_steps(tmp_path / "capture")
    assert b"input_ids" not in b"".join(shard.read_bytes() for shard in (path / "view").iterdir())
    assert all(entry.stat().st_mode & 0o077 == 0 for entry in (path, *path.rglob("*")))
    assert (path / ".gitignore").read_text() == "*\n"


def test_view_reads_flushed_shards_of_unclosed_capture(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_SHARD_STEPS", 2)
    capture = splitaudit.record(tmp_path / "capture")
    for _ in range(5):
        capture.add(activation=ACTIVATION, input_ids=INPUT_IDS)
    assert len(read_truth(View(tmp_path / "capture"))) == 8


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"activation": ACTIVATION[0]}, r"\[batch, rows, width\]"),
        ({"activation": INPUT_IDS[..., None]}, "floats"),
        ({"activation": ACTIVATION, "activation_grad": ACTIVATION[:, :4]}, "differ in shape"),
        (
            {"activation": ACTIVATION, "response_grad": ACTIVATION.index_fill(0, torch.tensor(1), torch.nan)},
            "response_grad.*frame 1",
        ),
        ({"activation": (ACTIVATION * 1e6).half()}, "activation in step 0, frame 0"),
        ({"activation": ACTIVATION, "input_ids": INPUT_IDS[:, :4]}, "input_ids"),
        ({"activation": ACTIVATION, "attention_mask": INPUT_IDS}, "0 and 1"),
        ({"activation": ACTIVATION, "document_ids": [1]}, "one per sequence"),
        ({"input_ids": INPUT_IDS}, "no message"),
        ({"activations": ACTIVATION}, "Did you mean 'activation'"),
    ],
)
def test_add_refuses_invalid_step(tmp_path, step, message):
    with pytest.raises(InputError, match=message):
        splitaudit.record(tmp_path / "capture").add(**step)


def test_record_refuses_existing_capture(tmp_path):
    with pytest.raises(InputError, match="already exists"):
        record_steps(record_steps(tmp_path / "capture"))


@pytest.mark.parametrize(
    ("corrupt_capture", "message"),
    [
        (lambda path: (path / "view/00000000.safetensors").write_bytes(b"\x08" * 40), "damaged"),
        (lambda path: shutil.rmtree(path / "view"), "lacks step 0"),
        (lambda path: (path / "manifest.json").write_text("{"), "damaged"),
        (lambda path: (path / "manifest.json").write_text(json.dumps({"version": 2})), "Upgrade"),
        (lambda path: (path / "manifest.json").unlink(), "not a capture"),
    ],
)
def test_view_refuses_damaged_capture(tmp_path, corrupt_capture, message):
    corrupt_capture(record_steps(tmp_path / "capture"))
    with pytest.raises(InputError, match=message):
        View(tmp_path / "capture")


def test_view_reads_documented_version_1_format(tmp_path):
    manifest = {"format": "splitaudit-capture", "version": 1, "model": "m", "cut": "6", "mode": "training"}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"defenses": [], "session": None, "steps": 1}))
    for part, tensors in {"view": {"0.activation": ACTIVATION}, "truth": {"0.input_ids": INPUT_IDS}}.items():
        (tmp_path / part).mkdir()
        save_file(tensors, tmp_path / part / "00000000.safetensors")
    view = View(tmp_path)
    assert torch.equal(torch.stack([frames.messages["activation"] for frames in view]), ACTIVATION)
    assert [truth.tokens.tolist() for truth in read_truth(view)] == INPUT_IDS.tolist()
