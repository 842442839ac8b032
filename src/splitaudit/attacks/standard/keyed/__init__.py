"""Reading activations that a secret key hides. docs/attacks.md describes the method."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from splitaudit.attacks.base import Guess, Knowledge
from splitaudit.attacks.standard.keyed.base import Invariant
from splitaudit.attacks.standard.keyed.decoding import decode_sequences
from splitaudit.attacks.standard.keyed.first_rows import look_up_first_rows
from splitaudit.attacks.standard.keyed.gram import RowProducts
from splitaudit.attacks.standard.keyed.reused_keys import remove_permutation, remove_rotation, remove_signs
from splitaudit.attacks.standard.keyed.rows import RowDirections, RowMagnitudes
from splitaudit.attacks.standard.keyed.selection import are_rows_shuffled, sample_frames, select_invariant
from splitaudit.attacks.standard.keyed.sorted_rows import SortedRows
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.models.candidate_forward import RaggedLayout

# Reads rows that no key hides. Its last argument says whether they are shuffled.
OpenReader = Callable[[RaggedLayout, Tensor, bool], Guess]

# Rows count as withheld if gaps hold more than this fraction of them.
MIN_GAP_FRACTION = 0.1
# A search by an invariant that ends below this mean confidence is compared with the search of an open wire.
MIN_MEAN_CONFIDENCE = 0.5
# An open wire that is read with a lower mean confidence is searched again from left to right, if that reads a trial
# of this many sequences with a higher one.
MIN_OPEN_CONFIDENCE = 0.9
TRIAL_SEQUENCE_COUNT = 2


def read_activations(layout: RaggedLayout, activation: Tensor, knowledge: Knowledge, read_open: OpenReader) -> Guess:
    """Find out what hides the `[row_count, hidden_size]` `activation`, if anything does, and recover its tokens."""
    is_shuffled = DefensePipeline(knowledge.defenses).shuffles_rows
    frames = sample_frames(layout, activation)
    if frames is None or (invariant_class := select_invariant(frames, knowledge)) is None:
        return read_open(layout, activation, is_shuffled)
    is_undefended = not knowledge.defenses
    knowledge = knowledge.with_defenses([])
    is_shuffled = is_shuffled or are_rows_shuffled(invariant_class(knowledge, frames))
    has_gaps = not is_shuffled and _measure_gap_fraction(layout, activation) > MIN_GAP_FRACTION

    def read_rows(layout: RaggedLayout, activation: Tensor, invariant_class: type[Invariant]) -> Guess:
        """Remove a reused key where that succeeds, and search by the invariant elsewhere."""
        if invariant_class is RowDirections and not has_gaps:
            return read_open(layout, activation, is_shuffled)
        next_class: type[Invariant] = RowDirections
        restored, is_restored = activation, torch.zeros_like(layout.lengths, dtype=torch.bool)
        if issubclass(invariant_class, SortedRows) and not has_gaps:
            restored, is_restored = remove_permutation(layout, activation, invariant_class, knowledge, is_shuffled)
            next_class = RowMagnitudes if invariant_class.ignores_signs else RowDirections
        elif invariant_class is RowMagnitudes and not has_gaps:
            restored, is_restored = remove_signs(layout, activation, knowledge, is_shuffled)
        elif invariant_class is RowProducts and not (has_gaps or is_shuffled):
            restored, is_restored = remove_rotation(layout, activation, knowledge)
        parts = []
        if is_restored.any():
            part_layout, rows = layout.select_sequences(is_restored)
            parts.append((rows, read_rows(part_layout, restored[rows], next_class)))
        if not is_restored.all():
            part_layout, rows = layout.select_sequences(~is_restored)
            guess = decode_sequences(part_layout, activation[rows], knowledge, invariant_class, is_shuffled, has_gaps)
            parts.append((rows, guess))
        return replace(_merge_guesses(parts), invariant=invariant_class.description)

    guess = read_rows(layout, activation, invariant_class)
    if guess.invariant is None and is_undefended and not is_shuffled:
        return _decode_uncertain_sequences(layout, activation, knowledge, guess)
    if guess.invariant is None or (guess.converged and guess.confidence.mean() > MIN_MEAN_CONFIDENCE):
        return guess
    # Little matched, so the tests may have taken a distorted open wire for a hidden one.
    open_guess = read_open(layout, activation, is_shuffled)
    return open_guess if open_guess.confidence.sum() > guess.confidence.sum() + 1 else guess


def _decode_uncertain_sequences(layout: RaggedLayout, activation: Tensor, knowledge: Knowledge, guess: Guess) -> Guess:
    """Search from left to right where the open search failed, if the attacker's weights are exact.

    The open search needs rows that depend mostly on their own token. After blocks that normalize their output, they may
    depend mostly on the context.
    """
    if guess.confidence.mean() >= MIN_OPEN_CONFIDENCE:
        return guess
    if look_up_first_rows(layout, activation, RowDirections, knowledge, False)[2].float().mean() < 0.5:
        return guess
    is_trial = torch.arange(len(layout.lengths), device=activation.device) < TRIAL_SEQUENCE_COUNT
    token_ids, confidence = guess.tokens.clone(), guess.confidence.clone()
    for sequence_mask in filter(torch.any, (is_trial, ~is_trial)):
        part_layout, rows = layout.select_sequences(sequence_mask)
        decoded = decode_sequences(part_layout, activation[rows], knowledge, RowDirections, False, False)
        if decoded.confidence.mean() < MIN_OPEN_CONFIDENCE:
            return replace(guess, tokens=token_ids, confidence=confidence)
        token_ids[rows], confidence[rows] = decoded.tokens, decoded.confidence
    return Guess(token_ids, confidence)


def _measure_gap_fraction(layout: RaggedLayout, activation: Tensor) -> float:
    """Return the fraction of the rows that are zero between nonzero ones. Other zero rows may be unmarked padding."""
    is_visible = activation.any(-1)
    last_indices = torch.zeros_like(layout.lengths).scatter_reduce(0, layout.sequence, layout.rows * is_visible, "amax")
    is_inside = layout.mask_from_first_true(is_visible) & (layout.rows < last_indices[layout.sequence])
    return float((is_inside & ~is_visible).float().mean())


def _merge_guesses(parts: list[tuple[Tensor, Guess]]) -> Guess:
    """Join guesses that are each given with the indices of their rows. All have an order, or none has."""
    indices = torch.cat([rows for rows, _ in parts]).argsort()
    orders = [rows[guess.order] for rows, guess in parts if guess.order is not None]
    return Guess(
        torch.cat([guess.tokens for _, guess in parts])[indices],
        torch.cat([guess.confidence for _, guess in parts])[indices],
        torch.cat(orders)[indices] if orders else None,
        converged=all(guess.converged for _, guess in parts),
    )
