"""The labeled sequences that probes are trained and scored on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from splitaudit.attacks.model_free.features import WINDOW_LENGTH, ViewName, has_view, split_row_indices
from splitaudit.capture.truth import GroundTruth
from splitaudit.capture.view import SequenceTensors
from splitaudit.scoring.clusters import assign_clusters

MAX_TRAINING_ROW_COUNT = 2**17
MIN_TRAINING_FRAME_COUNT = 2


@dataclass(frozen=True)
class ProbeDataset:
    """Sequences with their truths.

    A `target` names a set of labels: "own" is each row's token, "next" is the following token, and "shuffled" is
    a permutation of "own" for the negative control.

    Attributes:
        keep_masks: For each sequence, `[row_count]`: the rows that the attacker predicts to be real.
    """

    iter_sequences: Callable[[], Iterator[SequenceTensors]]
    truths: Sequence[GroundTruth]
    keep_masks: Sequence[np.ndarray]

    def select_sequences(self, view: ViewName, selection_mask: np.ndarray) -> Iterator[tuple[int, SequenceTensors]]:
        """Yield the index and the retained rows of each selected sequence that has `view` and is not empty."""
        for index, (sequence, keep_mask) in enumerate(zip(self.iter_sequences(), self.keep_masks, strict=False)):
            if selection_mask[index] and keep_mask.any() and len(self.truths[index].order) and has_view(sequence, view):
                yield index, sequence.select_rows(torch.from_numpy(keep_mask))

    def split_into_windows(self) -> "ProbeDataset":
        """Return a dataset whose sequences have at most `WINDOW_LENGTH` rows."""
        if max(map(len, self.keep_masks)) <= WINDOW_LENGTH:
            return self
        windows_by_sequence = [split_row_indices(len(keep_mask)) for keep_mask in self.keep_masks]

        def iter_windows() -> Iterator[SequenceTensors]:
            for sequence, windows in zip(self.iter_sequences(), windows_by_sequence, strict=False):
                for row_indices in windows:
                    yield sequence.select_rows(torch.from_numpy(row_indices))

        document_ids = assign_clusters(self.truths).tolist()
        truths = []
        keep_masks = []
        for index, windows in enumerate(windows_by_sequence):
            truth = self.truths[index]
            for window_index, row_indices in enumerate(windows, start=truth.window_index):
                window_truth = truth.select_rows(row_indices)
                truths.append(replace(window_truth, document_id=document_ids[index], window_index=window_index))
                keep_masks.append(self.keep_masks[index][row_indices])
        return ProbeDataset(iter_windows, truths, keep_masks)

    def sample_training_set(self, view: ViewName, known_mask: np.ndarray) -> list[tuple[int, SequenceTensors]]:
        """Reservoir-sample as many known sequences as fit in memory, with their indices and in random order."""
        rng = np.random.default_rng(0)
        max_length = max(int(keep_mask.sum()) for keep_mask in self.keep_masks)
        reservoir: list[tuple[int, SequenceTensors]] = []
        for seen_count, (index, sequence) in enumerate(self.select_sequences(view, known_mask)):
            # Frames are padded to `max_length`, and a row's memory grows with both their width and their length.
            values_per_row = max_length + sum(rows.shape[1] for rows in sequence.messages.values())
            capacity = MAX_TRAINING_ROW_COUNT / (max_length * max(1, values_per_row / 512))
            if len(reservoir) < max(MIN_TRAINING_FRAME_COUNT, capacity):
                reservoir.append((index, sequence))
            elif (slot := rng.integers(seen_count + 1)) < len(reservoir):
                reservoir[slot] = index, sequence
        return [reservoir[slot] for slot in rng.permutation(len(reservoir))]

    def build_training_labels(self, indices: list[int], target: str) -> Tensor:
        """Return the labels of the sequences at `indices`, as `[sequence_count, max_length]` padded with -1."""
        labels = pad_sequence([self.build_labels(index, target) for index in indices], True, -1)
        if target != "shuffled":
            return labels
        shuffled_labels = np.random.default_rng(0).permutation(labels[labels >= 0].numpy())
        return labels.masked_scatter(labels >= 0, torch.from_numpy(shuffled_labels))

    def build_labels(self, index: int, target: str, substitute_tokens: np.ndarray | None = None) -> Tensor:
        """Return the label of each retained row of one sequence, and -1 where it has none.

        Args:
            substitute_tokens: A text to take the labels from, instead of the sequence's text.
        """
        order = self.truths[index].order
        tokens = self.truths[index].tokens[order] if substitute_tokens is None else substitute_tokens
        tokens = tokens[int(target == "next") : len(order)]
        labels = np.full(len(self.keep_masks[index]), -1)
        labels[order[: len(tokens)]] = tokens
        return torch.from_numpy(labels[self.keep_masks[index]])

    def convert_to_text_order(self, index: int, predictions: np.ndarray, target: str) -> np.ndarray:
        """Map one sequence's `[..., retained_row_count]` to `[..., token_count]`, with -1 for a dropped row."""
        row_predictions = np.full((*predictions.shape[:-1], len(self.keep_masks[index])), -1)
        row_predictions[..., self.keep_masks[index]] = predictions
        return np.roll(row_predictions[..., self.truths[index].order], int(target == "next"), -1)
