"""Identifying the block that recorded activations enter, as a check on the declared cut."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import PreTrainedModel

from splitaudit.models.parts import find_blocks

# Activations with a lower cosine match no block, as under a defense.
MIN_SIMILARITY = 0.3
# A block is preferred to the declared one if its cosine is this much higher, or if it halves a distance from 1 that
# exceeds the second value. The inputs of deep blocks differ by less than the first.
MIN_SIMILARITY_GAIN = 0.02
MIN_DISTANCE = 1e-3


@torch.no_grad()
def compute_block_inputs(model: PreTrainedModel, token_ids: Sequence[Tensor]) -> Tensor:
    """Return `[block_count + 1, row_count, width]` on the CPU: each block's input, and the last block's output.

    Args:
        token_ids: `[length]` for each sequence. The first row of each is left out.
    """
    blocks, results = find_blocks(model), []
    last_outputs: list[Tensor] = []
    with blocks[-1].register_forward_hook(
        lambda block, args, output: last_outputs.append(output if isinstance(output, Tensor) else output[0])
    ):
        for sequence_ids in token_ids:
            input_ids = sequence_ids[None].to(model.device)
            output = model.base_model(input_ids=input_ids, use_cache=False, output_hidden_states=True)
            states = [*output.hidden_states[: len(blocks)], last_outputs[-1]]
            results.append(torch.cat([rows.flatten(2) for rows in states])[:, 1:].cpu())
    return torch.cat(results, 1)


def compute_block_similarities(block_inputs: Tensor, frames: Sequence[Tensor]) -> list[float]:
    """Return the mean cosine of the `[length, width]` `frames` with each entry of `block_inputs`, after centering."""
    predicted = normalize(block_inputs.float(), dim=-1)
    observed = normalize(torch.cat([frame[1:] for frame in frames]).double(), dim=-1, eps=1e-300).float()
    cosines = torch.cosine_similarity(predicted - predicted.mean(1, keepdim=True), observed - observed.mean(0), -1)
    return cosines.mean(1).tolist()


def find_closer_block(similarities: list[float], declared_block: int) -> int | None:
    """Return the block whose input matches clearly better than that of `declared_block`, if there is one."""
    best, declared = max(similarities), similarities[declared_block]
    is_closer = best > declared + MIN_SIMILARITY_GAIN or 1 - declared > max(MIN_DISTANCE, 2 * (1 - best))
    return similarities.index(best) if best > MIN_SIMILARITY and is_closer else None
