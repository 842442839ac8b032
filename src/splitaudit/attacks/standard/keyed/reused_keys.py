"""Recover a key that many rows share, by matching the rows with those that their likeliest tokens would give."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

from splitaudit.attacks.alignment import find_alignment
from splitaudit.attacks.base import Knowledge, Traffic
from splitaudit.attacks.linear import normalize_rows
from splitaudit.attacks.nearest import find_nearest_tokens
from splitaudit.attacks.standard.key_table import get_key_table
from splitaudit.attacks.standard.keyed.base import Frames
from splitaudit.attacks.standard.keyed.column_matching import ColumnMatcher
from splitaudit.attacks.standard.keyed.decoding import decode_sequences
from splitaudit.attacks.standard.keyed.first_rows import look_up_first_rows
from splitaudit.attacks.standard.keyed.gram import QuickRowProducts
from splitaudit.attacks.standard.keyed.rows import RowMagnitudes, compute_root_magnitudes, get_table_index
from splitaudit.attacks.standard.keyed.selection import (
    TYPICAL_LENGTH,
    get_public_frames,
    sample_frames,
)
from splitaudit.attacks.standard.keyed.sorted_rows import SortedRows
from splitaudit.attacks.standard.precompute import get_context_index, get_first_rows
from splitaudit.attacks.standard.token_index import MatchScore, compute_key_cosines
from splitaudit.models.candidate_forward import RaggedLayout

# Signs are fitted on so many rows.
MIN_SIGN_ROWS = 96
MAX_SIGN_ROWS = 1024
SIGN_ITERATIONS = 2
# A rotation is fitted on the confident sequences among this many rows for each column.
ROTATION_ROWS_PER_COLUMN = 2.5
MIN_MEAN_CONFIDENCE = 0.8
# Rows share a key if they correlate by this fraction of the correlation of public rows.
MIN_SHARING = 0.3


def remove_permutation(
    layout: RaggedLayout, activation: Tensor, invariant_class: type[SortedRows], knowledge: Knowledge, is_shuffled: bool
) -> tuple[Tensor, Tensor]:
    """Undo a permutation of the columns that the rows of a sequence, or of all sequences, share.

    Returns:
        The `[row_count, hidden_size]` rows, and the `[sequence_count]` mask of the sequences that were restored.
    """

    def encode_rows(rows: Tensor) -> Tensor:
        magnitudes = compute_root_magnitudes(rows)
        return normalize(magnitudes - magnitudes.mean(-1, keepdim=True), dim=-1)

    restored, is_restored = activation.clone(), torch.zeros_like(layout.lengths, dtype=torch.bool)
    groups = _find_key_groups(layout, activation, knowledge, encode_rows, torch.clone)
    if groups:
        matcher = ColumnMatcher(layout, activation, invariant_class, knowledge, is_shuffled)
        if len(groups) > 1 and not is_shuffled:
            matcher.learn_shared_first_rows()
        for group in groups:
            if (columns := matcher.find_permutation(group)) is not None:
                row_mask = torch.isin(layout.sequence, group)
                restored[row_mask], is_restored[group] = activation[row_mask][:, columns], True
    return restored, is_restored


def remove_signs(
    layout: RaggedLayout, activation: Tensor, knowledge: Knowledge, is_shuffled: bool
) -> tuple[Tensor, Tensor]:
    """Undo signs that are a shared sign for each column times one for each row. Returns as `remove_permutation`."""
    restored, is_restored = activation.clone(), torch.zeros_like(layout.lengths, dtype=torch.bool)
    groups = _find_key_groups(
        layout,
        activation,
        knowledge,
        lambda rows: normalize(rows.sign(), dim=-1),
        lambda cosines: cosines.square() - 1 / activation.shape[1],
    )
    groups = [group for group in groups if layout.lengths[group].sum() >= MIN_SIGN_ROWS]
    if not groups:
        return restored, is_restored
    key_table, index = get_key_table(knowledge), get_table_index(knowledge, ignores_signs=True)
    token_ids = find_nearest_tokens(index.project_rows(activation), index.keys, 1)[:, 0]
    first_ids, first_rows, _ = look_up_first_rows(layout, activation, RowMagnitudes, knowledge, is_shuffled)
    group_rows = [layout.rows[torch.isin(layout.sequence, group)] for group in groups]
    for iteration in range(SIGN_ITERATIONS):
        if iteration:
            token_ids = _guess_tokens_up_to_sign(restored, get_context_index(knowledge))
        predicted = normalize_rows(key_table[:, token_ids]).mean(0)
        predicted[first_rows] = normalize_rows(get_first_rows(knowledge)[first_ids])
        products = normalize_rows(activation) * predicted
        for rows in group_rows:
            column_signs = torch.linalg.svd(products[rows[:MAX_SIGN_ROWS]].sign(), full_matrices=False).Vh[0].sign()
            signs = column_signs * (products[rows] @ column_signs).sign()[:, None]
            restored[rows] = activation[rows] * signs.to(activation)
    is_restored[torch.cat(groups)] = True
    return restored, is_restored


def remove_rotation(layout: RaggedLayout, activation: Tensor, knowledge: Knowledge) -> tuple[Tensor, Tensor]:
    """Undo a rotation that all sequences share, by decoding a few. Returns as `remove_permutation`."""
    is_restored = torch.zeros_like(layout.lengths, dtype=torch.bool)
    sample_mask = layout.starts < ROTATION_ROWS_PER_COLUMN * activation.shape[1]
    if sample_mask.all() or len(_find_key_groups(layout, activation, knowledge, normalize_rows, torch.clone)) != 1:
        return activation, is_restored
    sample, rows = layout.select_sequences(sample_mask)
    guess = decode_sequences(sample, activation[rows], knowledge, QuickRowProducts, is_shuffled=False, has_gaps=False)
    is_read = sample.sequence.bincount(guess.confidence) > MIN_MEAN_CONFIDENCE * sample.lengths
    if sample.lengths[is_read].sum() < activation.shape[1]:
        return activation, is_restored
    known, known_rows = sample.select_sequences(is_read)
    known_traffic = Traffic(known, {"activation": activation[rows[known_rows]]})
    mapping = find_alignment(known_traffic, guess.tokens[known_rows], knowledge)
    return (activation, is_restored) if mapping is None else (activation.float() @ mapping, ~is_restored)


def _guess_tokens_up_to_sign(rows: Tensor, index: MatchScore) -> Tensor:
    """Return the `[row_count]` tokens whose keys are nearest to each row or to its negative."""
    projections = index.project_rows(rows)
    candidate_ids = torch.cat([find_nearest_tokens(sign * projections, index.keys, 1) for sign in (1, -1)], 1)
    cosines = compute_key_cosines(index.keys, projections, candidate_ids)
    return candidate_ids.gather(1, cosines.abs().argmax(1, keepdim=True))[:, 0]


def _find_key_groups(
    layout: RaggedLayout,
    activation: Tensor,
    knowledge: Knowledge,
    encode_rows: Callable[[Tensor], Tensor],
    score: Callable[[Tensor], Tensor],
) -> list[Tensor]:
    """Return the indices of the sequences that share each key: all in one group, each alone, or no group.

    Args:
        encode_rows: Maps rows to unit features that are unrelated under different keys.
        score: Maps the cosines of features to values whose mean is 0 for unrelated ones.
    """

    def measure_sharing(frames: Frames) -> tuple[Tensor, Tensor]:
        mask = frames.visible_mask[:, 1:TYPICAL_LENGTH]
        features, sequences = encode_rows(frames.rows[:, 1:TYPICAL_LENGTH][mask]), mask.nonzero()[:, 0]
        scores, is_same = score(features @ features.T), sequences[:, None] == sequences
        return scores[is_same.triu(1)].mean(), scores[~is_same].mean()

    if (frames := sample_frames(layout, activation)) is None:
        return []
    within, across = measure_sharing(frames)
    public_within, public_across = measure_sharing(get_public_frames(knowledge))
    indices = torch.arange(len(layout.lengths), device=within.device)
    if across > MIN_SHARING * public_across.maximum(within):
        return [indices]
    return [*indices.split(1)] if within > MIN_SHARING * public_within else []
