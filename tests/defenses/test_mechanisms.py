"""Each published defense against the closed form of its distribution, bound or loss."""

import math

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import pdist, squareform
from torch.distributions import Normal, kl_divergence

from splitaudit.defenses.base import DefenseContext
from splitaudit.defenses.learned_noise import estimate_mutual_information
from splitaudit.defenses.nopeek import compute_distance_correlation
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.stats.gaussian_mechanism import calibrate_gaussian_noise, compute_gaussian_delta

MODEL = tiny.build_model()
EMBEDDINGS = MODEL.get_input_embeddings().weight.detach()
DISTANCES = torch.from_numpy(squareform(pdist(EMBEDDINGS[:256]))).float()
TOKEN_IDS = tiny.draw_token_ids(4, 50)
ROWS = torch.randn(4, 50, tiny.WIDTH, generator=torch.Generator().manual_seed(0))
MIN_P_VALUE = 1e-3


def build_pipeline(spec):
    pipeline = DefensePipeline([spec])
    pipeline.setup(MODEL, tiny.build_tokenizer)
    return pipeline


def build_defense(spec):
    return build_pipeline(spec).stages[0].defense


def create_context(token_ids=TOKEN_IDS):
    return DefenseContext.from_mask(torch.ones_like(token_ids), SecureGenerator(b"test"), token_ids)


def draw_replacements(spec, token_id, count=8000):
    token_ids = torch.full((1, count), token_id)
    return build_pipeline(spec).apply_to_tokens(token_ids, token_ids >= 0, SecureGenerator(b"test"))[0]


def assert_distribution(token_ids, expected):
    counts, expected = token_ids.bincount(minlength=len(expected)).double(), expected.double()
    assert len(counts) == len(expected) and not counts[expected == 0].any()
    counts, expected = counts[expected > 0], expected[expected > 0]
    assert stats.chisquare(counts, expected / expected.sum() * counts.sum()).pvalue > MIN_P_VALUE


def test_dchi_noise_has_a_gamma_norm_and_a_uniform_direction():
    noise = (build_pipeline("dchi:eta=20").apply("embedding", ROWS, create_context()) - ROWS).flatten(0, 1)
    norms = noise.norm(dim=1)
    assert stats.kstest(norms, stats.gamma(tiny.WIDTH, scale=1 / 20).cdf).pvalue > MIN_P_VALUE
    squared_entries = (noise[:, 0] / norms).square()
    assert stats.kstest(squared_entries, stats.beta(0.5, (tiny.WIDTH - 1) / 2).cdf).pvalue > MIN_P_VALUE


def test_dchi_snaps_to_the_token_nearest_to_the_noisy_embedding():
    defense, token_ids = build_defense("dchi:eta=60,snap=true"), TOKEN_IDS[:1]
    noisy = build_defense("dchi:eta=60").apply(EMBEDDINGS[token_ids], create_context(token_ids))
    snapped = defense.apply(token_ids, create_context(token_ids))
    assert torch.equal(snapped, torch.cdist(noisy, EMBEDDINGS[None, :256]).argmin(2))
    assert 0 < (snapped != token_ids).float().mean() < 1


def test_dp_forward_clips_each_frame_and_adds_the_calibrated_noise():
    sent = build_pipeline("dp-forward:norm=3").apply("activation", ROWS, create_context())
    noise = sent - 3 * ROWS / ROWS.flatten(1).norm(dim=1)[:, None, None]
    assert stats.kstest(noise.flatten(), stats.norm(0, 6 * 0.600229).cdf).pvalue > MIN_P_VALUE
    assert build_defense("dp-forward:sensitivity=1").properties.gaussian_std == pytest.approx(0.600229)
    almost_clean = build_pipeline("dp-forward:epsilon=1e10").apply("activation", ROWS, create_context())
    assert almost_clean.flatten(1).norm(dim=1) == pytest.approx([1] * 4, abs=1e-3)


@given(st.floats(0.01, 20), st.floats(1e-8, 0.1))
def test_calibrated_noise_gives_delta_as_the_integral_of_the_privacy_loss(epsilon, delta):
    std = calibrate_gaussian_noise(epsilon, delta)
    outputs = np.linspace(-12 * std, 12 * std + 1, 200_001)
    excess = stats.norm.pdf(outputs, 1, std) - math.exp(epsilon) * stats.norm.pdf(outputs, 0, std)
    assert np.trapezoid(excess.clip(0), outputs) == pytest.approx(delta, rel=1e-2)
    assert compute_gaussian_delta(epsilon, 1.01 / std) > delta


