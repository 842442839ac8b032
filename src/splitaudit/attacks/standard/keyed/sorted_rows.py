"""Invariants of a permutation of each row's entries."""

from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from splitaudit.attacks.cache import Tensors
from splitaudit.attacks.linear import compute_second_moment, compute_whitening_matrix, convert_to_float64
from splitaudit.attacks.standard.key_table import get_key_table
from splitaudit.attacks.standard.keyed.base import Hypotheses, Invariant, SearchLimits
from splitaudit.attacks.standard.precompute import fit_on_public_rows, get_first_rows
from splitaudit.attacks.standard.token_index import ROWS_PER_BATCH

FIT_SAMPLE_SIZE = 64
# Sorted entries are averaged in bins that narrow toward the extremes. Keys predict only coarse bins.
KEY_BIN_COUNT = 28
MATCH_BIN_COUNT = 96
# Below 1, as the residuals of the keys have heavier tails than a Gaussian.
KEY_WEIGHT = 0.7
# The residuals of so many preceding rows estimate how this text's rows differ from their keys.
OFFSET_WINDOW = 8
# The noise that a match allows for: relative to a row's median magnitude, and relative to each entry.
ROW_NOISE = 0.02
ENTRY_NOISE = 0.008


class SortedRows(Invariant):
    description = "the sorted values of each row"
    limits = SearchLimits(max_candidates=2**20, fallback_candidates=16, trial_candidates=2048, max_exact_error=1000.0)
    min_fit_scale = 0.5
    ignores_signs = False

    def measure_fit(self) -> float:
        features = self._project_key_features(self.frames.sample_later_rows(FIT_SAMPLE_SIZE))
        return -float(torch.cdist(features, self._fitted["keys"]).amin(1).quantile(0.75).log())

    def rank_tokens(self, hypotheses: Hypotheses) -> Tensor:
        if hypotheses.targets.shape[1] > 1:
            return self._set_scores[hypotheses.sequences]
        observed = self._key_features[hypotheses.sequences, max(1, hypotheses.length - OFFSET_WINDOW) :]
        previous_ids = hypotheses.token_ids[:, 1:][:, -OFFSET_WINDOW:]
        count = previous_ids.shape[1]
        offset = (observed[:, :count] - self._fitted["keys"][previous_ids]).sum(1) / (count + OFFSET_WINDOW / 3)
        return self._score_keys(observed[:, count] - offset)

    def compute_first_errors(self, row_count: int, tokens: slice) -> Tensor:
        observed = self._first_features[:, :row_count]
        distances = torch.cdist(observed.flatten(0, 1), self._fitted["first keys"][tokens])
        return distances.unflatten(0, observed.shape[:2]).mT.square() + 1

    def compute_errors(self, hypotheses: Hypotheses, activations: Tensor) -> Tensor:
        observed = self._match_features[hypotheses.sequences[:, None], hypotheses.targets]
        return torch.cdist(self._project_match_features(activations, "later", self._fitted), observed).square() + 1

    def get_inverse_temperature(self, length: int) -> float:
        return 6.0

    @cached_property
    def _key_features(self) -> Tensor:
        return self._project_key_features(self.frames.rows)

    @cached_property
    def _match_features(self) -> Tensor:
        return self._project_match_features(self.frames.rows, "later", self._fitted)

    @cached_property
    def _first_features(self) -> Tensor:
        return self._project_match_features(self.frames.rows, "first", self._fitted)

    @cached_property
    def _set_scores(self) -> Tensor:
        """`[sequence_count, vocabulary_size]`: the log-likelihood that a token's row is any of the sequence's rows."""
        log_prior, scores = self._fitted["log_prior"], []
        for frame, mask in zip(self._key_features, self.frames.visible_mask, strict=True):
            posteriors = ((self._score_keys(rows) + log_prior).softmax(1).sum(0) for rows in frame[mask].split(256))
            scores.append(sum(posteriors, 1e-3 * log_prior.exp()).log() - log_prior)
        return torch.stack(scores)

    def _score_keys(self, features: Tensor) -> Tensor:
        return -KEY_WEIGHT / 2 * torch.cdist(features, self._fitted["keys"]).square()

    def _project_key_features(self, rows: Tensor) -> Tensor:
        return (self._compute_key_features(rows) - self._fitted["mean"]) @ self._fitted["whitening"]

    def _project_match_features(self, rows: Tensor, kind: str, fitted: Tensors) -> Tensor:
        features = self._pool_sorted_rows(rows, MATCH_BIN_COUNT)
        return (features - fitted[f"{kind} mean"]) @ fitted[f"{kind} whitening"]

    def _compute_key_features(self, rows: Tensor) -> Tensor:
        features = self._pool_sorted_rows(rows, KEY_BIN_COUNT)
        if self.ignores_signs:
            return features
        return torch.cat([features, rows.float().norm(dim=-1, keepdim=True).clamp_min(1e-30).log()], -1)

    def _pool_sorted_rows(self, rows: Tensor, bin_count: int) -> Tensor:
        """Map `[..., hidden_size]` to `[..., feature_count]`, whatever the scale of each row."""
        rows = rows.float()
        rows = rows / rows.abs().mean(-1, keepdim=True).clamp_min(1e-30)
        pooling = _build_pooling_matrix(rows.shape[-1], bin_count).to(rows.device)
        return (sort_entries(rows.abs() if self.ignores_signs else rows) @ pooling).asinh()

    @cached_property
    def _fitted(self) -> Tensors:
        return fit_on_public_rows(self.knowledge, f"index of {self.description}", self._fit_tensors)

    def _fit_tensors(self, rows: Tensor, token_ids: Tensor) -> Tensors:
        """Regress the features of public rows on those of their tokens' keys, and measure the effect of rounding."""
        table = get_key_table(self.knowledge)
        predictors = torch.cat(
            [
                torch.cat([self._compute_key_features(batch).mean(0), self._compute_key_features(batch.mean(0))], 1)
                for batch in table.split(ROWS_PER_BATCH, 1)
            ]
        )
        predictors -= predictors[token_ids].mean(0)
        features = self._compute_key_features(rows)
        inputs, targets = convert_to_float64(predictors[token_ids]), convert_to_float64(features - features.mean(0))
        gram = inputs.T @ inputs
        gram.diagonal().add_(1e-2)
        coefficients = torch.linalg.solve(gram, inputs.T @ targets)
        whitening = compute_whitening_matrix(compute_second_moment(targets - inputs @ coefficients))
        counts = token_ids.bincount(minlength=len(predictors)) + len(token_ids) / len(predictors) / 4
        fitted = {
            "mean": features.mean(0),
            "whitening": whitening.to(rows),
            "keys": predictors @ (coefficients @ whitening).to(rows),
            "log_prior": (counts / counts.sum()).log(),
        }
        first_table = get_first_rows(self.knowledge)
        first_rows = first_table[torch.randint(len(first_table), (ROWS_PER_BATCH,))].float()
        for kind, clean in (("first", first_rows), ("later", rows)):
            features = self._pool_sorted_rows(clean, MATCH_BIN_COUNT)
            changes = self._pool_sorted_rows(add_rounding_noise(clean), MATCH_BIN_COUNT) - features
            fitted[f"{kind} mean"] = features.mean(0)
            fitted[f"{kind} whitening"] = compute_whitening_matrix(compute_second_moment(changes))
        batches = first_table.split(ROWS_PER_BATCH)
        fitted["first keys"] = torch.cat([self._project_match_features(batch, "first", fitted) for batch in batches])
        return fitted


