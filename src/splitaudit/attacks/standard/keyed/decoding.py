"""The one search under every invariant: its batches, and its further attempts at sequences that matched nothing."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from splitaudit.attacks.base import Guess, Knowledge
from splitaudit.attacks.standard.keyed.base import Frames, Invariant, SearchLimits, split_batches
from splitaudit.attacks.standard.keyed.beam import BeamSearch, Decoded
from splitaudit.attacks.standard.keyed.first_rows import look_up_first_rows
from splitaudit.attacks.standard.keyed.gram import RowProducts
from splitaudit.attacks.standard.keyed.predictor import Predictor
from splitaudit.attacks.standard.keyed.settings import SETTINGS
from splitaudit.attacks.standard.keyed.span import RowSpan
from splitaudit.attacks.standard.keyed.span_drift import DRIFT_CANDIDATES, fit_span_drift, has_drift
from splitaudit.models.candidate_forward import RaggedLayout
from splitaudit.models.devices import scale_batch_size


def decode_sequences(
    layout: RaggedLayout,
    activation: Tensor,
    knowledge: Knowledge,
    invariant_class: type[Invariant],
    is_shuffled: bool,
    has_gaps: bool,
) -> Guess:
    """Recover a token for each row of the `[row_count, hidden_size]` `activation`.

    Args:
        has_gaps: Whether rows were withheld, which are zero in `activation`.

    Returns:
        A guess that has not converged if more than half of its tokens are in sequences that matched nothing.
    """
    lengths = layout.lengths.tolist()
    sequences = activation.split(lengths)
    positions = (layout.index_in_sequence if is_shuffled else layout.positions).split(lengths)
    limits = invariant_class.limits
    limits = replace(limits, beam_width=max(limits.beam_width, SETTINGS.gap_beam_width * has_gaps))
    predictor = Predictor(knowledge, max(lengths))
    if issubclass(invariant_class, RowProducts):
        predictor.use_float32()
    results: dict[int, Decoded] = {}

    def search_sequences(indices: list[int], limits: SearchLimits, opening_budget: int) -> None:
        expects_match = True
        for batch in split_batches(indices, lengths, limits.beam_width):
            invariant = invariant_class(knowledge, Frames.from_sequences([sequences[index] for index in batch]))
            padded_positions = pad_sequence([positions[index] for index in batch], batch_first=True)
            search = BeamSearch(invariant, predictor, padded_positions, is_shuffled, limits, opening_budget)
            results.update(zip(batch, search.run(expects_match), strict=True))
            expects_match = has_gaps or any(result.has_matched for result in results.values())

    if (
        limits.trial_candidates
        and not look_up_first_rows(layout, activation, invariant_class, knowledge, is_shuffled)[2].any()
    ):
        # After weight drift nothing matches, and every sequence would try the whole vocabulary to find that out.
        trial_indices = [*range(min(SETTINGS.trial_sequence_count, len(lengths)))]
        search_sequences(trial_indices, replace(limits, max_candidates=limits.trial_candidates), 0)
        if not any(result.has_matched for result in results.values()):
            limits = replace(limits, max_candidates=limits.fallback_candidates)
    unmatched = attempted = [*range(len(lengths))]
    for attempt, opening_budget in enumerate(limits.opening_candidates):
        if attempt:
            # If few sequences matched, the attacker's weights probably differ too much from the client's.
            matched_count = len(lengths) - len(unmatched)
            promising_count = SETTINGS.retries_per_match * matched_count + (len(attempted) == len(lengths))
            affordable_count = scale_batch_size(SETTINGS.retry_budget, knowledge.device) // opening_budget
            attempted = unmatched[: min(promising_count, affordable_count)]
            limits = replace(limits, beam_width=2 * limits.beam_width)
        search_sequences(attempted, limits, opening_budget)
        unmatched = [index for index in range(len(lengths)) if not results[index].has_matched]
    if invariant_class is RowSpan and not has_gaps and has_drift(layout, _compute_error_quantile(results, 0.5)):
        # A surrogate reproduces the errors that it was trained on, so each half is searched with the other's.
        # No match with it counts as exact, which bounds the confidence.
        limits = replace(limits, max_candidates=DRIFT_CANDIDATES, candidates_per_later_row=0, max_exact_error=1e-9)
        for half in range(2):
            token_ids = torch.cat([results[index].token_ids for index in range(len(lengths))])
            known, rows = layout.select_sequences(torch.arange(len(lengths), device=token_ids.device) % 2 != half)
            predictor.scorer = fit_span_drift(known, activation[rows], token_ids[rows], knowledge)
            search_sequences([*range(half, len(lengths), 2)], limits, 0)
    elif limits.repair_candidates and not has_gaps:
        max_error = SETTINGS.outlier_error_ratio * _compute_error_quantile(results, 0.25)
        if indices := [index for index, result in results.items() if _needs_repair(result, max_error)]:
            predictor.use_float32()
            max_error = min(max_error, limits.max_exact_error)
            limits = replace(limits, max_exact_error=max_error, exact_candidates=limits.repair_candidates)
            search_sequences(indices, limits, 0)
    decoded = [results[index] for index in range(len(lengths))]
    order = torch.cat([sequence.matched_rows for sequence in decoded]) + layout.starts[layout.sequence]
    return Guess(
        torch.cat([sequence.token_ids for sequence in decoded])[order.argsort()],
        torch.cat([sequence.confidence for sequence in decoded])[order.argsort()],
        # Mixed rows may have been shuffled too, which nothing reveals, so their tokens always have a predicted order.
        order if is_shuffled or not invariant_class.is_rowwise else None,
        converged=2 * sum(lengths[index] for index in unmatched) <= sum(lengths),
    )


def _compute_error_quantile(results: dict[int, Decoded], quantile: float) -> float:
    """First rows are left out, as their errors have another scale. Returns NaN if there are no other rows."""
    log_errors = torch.cat([result.log_errors[1:] for result in results.values()])
    return float(log_errors.nanquantile(quantile).exp()) if len(log_errors) else math.nan


def _needs_repair(result: Decoded, max_error: float) -> bool:
    """A wrong token raises the errors of later rows too, so one confident outlier is left to rounding."""
    is_outlier = result.log_errors[1:].exp() > max_error
    return bool(is_outlier.sum() > 1 or (result.confidence[1:][is_outlier] < SETTINGS.min_settled_confidence).any())
