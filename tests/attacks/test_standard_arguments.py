"""`standard` takes its settings and its match score as arguments."""

from dataclasses import replace
from functools import partial

import pytest
import tiny
import torch
from torch.nn.functional import normalize

from splitaudit.attacks.base import Traffic
from splitaudit.attacks.recovery import load_attacker
from splitaudit.attacks.standard import run_standard_attack
from splitaudit.attacks.standard.precompute import get_context_index
from splitaudit.attacks.standard.settings import DEFAULT_SETTINGS
from splitaudit.models.candidate_forward import RaggedLayout

TOKEN_IDS = tiny.draw_token_ids(8, 12, seed=5)
LAYOUT = RaggedLayout.from_tokens(TOKEN_IDS)


class MagnitudeScore:
    """Compares absolute values, which do not change when signs are flipped."""

    def __init__(self, knowledge):
        token_ids = torch.arange(tiny.VOCABULARY)
        sequences = torch.cat([tiny.draw_token_ids(16 * tiny.VOCABULARY, 3), token_ids.repeat(16)[:, None]], 1)
        rows = knowledge.scorer.forward(RaggedLayout.from_tokens(sequences), sequences.flatten())[3::4]
        self.keys = normalize(self.project_rows(rows).unflatten(0, (16, -1)).mean(0))

    def project_rows(self, rows):
        magnitudes = rows.float().abs()
        return normalize(magnitudes - magnitudes.mean(-1, keepdim=True), dim=-1)


@pytest.fixture(scope="module")
def knowledge(tmp_path_factory):
    return load_attacker(tiny.save_model(tmp_path_factory.mktemp("llama"), "llama"), tiny.build_tokenizer(), "1", "cpu")


@pytest.fixture(scope="module")
def activation():
    return tiny.compute_traffic(tiny.build_model("llama"), TOKEN_IDS, 1)["activation"].flatten(0, 1)


@torch.no_grad()
def test_invariant_match_score_reads_rows_with_flipped_signs(knowledge, activation):
    signs = torch.randn(tiny.WIDTH, generator=torch.Generator().manual_seed(0)).sign()
    is_first = LAYOUT.index_in_sequence[:, None] == 0
    traffic = Traffic(LAYOUT, {"activation": activation.where(is_first, activation * signs)})
    direction_guess = run_standard_attack(traffic, knowledge, get_match_score=partial(get_context_index))
    invariant_guess = run_standard_attack(traffic, knowledge, get_match_score=MagnitudeScore)
    assert (direction_guess.tokens == TOKEN_IDS.flatten()).float().mean() < 0.3
    assert (invariant_guess.tokens == TOKEN_IDS.flatten()).float().mean() > 0.8


@torch.no_grad()
def test_exhausted_search_budget_reports_no_convergence(knowledge, activation):
    traffic = Traffic(LAYOUT, {"activation": activation})
    search_settings = replace(DEFAULT_SETTINGS.search, budget_per_row=0, base_budget=-1)
    assert run_standard_attack(traffic, knowledge).converged
    # With another match score, no search from left to right follows.
    settings = replace(DEFAULT_SETTINGS, search=search_settings)
    assert not run_standard_attack(traffic, knowledge, settings, partial(get_context_index)).converged
