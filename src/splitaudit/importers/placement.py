"""Which blocks llama.cpp gives to each worker. It follows `load_tensors` in llama.cpp's src/llama-model.cpp."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from splitaudit.common.errors import InputError


@dataclass(frozen=True)
class Worker:
    """`number` counts the entries of the tensor split from 1. `blocks` may be empty if it holds the output head."""

    number: int
    blocks: range
    holds_head: bool

    def describe(self) -> str:
        start = self.blocks.start
        received = f"the output of block {start - 1}" if start else "the raw embeddings of every token"
        parts = [f"blocks {start} to {self.blocks[-1]}"] if self.blocks else []
        parts += ["the output head, so it computes each answer token"] * self.holds_head
        return f"Worker {self.number} receives {received}, and runs {' and '.join(parts)}."


def place_blocks(block_count: int, offloaded_count: int, tensor_split: Sequence[float]) -> list[Worker]:
    """Return the workers that get any layer, in order.

    Args:
        offloaded_count: `-ngl`. The output head counts as one layer, and is the first to be offloaded. A negative
            number offloads all.
        tensor_split: `--tensor-split`: the proportion of each worker.

    Raises:
        InputError: No block is offloaded.
    """
    layer_count = block_count + 1 if offloaded_count < 0 else min(offloaded_count, block_count + 1)
    if layer_count < 2:
        effect = "only the output head, so the worker computes each answer token" if layer_count else "nothing"
        raise InputError(f"--ngl {offloaded_count} offloads {effect}. There is no cut to audit below --ngl 2.")
    # llama.cpp computes these in float32, which decides the layers at a boundary.
    boundaries = np.cumsum(tensor_split, dtype=np.float32)
    fractions = np.arange(layer_count, dtype=np.float32) / np.float32(layer_count)
    worker_indices = np.searchsorted(boundaries / boundaries[-1], fractions, side="right")
    workers = []
    for index in np.unique(worker_indices).tolist():
        layers = (block_count + 1 - layer_count + np.flatnonzero(worker_indices == index)).tolist()
        workers.append(Worker(index + 1, range(layers[0], min(layers[-1] + 1, block_count)), block_count in layers))
    return workers
