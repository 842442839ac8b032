"""Invariants of a rotation: the angles between a sequence's rows, and their norms."""

import math
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from splitaudit.attacks.base import Knowledge
from splitaudit.attacks.cache import Tensors, load_or_compute
from splitaudit.attacks.linear import compute_second_moment, normalize_rows
from splitaudit.attacks.standard.key_table import get_key_table
from splitaudit.attacks.standard.keyed.base import Hypotheses, Invariant, SearchLimits
from splitaudit.attacks.standard.keyed.precision import has_float32_alternative, load_float32_scorer
from splitaudit.attacks.standard.precompute import fit_on_public_rows, get_first_rows
from splitaudit.attacks.standard.token_index import ROWS_PER_BATCH
from splitaudit.models.candidate_forward import RaggedLayout

# A row is compared with this many preceding rows.
WINDOW = 24
FIT_LENGTH = 32
KEY_WEIGHT = 0.5
# The errors of a true token have Student-t distributions. These are the squared relative error of a first row's norm on
# a bfloat16 wire, and the squared error of a later row's feature relative to its variance around the key.
FIRST_NOISE_VARIANCE = 2e-8
LATER_NOISE_VARIANCE = 6e-4
# The latter for each row in the window, if both the client and the candidates are computed in float32.
FLOAT32_NOISE_VARIANCE = 1.5e-6
FIRST_DEGREES_OF_FREEDOM = 1.5
LATER_DEGREES_OF_FREEDOM = 4.0
# The norms count as unchanged if the quartiles of their logarithms are this close to those of public rows.
MAX_LOG_NORM_DIFFERENCE = 0.3


