"""Detecting that two frames carry the same document, even if their rows are noised, shuffled or rotated."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence

from splitaudit.attacks.linear import normalize_rows
from splitaudit.attacks.model_free.features import compute_log_norms

FINGERPRINT_ROW_COUNT = 80
MAX_ELEMENT_COUNT = 2**27
MAX_FRAME_COUNT = 4096
QUANTILE_COUNT = 12
# Five standard deviations, squared as in `compute_similarity`.
MIN_LINK_SCORE = 25.0
# A repeat lies within this multiple of the distance to the nearest linked frame.
MAX_DISTANCE_RATIO = 1.5
# Converts the median absolute deviation of a normal distribution to its standard deviation.
_MAD_TO_STD = 1.48


def compute_max_frame_count(width: int, length: int) -> int:
    """Return how many `[length, width]` frames may be compared at once within the memory limit."""
    return max(16, min(MAX_FRAME_COUNT, MAX_ELEMENT_COUNT // (width * length)))


def compute_similarity(queries: Sequence[Tensor], references: Sequence[Tensor]) -> Tensor:
    """Score every pair of `[length, width]` frames.

    Returns:
        `[len(queries), len(references)]`: the sum, over the fingerprints, of the squared positive part of the
        cosine's robust z-score.
    """
    length = _get_fingerprint_length([*queries, *references])
    query_fingerprints = _compute_fingerprints(queries, length)
    reference_fingerprints = query_fingerprints if references is queries else _compute_fingerprints(references, length)
    scores = torch.zeros(len(queries), len(references))
    for query, reference in zip(query_fingerprints, reference_fingerprints, strict=True):
        cosines = query @ reference.T
        deviations = cosines - cosines.median()
        std = _MAD_TO_STD * deviations.abs().median()
        scores += (deviations / std.clamp_min(1e-4)).relu().square()
    return scores


def average_linked_frames(frames: Sequence[Tensor], scores: Tensor, index: int) -> Tensor:
    """Average `frames[index]` with its likely repeats, which divides independent noise by the root of their count.

    Args:
        scores: `compute_similarity(frames, frames)`.

    Returns:
        A float32 tensor of the shape of `frames[index]`.
    """
    frame = frames[index]
    min_score = max(MIN_LINK_SCORE, float(scores[index].topk(2).values[1]) / 4)
    # A defense of text may give repeats different lengths. Their common leading rows are compared and averaged.
    linked_frames = [
        frames[other_index][: len(frame)]
        for other_index in (scores[index] > min_score).nonzero()[:, 0].tolist()
        if other_index != index
    ]
    # A text that differs in a few tokens is linked too, and averaging it in would corrupt those tokens.
    distances = [
        float((normalize_rows(other) - normalize_rows(frame[: len(other)])).norm()) / len(other) ** 0.5
        for other in linked_frames
    ]
    max_distance = MAX_DISTANCE_RATIO * min(distances, default=0.0)
    repeats = [other for other, distance in zip(linked_frames, distances, strict=True) if distance <= max_distance]
    return pad_sequence([rows.float() for rows in (frame, *repeats)], padding_value=torch.nan).nanmean(1)


def predict_rows_from_token_means(
    known_frames: Sequence[Tensor], known_ids: Sequence[Tensor], query_ids: Sequence[Tensor]
) -> list[Tensor]:
    """Predict a text's rows without a model, from each token's mean row in the known plaintext.

    Args:
        known_frames: `[length, width]` for each known sequence.
        known_ids: `[length]` for each known sequence.
        query_ids: `[length]` for each text to predict.

    Returns:
        `[length, width]` centered rows for each query. The row of an unseen token is zero.
    """
    rows = normalize_rows(torch.cat([*known_frames]))
    unique_ids, inverse_indices = torch.cat([*known_ids, *query_ids]).unique(return_inverse=True)
    known_indices, query_indices = inverse_indices.tensor_split([len(rows)])
    sums = rows.new_zeros(len(unique_ids), rows.shape[1]).index_add_(0, known_indices, rows - rows.mean(0))
    means = sums / (known_indices.bincount(minlength=len(unique_ids))[:, None] + 1)
    return list(means[query_indices].split([len(token_ids) for token_ids in query_ids]))


def summarize_frames(frames: Sequence[Tensor]) -> Tensor:
    """Compute `[len(frames), width + 2 * QUANTILE_COUNT]` features for a classifier of whole documents."""
    _, _, mean_rows, quantiles = _compute_fingerprints(frames, _get_fingerprint_length(frames))
    return torch.cat([mean_rows, quantiles], 1)


def _get_fingerprint_length(frames: Sequence[Tensor]) -> int:
    return min(FINGERPRINT_ROW_COUNT, max(map(len, frames)))


def _compute_fingerprints(frames: Sequence[Tensor], length: int) -> list[Tensor]:
    """Compute four `[len(frames), feature_count]` unit-norm fingerprints from the first `length` rows.

    Returns:
        The rows; their cosines, which are invariant to rotation; their mean, which is invariant to shuffling; and
        the quantiles of their cosines and norms, which are invariant to both.
    """
    # `rows` is as large as all the frames, so it is allocated once and modified in place.
    rows = torch.zeros(len(frames), length, frames[0].shape[1])
    log_norms = torch.zeros(len(frames), length)
    for index, frame in enumerate(frames):
        first_rows = frame[:length].float().cpu()
        rows[index, : len(first_rows)] = normalize_rows(first_rows)
        log_norms[index, : len(first_rows)] = compute_log_norms(first_rows)
    row_mask = torch.arange(length) < torch.tensor([len(frame) for frame in frames])[:, None]
    pair_mask = row_mask[:, :, None] & row_mask[:, None] & ~torch.eye(length, dtype=torch.bool)
    cosines = rows @ rows.mT
    quantiles = torch.cat([_compute_quantiles(cosines, pair_mask), _compute_quantiles(log_norms, row_mask)], 1)
    quantiles = (quantiles - quantiles.mean(0)) / (quantiles.std(0, correction=0) + 1e-4)
    _center_in_place(cosines, pair_mask)
    _center_in_place(rows, row_mask[..., None])
    rows /= (rows.norm(dim=(0, 1)) / row_mask.numel() ** 0.5).clamp_min(1e-12)
    fingerprints = [rows.flatten(1), cosines.flatten(1), rows.sum(1), quantiles]
    return [normalize(fingerprint, out=fingerprint) for fingerprint in fingerprints]


def _compute_quantiles(values: Tensor, mask: Tensor) -> Tensor:
    """Return `[frame_count, QUANTILE_COUNT]` quantiles of each frame's entries in `mask`, or 0 if it has none."""
    levels = torch.linspace(0, 1, QUANTILE_COUNT)
    return values.where(mask, torch.nan).flatten(1).nanquantile(levels, 1).T.nan_to_num()


def _center_in_place(values: Tensor, mask: Tensor) -> None:
    """Subtract the mean over frames at each position, and zero the entries outside `mask`."""
    mean = values.mul_(mask).sum(0) / mask.sum(0).clamp_min(1)
    values.sub_(mean).mul_(mask)
