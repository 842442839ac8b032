"""Writing a capture, step by step."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from splitaudit.capture.format import TRUTH_KEYS, VIEW_KEYS, Manifest, Step, check_truth, check_view, write_shard
from splitaudit.common.errors import InputError, get_first_line, make_unknown_name_error
from splitaudit.common.files import create_private_directory
from splitaudit.common.wire import GRADIENTS, MESSAGES

MAX_SHARD_BYTES = 32 * 2**20
MAX_SHARD_STEPS = 64


class Recorder:
    """Streams steps to disk. Use it in a `with` block, or call `close`."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        if path.exists() and (path.is_file() or any(path.iterdir())):
            raise InputError(f"{path} already exists. Record to a new directory, or delete this one first.")
        self.path = create_private_directory(path)
        self._manifest = manifest
        self._manifest.write(path)
        self._steps = 0
        self._widths: dict[str, int] = {}
        self._pending: dict[int, Step] = {}
        self._pending_bytes = 0

    def add(self, **tensors: Any) -> None:
        """Record one step. Tensors are copied, so the caller may reuse them.

        Messages, each `[batch, rows, width]`: `activation`, `response`, `response_grad`, `activation_grad`.
        Also seen by the server, each `[batch, rows]`: `attention_mask`, `position_ids`; and `arrived`, in seconds.
        Truth, stored separately: `input_ids`, `labels`, `real_rows`, `row_positions`, `template_rows`
        (`[batch, rows]`), `document_ids`, `window_indices` and `properties` (`[batch]`).

        Raises:
            InputError: If the capture is closed, a name is unknown, or a tensor has an invalid shape, dtype or value.
        """
        if self._manifest.steps is not None:
            raise InputError(f"The capture {self.path} is closed. Call add inside the `with` block.")
        step = {key: _copy_to_tensor(key, value) for key, value in tensors.items() if value is not None}
        self._validate_step(step)
        self._append_step(step)

    def add_truth(self, truth: Step) -> None:
        """Record one step whose view is recorded by the server."""
        self._append_step({key: _copy_to_tensor(key, value) for key, value in truth.items()})

    def close(self) -> None:
        self._write_shard()
        self._manifest.steps = self._steps
        self._manifest.write(self.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def _append_step(self, step: Step) -> None:
        self._pending[self._steps] = step
        self._pending_bytes += sum(value.nbytes for value in step.values())
        self._steps += 1
        if self._pending_bytes >= MAX_SHARD_BYTES or len(self._pending) >= MAX_SHARD_STEPS:
            self._write_shard()

    def _validate_step(self, step: Step) -> None:
        """Validate the next step. `position_ids` of shape `[1, rows]` is first broadcast to the batch, in place."""
        step_index = self._steps
        positions = step.get("position_ids")
        batch_size = next((len(step[name]) for name in MESSAGES if name in step and step[name].ndim), 1)
        if positions is not None and positions.ndim == 2 and len(positions) == 1:
            step["position_ids"] = positions.repeat(batch_size, 1)
        check_truth(step_index, step, check_view(step_index, step))
        if self._manifest.mode == "inference" and any(name in step for name in GRADIENTS):
            raise InputError(f'Step {step_index} has a gradient, which inference never sends. Use mode="training".')
        widths = {name: step[name].shape[2] for name in MESSAGES if name in step}
        for name, width in widths.items():
            if self._widths.setdefault(name, width) != width:
                raise InputError(
                    f"{name} in step {step_index} has width {width}, after {self._widths[name]} in earlier steps. "
                    "Record each cut in a separate capture."
                )

    def _write_shard(self) -> None:
        # The truth is written first, so that after a crash every step of the view has its truth.
        for part, keys in (("truth", TRUTH_KEYS), ("view", VIEW_KEYS)):
            steps = {index: {key: step[key] for key in keys if key in step} for index, step in self._pending.items()}
            if any(steps.values()):
                write_shard(self.path / part, steps)
        self._pending = {}
        self._pending_bytes = 0


def _copy_to_tensor(key: str, value: Any) -> torch.Tensor:
    """Copy the argument `key` of `add` to a contiguous CPU tensor."""
    if key not in (*VIEW_KEYS, *TRUTH_KEYS):
        raise make_unknown_name_error("argument", key, (*VIEW_KEYS, *TRUTH_KEYS))
    try:
        # torch accepts no array that has negative strides or is read-only.
        value = np.array(value) if isinstance(value, np.ndarray) else value
        tensor = torch.as_tensor(value, dtype=torch.float64 if key == "arrived" else None).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{key} is not a tensor ({get_first_line(error)}). Give a tensor or an array.") from error
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
