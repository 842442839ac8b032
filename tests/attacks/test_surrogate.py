"""The attacker's variants of the client share its weight matrices, and never modify them."""

import pytest
import tiny
import torch

from splitaudit.attacks.base import Knowledge
from splitaudit.attacks.standard.precompute import get_context_index
from splitaudit.attacks.standard.public_statistics import list_tunable_weights
from splitaudit.attacks.standard.settings import DEFAULT_SETTINGS
from splitaudit.attacks.standard.state import ReconstructionState
from splitaudit.attacks.standard.surrogate import (
    add_low_rank_updates,
    copy_with_shared_matrices,
    list_update_factors,
    perturb_matrices,
)
from splitaudit.attacks.standard.tuning import fine_tune_surrogate
from splitaudit.models.candidate_forward import CandidateForward, RaggedLayout
from splitaudit.models.lazy_model import LazyModel

CUT = 2
TOKEN_IDS = tiny.draw_token_ids(16, 8, seed=5)
LAYOUT = RaggedLayout.from_tokens(TOKEN_IDS)


def build_scorer(family):
    return CandidateForward(tiny.build_model(family).requires_grad_(False), CUT)


def compute_activation(scorer):
    return scorer.forward(LAYOUT, TOKEN_IDS.flatten())


def list_matrices(scorer):
    return [weights for weights in list_tunable_weights(scorer) if weights.ndim > 1]


def get_matrix_addresses(scorer):
    return {weights.data_ptr() for weights in scorer.prefix.parameters() if weights.ndim > 1}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_new_low_rank_updates_leave_activation_unchanged(family):
    scorer = build_scorer(family)
    surrogate = copy_with_shared_matrices(scorer)
    add_low_rank_updates(surrogate, 4, input_ids=TOKEN_IDS)
    assert list_update_factors(surrogate)
    assert not list_update_factors(scorer)
    torch.testing.assert_close(compute_activation(surrogate), compute_activation(scorer))


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3_moe", "opt", "bloom"])
@torch.no_grad()
def test_fine_tuning_reduces_error_without_copying_or_modifying_matrices(family):
    model = tiny.build_model(family).requires_grad_(False)
    knowledge = Knowledge(LazyModel(model, []), tiny.build_tokenizer(), range(CUT, tiny.DEPTH), public_text=TOKEN_IDS)
    scorer, victim = knowledge.scorer, build_scorer(family)
    for weights in list_matrices(victim):
        weights += 0.2 * weights.std() * torch.randn_like(weights)
    public_activation, victim_activation = compute_activation(scorer), compute_activation(victim)
    state = ReconstructionState(LAYOUT, victim_activation, scorer, get_context_index(knowledge), DEFAULT_SETTINGS)
    state.token_ids.copy_(TOKEN_IDS.flatten())
    state.update_all_rows()

    def compute_loss(rows, activations):
        return (activations - victim_activation[rows]).square().sum(-1)

    surrogate = fine_tune_surrogate(state, torch.ones(TOKEN_IDS.numel()), compute_loss, attempt=0)
    initial_loss = compute_loss(LAYOUT.rows, public_activation).sum()
    assert compute_loss(LAYOUT.rows, compute_activation(surrogate)).sum() < 0.9 * initial_loss
    factor_addresses = {factor.data_ptr() for factor in list_update_factors(surrogate)}
    assert get_matrix_addresses(surrogate) == get_matrix_addresses(scorer) | factor_addresses
    assert torch.equal(compute_activation(scorer), public_activation)


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3_moe"])
def test_perturbation_is_constant_within_context_and_removed_on_exit(family):
    scorer = build_scorer(family)
    public_activation, public_addresses = compute_activation(scorer), get_matrix_addresses(scorer)
    with perturb_matrices(scorer, list_matrices(scorer), 0.05):
        perturbed_activation = compute_activation(scorer)
        assert torch.equal(compute_activation(scorer), perturbed_activation)
        assert get_matrix_addresses(scorer) == public_addresses
    assert not torch.allclose(perturbed_activation, public_activation)
    assert torch.equal(compute_activation(scorer), public_activation)
