"""Per-row features for the probes, including those that are invariant to a secret rotation of each frame."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from splitaudit.attacks.linear import normalize_rows
from splitaudit.capture.view import SequenceTensors
from splitaudit.common.wire import Message, get_first_gradient

NEIGHBOR_COUNT = 8
# Five summary statistics, two lists of the largest cosines, and the position.
INVARIANT_COUNT = 5 + 2 * NEIGHBOR_COUNT + 1
ROW_PAIRS_PER_BATCH = 2**22
# A frame's cosine matrix is quadratic in its length, so a longer frame is split into windows.
WINDOW_LENGTH = 512

ViewName = Literal["forward", "gradient", "joint", "cross-gram", "combined", "response", "returned"]
_SINGLE_MESSAGE_VIEWS: dict[ViewName, Message] = {
    "forward": "activation",
    "response": "response",
    "returned": "activation_grad",
}


@dataclass(frozen=True)
class Features:
    """The features of a batch of frames, padded to the longest.

    Attributes:
        coordinates: `[frame_count, length, width]`, the normalized rows. For the `cross-gram` view, the invariants
            of the transposed cosines.
        invariants: `[frame_count, length, invariant_count]`.
        cosines: `[frame_count, length, length]`, between the rows of each frame.
        mask: `[frame_count, length]`, false for padding.
    """

    coordinates: Tensor
    invariants: Tensor
    cosines: Tensor
    mask: Tensor

    def __getitem__(self, indices: Tensor) -> "Features":
        return Features(self.coordinates[indices], self.invariants[indices], self.cosines[indices], self.mask[indices])

    def __len__(self) -> int:
        return len(self.mask)

    def concatenate_columns(self) -> Tensor:
        """Return `[frame_count, length, width + invariant_count]`: the coordinates, then the invariants."""
        return torch.cat([self.coordinates, self.invariants], -1)


def split_row_indices(length: int) -> list[np.ndarray]:
    """Split `range(length)` evenly into the fewest windows of at most WINDOW_LENGTH rows."""
    return np.array_split(np.arange(length), max(1, math.ceil(length / WINDOW_LENGTH)))


def batch_frames(sequences: Iterable[SequenceTensors]) -> Iterator[list[SequenceTensors]]:
    """Yield batches in order, each with one set of messages and at most ROW_PAIRS_PER_BATCH padded cosines."""
    for _, group in groupby(sequences, lambda sequence: tuple(sequence.messages)):
        batch: list[SequenceTensors] = []
        max_length = 0
        for sequence in group:
            if batch and (len(batch) + 1) * max(64, max_length, len(sequence)) ** 2 > ROW_PAIRS_PER_BATCH:
                yield batch
                batch = []
                max_length = 0
            batch.append(sequence)
            max_length = max(max_length, len(sequence))
        yield batch


def get_gradient(sequence: SequenceTensors) -> Tensor | None:
    message = get_first_gradient(sequence.messages)
    return sequence.messages[message] if message else None


def has_view(sequence: SequenceTensors, view: ViewName) -> bool:
    """Return whether `sequence` has the messages that `extract_features` needs for `view`."""
    if view == "returned" and "response_grad" not in sequence.messages:
        # With no other gradient, the `gradient` view already uses `activation_grad`.
        return False
    if view in _SINGLE_MESSAGE_VIEWS:
        return _SINGLE_MESSAGE_VIEWS[view] in sequence.messages
    activation = sequence.messages.get("activation")
    gradient = get_gradient(sequence)
    if view == "gradient":
        return gradient is not None
    if activation is None or gradient is None:
        return False
    return view != "cross-gram" or activation.shape == gradient.shape


def extract_features(sequences: Sequence[SequenceTensors], view: ViewName) -> Features:
    """Compute the features of one view.

    Args:
        sequences: Sequences for which `has_view` is true.
        view: `forward`, `gradient`, `response` and `returned` use one message each. `joint` concatenates the
            activation and the gradient, `cross-gram` uses the cosines between the two, and `combined` concatenates
            the features of `forward`, `gradient` and `cross-gram`.
    """
    if view == "combined":
        return _extract_combined_features(sequences)
    mask = pad_sequence([torch.ones_like(sequence.positions).bool() for sequence in sequences], batch_first=True)
    positions = pad_sequence([sequence.positions for sequence in sequences], batch_first=True)
    if view in _SINGLE_MESSAGE_VIEWS:
        rows = _pad_frames(sequence.messages[_SINGLE_MESSAGE_VIEWS[view]] for sequence in sequences)
    elif view == "gradient":
        rows = _pad_frames(map(get_gradient, sequences))
    else:
        activations = _pad_frames(sequence.messages["activation"] for sequence in sequences)
        gradients = _pad_frames(map(get_gradient, sequences))
        if view == "cross-gram":
            return _extract_cross_gram_features(activations, gradients, positions, mask)
        rows = torch.cat([_divide_by_median_norm(activations, mask), _divide_by_median_norm(gradients, mask)], -1)
    coordinates = normalize_rows(rows)
    cosines = coordinates @ coordinates.mT
    return Features(coordinates, _compute_invariants(cosines, compute_log_norms(rows), positions, mask), cosines, mask)


def compute_log_norms(rows: Tensor) -> Tensor:
    """Compute the logarithm of each row's L2 norm. It is finite for a zero row."""
    return rows.double().norm(dim=-1).clamp_min(1e-40).log().float()


