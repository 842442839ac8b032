"""Grouping sequences: dependent ones into clusters, clusters into halves, and similar lengths into pairs."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from splitaudit.capture.truth import GroundTruth


def assign_clusters(truths: Sequence[GroundTruth]) -> np.ndarray:
    """Return `[sequence_count]` cluster indices. A document's sequences share one, as do equal documents."""
    indices_by_document: dict[tuple[bool, int], list[int]] = defaultdict(list)
    for index, truth in enumerate(truths):
        document_key = (False, index) if truth.document_id is None else (True, truth.document_id)
        indices_by_document[document_key].append(index)
    first_indices: dict[frozenset[bytes], int] = {}
    clusters = np.empty(len(truths), int)
    for indices in indices_by_document.values():
        text_key = frozenset(truths[index].tokens[truths[index].real_rows].tobytes() for index in indices)
        clusters[indices] = first_indices.setdefault(text_key, indices[0])
    return clusters


def select_auxiliary_split(truths: Sequence[GroundTruth]) -> np.ndarray:
    """Return a `[sequence_count]` mask of the sequences that are known plaintext: a random half of the clusters."""
    unique_clusters, inverse_indices = np.unique(assign_clusters(truths), return_inverse=True)
    return np.random.default_rng(0).permutation(len(unique_clusters))[inverse_indices] % 2 == 0


def pair_by_length(lengths: np.ndarray, shift: int = 1) -> np.ndarray:
    """Pair each sequence with another of similar length. A frame's length is public, and `metadata` evaluates it.

    Args:
        lengths: `[sequence_count]`.
        shift: The distance between paired sequences, when all are sorted by length.

    Returns:
        `[sequence_count]`, the index of the other sequence.
    """
    order = lengths.argsort(kind="stable")
    return np.roll(order, -shift)[order.argsort()]