class RowProducts(Invariant):
    """Its memory is the directions of the prefix's last rows."""

    description = "the norms of the rows and the angles between them"
    limits = SearchLimits(2**17, 16, beam_width=128, opening_length=4, opening_candidates=(2**10, 2**13, 2**17))
    min_fit_scale = 0.2
    uses_norms = True

    def measure_fit(self) -> float:
        """The mean squared cosine between the rows of a sequence, as a multiple of that of random directions."""
        if self.uses_norms:
            quartiles = _compute_log_norms(self.frames.sample_later_rows(FIT_LENGTH**2)).quantile(self._quartiles)
            if (quartiles - self._fitted["log norm quartiles"]).abs().max() > MAX_LOG_NORM_DIFFERENCE:
                return 0.0
        directions, mask = self._directions[:, 1:FIT_LENGTH], self.frames.visible_mask[:, 1:FIT_LENGTH].float()
        pair_count = (mask.sum(1) * (mask.sum(1) - 1)).sum().clamp_min(1)
        return float(((directions @ directions.mT).square().sum() - mask.sum()) / pair_count) * directions.shape[2]

    def rank_tokens(self, hypotheses: Hypotheses) -> Tensor:
        keys = self._fitted["keys"]
        if hypotheses.targets.shape[1] > 1:
            return hypotheses.memory.new_zeros(len(hypotheses.sequences), len(keys))
        projections, observed = self._whiten_cosines(hypotheses)
        observed = observed[:, 0] - projections @ self._fitted["mean"]
        distances = []
        for indices in torch.arange(len(observed)).split(max(1, 128 // observed.shape[1])):
            batch = projections[indices].to(keys.dtype)
            predicted = (batch.flatten(0, 1) @ keys.T).float().unflatten(0, batch.shape[:2])
            distances.append(predicted.sub_(observed[indices, :, None]).square_().sum(1))
        scores = torch.cat(distances)
        if self.uses_norms:
            log_norms = self._log_norms[hypotheses.sequences[:, None], hypotheses.targets]
            scores += (log_norms - self._fitted["log norm keys"]).square() / self._fitted["log norm variance"]
        return -KEY_WEIGHT / 2 * scores

    def compute_first_errors(self, row_count: int, tokens: slice) -> Tensor:
        differences = self._first_log_norms[tokens, None] - self._log_norms[:, None, :row_count]
        return 1 + differences.square() * self.uses_norms / (FIRST_DEGREES_OF_FREEDOM * FIRST_NOISE_VARIANCE)

    def compute_errors(self, hypotheses: Hypotheses, activations: Tensor) -> Tensor:
        log_norms = self._log_norms[hypotheses.sequences[:, None], hypotheses.targets]
        norm_errors = (_compute_log_norms(activations)[..., None] - log_norms[:, None]).square() * self.uses_norms
        projections, observed = self._whiten_cosines(hypotheses)
        predicted = normalize_rows(activations) @ projections.mT
        distances = torch.cdist(predicted, observed, compute_mode="donot_use_mm_for_euclid_dist").square()
        errors = distances + norm_errors / self._fitted["log norm variance"]
        # The result is that of an even mixture of both noise levels, in the units of the larger one.
        variances = errors.new_tensor([LATER_NOISE_VARIANCE, FLOAT32_NOISE_VARIANCE * min(hypotheses.length, WINDOW)])
        exponent = self.get_inverse_temperature(hypotheses.length)
        log_densities = -exponent * (errors[..., None] / (LATER_DEGREES_OF_FREEDOM * variances)).log1p()
        log_densities += self._count_features(hypotheses.length) / 2 * (LATER_NOISE_VARIANCE / variances).log()
        return ((math.log(2) - log_densities.logsumexp(-1)) / exponent).exp()

    def get_inverse_temperature(self, length: int) -> float:
        return (self._count_features(length) + (LATER_DEGREES_OF_FREEDOM if length else FIRST_DEGREES_OF_FREEDOM)) / 2

    def compute_score_offset(self, length: int, typical_log_errors: Tensor) -> Tensor:
        """The features of a wrong token are standard normal, so the ratio of the densities is known."""
        count, exponent = self._count_features(length), self.get_inverse_temperature(length)
        degrees = 2 * exponent - count
        offset = math.lgamma(exponent) - math.lgamma(degrees / 2) + count / 2 * math.log(2 * math.e / degrees)
        return torch.full_like(typical_log_errors, offset - count / 2 * math.log(LATER_NOISE_VARIANCE))

    def extend_memory(self, hypotheses: Hypotheses, activations: Tensor) -> Tensor:
        directions = normalize_rows(activations)[:, None]
        return directions if hypotheses.length == 1 else torch.cat([hypotheses.memory[:, 1 - WINDOW :], directions], 1)

    def _count_features(self, length: int) -> int:
        return min(length, WINDOW) + self.uses_norms

    def _whiten_cosines(self, hypotheses: Hypotheses) -> tuple[Tensor, Tensor]:
        """Decorrelate a row's cosines with the preceding rows.

        Returns:
            The `[hypothesis_count, window, hidden_size]` map from a direction to its whitened cosines, and the
            `[hypothesis_count, target_count, window]` whitened cosines of the observed rows.
        """
        previous, sequences = hypotheses.memory, hypotheses.sequences[:, None]
        covariance = previous @ self._fitted["covariance"] @ previous.mT
        variances = covariance.diagonal(dim1=1, dim2=2)
        variances += 1e-3 * variances.mean(1, keepdim=True) + 1e-12
        factor = torch.linalg.cholesky(covariance)
        matched = self._directions[sequences, hypotheses.matched_rows[:, -WINDOW:]]
        cosines = matched @ self._directions[sequences, hypotheses.targets].mT
        observed = torch.linalg.solve_triangular(factor, cosines, upper=False).mT
        return torch.linalg.solve_triangular(factor, previous, upper=False), observed

    @cached_property
    def _directions(self) -> Tensor:
        return normalize_rows(self.frames.rows)

    @cached_property
    def _log_norms(self) -> Tensor:
        return _compute_log_norms(self.frames.rows)

    @cached_property
    def _first_log_norms(self) -> Tensor:
        return _get_exact_first_norms(self.knowledge).log()

    @property
    def _quartiles(self) -> Tensor:
        return self.frames.rows.new_tensor([0.25, 0.75])

    @cached_property
    def _fitted(self) -> Tensors:
        def fit_tensors(rows: Tensor, token_ids: Tensor) -> Tensors:
            table, directions, log_norms = get_key_table(self.knowledge), normalize_rows(rows), _compute_log_norms(rows)
            batches = table.split(ROWS_PER_BATCH, 1)
            keys = torch.cat([normalize_rows(batch).mean(0) for batch in batches])
            keys -= keys[token_ids].mean(0)
            norm_keys = torch.cat([_compute_log_norms(batch).mean(0) for batch in batches])
            norm_residuals = log_norms - norm_keys[token_ids]
            return {
                "mean": directions.mean(0),
                "keys": keys.to(table.dtype),
                "covariance": compute_second_moment(directions - directions.mean(0) - keys[token_ids]),
                "log norm keys": norm_keys + norm_residuals.median(),
                "log norm variance": norm_residuals.var() + 1e-6,
                "log norm quartiles": log_norms.quantile(self._quartiles),
            }

        return fit_on_public_rows(self.knowledge, "products", fit_tensors)


class QuickRowProducts(RowProducts):
    """Skips the last attempt at each opening, for when most sequences suffice."""

    limits = replace(RowProducts.limits, opening_candidates=RowProducts.limits.opening_candidates[:-1])


class RowAngles(RowProducts):
    description = "the angles between the rows"
    limits = replace(RowProducts.limits, opening_length=5)
    uses_norms = False

    @cached_property
    def _directions(self) -> Tensor:
        """A model's rows share a common direction, which restores the sign of each."""
        directions = normalize_rows(self.frames.rows)
        common = torch.linalg.svd(directions[:, :FIT_LENGTH], full_matrices=False).Vh[:, :1]
        return directions * (directions @ common.mT).sign()


def _compute_log_norms(rows: Tensor) -> Tensor:
    return rows.float().norm(dim=-1).clamp_min(1e-30).log()


def _get_exact_first_norms(knowledge: Knowledge) -> Tensor:
    """Return the `[vocabulary_size]` norms of the first rows in float32, as bfloat16 rounds their differences away."""
    cut_index = knowledge.server_block_range.start
    if not has_float32_alternative(knowledge):
        return get_first_rows(knowledge).float().norm(dim=-1)

    def compute_norms() -> Tensors:
        token_ids = torch.arange(knowledge.scorer.vocabulary_size, device=knowledge.device)
        layout = RaggedLayout.from_tokens(token_ids[:, None])
        return {"norms": load_float32_scorer(knowledge).forward(layout, token_ids).norm(dim=-1)}

    return load_or_compute(knowledge, f"first norms at {cut_index}", compute_norms)["norms"]
