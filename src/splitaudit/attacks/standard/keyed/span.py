"""The invariant of mixing a sequence's rows by an invertible matrix."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize

from splitaudit.attacks.standard.keyed.base import Hypotheses, Invariant, SearchLimits
from splitaudit.attacks.standard.keyed.rows import get_table_index
from splitaudit.attacks.standard.likelihood import MIN_ERROR
from splitaudit.attacks.standard.precompute import get_first_token_index
from splitaudit.attacks.standard.token_index import MatchScore

# Nats for each unit of a key's cosine with the span, after the part that chance explains is removed.
KEY_WEIGHT = 40.0
# A span that has more than this fraction of the dimensions says too little.
MAX_RANK_FRACTION = 0.9
FIT_KEYS_PER_ROW = 32


class RowSpan(Invariant):
    """Its memory is an orthonormal basis of the prefix's rows, in the coordinates of the span."""

    description = "the space that the rows of each sequence span"
    limits = SearchLimits(
        max_candidates=512,
        fallback_candidates=64,
        candidates_per_later_row=256,
        max_exact_error=0.02,
        repair_candidates=2**13,
        outlier_log_odds=32.0,
    )
    is_rowwise = False

    def measure_fit(self) -> float:
        """The margin of the keys that are nearest the span, over those that cannot be among its tokens."""
        margins = []
        for index in self._is_informative.nonzero()[:, 0].tolist():
            scores, length = self._key_scores[index], int(self.frames.lengths[index])
            best_scores = scores.topk(min(len(scores) // 2, FIT_KEYS_PER_ROW * length)).values
            margins.append(float(best_scores[: length // 4 + 1].mean() - best_scores[-1]))
        return sum(margins) / max(1, len(margins))

    def rank_tokens(self, hypotheses: Hypotheses) -> Tensor:
        return KEY_WEIGHT * self._key_scores[hypotheses.sequences]

    def compute_first_errors(self, row_count: int, tokens: slice) -> Tensor:
        keys = normalize(get_first_token_index(self.knowledge).keys[tokens].float())
        inside = (self._first_bases.mT @ keys.T).square().sum(1)
        return (1 - inside[..., None]).clamp_min(0) + MIN_ERROR

    def compute_errors(self, hypotheses: Hypotheses, activations: Tensor) -> Tensor:
        """Return the fraction outside the span, of the part of a candidate that the prefix's rows do not explain.

        Without that projection, a repeat of an earlier row would fit.
        """
        projections = self._index.project_rows(activations)
        coordinates = projections @ self._bases[hypotheses.sequences]
        inside = coordinates.square().sum(-1, keepdim=True)
        explained = (coordinates @ hypotheses.memory.mT).square().sum(-1, keepdim=True)
        errors = ((1 - inside).clamp_min(0) + MIN_ERROR) / ((1 - explained).clamp_min(0) + MIN_ERROR)
        return errors.where(self._is_informative[hypotheses.sequences, None, None], 1)

    def get_inverse_temperature(self, length: int) -> float:
        return 10.0 if length else 40.0

    def extend_memory(self, hypotheses: Hypotheses, activations: Tensor) -> Tensor:
        projections = self._index.project_rows(activations)
        coordinates = projections[:, None] @ self._bases[hypotheses.sequences]
        if hypotheses.length == 1:
            return normalize(coordinates, dim=-1)
        basis = hypotheses.memory
        # Gram-Schmidt loses orthogonality unless it is applied twice.
        for _ in range(2):
            coordinates = normalize(coordinates - coordinates @ basis.mT @ basis, dim=-1)
        return torch.cat([basis, coordinates], 1)

    @cached_property
    def _index(self) -> MatchScore:
        return get_table_index(self.knowledge, ignores_signs=False)

    @cached_property
    def _is_informative(self) -> Tensor:
        return self.frames.lengths < MAX_RANK_FRACTION * self.frames.rows.shape[2]

    @cached_property
    def _bases(self) -> Tensor:
        return self._compute_bases(self._index)

    @cached_property
    def _first_bases(self) -> Tensor:
        return self._compute_bases(get_first_token_index(self.knowledge))

    @cached_property
    def _key_scores(self) -> Tensor:
        """`[sequence_count, vocabulary_size]`: each key's cosine with the span, less what chance explains."""
        keys = self._index.keys
        fractions = torch.stack([(keys @ basis.to(keys.dtype)).float().square().sum(1) for basis in self._bases])
        chance = fractions.mean(1, keepdim=True)
        return ((fractions - chance).clamp_min(0) / (1 - chance).clamp_min(0.05) + 0.03).sqrt()

    def _compute_bases(self, index: MatchScore) -> Tensor:
        """Return `[sequence_count, feature_count, rank]` orthonormal bases, with zero columns as padding."""
        bases = torch.linalg.qr(index.project_rows(self.frames.rows).mT).Q
        return bases * self.frames.visible_mask[:, None, : bases.shape[2]]
