from dataclasses import astuple

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from splitaudit.capture.truth import GroundTruth
from splitaudit.scoring.reconstruction import ReconstructionScorer
from splitaudit.scoring.thresholds import Thresholds
from splitaudit.stats import effects, ranks
from splitaudit.stats.proportions import compute_effective_size, compute_published_gate, compute_wilson_interval

THRESHOLDS = Thresholds.from_limits()
TOKENIZER = tiny.build_tokenizer()


def score_predictions(true_ids, predicted_ids, document_ids=None):
    """Return the rates by metric, for `[document_count, length]` token ids."""
    row_mask = np.ones(true_ids.shape[1], bool)
    truths = [
        GroundTruth(token_ids, row_mask, ~row_mask, np.flatnonzero(row_mask), document_id)
        for token_ids, document_id in zip(true_ids, document_ids or [None] * len(true_ids), strict=True)
    ]
    return ReconstructionScorer(truths, TOKENIZER).compute_rates(list(predicted_ids), THRESHOLDS)


def sample_zipf_tokens(generator, *shape):
    return np.minimum(generator.zipf(1.3, shape), 255)


@pytest.mark.parametrize(
    ("best_hits", "trial_count", "baseline_hits", "expected"),
    [
        (3388, 65536, 2996, 0.8222018318),
        (1220, 16384, 988, 1.9536977081),
        (1102, 20480, 1080, 0.5220020097),
        (944, 16384, 944, 0.4798854001),
    ],
)
def test_published_gate_matches_reference_values(best_hits, trial_count, baseline_hits, expected):
    gate = compute_published_gate(best_hits, trial_count, baseline_hits, attack_count=9)
    assert gate == pytest.approx(expected, abs=1e-8)


def test_wilson_upper_bound_is_28_percent_for_no_hit_in_ten_trials():
    effective_size = compute_effective_size(np.zeros(10), np.ones(10))
    assert compute_wilson_interval(0, effective_size, 0.025) == pytest.approx((0, 0.2775), abs=1e-4)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 30)), min_size=1, max_size=30))
def test_interval_contains_rate_and_effective_size_is_at_most_trial_count(clusters):
    hit_counts, trial_counts = np.array(clusters, float).T
    hit_counts = np.minimum(hit_counts, trial_counts)
    effective_size = compute_effective_size(hit_counts, trial_counts)
    rate = hit_counts.sum() / trial_counts.sum()
    low, high = compute_wilson_interval(rate, effective_size, 0.025)
    assert 0 < effective_size <= trial_counts.sum()
    assert 0 <= low <= rate <= high <= 1
    assert low < high


def test_effective_size_counts_fully_correlated_document_as_one_trial():
    assert compute_effective_size(np.array([32.0, 0] * 50), np.full(100, 32.0)) == pytest.approx(102)


def test_repeated_documents_do_not_raise_effective_size():
    true_ids = sample_zipf_tokens(np.random.default_rng(0), 10, 32)
    predicted_ids = np.where(np.arange(10)[:, None] < 5, true_ids, 0)
    distinct = score_predictions(true_ids, predicted_ids)["tokens"]
    repeated = score_predictions(np.tile(true_ids, (20, 1)), np.tile(predicted_ids, (20, 1)))["tokens"]
    clustered = score_predictions(true_ids, predicted_ids, document_ids=[1, 2] * 5)["tokens"]
    assert repeated.effective_size == pytest.approx(distinct.effective_size)
    assert clustered.effective_size < distinct.effective_size


def test_leak_is_detected_when_all_documents_are_identical():
    true_ids = np.tile(np.arange(32), (50, 1))
    token_rate = score_predictions(true_ids, true_ids)["tokens"]
    assert token_rate.floor == 1 / 32
    assert token_rate.gate.exceeds_limit and token_rate.gate.detected


def test_one_wrong_token_makes_its_span_and_document_misses():
    true_ids = np.array([TOKENIZER(text).input_ids for text in ("to Ann Lee 120", "to Bob Ray 450")])
    predicted_ids = true_ids.copy()
    predicted_ids[0, 4] += 1
    rates = score_predictions(true_ids, predicted_ids)
    expected = {"tokens": (27, 28), "documents": (1, 2), "names": (1, 2), "numbers": (2, 2)}
    assert {metric: (rates[metric].hits, rates[metric].total) for metric in expected} == expected


