"""The code that a GPU runs, on the mock device in accelerator.py."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from unittest.mock import patch

import pytest
import tiny
import torch

import splitaudit
from splitaudit.channels import probing
from splitaudit.defenses.base import DefenseContext
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.models import device_map
from splitaudit.models.loading import load_meta_model, load_model
from splitaudit.models.parts import find_blocks


def initialize_worker():
    torch.set_num_threads(1)
    import_module("accelerator")
    del probing.QUICK_SUITE.probes["trained-probes"]
    del probing.CALIBRATION_PROBES["trained-probes"]


@pytest.fixture(scope="module")
def run_in_subprocess():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initialize_worker) as pool:
        yield lambda *call: pool.submit(*call).result()


def limit_device_memory(model, block_count):
    """Return a context in which the mock device holds the embeddings and only `block_count` blocks of `model`."""
    model = load_meta_model(model)
    block_size = sum(weights.numel() for weights in find_blocks(model)[0].parameters())
    budget = 4 * (model.num_parameters() - (tiny.DEPTH - block_count - 0.1) * block_size)
    return patch.multiple(
        device_map,
        FIRST_DEVICE_FRACTION=1,
        get_memory_capacity=lambda device: 2**40 if device.type == "cpu" else budget,
    )


def list_block_devices(model, block_count):
    with limit_device_memory(model, block_count):
        loaded = load_model(model, torch.device("mock:0"), torch.float32)
    return [next(block.parameters()).device.type for block in find_blocks(loaded)]


def audit_on_mock_device(options):
    with limit_device_memory(options["model"], 1):
        report = splitaudit.audit(**options, device="mock")
    leaks = {channel: result.leaks for channel, result in report.channels.items()}
    return leaks, [finding.code for finding in report.findings]


def test_audit_keeps_every_tensor_on_the_correct_device_with_later_blocks_on_the_cpu(run_in_subprocess, run_options):
    assert run_in_subprocess(list_block_devices, run_options["model"], 1) == ["mock", "cpu", "cpu", "cpu"]
    leaks, codes = run_in_subprocess(
        audit_on_mock_device, run_options | {"cut": "2:3", "steps": 1, "batch": 2, "documents": 12, "length": 8}
    )
    assert "attack-failed" not in codes and "channel-unmeasured" not in codes
    assert all(leaks[channel] for channel in ("forward", "gradient", "joint", "history", "active"))


def train_and_resume(options):
    splitaudit.train(**options | {"steps": 2})
    return splitaudit.train(**options | {"steps": 4}).losses


def test_resumed_training_on_the_device_matches_the_cpu(run_in_subprocess, run_options, tmp_path):
    options = run_options | {"dropout": False, "defense": "clip:norm=1", "checkpoint_every": 2}
    expected_losses = splitaudit.train(**options | {"steps": 4}, device="cpu", out=tmp_path / "cpu").losses
    losses = run_in_subprocess(train_and_resume, options | {"device": "mock", "out": tmp_path / "mock"})
    assert losses == pytest.approx(expected_losses, abs=1e-4)


def recover_on_mock_device(capture):
    """Return the recovered token input_ids, and the number of times that the host synchronized with the device."""
    sync_counter = import_module("accelerator").waits
    sync_counter.clear()
    sequences = splitaudit.recover(capture, device="mock")
    return [sequence.token_ids for sequence in sequences], sync_counter.total()


def test_standard_sync_count_does_not_grow_with_token_count(run_in_subprocess, model, tmp_path):
    sync_counts = []
    # The first run also precomputes the model's statistics.
    for index, shape in enumerate([(8, 10), (8, 10), (80, 10), (8, 100)]):
        input_ids = tiny.draw_token_ids(*shape)
        with splitaudit.record(tmp_path / str(index), model=model, cut=1) as capture:
            capture.add(activation=tiny.compute_traffic(tiny.build_model(), input_ids, 1)["activation"])
        recovered_ids, sync_count = run_in_subprocess(recover_on_mock_device, tmp_path / str(index))
        assert recovered_ids == input_ids.tolist()
        sync_counts.append(sync_count)
    assert 0 < max(sync_counts[2:]) < 2 * sync_counts[1]


@pytest.mark.parametrize(
    "defenses",
    [["permute-features"], ["permute-features:scope=row", "permute"], ["scale"], ["mix-rows"], ["rotate"], ["shard"]],
    ids=str,
)
def test_keyed_wire_is_read_on_the_device(run_in_subprocess, model, tmp_path, defenses):
    input_ids = tiny.draw_token_ids(8, 13)
    activation = tiny.compute_traffic(tiny.build_model(), input_ids, 1)["activation"]
    context = DefenseContext.from_mask(input_ids >= 0, SecureGenerator(b"test"))
    with splitaudit.record(tmp_path / "capture", model=model, cut=1) as capture:
        capture.add(activation=DefensePipeline(defenses).apply("activation", activation, context))
    recovered_ids, _ = run_in_subprocess(recover_on_mock_device, tmp_path / "capture")
    # These rows are visible under `shard` too.
    assert (torch.tensor(recovered_ids) == input_ids)[:, ::4].float().mean() > 0.8
