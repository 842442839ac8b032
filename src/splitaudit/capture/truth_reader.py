"""Reading the ground truth of a capture. Attacks must not import this module."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from splitaudit.capture.format import SEQUENCE_KEYS, Step, check_truth, read_steps
from splitaudit.capture.truth import GroundTruth
from splitaudit.capture.view import View
from splitaudit.common.errors import InputError


def read_truth(view: View, truth_directory: Path | None = None) -> list[GroundTruth]:
    """Read the ground truth of each sequence of `view`.

    Args:
        truth_directory: The capture in which a client stored the truth. With None, it is read from `view.path`.

    Returns:
        One entry for each sequence. A client that was killed has no truth for its last steps, so with
        `truth_directory` the list may be shorter than `view`.

    Raises:
        InputError: If a step has no `input_ids`, or if its truth and its view differ in shape.
    """
    capture_directory = truth_directory or view.path
    steps = dict(read_steps(capture_directory, "truth"))
    step_masks = view.masks[: max(1, len(steps))] if truth_directory else view.masks
    truths: list[GroundTruth] = []
    for step_index, masks in enumerate(step_masks):
        step = steps.get(step_index, {})
        if "input_ids" not in step:
            remedy = "Give the client's run directory as --truth" if view.manifest.session else "Record input_ids too"
            raise InputError(
                f"The capture {capture_directory} has no input_ids for step {step_index}, so it cannot be scored. "
                f"{remedy}, or use `splitaudit recover`, which needs no truth."
            )
        check_truth(step_index, step, (view.batch_sizes[step_index], masks.shape[1]))
        truths += _split_step(step, masks, view.batch_indices[step_index])
    return truths


def _split_step(step: Step, masks: Tensor, batch_indices: Tensor) -> Iterator[GroundTruth]:
    """Yield the ground truth of each sequence of `step`.

    Args:
        masks: `[sequence_count, row_count]`, the rows of each sequence.
        batch_indices: `[sequence_count]`, the batch index of each sequence.
    """
    token_ids = step["input_ids"].long()
    real_rows = step.get("real_rows", torch.ones_like(token_ids)).bool()
    label_mask = step.get("labels", torch.full_like(token_ids, -1)) >= 0
    row_positions = step.get("row_positions", torch.zeros_like(token_ids))
    is_packed = batch_indices.bincount() > 1
    for batch_index, mask in zip(batch_indices.tolist(), masks, strict=True):
        sequence_values = {key: int(step[key][batch_index]) for key in SEQUENCE_KEYS if key in step}
        is_real = real_rows[batch_index, mask].numpy()
        real_positions = row_positions[batch_index, mask].numpy()[is_real]
        truth = GroundTruth(
            tokens=token_ids[batch_index, mask].numpy(),
            real_rows=is_real,
            label_mask=label_mask[batch_index, mask].numpy(),
            order=np.flatnonzero(is_real)[real_positions.argsort(kind="stable")],
            document_id=None if is_packed[batch_index] else sequence_values.get("document_ids"),
            attribute_label=sequence_values.get("properties"),
            template=step["template_rows"][batch_index, mask].bool().numpy() if "template_rows" in step else None,
            window_index=sequence_values.get("window_indices", 0),
        )
        if "original_text" in step:
            truth = _add_original_text(truth, step["original_text"][batch_index].numpy(), np.sort(real_positions))
        yield truth


def _add_original_text(truth: GroundTruth, original_text: np.ndarray, sorted_positions: np.ndarray) -> GroundTruth:
    """`original_text` is `[original_length, 4]`. `sorted_positions` are those of the rows in `truth.order`."""
    token_ids, positions, is_template, is_labeled = original_text[original_text[:, 0] >= 0].T
    original = replace(
        truth,
        tokens=token_ids,
        real_rows=np.ones(len(token_ids), bool),
        label_mask=is_labeled > 0,
        order=np.arange(len(token_ids)),
        template=is_template > 0,
    )
    indices = np.where(np.isin(positions, sorted_positions), sorted_positions.searchsorted(positions), -1)
    return replace(truth, original=original, original_indices=indices)
