"""Test the candidates for one position, likeliest first, until one matches."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from splitaudit.attacks.nearest import compute_topk_indices
from splitaudit.attacks.standard.keyed.base import Hypotheses, Invariant, SearchLimits
from splitaudit.attacks.standard.keyed.first_rows import find_first_errors
from splitaudit.attacks.standard.keyed.settings import SETTINGS
from splitaudit.models.candidate_forward import MAX_BRANCHES, ROWS_PER_BATCH
from splitaudit.models.devices import scale_batch_size
from splitaudit.models.prefixes import Prefixes

# Among first tokens, the error at this quantile stands for a wrong one, as a shortlist would hold such tokens.
FIRST_REFERENCE_QUANTILE = 0.05


@dataclass(frozen=True)
class Children:
    """Hypotheses with one more token. Each field is `[child_count]`.

    Attributes:
        scores: The log of the prior probability times the likelihood ratio against a wrong token.
        log_errors: The error of the new token's row, or NaN if that row was withheld.
    """

    parents: Tensor
    token_ids: Tensor
    matched_rows: Tensor
    scores: Tensor
    log_errors: Tensor

    @classmethod
    def concatenate(cls, parts: list["Children"]) -> "Children":
        return cls(*(torch.cat(values) for values in zip(*(vars(part).values() for part in parts), strict=True)))

    def select(self, indices: Tensor) -> "Children":
        return Children(*(values[indices] for values in vars(self).values()))


class CandidateTests:
    """The tests at the next position of `hypotheses`.

    Args:
        probabilities: `[hypothesis_count, vocabulary_size]`, each pair's prior. That of a listed child is set to 0.

    Attributes:
        tested_counts: `[sequence_count]`, the candidates that were compared with each sequence's rows.
    """

    def __init__(self, invariant: Invariant, hypotheses: Hypotheses, probabilities: Tensor, is_shuffled: bool) -> None:
        self.invariant = invariant
        self.hypotheses = hypotheses
        self.probabilities = probabilities
        self.is_shuffled = is_shuffled
        self.inverse_temperature = invariant.get_inverse_temperature(hypotheses.length)
        self.tested_counts, self._log_error_sums = probabilities.new_zeros(2, len(invariant.frames.lengths))
        self._tested: list[Children] = []
        self._untested: list[Children] = []

    @property
    def score_offsets(self) -> Tensor:
        """`[sequence_count]`, the nats that turn an error into a likelihood ratio."""
        typical_log_errors = self._log_error_sums / self.tested_counts.clamp_min(1)
        return self.invariant.compute_score_offset(self.hypotheses.length, typical_log_errors)

    def list_children(self) -> Children:
        offsets = self.score_offsets[self.hypotheses.sequences]
        tested = [replace(part, scores=part.scores + offsets[part.parents]) for part in self._tested]
        return Children.concatenate(tested + self._untested)

    def add_likeliest(self, indices: Tensor, count: int) -> None:
        """Extend the hypotheses at `indices`, whose next row was withheld, by the prior alone."""
        token_ids, priors = self._pop_likeliest(indices, count)
        parents, scores = indices.repeat_interleave(token_ids.shape[1]), priors.log().flatten()
        matched_rows = torch.full_like(parents, self.hypotheses.length)
        self._untested.append(Children(parents, token_ids.flatten(), matched_rows, scores, scores * math.nan))

    def look_up_first_tokens(self, sequence_mask: Tensor, count: int) -> None:
        """Compare all tokens with the first row of these sequences, and list the `count` best."""
        errors, rows = find_first_errors(self.invariant, self.is_shuffled)
        log_errors = errors.log()
        scores = self.probabilities.log() - self.inverse_temperature * log_errors
        token_ids = compute_topk_indices(scores, min(count, scores.shape[1]))
        values = (values.gather(1, token_ids) for values in (rows, scores, log_errors))
        parents = self.hypotheses.sequences[:, None].expand_as(token_ids)
        self._tested.append(Children(*(tensor[sequence_mask].flatten() for tensor in (parents, token_ids, *values))))
        self.probabilities[sequence_mask] = 0
        reference_rank = int(FIRST_REFERENCE_QUANTILE * scores.shape[1]) + 1
        self.tested_counts += reference_rank
        self._log_error_sums += reference_rank * log_errors.kthvalue(reference_rank, 1).values

    def test_until_settled(
        self,
        prefixes: Prefixes,
        limits: SearchLimits,
        positions: Tensor,
        budgets: Tensor,
        inexact_budgets: Tensor,
        usual_log_errors: Tensor,
    ) -> None:
        """Run rounds of candidates forward, until each sequence is settled or has used its budget.

        Args:
            positions: `[sequence_count]`, like the later arguments: the position id of the next token.
            inexact_budgets: The candidates among which an error above `limits.max_exact_error` must be the best.
        """
        sequences, device = self.hypotheses.sequences, budgets.device
        best_scores, best_log_errors = torch.full((2, len(budgets)), -math.inf, device=device)
        counts_by_hypothesis = torch.zeros_like(self.probabilities[:, 0])
        next_probabilities, untested = self.probabilities.amax(1), self.probabilities.sum(1)
        is_pending = budgets > 0
        while True:
            thresholds = self.reduce(next_probabilities, sequences, "amax") * math.exp(-SETTINGS.test_margin)
            indices = (is_pending[sequences] & (next_probabilities > thresholds[sequences])).nonzero()[:, 0]
            if not len(indices):
                return
            count = max(
                SETTINGS.initial_count,
                int(SETTINGS.growth_rate * counts_by_hypothesis[indices].mean()),
                scale_batch_size(SETTINGS.min_round_size, device) // len(indices),
            )
            count = min(count, MAX_BRANCHES)
            counts_by_hypothesis[indices] += count
            for batch in indices.split(scale_batch_size(ROWS_PER_BATCH, device) // count):
                children = self._test_candidates(prefixes, positions, batch, count)
                child_sequences = sequences[children.parents]
                best_scores = best_scores.maximum(self.reduce(children.scores, child_sequences, "amax"))
                is_best = children.scores == best_scores[child_sequences]
                best_log_errors[child_sequences[is_best]] = children.log_errors[is_best]
                remaining = self.probabilities[batch]
                next_probabilities[batch], untested[batch] = remaining.amax(1), remaining.sum(1)
            log_odds = best_scores + self.score_offsets - self.reduce(untested, sequences, "sum").log()
            is_outlier = best_log_errors > usual_log_errors + math.log(SETTINGS.error_tolerance)
            is_outlier &= log_odds < limits.outlier_log_odds
            is_inexact = best_log_errors > math.log(limits.max_exact_error)
            is_doubtful = is_outlier | (is_inexact & (self.tested_counts < inexact_budgets))
            is_pending &= ((log_odds < SETTINGS.min_log_odds) | is_doubtful) & (self.tested_counts < budgets)

    def reduce(self, values: Tensor, sequences: Tensor, operation: str) -> Tensor:
        """Reduce `values` by their `sequences` to `[sequence_count]`, with the operation "amax" or "sum"."""
        initial = torch.full_like(self.tested_counts, -math.inf if operation == "amax" else 0)
        return initial.scatter_reduce(0, sequences, values, operation)

    def _test_candidates(self, prefixes: Prefixes, positions: Tensor, indices: Tensor, count: int) -> Children:
        """Run the `count` likeliest untested tokens of the hypotheses at `indices`. Their scores lack the offset."""
        hypotheses = self.hypotheses.select(indices)
        token_ids, priors = self._pop_likeliest(indices, count)
        activations = prefixes.compute_candidate_activations(indices, token_ids, positions[hypotheses.sequences])
        errors = self.invariant.compute_errors(hypotheses, activations)
        if self.is_shuffled:
            is_padding = hypotheses.targets >= self.invariant.frames.lengths[hypotheses.sequences, None]
            errors = errors.masked_fill(is_padding.scatter(1, hypotheses.matched_rows, True)[:, None], math.inf)
        errors, target_indices = errors.min(2)
        scores = priors.log() - self.inverse_temperature * errors.log()
        values = indices[:, None].expand_as(token_ids), token_ids, hypotheses.targets.gather(1, target_indices)
        children = Children(*(tensor[priors > 0] for tensor in (*values, scores, errors.log())))
        sequences = self.hypotheses.sequences[children.parents]
        self.tested_counts += sequences.bincount(minlength=len(positions))
        self._log_error_sums.index_add_(0, sequences, children.log_errors)
        self._tested.append(children)
        return children

    def _pop_likeliest(self, indices: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return `[len(indices), count]` token ids and their priors, and set those to 0."""
        token_ids = compute_topk_indices(self.probabilities[indices], min(count, self.probabilities.shape[1]))
        priors = self.probabilities[indices[:, None], token_ids]
        self.probabilities[indices[:, None], token_ids] = 0
        return token_ids, priors