class SortedMagnitudes(SortedRows):
    description = "the sorted absolute values of each row"
    ignores_signs = True


def add_rounding_noise(rows: Tensor) -> Tensor:
    """Perturb `[..., hidden_size]` rows about as much as bfloat16 arithmetic and a bfloat16 wire do."""
    deviations = ROW_NOISE * rows.abs().median(-1, keepdim=True).values + ENTRY_NOISE * rows.abs()
    return rows + deviations * torch.randn_like(rows)


def sort_entries(rows: Tensor) -> Tensor:
    """Sort `[..., width]` along the last dimension. On a CPU, NumPy's sort is vectorized and torch's is not."""
    return torch.from_numpy(np.sort(rows.numpy())) if rows.device.type == "cpu" else rows.sort().values


@cache
def _build_pooling_matrix(width: int, bin_count: int) -> Tensor:
    """Return the `[width, feature_count]` averages over up to `bin_count` bins in each half of a sorted row."""
    edges = np.geomspace(1, width // 2 + 1, bin_count).round().astype(int) - 1
    bin_indices = torch.from_numpy(np.unique([*edges, *(width - edges)]).searchsorted(np.arange(width), "right") - 1)
    membership = torch.nn.functional.one_hot(bin_indices).float()
    return membership / membership.sum(0)
