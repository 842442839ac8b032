"""Recover a permutation of the columns that many rows share."""

import copy
from functools import cached_property

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import normalize

from splitaudit.attacks.base import Knowledge
from splitaudit.attacks.cache import Tensors, load_or_compute
from splitaudit.attacks.linear import normalize_rows
from splitaudit.attacks.nearest import find_nearest_tokens
from splitaudit.attacks.public_text import get_auxiliary_tokens
from splitaudit.attacks.standard.key_table import get_key_table
from splitaudit.attacks.standard.keyed.column_correlations import balance_assignment, compute_couplings, match_couplings
from splitaudit.attacks.standard.keyed.first_rows import look_up_first_rows
from splitaudit.attacks.standard.keyed.rows import compute_root_magnitudes, get_table_index
from splitaudit.attacks.standard.keyed.sorted_rows import SortedRows, add_rounding_noise
from splitaudit.attacks.standard.likelihood import compute_angular_error
from splitaudit.attacks.standard.precompute import get_first_rows
from splitaudit.common.randomness import fork_seeded_rng
from splitaudit.models.candidate_forward import RaggedLayout

# A permutation is fitted on at most this many rows of each sequence, and this many in all.
MAX_FIT_LENGTH = 256
MAX_FIT_ROWS = 1024
MAX_COUPLING_ROWS = 4096
# How much a column's mean (in deviations), its log variance and its first entry differ between texts and fine-tunings.
MEAN_DEVIATION = 0.22
LOG_VARIANCE_DEVIATION = 0.13
FIRST_ENTRY_DEVIATION = 0.6
# Beside the couplings, that evidence counts this much. Text such as program source has far from the usual moments.
INEXACT_PRIOR_WEIGHT = 0.35
# Nats for each unit of correlation between an observed column and one of keys: for each row, and at most.
CORRELATION_WEIGHT = 0.6
MAX_CORRELATION_WEIGHT = 60.0
MAX_SOFT_ITERATIONS = 8
MAX_HARD_ITERATIONS = 4
# The soft iterations end when fewer than this fraction of the tokens change.
MAX_CHANGED_FRACTION = 0.1
# A permutation is accepted if it leaves this fraction of the error that the best one leaves on unrelated rows.
MAX_ERROR_RATIO = 0.6
MIN_INEXACT_ROWS = 96
# Sorted first rows count as those of one token within this mean distance, in units of their median entry.
MAX_SHARED_ROW_DISTANCE = 0.005
# Further iterations cannot improve on this error.
EXACT_ERROR = 0.01


