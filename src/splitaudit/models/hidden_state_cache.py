"""The frozen model of the `latent` defense: its state at the cut and the teacher's output, cached by sequence."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from splitaudit.models.devices import scale_batch_size
from splitaudit.models.parts import ClientPrefix, ServerModel

MAX_CACHE_BYTES = 4 * 2**30
ROWS_PER_BATCH = 1024

TokenIds = tuple[int, ...]
# `[rows, 2, width]` for each sequence. The states reveal the private text, so they are never written to disk.
HiddenStates = dict[TokenIds, Tensor]


class HiddenStateCache:
    """Computes the hidden states of each sequence once, and stores them in `states`, which callers may share."""

    def __init__(self, model: PreTrainedModel, server_block_range: range, states: HiddenStates) -> None:
        self._prefix = ClientPrefix(model, server_block_range.start).eval()
        self._teacher = ServerModel(model, server_block_range).eval()
        self._device = model.device
        self._states = states
        self._byte_count = sum(state.nbytes for state in states.values())

    def __call__(self, input_ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the state at the cut and the teacher's output, each `[batch, rows, width]` in float32.

        Args:
            input_ids: `[batch, rows]`, padded on the right.
            mask: `[batch, rows]`, zero for padding.
        """
        sequences = [tuple(ids[row_mask].tolist()) for ids, row_mask in zip(input_ids, mask.bool(), strict=True)]
        self.prepare(sequences)
        states = pad_sequence([self._states[sequence] for sequence in sequences], batch_first=True).to(self._device)
        return states[:, :, 0].float(), states[:, :, 1].float()

    @torch.no_grad()
    def prepare(self, sequences: Iterable[TokenIds]) -> None:
        """Evict the oldest entries above `MAX_CACHE_BYTES`, then compute the states of the uncached `sequences`.

        One call for many steps is several times faster than one call per step, as the batches are larger.
        """
        while self._byte_count > MAX_CACHE_BYTES:
            self._byte_count -= self._states.pop(next(iter(self._states))).nbytes
        uncached = {sequence for sequence in sequences if sequence not in self._states}
        pending = sorted(uncached, key=lambda sequence: (len(sequence), sequence))
        while pending:
            batch_size = max(1, scale_batch_size(ROWS_PER_BATCH, self._device) // len(pending[-1]))
            self._compute_batch(pending[-batch_size:])
            del pending[-batch_size:]

    def _compute_batch(self, sequences: list[TokenIds]) -> None:
        input_ids = pad_sequence([torch.tensor(sequence) for sequence in sequences], batch_first=True).to(self._device)
        mask = torch.ones_like(input_ids)
        activation = self._prefix(input_ids=input_ids, attention_mask=mask)
        states = torch.stack([activation, self._teacher(activation, attention_mask=mask)], 2).cpu()
        for sequence, rows in zip(sequences, states, strict=True):
            self._states[sequence] = rows[: len(sequence)].clone()
            self._byte_count += self._states[sequence].nbytes
