"""The capture format on disk, and the validation of a step. docs/recording.md describes it."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from splitaudit.common.errors import InputError, format_validation_errors, get_first_line
from splitaudit.common.files import write_file
from splitaudit.common.wire import MESSAGES, Mode

VERSION = 1
MANIFEST = "manifest.json"
MAX_MANIFEST_BYTES = 2**20
# The limits for one tensor in one step.
MAX_ROWS = 2**20
MAX_ELEMENTS = 2**31
VIEW_KEYS = (*MESSAGES, "attention_mask", "position_ids", "arrived", "shared_context")
SEQUENCE_KEYS = ("document_ids", "window_indices", "properties")
_TRUTH_ROW_KEYS = ("input_ids", "labels", "real_rows", "row_positions", "template_rows")
# `original_text` is `[batch, original_length, 4]`, where a defense of text ran. For each original token it has the id
# (-1 for padding), the `row_positions` value of the aligned row (or -1), and whether it is template and labeled.
TRUTH_KEYS = (*_TRUTH_ROW_KEYS, *SEQUENCE_KEYS, "original_text")

Part = Literal["view", "truth"]
Step = dict[str, Tensor]


class Manifest(BaseModel):
    format: Literal["splitaudit-capture"] = "splitaudit-capture"
    version: int = VERSION
    model: str | None = None
    cut: str | None = None
    mode: Mode = "training"
    defenses: list[str] = []
    # Joins a server's view with the truth that its client stored.
    session: str | None = None
    # Written when recording ends, so it stays None if the process was killed.
    steps: int | None = None
    # Whether hooks collected the messages, how many times they missed traffic, and the first reason.
    attached: bool = False
    left_out: int = 0
    left_out_reason: str | None = None

    @property
    def is_complete(self) -> bool:
        """Whether a message that a step lacks was never sent."""
        return bool(self.session or self.attached) and not self.left_out

    def write(self, capture_directory: Path) -> None:
        write_file(capture_directory / MANIFEST, self.model_dump_json(indent=2))

    @classmethod
    def read(cls, capture_directory: Path) -> "Manifest":
        """Read the manifest. Raises InputError if it is missing, damaged or of a newer format version."""
        path = capture_directory / MANIFEST
        if not path.is_file():
            raise InputError(
                f"{capture_directory} is not a capture: it has no {MANIFEST}. Give a directory that splitaudit.record "
                "wrote, or a *.capture directory under an audit's private/ or a server's --record directory."
            )
        if path.stat().st_size > MAX_MANIFEST_BYTES:
            raise InputError(f"{path} is over 1 MiB, so it is no manifest. Restore it, or record again.")
        try:
            manifest = cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            reason = format_validation_errors(error)[0]
            raise InputError(f"{path} is damaged ({reason}). Restore it, or record again.") from error
        if manifest.version > VERSION:
            raise InputError(
                f"{capture_directory} has format version {manifest.version}, and this release reads up to {VERSION}. "
                "Upgrade splitaudit."
            )
        return manifest


def write_shard(part_directory: Path, steps: Mapping[int, Step]) -> None:
    """Write `steps`, which are keyed by step index, to one file that is named after the first index."""
    part_directory.mkdir(mode=0o700, exist_ok=True)
    tensors = {f"{step_index}.{key}": value for step_index, step in steps.items() for key, value in step.items()}
    write_file(part_directory / f"{min(steps):08d}.safetensors", save(tensors))


def read_steps(capture_directory: Path, part: Part) -> Iterator[tuple[int, Step]]:
    """Yield the index and the tensors of each step in order, with one step in memory at a time.

    Raises:
        InputError: If a shard is damaged, or if a tensor exceeds `MAX_ROWS` or `MAX_ELEMENTS`.
    """
    for shard in sorted((capture_directory / part).glob("*.safetensors")):
        try:
            with safe_open(shard, "pt") as tensors:
                keys_by_step: dict[int, list[str]] = {}
                for name in tensors.keys():  # noqa: SIM118 (not a dict)
                    prefix, key = name.split(".")
                    _check_size(f"{name} in {shard}", tensors.get_slice(name).get_shape())
                    keys_by_step.setdefault(int(prefix), []).append(key)
                for step_index, keys in sorted(keys_by_step.items()):
                    yield step_index, {key: tensors.get_tensor(f"{step_index}.{key}") for key in keys}
        except InputError:
            raise
        except (SafetensorError, ValueError) as error:
            raise InputError(f"{shard} is damaged ({get_first_line(error)}). Restore it, or record again.") from error


def check_view(step_index: int, step: Step) -> tuple[int, int]:
    """Validate the tensors of `step` that the server sees, and return its batch size and its rows per sequence.

    Raises:
        InputError: If `step` has no message, or a tensor has an invalid shape, dtype or value.
    """
    messages = _select_tensors(step, MESSAGES)
    if not messages:
        raise InputError(f"Step {step_index} has no message. Give at least one of {', '.join(MESSAGES)}.")
    first_message = next(iter(messages.values()))
    for name, message in messages.items():
        label = f"{name} in step {step_index}"
        if message.ndim != 3 or not message.numel() or not message.is_floating_point():
            raise InputError(f"{label} is {_describe_tensor(message)}. Give floats as [batch, rows, width].")
        _check_size(label, message.shape)
        forward_message = messages.get(name.removesuffix("_grad"), message)
        if message.shape[:2] != first_message.shape[:2] or message.shape != forward_message.shape:
            shapes = ", ".join(f"{key} {list(value.shape)}" for key, value in messages.items())
            raise InputError(f"The messages in step {step_index} differ in shape: {shapes}. Give one batch.")
        check_finite(message, label)
    shape = (first_message.shape[0], first_message.shape[1])
    _check_row_values(step_index, _select_tensors(step, ("attention_mask", "position_ids")), shape)
    for key, value in _select_tensors(step, ("arrived", "shared_context")).items():
        if value.numel() != 1:
            raise InputError(f"{key} in step {step_index} is {_describe_tensor(value)}. Give one value for the step.")
    return shape


def check_truth(step_index: int, step: Step, shape: tuple[int, int]) -> None:
    """Validate the ground truth in `step` against the `shape` that `check_view` returned.

    Raises:
        InputError: If a tensor has an invalid shape, dtype or value.
    """
    _check_row_values(step_index, _select_tensors(step, _TRUTH_ROW_KEYS), shape)
    original = step.get("original_text")
    if original is not None and (
        original.ndim != 3 or original.shape[::2] != (shape[0], 4) or original.is_floating_point()
    ):
        raise InputError(
            f"original_text in step {step_index} is {_describe_tensor(original)}. "
            f"Give integers as [{shape[0]}, length, 4]."
        )
    for key, values in _select_tensors(step, SEQUENCE_KEYS).items():
        if values.shape != shape[:1] or values.is_floating_point():
            raise InputError(
                f"{key} in step {step_index} is {_describe_tensor(values)}. Give {shape[0]} integers, one per sequence."
            )


def is_finite(tensor: Tensor) -> bool:
    # The minimum and maximum propagate any NaN or infinity, and need no mask as large as the tensor.
    return bool(torch.stack(tensor.aminmax()).isfinite().all())


def check_finite(message: Tensor, label: str) -> None:
    """Raise an InputError that starts with `label` if the `[batch, rows, width]` `message` is not finite."""
    if not is_finite(message):
        frame_index = int((~message.isfinite()).flatten(1).any(1).nonzero()[0])
        raise InputError(
            f"{label}, frame {frame_index}, holds NaN or infinity. "
            "If it overflowed float16, use bfloat16 or float32; if training diverged, lower the learning rate."
        )


def _select_tensors(step: Step, keys: Sequence[str]) -> Step:
    return {key: step[key] for key in keys if key in step}


def _check_size(label: str, shape: Sequence[int]) -> None:
    if prod(shape[:2]) > MAX_ROWS or prod(shape) > MAX_ELEMENTS:
        raise InputError(
            f"{label} has the shape {list(shape)}, and the limits are {MAX_ROWS:,} rows and {MAX_ELEMENTS:,} elements. "
            "Record its batch as several steps."
        )


def _check_row_values(step_index: int, tensors: Step, shape: tuple[int, int]) -> None:
    for key, values in tensors.items():
        is_mask = key in ("attention_mask", "real_rows", "template_rows")
        if values.shape != shape or (values.is_floating_point() and not is_mask):
            raise InputError(
                f"{key} in step {step_index} is {_describe_tensor(values)}. "
                f"Give integers as {list(shape)}, one per row."
            )
        if is_mask and not ((values == 0) | (values == 1)).all():
            raise InputError(f"{key} in step {step_index} holds values other than 0 and 1. Give booleans.")


def _describe_tensor(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} of shape {list(tensor.shape)}"
