"""First tokens without a usable first row, and the token statistics that `standard` takes from its own guess."""

from dataclasses import replace

import pytest
import tiny
import torch

from splitaudit.attacks.base import Traffic
from splitaudit.attacks.recovery import load_attacker
from splitaudit.attacks.standard import run_standard_attack
from splitaudit.attacks.standard.bigram_counts import BigramCounts
from splitaudit.attacks.standard.first_token_context import estimate_position_drift, score_peak_residuals
from splitaudit.attacks.standard.first_token_prior import FirstTokenPrior, score_next_tokens
from splitaudit.attacks.standard.settings import DEFAULT_SETTINGS
from splitaudit.models.candidate_forward import RaggedLayout

TOKEN_IDS = tiny.draw_token_ids(24, 8, seed=5)
LAYOUT = RaggedLayout.from_tokens(TOKEN_IDS)


@pytest.fixture(scope="module")
def knowledge(model):
    return load_attacker(model, tiny.build_tokenizer(), "2", "cpu")


@torch.no_grad()
def measure_first_token_accuracy(name, rows, knowledge, settings=DEFAULT_SETTINGS):
    guess = run_standard_attack(Traffic(LAYOUT, {name: rows.detach().flatten(0, 1)}), knowledge, settings)
    return (guess.tokens[LAYOUT.starts] == TOKEN_IDS[:, 0]).float().mean()


def test_first_tokens_are_recovered_from_later_rows(knowledge):
    activation = tiny.compute_traffic(tiny.build_model(), TOKEN_IDS, 2)["activation"].detach().clone()
    activation[:, 0] = torch.randn(24, tiny.WIDTH, generator=torch.Generator().manual_seed(0))
    assert measure_first_token_accuracy("activation", activation, knowledge) > 0.8


def test_first_tokens_are_recovered_from_gradient_when_all_tokens_are_candidates(knowledge):
    gradient = tiny.compute_traffic(tiny.build_model(), TOKEN_IDS, 2)["activation_grad"]
    settings = replace(DEFAULT_SETTINGS, gradient=replace(DEFAULT_SETTINGS.gradient, first_candidate_count=1000))
    assert measure_first_token_accuracy("activation_grad", gradient, knowledge, settings) > 0.8


def test_first_token_prior_counts_only_other_sequences(knowledge):
    token_ids = TOKEN_IDS.clone()
    token_ids[:, 0] = 7
    token_ids[0, 0] = 9
    prior = FirstTokenPrior(knowledge, LAYOUT, token_ids.flatten(), torch.ones(24), DEFAULT_SETTINGS.first_token)
    log_prior = prior.compute_log_prior(torch.arange(2))
    assert log_prior.argmax(1).tolist() == [7, 7]
    assert log_prior[0, 9] < log_prior[1, 9]


@torch.no_grad()
def test_bigram_table_equals_model_log_probabilities(knowledge):
    first_ids, next_ids = TOKEN_IDS[:, :1], TOKEN_IDS[:, 1:2]
    expected = tiny.build_model()(first_ids).logits[:, 0].log_softmax(-1).gather(1, next_ids)
    torch.testing.assert_close(score_next_tokens(knowledge, first_ids, next_ids[:, 0]), expected, atol=0.1, rtol=0)


def test_position_drift_excludes_sequences_with_same_first_token():
    residuals = torch.tensor([1.0, 1.0, 5.0]).view(3, 1, 1)
    drift = estimate_position_drift(residuals, torch.tensor([3, 3, 4]), smoothing=0.0)
    torch.testing.assert_close(drift.flatten(), torch.tensor([5.0, 5.0, 1.0]))


def test_bigram_counts_exclude_own_row_and_sequence_boundaries():
    token_ids = torch.tensor([[1, 2, 1], [1, 2, 1], [1, 3, 0]])
    bigrams = BigramCounts(RaggedLayout.from_tokens(token_ids), token_ids.flatten(), torch.ones(9), 4)
    rows, candidate_ids = torch.tensor([1, 7]), torch.tensor([[1, 2, 3], [1, 2, 3]])
    assert bigrams.count_pairs(rows, torch.tensor([[1], [1]]), candidate_ids).tolist() == [[0, 1, 1], [0, 2, 0]]
    assert bigrams.count_tokens(rows, candidate_ids).tolist() == [[5, 1, 1], [5, 2, 0]]
    assert bigrams.find_successors(rows).tolist() == [[2], [2]]


def test_peak_evidence_rejects_a_repeated_token_whose_error_differs_from_the_shared_shift():
    first_ids = torch.tensor([1, 2, 3, 4, 5, *[6] * 20])
    shared = -0.02 + 0.001 * torch.randn(len(first_ids), generator=torch.Generator().manual_seed(0))
    residuals = torch.stack([shared + 0.02 * (first_ids == 6), shared + 0.02 * (first_ids != 6)], 1)
    scores = score_peak_residuals(residuals, torch.zeros_like(first_ids), first_ids, DEFAULT_SETTINGS.first_token)
    assert scores.argmax(1).tolist() == (first_ids == 6).long().tolist()
    assert not score_peak_residuals(residuals[5:], first_ids[5:] * 0, first_ids[5:], DEFAULT_SETTINGS.first_token).any()
