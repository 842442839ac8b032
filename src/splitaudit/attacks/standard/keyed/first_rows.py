"""A first row has no context, so under any invariant it can be compared with the whole vocabulary."""

import math

import torch
from torch import Tensor

from splitaudit.attacks.base import Knowledge
from splitaudit.attacks.standard.keyed.base import Frames, Invariant, split_batches
from splitaudit.models.candidate_forward import RaggedLayout

ERRORS_PER_BATCH = 2**23
# A first row matches exactly if its error is this many times lower than that of the token at this rank.
MIN_EXACT_ERROR_RATIO = 4.0
RUNNER_UP_RANK = 8


def find_first_errors(invariant: Invariant, is_shuffled: bool) -> tuple[Tensor, Tensor]:
    """Return each first token's lowest error and the row that gives it, each `[sequence_count, vocabulary_size]`."""
    frames = invariant.frames
    is_padding = frames.list_targets(0, is_shuffled) >= frames.lengths[:, None]
    batch_size = max(1, ERRORS_PER_BATCH // frames.visible_mask.numel())
    minima = [
        invariant.compute_first_errors(is_padding.shape[1], slice(start, start + batch_size))
        .masked_fill(is_padding[:, None], math.inf)
        .min(2)
        for start in range(0, invariant.knowledge.scorer.vocabulary_size, batch_size)
    ]
    return torch.cat([errors for errors, _ in minima], 1), torch.cat([rows for _, rows in minima], 1)


def mask_exact_matches(errors: Tensor) -> Tensor:
    """Return whether one token stands out in each row of `[sequence_count, vocabulary_size]` errors."""
    lowest_errors = errors.topk(RUNNER_UP_RANK, largest=False).values
    return lowest_errors[:, -1] > MIN_EXACT_ERROR_RATIO * lowest_errors[:, 0]


def look_up_first_rows(
    layout: RaggedLayout, activation: Tensor, invariant_class: type[Invariant], knowledge: Knowledge, is_shuffled: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each sequence's nearest first token, the index of its row, and whether it matches exactly."""
    sequences = [rows if is_shuffled else rows[:1] for rows in activation.split(layout.lengths.tolist())]
    results = []
    for batch in split_batches([*range(len(sequences))], [*map(len, sequences)]):
        invariant = invariant_class(knowledge, Frames.from_sequences([sequences[index] for index in batch]))
        errors, rows = find_first_errors(invariant, is_shuffled)
        token_ids = errors.argmin(1)
        first_rows = layout.starts[batch] + rows.gather(1, token_ids[:, None])[:, 0]
        results.append((token_ids, first_rows, mask_exact_matches(errors)))
    token_ids, first_rows, is_exact = (torch.cat(values) for values in zip(*results, strict=True))
    return token_ids, first_rows, is_exact
