"""Invert mixup. What was mixed in is an earlier row, which the attacker has already recovered."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from splitaudit.attacks.standard.settings import AdaptationSettings
from splitaudit.models.candidate_forward import RaggedLayout

ROWS_PER_BATCH = 1024


def unmix_rows(
    layout: RaggedLayout,
    mixed: Tensor,
    predicted: Tensor,
    whitening: Tensor,
    pool_size: int,
    settings: AdaptationSettings,
) -> Tensor:
    """Subtract from each row of `mixed` the earlier row that matches its residual.

    Args:
        mixed: `[row_count, hidden_size]`, like `predicted` and the result.
        predicted: The rows that the text gives, as far as it is recovered.
        pool_size: The number of earlier rows that the defense draws from.
    """
    mixed, predicted = mixed.float() / mixed.abs().max().clamp_min(1e-37), predicted.float()
    whitened = predicted @ whitening
    directions = normalize(whitened)
    observed = mixed @ whitening
    residuals = observed - directions * (observed * directions).sum(-1, keepdim=True)
    unmixed = mixed.clone()
    for rows in layout.rows.split(ROWS_PER_BATCH):
        earlier_rows = layout.rows[max(0, int(rows[0]) - pool_size - settings.mixup_slack_rows) : int(rows[-1]) + 1]
        overlap, projections = (
            directions[rows] @ directions[earlier_rows].T,
            residuals[rows] @ directions[earlier_rows].T,
        )
        squared_sines = (1 - overlap.square()).clamp_min(0.05)
        match = (projections / squared_sines.sqrt()).masked_fill(
            layout.sequence[earlier_rows] >= layout.sequence[rows, None], 0
        )
        best, partner = match.max(1)
        has_partner = best * directions.shape[1] ** 0.5 > min(
            settings.min_mixup_match, directions.shape[1] ** 0.5 / 2
        ) * residuals[rows].norm(dim=-1)
        coefficients = (projections / squared_sines).gather(1, partner[:, None])[:, 0] / whitened[
            earlier_rows[partner]
        ].norm(dim=-1)
        unmixed[rows] -= torch.where(has_partner, coefficients, 0)[:, None] * predicted[earlier_rows[partner]]
    return unmixed
