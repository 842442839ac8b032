"""Estimating the sign of each sequence's loss weight from its gradient.

Preference training and policy gradients give some sequences a negative weight. A gradient row is the difference
of one label and a distribution over many tokens, so with the correct sign it is closer to a single token's key.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from splitaudit.attacks.linear import normalize_rows
from splitaudit.models.candidate_forward import RaggedLayout

SAMPLE_ROWS_PER_SEQUENCE = 32
ROWS_PER_BATCH = 128
# Traffic has negative weights if more than this fraction of its sequences have a z-score below NEGATIVE_SCORE.
NEGATIVE_FRACTION = 0.15
NEGATIVE_SCORE = -0.5
# In other traffic, a weight is negative only below this z-score, which no single row can reach.
OUTLIER_SCORE = -1.2

KeyTables = Iterable[tuple[Tensor, Tensor]]


def estimate_loss_signs(layout: RaggedLayout, label_gradient: Tensor, key_tables: KeyTables) -> Tensor:
    """Estimate the sign of each sequence's loss weight. It is positive where the gradient gives no evidence.

    Args:
        label_gradient: `[row_count, width]`, each gradient row at the index of its label, in the keys' space.
        key_tables: Pairs of a `[row_count]` mask and the `[vocabulary_size, width]` unit keys for those rows.

    Returns:
        `[row_count, 1]`: 1 or -1, the same for all rows of a sequence.
    """
    scores = _compute_sign_scores(layout, label_gradient, key_tables)
    has_negative_weights = (scores < NEGATIVE_SCORE).sum() > NEGATIVE_FRACTION * scores.count_nonzero()
    threshold = torch.where(has_negative_weights, 0.0, OUTLIER_SCORE)
    return torch.where(scores < threshold, -1.0, 1.0)[layout.sequence, None]


def _select_sample_rows(layout: RaggedLayout, label_gradient: Tensor) -> Tensor:
    """Mask the last nonzero rows of each sequence. Earlier rows may belong to a prompt that has no labels."""
    nonzero_mask = label_gradient.any(-1) & (layout.index_in_sequence > 0)
    counts = nonzero_mask.cumsum(0)
    last_rows = (layout.starts + layout.lengths - 1)[layout.sequence]
    return nonzero_mask & (counts[last_rows] - counts < SAMPLE_ROWS_PER_SEQUENCE)


def _compute_sign_scores(layout: RaggedLayout, label_gradient: Tensor, key_tables: KeyTables) -> Tensor:
    """Compute each sequence's z-score for a positive weight. It is 0 if no row matches a key beyond chance."""
    sample_mask = _select_sample_rows(layout, label_gradient)
    margins = label_gradient.new_zeros(len(label_gradient))
    for row_mask, keys in key_tables:
        chance_squared_cosine = 2 * math.log(len(keys)) / keys.shape[1]
        for rows in (row_mask & sample_mask).nonzero()[:, 0].split(ROWS_PER_BATCH):
            cosines = normalize_rows(label_gradient[rows]).to(keys.dtype) @ keys.T
            best_cosines = torch.stack([cosines.amax(1), -cosines.amin(1)]).float().relu()
            positive_fit, negative_fit = (best_cosines.square() / chance_squared_cosine).clamp_min(1)
            margins[rows] = positive_fit - negative_fit
    sums = margins.new_zeros(2, len(layout.lengths))
    sums.index_add_(1, layout.sequence, torch.stack([margins, margins.square()]))
    return sums[0] / (sums[1] + 1).sqrt()
