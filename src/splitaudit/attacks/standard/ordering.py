"""Restore the order of shuffled rows. A row correlates more with its predecessor than with any other."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from splitaudit.attacks.base import Knowledge
from splitaudit.attacks.linear import normalize_rows
from splitaudit.attacks.nearest import find_nearest_tokens
from splitaudit.attacks.standard.precompute import get_adjacency_model, get_first_token_index
from splitaudit.attacks.standard.token_index import compute_key_cosines
from splitaudit.models.candidate_forward import RaggedLayout


def find_row_order(layout: RaggedLayout, activation: Tensor, knowledge: Knowledge) -> Tensor:
    """Return `[row_count]`: for each position of the text, the index of its row in `activation`."""
    # A first row is the one that the table of first rows explains best, and often by far the largest.
    first_token_index, adjacency = get_first_token_index(knowledge), get_adjacency_model(knowledge)
    projections = first_token_index.project_rows(activation)
    first_row_scores = compute_key_cosines(
        first_token_index.keys, projections, find_nearest_tokens(projections, first_token_index.keys, 1)
    )[:, 0]
    first_row_scores += activation.double().norm(dim=-1).clamp_min(1e-300).log().float()
    rows = normalize_rows(activation)
    rows = rows - rows.median(0).values
    order = []
    correlations = adjacency["r"]
    odds = correlations / (1 - correlations.square())
    for sequence_rows in layout.rows.split(layout.lengths.tolist()):
        first_index = int(first_row_scores[sequence_rows].argmax())
        before, after = rows[sequence_rows] @ adjacency["before"], rows[sequence_rows] @ adjacency["after"]
        # The log-likelihood that the column's row follows, less the terms that every order has alike.
        successor_scores = (before * odds) @ after.T
        successor_scores[first_index] = (
            rows[sequence_rows] @ adjacency["second"] + after.square() @ (odds * correlations) / 2
        )
        successor_scores[:, first_index] = before.square() @ (odds * correlations) / 2
        order.append(sequence_rows[_find_best_cycle(successor_scores.double().cpu().numpy(), first_index)])
    return torch.cat(order)


def _find_best_cycle(scores: np.ndarray, start: int) -> list[int]:
    """Assign each row its best successor by `scores`, then merge the resulting cycles at the least loss."""
    np.fill_diagonal(scores, -1e9)
    successors = linear_sum_assignment(scores, maximize=True)[1]
    while True:
        cycle = [start]
        while successors[cycle[-1]] != start:
            cycle.append(int(successors[cycle[-1]]))
        if len(cycle) == len(scores):
            return cycle
        inside, outside = np.array(cycle), np.setdiff1d(np.arange(len(scores)), cycle)
        swap_gains = scores[:, successors] - scores[np.arange(len(scores)), successors]
        change = swap_gains[np.ix_(inside, outside)] + swap_gains[np.ix_(outside, inside)].T
        inside_index, outside_index = np.unravel_index(change.argmax(), change.shape)
        pair = [inside[inside_index], outside[outside_index]]
        successors[pair] = successors[pair[::-1]]