class ColumnMatcher:
    """Alternates between guessing the tokens under a permutation, and matching the columns with those tokens' rows.

    Costs are `[model_column, observed_column]`, in nats.
    """

    def __init__(
        self,
        layout: RaggedLayout,
        activation: Tensor,
        invariant_class: type[SortedRows],
        knowledge: Knowledge,
        is_shuffled: bool,
    ) -> None:
        self.layout = layout
        self.activation = activation
        self.knowledge = knowledge
        self.ignores_signs = invariant_class.ignores_signs
        self.is_shuffled = is_shuffled
        self.first_ids, first_rows, self.is_exact = look_up_first_rows(
            layout, activation, invariant_class, knowledge, is_shuffled
        )
        self.first_indices = layout.index_in_sequence[first_rows]
        # `[sequence_count, hidden_size]`: each first row in the model's columns. It is valid where `is_exact`.
        self.known_first_rows = get_first_rows(knowledge)[self.first_ids].float()
        name = f"column statistics at {self.knowledge.server_block_range.start}, {self.ignores_signs}"
        self.moments = load_or_compute(self.knowledge, name, self._compute_public_moments)

    def learn_shared_first_rows(self) -> None:
        """Find the first rows of a fine-tuned client, where several sequences start with the same token.

        Such rows are equal up to their keys. Sorting the columns by them gives the sequences nearly one key, and so
        enough rows to match it.
        """
        layout, first_rows = self.layout, self._encode(self.activation[self.layout.starts])
        # Rounding makes many entries equal. Their columns are ordered by their sums over the sequence.
        sums = torch.zeros_like(first_rows).index_add_(0, layout.sequence, self._encode(self.activation))
        sum_orders = sums.argsort()
        sorted_rows, ranks = first_rows.gather(1, sum_orders).sort(stable=True)
        orders = sum_orders.gather(1, ranks)
        aligned = copy.copy(self)
        aligned.activation = self.activation.gather(1, orders[layout.sequence])
        features = (sorted_rows / sorted_rows.abs().median(1, keepdim=True).values.clamp_min(1e-12)).asinh()
        pending = (~self.is_exact).nonzero()[:, 0]
        while len(pending):
            is_equal = (features[pending] - features[pending[0]]).abs().mean(1) <= MAX_SHARED_ROW_DISTANCE
            is_equal[0] = True
            group, pending = pending[is_equal], pending[~is_equal]
            if len(group) < 2 or layout.lengths[group].sum() - len(group) < MIN_INEXACT_ROWS:
                continue
            if (columns := aligned.find_permutation(group)) is not None:
                self.known_first_rows[group] = aligned.activation[layout.starts[group]][:, columns].float()
                self.is_exact[group] = True

    def find_permutation(self, sequences: Tensor) -> Tensor | None:
        """Return the `[hidden_size]` observed column of each of the model's, if one permutation fits `sequences`."""
        all_sequences = sequences
        sequences, layout, rows = self._select_rows(sequences, MAX_FIT_ROWS)
        later_mask = layout.positions > 0
        is_exact = bool(self.is_exact[sequences].any())
        # Without an exact first row, a few repetitive rows can fit a wrong permutation.
        if later_mask.sum() < (2 if is_exact else MIN_INEXACT_ROWS):
            return None
        later = rows[later_mask]
        prior_costs = self._compare_first_rows(sequences, rows[~later_mask]) + self._compare_moments(later)
        if not is_exact:
            _, sample_layout, sample = self._select_rows(all_sequences, MAX_COUPLING_ROWS)
            couplings = compute_couplings(sample[sample_layout.positions > 0])
            prior_costs = match_couplings(self.moments["couplings"], couplings, INEXACT_PRIOR_WEIGHT * prior_costs)
        token_ids = self.first_ids[sequences[layout.sequence]]
        # With an exact first row, one soft assignment gives enough of the tokens.
        iteration_count = 1 if is_exact and not self.is_shuffled else MAX_SOFT_ITERATIONS
        token_ids[later_mask], estimate = self._guess_tokens_softly(later, prior_costs, iteration_count)
        error = 1.0
        for _ in range(MAX_HARD_ITERATIONS):
            if self.is_shuffled:
                predicted = self._get_key_rows(token_ids[later_mask])
            else:
                predicted = self._encode(self.knowledge.scorer.forward(layout, token_ids)[later_mask])
            # The rows of wrong tokens fit worst, and count least.
            weights = 1 / (self._compute_row_errors(estimate, predicted)[:, None] + EXACT_ERROR)
            costs = prior_costs + _compute_costs(later, predicted, self.moments["variance"], weights)
            columns = torch.from_numpy(linear_sum_assignment(costs.cpu().numpy())[1]).to(rows.device)
            estimate, previous_error = later[:, columns], error
            error = float(self._compute_row_errors(estimate, predicted).median())
            if error < EXACT_ERROR or error > 0.9 * previous_error:
                break
            token_ids[later_mask] = self._guess_tokens(estimate)
        chance_error = len(columns) ** (-2 / (len(later) - 1))
        return columns if error < MAX_ERROR_RATIO * chance_error else None

    def _select_rows(self, sequences: Tensor, max_row_count: int) -> tuple[Tensor, RaggedLayout, Tensor]:
        """Return the first of `sequences` that fit, their layout, and their encoded `[row_count, hidden_size]` rows."""
        lengths = self.layout.lengths[sequences].clamp_max(MAX_FIT_LENGTH)
        fits = lengths.cumsum(0) <= max_row_count
        sequences, lengths = sequences[fits], lengths[fits]
        layout = RaggedLayout(lengths, torch.cat([torch.arange(length) for length in lengths.tolist()]).to(lengths))
        row_sequences = sequences[layout.sequence]
        # A cyclic shift puts the first row of a shuffled sequence first.
        row_indices = (layout.positions + self.first_indices[row_sequences]) % self.layout.lengths[row_sequences]
        return sequences, layout, self._encode(self.activation[self.layout.starts[row_sequences] + row_indices])

    def _guess_tokens_softly(self, rows: Tensor, prior_costs: Tensor, iteration_count: int) -> tuple[Tensor, Tensor]:
        """Average over the plausible permutations, as one that is chosen early would confirm its own wrong tokens.

        Returns:
            The `[row_count]` token ids, and the expected value of the unpermuted `[row_count, hidden_size]` rows.
        """
        centered, costs = rows - rows.mean(0), prior_costs
        weight = min(MAX_CORRELATION_WEIGHT, CORRELATION_WEIGHT * len(rows))
        token_ids = torch.full_like(rows[:, 0], -1, dtype=torch.long)
        for iteration in range(iteration_count):
            if iteration:
                keys = self._get_key_rows(token_ids)
                costs = prior_costs - weight * normalize(keys - keys.mean(0), dim=0).T @ normalize(centered, dim=0)
            estimate = self.moments["mean"] + centered @ balance_assignment(costs).T
            token_ids, previous_ids = self._guess_tokens(estimate), token_ids
            if (token_ids != previous_ids).float().mean() < MAX_CHANGED_FRACTION:
                break
        return token_ids, estimate

    def _guess_tokens(self, features: Tensor) -> Tensor:
        index = get_table_index(self.knowledge, self.ignores_signs)
        projections = index.project_rows(features.square() if self.ignores_signs else features)
        return find_nearest_tokens(projections, index.keys, 1)[:, 0]

    def _get_key_rows(self, token_ids: Tensor) -> Tensor:
        return self._encode(self._key_table[:, token_ids]).mean(0)

    @cached_property
    def _key_table(self) -> Tensor:
        return get_key_table(self.knowledge)

    def _compute_row_errors(self, observed: Tensor, predicted: Tensor) -> Tensor:
        mean, scale = self.moments["mean"], self.moments["variance"].rsqrt()
        return compute_angular_error(torch.cosine_similarity((observed - mean) * scale, (predicted - mean) * scale))

    def _compare_first_rows(self, sequences: Tensor, observed: Tensor) -> Tensor:
        """Return the costs of `[len(sequences), hidden_size]` first rows. Under drift, only their mean is known."""
        is_exact = self.is_exact[sequences]
        if is_exact.any():
            predicted = self._encode(self.known_first_rows[sequences][is_exact])
            return _compute_costs(observed[is_exact], predicted, self.moments["rounding variance"])
        means = torch.stack([observed.mean(0), self.moments["first mean"]])
        means = (means / means.abs().median(1, keepdim=True).values.clamp_min(1e-12)).asinh()
        return _compute_costs(means[:1], means[1:], FIRST_ENTRY_DEVIATION**2)

    def _compare_moments(self, rows: Tensor) -> Tensor:
        mean, variance = self.moments["mean"], self.moments["variance"]
        mean_costs = _compute_costs(rows.mean(0)[None], mean[None], variance * (MEAN_DEVIATION**2 + 2 / len(rows)))
        observed, expected = (rows.var(0)[None] + 1e-15).log(), variance[None].log()
        return mean_costs + _compute_costs(observed, expected, LOG_VARIANCE_DEVIATION**2 + 3 / len(rows))

    def _encode(self, rows: Tensor) -> Tensor:
        return compute_root_magnitudes(rows) if self.ignores_signs else normalize_rows(rows)

    def _compute_public_moments(self) -> Tensors:
        token_ids = get_auxiliary_tokens(self.knowledge)
        rows = self.knowledge.scorer.forward(RaggedLayout.from_tokens(token_ids), token_ids.flatten()).float()
        rows = rows.unflatten(0, token_ids.shape)
        first, later = self._encode(rows[:, 0]), self._encode(rows[:, 1:].flatten(0, 1))
        with fork_seeded_rng("rounding"):
            rounding = self._encode(add_rounding_noise(rows[:, 0])) - first
        return {
            "mean": later.mean(0),
            "variance": later.var(0) + 1e-15,
            "couplings": compute_couplings(later),
            "first mean": first.mean(0),
            "rounding variance": rounding.square().mean(0) + 1e-15,
        }


def _compute_costs(
    observed: Tensor, predicted: Tensor, variance: Tensor | float, weights: Tensor | float = 1
) -> Tensor:
    """Return the Gaussian costs of `[row_count, hidden_size]` rows, given each model column's `variance`."""
    squares = (weights * predicted.square()).sum(0) + (weights * observed.square()).sum(0)[:, None]
    return ((squares / 2 - (weights * observed).T @ predicted) / variance).T
