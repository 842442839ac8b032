"""The flag `wire-not-read`: activations that no attack reads, but that depend on the text."""

import numpy as np
import pytest
import tiny
import torch
from torch.nn.functional import normalize

import splitaudit
from splitaudit.attacks import sipit
from splitaudit.attacks.base import Guess
from splitaudit.capture.truth import GroundTruth
from splitaudit.channels import dependence
from splitaudit.channels.dependence import FALSE_ALARM_RATE, find_dependence, select_blocks
from splitaudit.common.wire import CHANNELS
from splitaudit.corpus.synthetic import generate_random_sentences

WAIVERS = dict.fromkeys(CHANNELS[1:], "not under test")


def draw_texts(count, length):
    token_ids = list(" ".join(generate_random_sentences(count * length // 8)).encode())
    return torch.tensor(token_ids[: count * length]).view(count, length)


def compute_rows(token_ids, weight_drift=0.0):
    model = tiny.build_model()
    for weight in model.parameters():
        weight.data += weight_drift * weight.std() * torch.randn_like(weight)
    return tiny.compute_traffic(model, token_ids, 2)["activation"]


def find_block_dependence(observed, reference, token_ids, alpha=FALSE_ALARM_RATE):
    return find_dependence(zip(observed.split(8), reference.split(8), token_ids.split(8), strict=True), alpha)


def draw_rotations(count, size):
    return torch.linalg.qr(torch.randn(count, size, size)).Q


def permute_each_row(rows):
    return rows.gather(2, torch.rand_like(rows).argsort(2))


def shuffle_rows(rows):
    return rows.take_along_dim(torch.rand(rows.shape[:2]).argsort(1)[..., None], 1)


def rotate_unit_rows(rows):
    return normalize(rows, dim=2) @ draw_rotations(len(rows), tiny.WIDTH)


def mix_rows(rows, log_condition_number=1):
    count, length, _ = rows.shape
    scales = torch.logspace(0, log_condition_number, length)
    return draw_rotations(count, length) * scales @ draw_rotations(count, length) @ rows


def apply_nonlinear_map(rows):
    return torch.sin(rows / rows.std() @ torch.randn(tiny.WIDTH, 256) / 4) @ torch.randn(256, tiny.WIDTH)


def hide_rows(rows):
    return rows * (torch.rand(*rows.shape[:2], 1) < 0.25)


KEYED_WIRES = {
    "row permutations": (permute_each_row, 32, "each row's sorted values"),
    "shuffled row permutations": (
        lambda rows: shuffle_rows(permute_each_row(normalize(rows, dim=2))),
        32,
        "the mean of a sequence's sorted rows",
    ),
    "signs": (lambda rows: rows * torch.randn_like(rows).sign(), 32, "each row's absolute values"),
    "unit rotation": (rotate_unit_rows, 32, "the angles between a sequence's rows"),
    "shuffled unit rotation": (
        lambda rows: shuffle_rows(rotate_unit_rows(rows)),
        32,
        "the singular values of each sequence's rows",
    ),
    "ill-conditioned mixing": (lambda rows: mix_rows(rows, 4), 32, "the span of each sequence's rows"),
    "mixing beyond the width": (mix_rows, 2 * tiny.WIDTH, "the angles between a sequence's columns"),
    "nonlinear map": (apply_nonlinear_map, 32, "the similarity of the rows of equal tokens"),
    "hidden rows": (lambda rows: hide_rows(permute_each_row(rows)), 32, "each row's sorted values"),
    "relative noise": (
        lambda rows: rows + 1000 * rows.norm(dim=2, keepdim=True) * torch.randn_like(rows),
        32,
        "each row's norm",
    ),
}


@pytest.mark.parametrize("wire", KEYED_WIRES)
def test_dependence_is_found_under_a_secret_key_with_drifted_weights(wire):
    transform, length, expected_statistic = KEYED_WIRES[wire]
    token_ids = draw_texts(128, length)
    observed = transform(compute_rows(token_ids, weight_drift=0.2))
    assert expected_statistic in find_block_dependence(observed, compute_rows(token_ids), token_ids)


def test_dependence_below_the_minimum_correlation_is_accepted(monkeypatch):
    token_ids = draw_texts(256, 64)
    rows = compute_rows(token_ids)
    observed = rows + 5 * rows.std() * torch.randn_like(rows)
    assert not find_block_dependence(observed, rows, token_ids)
    monkeypatch.setattr(dependence, "MIN_CORRELATION", 0)
    assert find_block_dependence(observed, rows, token_ids)


def test_false_alarm_rate_is_within_alpha_without_a_minimum_correlation(monkeypatch):
    """The rows are those of other texts, so they share the structure of the positions with the reference."""
    monkeypatch.setattr(dependence, "MIN_CORRELATION", -1)
    token_ids = draw_texts(512, 8)
    rows = compute_rows(token_ids)
    samples = [torch.randperm(512)[:32].split(16) for _ in range(200)]
    for alpha, max_alarm_count in (0.05, 15), (FALSE_ALARM_RATE, 0):
        alarms = [find_block_dependence(rows[other], rows[own], token_ids[own], alpha) for own, other in samples]
        assert sum(map(bool, alarms)) <= max_alarm_count


def test_blocks_hold_each_document_once_and_are_bounded():
    generator = np.random.default_rng(0)
    texts = [generator.integers(256, size=length) for length in generator.integers(1, 2000, size=200)]
    truths = [GroundTruth(text, text >= 0, text >= 0, np.arange(len(text))) for text in texts * 3]
    blocks = select_blocks(truths)
    indices = np.concatenate([block for block, _ in blocks])
    assert len(set(indices % 200)) == len(indices) >= 16
    assert all(row_count < min(len(truths[index].order) for index in block) for block, row_count in blocks)
    assert sum(len(block) * row_count for block, row_count in blocks[:-1]) < dependence.ROW_BUDGET


@pytest.fixture
def audit_unread_rows(tmp_path, model, monkeypatch):
    """Return a function that audits the given step with an attack that reads nothing."""

    def guess_constant(traffic, knowledge):
        return Guess(torch.zeros_like(traffic.layout.rows), torch.zeros(len(traffic.layout.rows)))

    def run_audit(**step):
        with splitaudit.record(tmp_path / "capture", model=model, cut=2) as capture:
            capture.add(**step)
        return splitaudit.audit(capture=tmp_path / "capture", attack="sipit", waive=WAIVERS, out=tmp_path / "run")

    monkeypatch.setattr(sipit, "ATTACK", guess_constant)
    return run_audit


def test_unread_wire_is_flagged_first_and_verifies(audit_unread_rows, tmp_path):
    token_ids = tiny.draw_token_ids(32, 16)
    report = audit_unread_rows(activation=rotate_unit_rows(compute_rows(token_ids)), input_ids=token_ids)
    assert [flag.code for flag in report.flags] == ["wire-not-read"]
    assert report.verdict == "inconclusive"
    assert "depend on the text through the angles between a sequence's rows" in report.summary
    assert splitaudit.verify(tmp_path / "run").ok


def test_rows_that_depend_only_on_length_and_position_are_not_flagged(audit_unread_rows):
    """The length determines the alphabet, and each document is repeated with equal rows."""
    lengths = 4 + torch.arange(64)[:, None] // 8
    token_ids = tiny.draw_token_ids(64, 12) % 8 + 8 * lengths
    rows = (torch.randn(64, 12, tiny.WIDTH) + compute_rows(token_ids[:1]) * 20) * lengths[..., None]
    step = {"activation": rows, "input_ids": token_ids, "attention_mask": torch.arange(12) < lengths}
    report = audit_unread_rows(**{name: torch.cat([values] * 4) for name, values in step.items()})
    assert report.channels["forward"].readings
    assert not {"wire-not-read", "attack-failed"} & {finding.code for finding in report.findings}
