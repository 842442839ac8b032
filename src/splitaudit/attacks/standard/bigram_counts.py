"""The token pairs of a recovered text. A fine-tuned model expects them far more than the public model does."""

import torch
from torch import Tensor

from splitaudit.models.candidate_forward import RaggedLayout


class BigramCounts:
    """Weighted counts of a guess's tokens and adjacent pairs. No row counts as evidence for itself.

    Args:
        token_ids: `[row_count]`.
        weights: `[row_count]`, how much each token counts.
    """

    def __init__(self, layout: RaggedLayout, token_ids: Tensor, weights: Tensor, vocabulary_size: int) -> None:
        self._token_ids, self._vocabulary_size = token_ids.clone(), vocabulary_size
        self._weights = weights.clone()
        self._unigram_counts = token_ids.bincount(weights, vocabulary_size).float()
        # Each pair is stored at the row of its second token.
        self._pair_weights = weights * weights.roll(1) * (layout.index_in_sequence > 0)
        self._row_pairs = token_ids.roll(1) * vocabulary_size + token_ids
        self._pairs, inverse_indices = self._row_pairs.unique(return_inverse=True)
        self._pair_counts = inverse_indices.bincount(self._pair_weights).float()

    def count_tokens(self, rows: Tensor, candidate_ids: Tensor) -> Tensor:
        """Count `[len(rows), candidate_count]` tokens in the other rows."""
        own_counts = (candidate_ids == self._token_ids[rows, None]) * self._weights[rows, None]
        return (self._unigram_counts[candidate_ids] - own_counts).relu()

    def count_pairs(self, rows: Tensor, first_ids: Tensor, second_ids: Tensor) -> Tensor:
        """Count pairs that broadcast to `[len(rows), candidate_count]`, without the pair that ends at each row."""
        pairs = first_ids * self._vocabulary_size + second_ids
        indices = torch.searchsorted(self._pairs, pairs).clamp_max(len(self._pairs) - 1)
        own_counts = (pairs == self._row_pairs[rows, None]) * self._pair_weights[rows, None]
        return (self._pair_counts[indices] * (self._pairs[indices] == pairs) - own_counts).relu()

    def find_successors(self, rows: Tensor) -> Tensor:
        """Return `[len(rows), 1]`: the token that most often follows the token before each row."""
        previous_ids = self._token_ids[rows - 1]
        first_ids = self._pairs // self._vocabulary_size
        order = self._pair_counts.argsort(descending=True, stable=True)
        order = order[first_ids[order].argsort(stable=True)]
        return self._pairs[order[torch.searchsorted(first_ids, previous_ids)], None] % self._vocabulary_size
