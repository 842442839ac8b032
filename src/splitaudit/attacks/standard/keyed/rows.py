"""Invariants that keep every entry in its column: a row's direction, and the magnitudes of its entries."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize

from splitaudit.attacks.base import Knowledge
from splitaudit.attacks.cache import Tensors
from splitaudit.attacks.linear import compute_second_moment, compute_whitening_matrix, normalize_rows
from splitaudit.attacks.nearest import find_nearest_tokens
from splitaudit.attacks.standard.key_table import get_key_table
from splitaudit.attacks.standard.keyed.base import Hypotheses, Invariant, SearchLimits
from splitaudit.attacks.standard.likelihood import compute_angular_error
from splitaudit.attacks.standard.precompute import (
    fit_on_public_rows,
    get_context_index,
    get_first_rows,
    get_first_token_index,
)
from splitaudit.attacks.standard.token_index import ROWS_PER_BATCH, MatchScore, WhitenedTokenIndex, compute_key_cosines

FIT_SAMPLE_SIZE = 64
FIT_RUNNER_UP_RANK = 64
# Nats for each unit of cosine between a row and a token's key.
KEY_WEIGHT = 45.0
# The noise that the comparison of first rows allows for, relative to their mean variance.
FIRST_ROW_REGULARIZATION = 1.0


class RowDirections(Invariant):
    description = "the direction of each row"
    limits = SearchLimits(max_candidates=1024, fallback_candidates=64, repair_candidates=2**13)

    @cached_property
    def _index(self) -> MatchScore:
        return get_context_index(self.knowledge)

    @cached_property
    def _observed(self) -> Tensor:
        return self._index.project_rows(self.frames.rows)

    @cached_property
    def _best_key_cosines(self) -> Tensor:
        """`[sequence_count, vocabulary_size]`: each key's cosine with the nearest row."""
        keys = self._index.keys
        return torch.stack(
            [
                torch.stack([(rows @ keys.T).amax(0) for rows in frame.split(256)]).amax(0)
                for frame in self._observed.to(keys.dtype)
            ]
        ).float()

    def measure_fit(self) -> float:
        """The lower quartile of the margin of a row's nearest key. What all rows share is removed first."""
        projections, keys = self._index.project_rows(self.frames.sample_later_rows(FIT_SAMPLE_SIZE)), self._index.keys
        projections = normalize(projections - projections.mean(0))
        cosines = compute_key_cosines(keys, projections, find_nearest_tokens(projections, keys, FIT_RUNNER_UP_RANK))
        return float((cosines[:, 0] - cosines[:, -1]).quantile(0.25))

    def rank_tokens(self, hypotheses: Hypotheses) -> Tensor:
        if hypotheses.targets.shape[1] > 1:
            return KEY_WEIGHT / 3 * self._best_key_cosines[hypotheses.sequences]
        sequences, inverse_indices = hypotheses.sequences.unique(return_inverse=True)
        keys = self._index.keys
        cosines = self._observed[sequences, hypotheses.length].to(keys.dtype) @ keys.T
        return KEY_WEIGHT * cosines.float()[inverse_indices]

    def compute_first_errors(self, row_count: int, tokens: slice) -> Tensor:
        observed = self._first_observed[:, :row_count]
        return compute_angular_error(observed @ self._first_index.keys[tokens].float().T).mT

    def compute_errors(self, hypotheses: Hypotheses, activations: Tensor) -> Tensor:
        observed = self._observed[hypotheses.sequences[:, None], hypotheses.targets]
        return compute_angular_error(self._index.project_rows(activations) @ observed.mT)

    def get_inverse_temperature(self, length: int) -> float:
        return 10.0

    @cached_property
    def _first_index(self) -> MatchScore:
        return get_first_token_index(self.knowledge)

    @cached_property
    def _first_observed(self) -> Tensor:
        return self._first_index.project_rows(self.frames.rows)


class RowMagnitudes(RowDirections):
    description = "the absolute values in each row"
    # Its keys are weak in some models, but after fine-tuning they are the only sign of this invariant.
    min_fit_scale = 0.04

    @cached_property
    def _index(self) -> MatchScore:
        return get_table_index(self.knowledge, ignores_signs=True)

    @cached_property
    def _first_index(self) -> MatchScore:
        def fit_index(*_: Tensor) -> Tensors:
            table = get_first_rows(self.knowledge)
            features = compute_root_magnitudes(table[:: len(table) // ROWS_PER_BATCH + 1])
            covariance = compute_second_moment(features - features.mean(0))
            covariance.diagonal().add_(FIRST_ROW_REGULARIZATION * covariance.diagonal().mean())
            index = MagnitudeIndex(features.mean(0), compute_whitening_matrix(covariance), table)
            keys = torch.cat([index.project_rows(batch).to(table.dtype) for batch in table.split(ROWS_PER_BATCH)])
            return vars(index) | {"keys": keys}

        return MagnitudeIndex(**fit_on_public_rows(self.knowledge, "magnitudes of first rows", fit_index))


@dataclass(frozen=True)
class MagnitudeIndex:
    """A `MatchScore` of the square roots of a row's absolute values."""

    mean: Tensor
    whitening: Tensor
    keys: Tensor

    def project_rows(self, rows: Tensor) -> Tensor:
        return normalize((compute_root_magnitudes(rows) - self.mean) @ self.whitening, dim=-1)


def get_table_index(knowledge: Knowledge, ignores_signs: bool) -> MatchScore:
    """Return an index whose keys are those of the key table. With signs, its projection is linear up to a scale."""
    encode = compute_root_magnitudes if ignores_signs else normalize_rows

    def fit_index(rows: Tensor, token_ids: Tensor) -> Tensors:
        table, features = get_key_table(knowledge), encode(rows)
        residuals = features - encode(table[:, token_ids]).mean(0)
        covariance, mean = compute_second_moment(residuals - residuals.mean(0)), features.mean(0)
        if not ignores_signs:
            sink = normalize_rows(get_first_rows(knowledge)[token_ids]).mean(0)
            covariance += 10 * torch.outer(mean, mean) + 100 * torch.outer(sink, sink)
        whitening = compute_whitening_matrix(covariance)
        keys = [
            normalize((encode(batch).mean(0) + residuals.mean(0) - mean) @ whitening).to(table.dtype)
            for batch in table.split(ROWS_PER_BATCH, 1)
        ]
        return {"whitening": whitening, "keys": torch.cat(keys)} | ({"mean": mean} if ignores_signs else {})

    fitted = fit_on_public_rows(knowledge, "magnitudes" if ignores_signs else "directions", fit_index)
    return MagnitudeIndex(**fitted) if ignores_signs else WhitenedTokenIndex(**fitted)


def compute_root_magnitudes(rows: Tensor) -> Tensor:
    """Return the square roots of the absolute values of `[..., hidden_size]` rows, after scaling each to norm 1."""
    return normalize_rows(rows).abs().sqrt()
