"""`metadata`: what the sizes of frames, and the time between steps, reveal of the documents' lengths."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from splitaudit.channels.base import AuditContext, UnmeasurableError
from splitaudit.channels.distinguishing import evaluate_with_controls
from splitaudit.channels.outcome import EvaluatorOutcome, collect_outcomes
from splitaudit.common.randomness import fork_seeded_rng
from splitaudit.common.wire import Channel
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.scoring.clusters import assign_clusters
from splitaudit.scoring.thresholds import Thresholds
from splitaudit.simulation.labeled_capture import LabeledCapture
from splitaudit.stats.ranks import LabeledScores

# Padding to a smaller multiple than this leaves the lengths nearly exact.
MIN_PADDING_MULTIPLE = 16
QUESTION = "longer documents from shorter ones"


class MetadataEvaluator:
    name = "frame-size"

    def list_attack_names(self) -> list[str]:
        return [self.name, "timing"]

    def evaluate(
        self, context: AuditContext, channel: Channel, thresholds: Thresholds, previous: EvaluatorOutcome
    ) -> EvaluatorOutcome:
        return collect_outcomes(self._run_attacks(context, thresholds.split_alpha(2)))

    def _run_attacks(self, context: AuditContext, thresholds: Thresholds) -> Iterator[EvaluatorOutcome]:
        sources = context.inputs.sources
        truths = [truth for source in sources for truth in source.truths]
        lengths = np.array([len(truth.get_user_tokens()) for truth in truths])
        clusters = assign_clusters(truths)
        # A padding defense declares that lengths show up to its multiple, so they are compared within such a bucket.
        padding_multiple = _get_padding_multiple(context.defenses)
        buckets = -(-lengths // padding_multiple) if padding_multiple else np.zeros_like(lengths)
        frame_sizes = _count_frame_rows(sources, [source.view.masks for source in sources])
        observed = LabeledScores(frame_sizes, _label_longer_half(lengths, buckets), buckets, clusters)

        planted = _plant_size_leak(sources, clusters, shares_fraction=False)
        leak_description = "these frames, cut to random lengths"
        yield evaluate_with_controls(self.name, QUESTION, observed, planted, leak_description, thresholds)

        intervals = np.concatenate([_compute_step_intervals(source, source.view.arrived) for source in sources])
        if np.isfinite(intervals).any():
            planted = _plant_timing_leak(sources, clusters, np.isfinite(intervals))
            leak_description = "these steps, cut to random lengths and paced by them"
            observed_timing = replace(observed, scores=intervals)
            yield evaluate_with_controls("timing", QUESTION, observed_timing, planted, leak_description, thresholds)

        is_timed = all(np.isfinite(source.view.arrived).all() for source in sources)
        notes = []
        if padding_multiple and np.ptp(buckets):
            notes.append(f"Lengths still show to the next multiple of {padding_multiple}.")
        if not np.ptp(lengths):
            notes.append("The documents all have one length.")
        if not is_timed:
            notes.append("Timing was not measured: it needs `arrived` for every step, as `serve --record` writes.")
        reason = " ".join(notes) or None
        # A simulated system has no timing to measure, and documents of one length have no length to leak.
        if not is_timed and not context.inputs.target_system and len(observed.select_usable().scores):
            raise UnmeasurableError(reason)
        yield EvaluatorOutcome(reason=reason)


def _get_padding_multiple(defenses: DefensePipeline) -> int | None:
    """Return the first declared multiple of at least `MIN_PADDING_MULTIPLE`."""
    multiples = (properties.padding_multiple or 0 for properties in defenses.properties)
    return next((multiple for multiple in multiples if multiple >= MIN_PADDING_MULTIPLE), None)


def _plant_size_leak(sources: list[LabeledCapture], clusters: np.ndarray, shares_fraction: bool) -> LabeledScores:
    """Return the sizes of randomly truncated frames, each labeled by whether it is in the longer half."""
    sizes = _count_frame_rows(sources, [_truncate_masks(source.view.masks, shares_fraction) for source in sources])
    single_bucket = np.zeros(len(sizes), int)
    return LabeledScores(sizes, _label_longer_half(sizes, single_bucket), single_bucket, clusters)


def _plant_timing_leak(sources: list[LabeledCapture], clusters: np.ndarray, is_timed: np.ndarray) -> LabeledScores:
    """Return the intervals between randomly truncated steps, if each lasted as long as its longest frame."""
    intervals = []
    for source in sources:
        masks = _truncate_masks(source.view.masks, shares_fraction=True)
        arrival_times = np.cumsum([float(mask.sum(1).max()) for mask in masks])
        intervals.append(_compute_step_intervals(source, arrival_times))
    scores = np.where(is_timed, np.concatenate(intervals), np.nan)
    # The truncation is seeded, so these labels belong to the same masks.
    return replace(_plant_size_leak(sources, clusters, shares_fraction=True), scores=scores)


def _count_frame_rows(sources: list[LabeledCapture], masks_by_source: list[list[Tensor]]) -> np.ndarray:
    """Return the row count of each sequence that has a truth, as floats of shape `[sequence_count]`."""
    row_counts = []
    for source, masks in zip(sources, masks_by_source, strict=True):
        row_counts += [int(frame_mask.sum()) for mask in masks for frame_mask in mask][: len(source.truths)]
    return np.array(row_counts, float)


def _truncate_masks(masks: list[Tensor], shares_fraction: bool) -> list[Tensor]:
    """Keep a random fraction of each frame's rows, from its start.

    Args:
        masks: For each step, `[batch_size, length]`.
        shares_fraction: Whether all frames of one step keep the same fraction.
    """
    with fork_seeded_rng("lengths"):
        fractions = [torch.rand(1 if shares_fraction else len(mask), 1) for mask in masks]
    return [
        mask & (mask.cumsum(1) - 1 <= fraction * mask.sum(1, True))
        for mask, fraction in zip(masks, fractions, strict=True)
    ]


def _label_longer_half(lengths: np.ndarray, buckets: np.ndarray) -> np.ndarray:
    """Return whether each length is above the threshold that splits its bucket most evenly."""
    is_longer = np.zeros(len(lengths), bool)
    for bucket in np.unique(buckets):
        bucket_mask = buckets == bucket
        unique_lengths, counts = np.unique(lengths[bucket_mask], return_counts=True)
        imbalances = np.abs(counts.cumsum() - counts.sum() / 2)[: max(1, len(unique_lengths) - 1)]
        is_longer[bucket_mask] = lengths[bucket_mask] > unique_lengths[imbalances.argmin()]
    return is_longer


def _compute_step_intervals(source: LabeledCapture, arrival_times: Iterable[float]) -> np.ndarray:
    """Return for each sequence the time from the preceding step to the following one, or NaN if either is unknown."""
    padded_times = np.array([np.nan, *arrival_times, np.nan])
    batch_sizes = [len(mask) for mask in source.view.masks]
    return np.repeat(padded_times[2:] - padded_times[:-2], batch_sizes)[: len(source.truths)]
