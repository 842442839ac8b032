"""Reading all that the server saw. This is the only part of a capture that an attack gets."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from splitaudit.capture.format import Manifest, Step, check_view, read_steps
from splitaudit.common.errors import InputError
from splitaudit.common.wire import MESSAGES, Message


@dataclass(frozen=True)
class SequenceTensors:
    """The frames of one sequence, without padding.

    Attributes:
        messages: `[row_count, width]` for each recorded message.
        positions: `[row_count]`, the position ids.
        attends_to_previous: Whether the sequence was packed after the previous one and attends to it.
    """

    messages: dict[Message, Tensor]
    positions: Tensor
    attends_to_previous: bool = False

    def __len__(self) -> int:
        return len(self.positions)

    def select_messages(self, names: Sequence[Message]) -> "SequenceTensors":
        return replace(self, messages={name: self.messages[name] for name in names if name in self.messages})

    def to(self, device: torch.device) -> "SequenceTensors":
        messages = {name: rows.to(device) for name, rows in self.messages.items()}
        return replace(self, messages=messages, positions=self.positions.to(device))

    def select_rows(self, selection: Tensor) -> "SequenceTensors":
        """Return the rows that `selection`, a mask or indices, selects. They keep their positions."""
        messages = {name: rows[selection] for name, rows in self.messages.items()}
        return SequenceTensors(messages, self.positions[selection])

    def drop_decoy_rows(self, real_rows: Tensor) -> "SequenceTensors":
        """Return the sequence as it was before decoys were inserted. `real_rows` is a mask, or ordered indices."""
        selected = self.select_rows(real_rows)
        return replace(self, messages=selected.messages, positions=self.positions[: len(selected)])


class View:
    """The server's view of a capture. Iterating over it reads one step at a time, and yields each sequence.

    The constructor validates every step, so that invalid traffic raises InputError before any long computation.

    Attributes:
        masks: For each step, `[sequence_count, rows]`: the rows of each sequence.
        batch_indices: For each step, `[sequence_count]`: the batch index of each sequence. Packed sequences share one.
        batch_sizes: The batch size of each step.
        arrived: The arrival time of each step in seconds, or NaN.
        widths: The width of each recorded message.
        rows: The row count of each message over all steps, without padding.
        positions: The largest position id plus one.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = Manifest.read(path)
        self.masks: list[Tensor] = []
        self.batch_indices: list[Tensor] = []
        self.batch_sizes: list[int] = []
        self.arrived: list[float] = []
        self.widths: dict[Message, int] = {}
        self.rows: Counter[Message] = Counter()
        self.positions = 0
        for step_index, step in read_steps(path, "view"):
            if step_index != len(self.masks):
                raise self._make_missing_step_error()
            self._index_step(step_index, step)
        if len(self.masks) < (self.manifest.steps or 0):
            raise self._make_missing_step_error()
        if not self.rows.total():
            reason = self.manifest.left_out_reason or "no step was recorded"
            raise InputError(f"The capture {path} holds no traffic: {reason}. Record steps with capture.add.")

    def __iter__(self) -> Iterator[SequenceTensors]:
        steps = zip(read_steps(self.path, "view"), self.masks, self.batch_indices, strict=False)
        for (_, step), masks, batch_indices in steps:
            has_shared_context = bool(step.get("shared_context", False))
            previous_index = None
            for index, mask in zip(batch_indices.tolist(), masks, strict=True):
                messages = {name: step[name][index, mask] for name in MESSAGES if name in step}
                positions = step["position_ids"][index].long() if "position_ids" in step else mask.cumsum(0) - 1
                yield SequenceTensors(messages, positions[mask], has_shared_context and index == previous_index)
                previous_index = index

    def __len__(self) -> int:
        return sum(len(mask) for mask in self.masks)

    def _index_step(self, step_index: int, step: Step) -> None:
        """Validate `step`, and add it to the attributes."""
        shape = check_view(step_index, step)
        mask = step.get("attention_mask", torch.ones(shape)).bool()
        position_ids = step["position_ids"].long() if "position_ids" in step else mask.cumsum(1) - 1
        unpadded_positions = position_ids[mask]
        if (unpadded_positions < 0).any():
            raise InputError(f"position_ids in step {step_index} is negative outside the padding. Count from 0.")
        sequence_masks = [_split_packed_sequences(*pair) for pair in zip(mask, position_ids, strict=True)]
        self.masks.append(torch.cat(sequence_masks))
        self.batch_indices.append(torch.repeat_interleave(torch.tensor([len(masks) for masks in sequence_masks])))
        self.batch_sizes.append(len(mask))
        self.arrived.append(float(step.get("arrived", torch.nan)))
        if len(unpadded_positions):
            self.positions = max(self.positions, int(unpadded_positions.max()) + 1)
        for name in MESSAGES:
            if name in step:
                if self.widths.setdefault(name, step[name].shape[2]) != step[name].shape[2]:
                    raise InputError(f"{name} changes width at step {step_index}. Record one cut per capture.")
                self.rows[name] += len(unpadded_positions)

    def _make_missing_step_error(self) -> InputError:
        return InputError(
            f"{self.path / 'view'} lacks step {len(self.masks)}. Restore the missing shard, or record again."
        )


def _split_packed_sequences(mask: Tensor, positions: Tensor) -> Tensor:
    """Split the `[rows]` `mask` of one batch index into `[sequence_count, rows]` masks.

    The rows count as packed only if `positions` increase by one, except where they restart at their minimum.
    """
    unpadded_positions = positions[mask]
    restart_mask = unpadded_positions.diff() != 1
    if not restart_mask.any() or (unpadded_positions[1:][restart_mask] != unpadded_positions.min()).any():
        return mask[None]
    sequence_indices = torch.full_like(positions, -1)
    sequence_indices[mask] = torch.cat([positions.new_zeros(1), restart_mask.cumsum(0)])
    return sequence_indices == torch.arange(int(restart_mask.sum()) + 1)[:, None]
