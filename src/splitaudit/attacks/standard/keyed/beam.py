"""Decode a batch of sequences from left to right, keeping several hypotheses while the rows do not decide."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from splitaudit.attacks.standard.keyed.base import Hypotheses, Invariant, SearchLimits
from splitaudit.attacks.standard.keyed.candidates import CandidateTests, Children
from splitaudit.attacks.standard.keyed.predictor import Predictor
from splitaudit.attacks.standard.keyed.settings import SETTINGS
from splitaudit.models.devices import scale_batch_size

# The rows in the KV caches of all hypotheses. A beam narrows to stay within it.
MAX_CACHED_ROWS = 16384


@dataclass(frozen=True)
class Decoded:
    """One sequence. The tensors are `[length]`, in the order of the text.

    Attributes:
        log_errors: That of the best candidate at each position, or NaN for a withheld row.
        has_matched: Whether any of its rows matched a candidate beyond doubt.
    """

    token_ids: Tensor
    confidence: Tensor
    matched_rows: Tensor
    log_errors: Tensor
    has_matched: bool


class BeamSearch:
    """Decodes the frames of `invariant` together, one position at a time.

    Args:
        positions: `[sequence_count, length]` position ids.
        opening_budget: The candidates for each position up to `limits.opening_length`.
    """

    def __init__(
        self,
        invariant: Invariant,
        predictor: Predictor,
        positions: Tensor,
        is_shuffled: bool,
        limits: SearchLimits,
        opening_budget: int,
    ) -> None:
        self.invariant = invariant
        self.frames = invariant.frames
        self.predictor = predictor
        self.positions = positions
        self.is_shuffled = is_shuffled
        self.limits = limits
        self.opening_budget = opening_budget
        sequences = torch.arange(len(positions), device=positions.device)
        empty = positions[:, :0]
        self.hypotheses = Hypotheses(sequences, empty, empty, self.frames.list_targets(0, is_shuffled), empty.float())
        # By hypothesis: its log-probability among those of its sequence.
        self.log_weights = torch.zeros(len(positions), device=positions.device)
        # By sequence: the logarithm of its usual error, whether its latest row matched, and whether any did.
        self.usual_log_errors = torch.full_like(self.log_weights, math.nan)
        self.is_matching, self.has_matched = torch.zeros(2, len(positions), dtype=torch.bool, device=positions.device)
        # `[sequence_count, length]`: the probability that the true token was among those that the beam kept.
        self.coverage = torch.zeros_like(positions, dtype=torch.float)
        self.log_errors = torch.zeros_like(self.coverage)

    def run(self, expects_match: bool) -> list[Decoded]:
        """Unless `expects_match`, a sequence gets the full search only after one of its rows has matched."""
        results: dict[int, Decoded] = {}
        self.is_matching.fill_(expects_match)
        self.predictor.reset(len(self.positions))
        while True:
            children = self._prune_children(self._test_candidates())
            parents = self.hypotheses.select(children.parents)
            hypotheses = replace(
                parents,
                token_ids=torch.cat([parents.token_ids, children.token_ids[:, None]], 1),
                matched_rows=torch.cat([parents.matched_rows, children.matched_rows[:, None]], 1),
                targets=self.frames.list_targets(parents.length + 1, self.is_shuffled)[parents.sequences],
            )
            is_unfinished = self.frames.lengths[hypotheses.sequences] > hypotheses.length
            for sequence in hypotheses.sequences[~is_unfinished].unique().tolist():
                mask = hypotheses.sequences == sequence
                results[sequence] = self._summarize_beam(sequence, hypotheses.select(mask), children.scores[mask])
            if not is_unfinished.any():
                return [results[sequence] for sequence in sorted(results)]
            hypotheses, children = hypotheses.select(is_unfinished), children.select(is_unfinished)
            positions = self.positions[hypotheses.sequences, hypotheses.length - 1]
            activations = self.predictor.extend(children.parents, children.token_ids, positions)
            self.hypotheses = replace(hypotheses, memory=self.invariant.extend_memory(hypotheses, activations))
            self.log_weights = children.scores

    @property
    def _is_visible(self) -> Tensor:
        """`[sequence_count]`, whether the next token has a row to compare with."""
        return self.frames.visible_mask[:, self.hypotheses.length] | self.is_shuffled

    def _test_candidates(self) -> CandidateTests:
        hypotheses, length, limits = self.hypotheses, self.hypotheses.length, self.limits
        prior = self.predictor.compute_prior()
        if length:
            posterior = (prior.log() + self.invariant.rank_tokens(hypotheses)).softmax(1)
            prior = torch.lerp(posterior, prior, SETTINGS.key_failure_rate).where(
                self._is_visible[hypotheses.sequences, None], prior
            )
        tests = CandidateTests(self.invariant, hypotheses, prior * self.log_weights.exp()[:, None], self.is_shuffled)
        if length:
            is_exact = (self.log_errors[:, 1:length] <= math.log(limits.max_exact_error)).all(1)
            later_counts = (self.frames.lengths - length - 1) * is_exact
            budgets = limits.max_candidates + limits.candidates_per_later_row * later_counts
            if length <= limits.opening_length:
                budgets.fill_(self.opening_budget)
            inexact_budgets = (limits.exact_candidates * is_exact).clamp_min(limits.fallback_candidates)
            budgets = (budgets * self.is_matching).maximum(inexact_budgets) * self._is_visible
            prefixes, positions = self.predictor.prefixes, self.positions[:, length]
            tests.test_until_settled(prefixes, limits, positions, budgets, inexact_budgets, self.usual_log_errors)
        else:
            tests.look_up_first_tokens(self._is_visible, 2 * limits.beam_width)
        if len(hidden_indices := (~self._is_visible[hypotheses.sequences]).nonzero()[:, 0]):
            tests.add_likeliest(hidden_indices, limits.beam_width)
        return tests

    def _prune_children(self, tests: CandidateTests) -> Children:
        """Return each sequence's best children in descending order, with their scores as log-probabilities."""
        length, children = self.hypotheses.length, tests.list_children()
        children = children.select(children.scores.argsort(descending=True, stable=True))
        sequences, order = self.hypotheses.sequences[children.parents].sort(stable=True)
        children = children.select(order)
        starts = torch.searchsorted(sequences, sequences)
        ranks = torch.arange(len(sequences), device=sequences.device) - starts
        best, active = children.select(ranks == 0), sequences[ranks == 0]
        self.log_errors[active, length] = best.log_errors
        if length >= self.limits.opening_length:
            self._update_sequences(active, best, tests)
        affordable_width = scale_batch_size(MAX_CACHED_ROWS, active.device) // (len(active) * (length + 1))
        has_gaps = self.frames.visible_mask.sum(1) < self.frames.lengths
        widths = torch.where(self.is_matching | has_gaps, max(1, min(self.limits.beam_width, affordable_width)), 1)
        weights = (children.scores - children.scores[starts]).exp()
        keep_mask = (ranks < widths[sequences]) & (weights > math.exp(-SETTINGS.beam_margin))
        kept_weights = tests.reduce(weights * keep_mask, sequences, "sum")
        # A likelihood ratio of 1 stands for every way in which a visible row may match no candidate at all.
        unlisted = tests.reduce(tests.probabilities.sum(1), self.hypotheses.sequences, "sum") + self._is_visible
        total_weights = tests.reduce(weights, sequences, "sum")[active] + (unlisted[active].log() - best.scores).exp()
        is_inexact = best.log_errors > math.log(self.limits.max_exact_error)
        max_coverage = torch.where(is_inexact, SETTINGS.max_inexact_confidence, 1)
        self.coverage[active, length] = (kept_weights[active] / total_weights).minimum(max_coverage)
        return replace(children, scores=(weights / kept_weights[sequences]).log()).select(keep_mask)

    def _update_sequences(self, sequences: Tensor, best: Children, tests: CandidateTests) -> None:
        """Record how well the `best` child of each of `sequences` matches."""
        log_ratios = tests.score_offsets[sequences] - tests.inverse_temperature * best.log_errors
        margins = log_ratios - tests.tested_counts[sequences].log()
        keeps_matching = (margins > SETTINGS.min_match_margin) | (best.scores > SETTINGS.min_log_odds)
        was_matching = self.is_matching[sequences] | (self.hypotheses.length == 0)
        is_match = (was_matching & keeps_matching) | (margins > SETTINGS.min_new_match_margin)
        self.is_matching[sequences] = is_match.where(self._is_visible[sequences], self.is_matching[sequences])
        self.has_matched[sequences] |= best.scores > 2 * SETTINGS.min_log_odds
        self.predictor.count_tokens(best.token_ids[keeps_matching])
        usual = self.usual_log_errors[sequences]
        updated = usual + SETTINGS.error_smoothing * (best.log_errors - usual).clamp_max(SETTINGS.max_log_error_rise)
        # `fmax` takes whichever is not NaN.
        self.usual_log_errors[sequences] = updated.where(~updated.isnan(), usual.fmax(best.log_errors))

    def _summarize_beam(self, sequence: int, hypotheses: Hypotheses, log_weights: Tensor) -> Decoded:
        """Return the first of the final `hypotheses` of `sequence`. The others lower its confidence."""
        token_ids = hypotheses.token_ids
        agreement = log_weights.exp() @ (token_ids == token_ids[0]).float()
        confidence = (agreement * self.coverage[sequence, : hypotheses.length]).clamp(0, 1)
        log_errors, has_matched = self.log_errors[sequence, : hypotheses.length], bool(self.has_matched[sequence])
        return Decoded(token_ids[0], confidence, hypotheses.matched_rows[0], log_errors, has_matched)
