"""Candidate activations equal those of an ordinary forward pass."""

import pytest
import tiny
import torch

from splitaudit.models import candidate_forward
from splitaudit.models.candidate_forward import CandidateForward, RaggedLayout
from splitaudit.models.parts import find_blocks


@torch.no_grad()
def compute_last_activation(model, token_ids, cut):
    activations = []
    with find_blocks(model)[cut].register_forward_pre_hook(lambda _, args: activations.append(args[0])):
        model(token_ids[None])
    return activations[0][0, -1]


def assert_matches_stock_model(model, forward, cut):
    lengths = torch.tensor([16, 1, 7, 16])
    layout = RaggedLayout(lengths, torch.cat([torch.arange(length) for length in lengths]))
    token_ids = tiny.draw_token_ids(40)
    row_indices = torch.cat([tiny.draw_token_ids(24, seed=1) % 40, torch.tensor([0, 15, 16, 39])])
    candidate_ids = tiny.draw_token_ids(28, seed=2)
    candidate_ids[::4] = token_ids[row_indices[::4]]

    activations = forward.compute_candidate_activations(layout, token_ids, row_indices, candidate_ids)

    for row_index, candidate_id, actual in zip(row_indices, candidate_ids, activations, strict=True):
        prefix = token_ids[row_index - layout.index_in_sequence[row_index] : row_index]
        expected = compute_last_activation(model, torch.cat([prefix, candidate_id[None]]), cut)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("cut", [0, 1, 3])
def test_candidate_activations_match_stock_model(family, cut):
    model = tiny.build_model(family)
    forward = CandidateForward(model, cut)
    assert_matches_stock_model(model, forward, cut)
    if cut:
        assert forward.uses_trees == (family not in ("bloom", "gpt_neo"))


def test_candidate_activations_match_across_several_trees_and_batches(monkeypatch):
    monkeypatch.setattr(candidate_forward, "MAX_BRANCHES", 3)
    monkeypatch.setattr(candidate_forward, "ROWS_PER_BATCH", 24)
    model = tiny.build_model("mistral")
    forward = CandidateForward(model, 2)
    assert_matches_stock_model(model, forward, 2)
    assert forward.uses_trees


@pytest.mark.parametrize("family", ["gpt2", "mistral", "gemma2"])
def test_cached_trunks_follow_changed_tokens_and_are_not_run_again(family, monkeypatch):
    monkeypatch.setattr(candidate_forward, "ROWS_PER_BATCH", 24)
    forward, generator = CandidateForward(tiny.build_model(family), 2), torch.Generator().manual_seed(0)
    layout = RaggedLayout(torch.tensor([20, 1, 7, 12]), torch.cat([torch.arange(length) for length in (20, 1, 7, 12)]))
    token_ids, trunks = tiny.draw_token_ids(40), forward.create_trunk_cache(layout)
    for _ in range(12):
        rows, edited_rows = torch.randint(40, (2, 6), generator=generator)
        new_ids = torch.randint(tiny.VOCABULARY, (6,), generator=generator)
        queries = layout, token_ids, rows, torch.cat([token_ids[rows[:3]], new_ids[3:]])
        expected = forward.compute_candidate_activations(*queries)
        torch.testing.assert_close(forward.compute_candidate_activations(*queries, trunks), expected)
        token_ids[edited_rows[0]] = new_ids[0]
    forward.compute_candidate_activations(layout, token_ids, layout.rows, token_ids, trunks)
    shapes = []
    forward.prefix.register_forward_hook(lambda _, inputs, output: shapes.append(output.shape[:2]))
    forward.compute_candidate_activations(layout, token_ids, layout.rows[19:20], new_ids[:1], trunks)
    assert shapes == [(1, 1)]