def test_laplace_noise_has_the_given_standard_deviation():
    noise = build_pipeline("noise:std=3,distribution=laplace").apply("activation", ROWS, create_context()) - ROWS
    assert stats.kstest(noise.flatten(), stats.laplace(0, 3 / math.sqrt(2)).cdf).pvalue > MIN_P_VALUE


@pytest.mark.parametrize("alpha", [0, 0.3])
def test_topk_keeps_k_entries_of_which_a_binomial_number_is_outside_the_largest(alpha):
    sent = build_pipeline(f"topk:fraction=0.25,alpha={alpha}").apply("activation", ROWS, create_context())
    is_kept = sent != 0
    assert (is_kept.sum(2) == 16).all() and torch.equal(sent[is_kept], ROWS[is_kept])
    outside_count = int((is_kept & (ROWS.abs() < ROWS.abs().topk(16).values[..., -1:])).sum())
    assert stats.binomtest(outside_count, int(is_kept.sum()), alpha).pvalue > MIN_P_VALUE


def test_santext_follows_the_exponential_mechanism():
    assert_distribution(draw_replacements("santext:epsilon=10", 7), (-5 * DISTANCES[7]).exp())


def test_santext_plus_keeps_a_frequent_token_or_replaces_it_by_a_rare_one():
    expected = 0.3 * (-5 * DISTANCES[7]).masked_fill(torch.arange(256) < 128, -math.inf).softmax(0)
    expected[7] = 0.7
    assert_distribution(draw_replacements("santext:epsilon=10,sensitive=0.5", 7), expected)


def test_custext_is_differentially_private_within_disjoint_groups():
    probabilities = build_defense("custext:epsilon=3,size=10").compute_probabilities(torch.arange(256))[:, :256]
    supports = (probabilities > 0).unique(dim=0)
    assert (supports.sum(0) == 1).all() and sorted(supports.sum(1).tolist()) == [6] + [10] * 25
    for members in supports:
        block = probabilities[members][:, members]
        assert (block.amax(0) / block.amin(0)).max() <= math.exp(3)
        assert (block.diagonal() / block.amin(1)).tolist() == pytest.approx([math.exp(1.5)] * len(block))
    assert set(probabilities[0].nonzero()[:, 0].tolist()) == set(DISTANCES[0].argsort()[:10].tolist())
    assert_distribution(draw_replacements("custext:epsilon=3,size=10", 7), probabilities[7])


def test_rantext_averages_the_exponential_mechanism_over_its_random_radius():
    scales = 1.7 * (EMBEDDINGS.amax(0) - EMBEDDINGS.amin(0)) / 9.38295
    radii = torch.from_numpy(np.random.default_rng(0).laplace(0, scales, (20_000, tiny.WIDTH))).norm(dim=1)[:, None]
    weights = (3 * (1 - DISTANCES[70] / radii)).exp() * (DISTANCES[70] < radii)
    expected = (weights / weights.sum(1, keepdim=True)).mean(0)
    assert 0.1 < expected[70] < 0.9
    assert_distribution(draw_replacements("rantext:radius=1.7", 70), expected)
    approximation = build_defense("rantext:radius=1.7").compute_probabilities(torch.tensor([70]))[0, :256]
    assert (approximation - expected).abs().sum() < 0.25


def test_rantext_replaces_a_number_by_a_uniformly_random_one():
    digit_ids = tiny.build_tokenizer()("0123456789").input_ids
    expected = torch.zeros(256).index_fill(0, torch.tensor(digit_ids), 1)
    assert_distribution(draw_replacements("rantext", digit_ids[3]), expected)


