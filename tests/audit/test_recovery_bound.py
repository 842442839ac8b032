import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

import splitaudit
from splitaudit.report.terminal import print_report
from splitaudit.stats.gaussian_mechanism import compute_recovery_bound

TRIAL_COUNT = 20_000


def simulate_optimal_attacker(signals, prior, std, seed=0):
    """Return the success rate of the maximum a posteriori guess among `[secret_count, width]` signals."""
    generator = np.random.default_rng(seed)
    secrets = generator.choice(len(prior), TRIAL_COUNT, p=prior)
    observed = signals[secrets] + std * generator.standard_normal((TRIAL_COUNT, signals.shape[1]))
    log_posteriors = np.log(prior) + (observed @ signals.T - (signals**2).sum(1) / 2) / std**2
    return (log_posteriors.argmax(1) == secrets).mean()


@given(st.integers(2, 40), st.integers(1, 4), st.floats(1, 10), st.integers(0, 99))
def test_optimal_attacker_never_exceeds_the_bound(secret_count, row_count, std, seed):
    generator = np.random.default_rng(seed)
    rows = generator.standard_normal((secret_count, row_count, 6))
    signals = (rows / np.linalg.norm(rows, axis=2, keepdims=True)).reshape(secret_count, -1)
    prior = generator.dirichlet(np.full(secret_count, 5))
    bound = compute_recovery_bound(prior.max(), 2 * math.sqrt(row_count) / std)
    assert simulate_optimal_attacker(signals, prior, std, seed) <= bound + 0.01


@pytest.mark.parametrize("std", [0.7, 2, 5])
def test_two_opposite_secrets_attain_the_bound_at_their_distance_from_the_origin(std):
    rate = simulate_optimal_attacker(np.array([[1.0], [-1.0]]), np.array([0.5, 0.5]), std)
    assert rate == pytest.approx(compute_recovery_bound(0.5, 1 / std), abs=0.01)


@pytest.mark.parametrize(
    ("defenses", "expected_shift"),
    [
        (["clip:norm=2", "noise:std=40", "quantize"], 2 * 2 * math.sqrt(16) / 40),
        (["dp-forward:norm=5"], 1 / 0.600229),
        (["noise:std=40", "clip:norm=2"], None),
        (["clip:norm=2", "noise:sigma=40"], None),
        (["clip:norm=2", "noise:std=40,distribution=laplace"], None),
        (["clip:norm=2", "mid", "noise:std=40"], None),
        (["mixup", "clip:norm=2", "noise:std=40"], None),
    ],
    ids=str,
)
def test_report_has_a_bound_only_for_gaussian_noise_directly_after_clipping(run_options, defenses, expected_shift):
    report = splitaudit.audit(**run_options | {"steps": 0}, length=16, only="forward", defense=defenses)
    console = Console(record=True, width=200)
    print_report(report, console)
    assert ("any attacker can read" in console.export_text()) == (expected_shift is not None)
    if expected_shift is None:
        assert report.bound is None
    else:
        assert report.bound.shift == pytest.approx(expected_shift, 1e-5)
        assert max(report.bound.measured, report.bound.blind_rate) < report.bound.tokens < 1