def test_independent_predictions_fail_gate_in_at_most_5_percent_of_samples():
    generator = np.random.default_rng(1)
    failure_count = 0
    for _ in range(100):
        true_ids = sample_zipf_tokens(generator, 64, 24)
        true_ids[:, :6] = np.arange(6) + 40
        rates = score_predictions(true_ids, sample_zipf_tokens(generator, 64, 24)).values()
        failure_count += any(rate.gate and rate.gate.exceeds_limit and rate.gate.detected for rate in rates)
    assert failure_count <= 5


def test_leak_of_few_whole_documents_always_exceeds_limit():
    generator = np.random.default_rng(2)
    for _ in range(30):
        true_ids = generator.integers(256, size=(100, 24))
        leak_mask = generator.random((100, 1)) < 0.02
        predicted_ids = np.where(leak_mask, true_ids, generator.integers(256, size=true_ids.shape))
        assert score_predictions(true_ids, predicted_ids)["tokens"].gate.exceeds_limit


def test_single_chance_hit_among_few_spans_is_not_detected():
    true_ids = np.full((16, 8), TOKENIZER("x").input_ids[0])
    true_ids[:3, 2:5] = TOKENIZER(" 7 ").input_ids
    predicted_ids = np.zeros_like(true_ids)
    predicted_ids[0] = true_ids[0]
    true_ids[1:3, 3] += 1
    number_rate = score_predictions(true_ids, predicted_ids)["numbers"]
    assert (number_rate.hits, number_rate.total, number_rate.floor, number_rate.gate.detected) == (1, 3, 0, False)


def test_pool_random_effects_matches_reference_values():
    run_effects = [1.1923, 0.6893, 0.6929, 0.8435, 0.9361, 0.7705, 0.6456, 1.5008, 0.9929]
    standard_errors = [0.133319, 0.129849, 0.134212, 0.125997, 0.124084, 0.129161, 0.128676, 0.138574, 0.115767]
    expected = effects.Pooled(value=0.91635, low=0.74222, high=1.09048, tau=0.23332, q=34.389, i_squared=0.7674)
    pooled = effects.pool_random_effects(run_effects, standard_errors)
    assert astuple(pooled) == pytest.approx(astuple(expected), rel=1e-4)


def test_pool_random_effects_equals_fixed_effect_for_identical_runs():
    pooled = effects.pool_random_effects([1.0, 1.0], [0.2, 0.2])
    assert (pooled.tau, pooled.high) == pytest.approx((0, 1 + 1.959964 * 0.2 / 2**0.5))


def test_bootstrap_matches_normal_interval_and_widens_with_variance_between_runs():
    frame_effects = np.random.default_rng(0).normal(size=2000).round(1)
    single_run = effects.compute_bootstrap_interval([frame_effects])
    assert single_run.high - single_run.low == pytest.approx(2 * 1.96 * frame_effects.std() / 2000**0.5, rel=0.08)
    shifted_runs = effects.compute_bootstrap_interval([frame_effects - 1, frame_effects, frame_effects + 1])
    assert shifted_runs.value == pytest.approx(single_run.value)
    assert shifted_runs.low < -0.6 and shifted_runs.high > 0.6


def test_crossed_bootstrap_includes_victim_and_document_variance():
    generator = np.random.default_rng(0)
    victim_effects = generator.normal(size=(12, 1))
    document_effects = generator.normal(size=(1, 50))
    interval = effects.compute_crossed_bootstrap(victim_effects + document_effects)
    standard_error = np.sqrt(victim_effects.var() / 12 + document_effects.var() / 50)
    assert interval.high - interval.low == pytest.approx(2 * 1.96 * standard_error, rel=0.03)


def test_predictions_are_degenerate_above_99_percent_in_one_class():
    assert effects.is_degenerate(np.arange(1000) < 9)
    assert not effects.is_degenerate(np.arange(1000) < 10)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=9), st.lists(st.integers(0, 4), min_size=1, max_size=9))
def test_auc_equals_fraction_of_correctly_ordered_pairs(positives, negatives):
    pair_scores = [
        (positive > negative) + (positive == negative) / 2 for positive in positives for negative in negatives
    ]
    scores = np.array(positives + negatives)
    auc, _ = ranks.compute_auc(ranks.LabeledScores.from_scores(scores, np.arange(len(scores)) < len(positives)))
    assert auc == pytest.approx(np.mean(pair_scores))