def _extract_cross_gram_features(activations: Tensor, gradients: Tensor, positions: Tensor, mask: Tensor) -> Features:
    cosines = normalize_rows(activations) @ normalize_rows(gradients).mT
    activation_invariants = _compute_invariants(cosines, cosines.diagonal(dim1=1, dim2=2), positions, mask)
    gradient_invariants = _compute_invariants(cosines.mT, compute_log_norms(gradients), positions, mask)
    return Features(gradient_invariants, activation_invariants, cosines, mask)


def _extract_combined_features(sequences: Sequence[SequenceTensors]) -> Features:
    """Keep the invariants of each message, which the decoy study's `joint` view merges into one set of cosines."""
    forward = extract_features(sequences, "forward")
    gradient = extract_features(sequences, "gradient")
    invariants = [forward.invariants, gradient.invariants]
    if forward.coordinates.shape == gradient.coordinates.shape:
        cross_gram = extract_features(sequences, "cross-gram")
        invariants += [cross_gram.coordinates, cross_gram.invariants]
    coordinates = torch.cat([forward.coordinates, gradient.coordinates], -1)
    return Features(coordinates, torch.cat(invariants, -1), gradient.cosines, forward.mask)


def _compute_invariants(cosines: Tensor, row_values: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
    """Compute the decoy study's rotation invariants, as `[frame_count, length, INVARIANT_COUNT]`.

    Args:
        cosines: `[frame_count, length, length]`. The diagonal and the padding are ignored.
        row_values: `[frame_count, length]`, the first invariant, such as the log norm.
        positions: `[frame_count, length]`, the last invariant: each row's position as sent.
    """
    pair_mask = mask[:, None] & ~torch.eye(mask.shape[1], dtype=torch.bool, device=mask.device)

    def select_largest(values: Tensor, count: int) -> Tensor:
        return pad(values.where(pair_mask, -1), (0, NEIGHBOR_COUNT), value=-1).topk(count).values

    pair_counts = pair_mask.sum(-1).clamp_min(1)
    mean = (cosines * pair_mask).sum(-1) / pair_counts
    std = (((cosines - mean[..., None]) * pair_mask).square().sum(-1) / pair_counts).sqrt()
    largest = select_largest(cosines, NEIGHBOR_COUNT)
    largest_absolute = select_largest(cosines.abs(), NEIGHBOR_COUNT)
    minimum = -select_largest(-cosines, 1)[..., 0]
    summary = torch.stack([row_values, mean, std, largest[..., 0], minimum], -1)
    return torch.cat([summary, largest, largest_absolute, positions[..., None]], -1)


def _divide_by_median_norm(rows: Tensor, mask: Tensor) -> Tensor:
    """The median excludes zero rows, which may be the majority."""
    norms = rows.double().norm(dim=-1)[mask]
    return rows / norms[norms > 0].median().float() if norms.any() else rows


def _pad_frames(frames: Iterable[Tensor | None]) -> Tensor:
    return pad_sequence([frame.float() for frame in frames if frame is not None], batch_first=True)