def test_distance_correlation_matches_its_closed_form_for_gaussian_variables():
    first, independent = torch.randn(2, 1500, 1, generator=torch.Generator().manual_seed(0))
    rho = 0.8
    numerator = rho * math.asin(rho) + math.sqrt(1 - rho**2) - rho * math.asin(rho / 2) - math.sqrt(4 - rho**2) + 1
    expected = math.sqrt(numerator / (1 + math.pi / 3 - math.sqrt(3)))
    assert compute_distance_correlation(first, rho * first + 0.6 * independent) == pytest.approx(expected, abs=0.02)
    rotated = 3 * EMBEDDINGS[TOKEN_IDS] @ SecureGenerator(b"test").rotation(tiny.WIDTH, tiny.WIDTH)
    assert build_defense("nopeek:weight=5").compute_loss(rotated, rotated, create_context()) == pytest.approx(5, 1e-4)


@torch.no_grad()
def test_mid_loss_is_the_kl_divergence_of_the_code_that_it_samples():
    defense = build_defense("mid:weight=2")
    for layer in (defense.mean_layer, defense.deviation_layer):
        layer.weight.copy_(EMBEDDINGS[: tiny.WIDTH])
    mean, deviation = defense.encode_rows(ROWS)
    expected = 2 * kl_divergence(Normal(mean, deviation), Normal(0, 1)).mean()
    assert defense.compute_loss(ROWS, ROWS, create_context()) == pytest.approx(float(expected), 1e-4)
    code = defense(ROWS, create_context()) / ROWS.square().mean(-1, keepdim=True).sqrt()
    assert stats.kstest(((code - mean) / deviation).flatten(), "norm").pvalue > MIN_P_VALUE


def test_adversarial_mapping_ascends_the_loss_that_its_adversary_descends():
    defense, rows = build_defense("adversarial:weight=3,distance=0"), ROWS.clone().requires_grad_()
    weights = [defense.mapping[-1].weight, defense.adversary[-1].weight]
    predicted = defense.adversary(defense(ROWS, create_context()))
    adversary_loss = 1 - torch.cosine_similarity(predicted, EMBEDDINGS[TOKEN_IDS] - EMBEDDINGS.mean(0), dim=-1).mean()
    expected = torch.autograd.grad(adversary_loss, weights)
    defense.compute_loss(rows, defense(rows, create_context()), create_context()).backward()
    torch.testing.assert_close([item.grad for item in weights], [-3 * expected[0], expected[1]])
    assert rows.grad is None and expected[0].any()


def test_text_obfuscator_loss_is_the_variance_within_clusters_less_the_distance_between_them():
    defense = build_defense("text-obfuscator:clusters=5,epsilon=2")
    rows, cluster_ids = ROWS[:, 1:].flatten(0, 1), defense.cluster_ids[TOKEN_IDS[:, 1:].flatten()]
    means = torch.stack([rows[cluster_ids == index].mean(0) for index in range(5)])
    expected = 0.5 * (rows - means[cluster_ids]).square().mean() - 0.1 * pdist(means).mean()
    assert defense.compute_loss(ROWS, ROWS, create_context()).item() == pytest.approx(float(expected), 1e-4)
    noise = defense(ROWS, create_context()) - ROWS
    assert stats.kstest(noise.flatten(), stats.laplace(0, 0.5).cdf).pvalue > MIN_P_VALUE


def test_information_estimate_is_the_signal_to_noise_ratio_for_gaussian_means():
    means, noise = torch.randn(2, 2000, 8, generator=torch.Generator().manual_seed(0))
    estimate = estimate_mutual_information(means + 2 * noise, means, torch.full_like(means, 2))
    assert estimate == pytest.approx(1 / 4, abs=0.02)


@torch.no_grad()
def test_learned_noise_is_gaussian_and_depends_on_no_later_or_padded_row():
    defense, mask = build_defense("learned-noise"), torch.ones(4, 50, dtype=torch.bool)
    defense.output_layer.weight.normal_(0, 0.05, generator=torch.Generator().manual_seed(0))
    mean, deviation = defense.predict_distribution(ROWS, mask)
    assert stats.kstest(((defense(ROWS, create_context()) - mean) / deviation).flatten(), "norm").pvalue > MIN_P_VALUE
    mask[:, :5] = False
    padded_mean = defense.predict_distribution(ROWS, mask)[0][:, 5:20]
    torch.testing.assert_close(padded_mean, defense.predict_distribution(ROWS[:, 5:20], mask[:, 5:20])[0])
    assert not torch.allclose(padded_mean, mean[:, 5:20], atol=1e-3)
