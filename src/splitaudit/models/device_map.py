"""Placing the blocks of a model that one GPU cannot hold on the other GPUs, and then on the CPU."""

from collections.abc import Container

import psutil
import torch
from torch import nn
from transformers import PreTrainedModel

from splitaudit.models.parts import find_blocks

# The weights and the optimizer may fill this fraction of a device's memory. Activations and attacks need the rest.
MAX_WEIGHT_FRACTION = 0.8
# The same for the first of several devices, which also holds the attacks' tables of a model of that size.
FIRST_DEVICE_FRACTION = 0.6

# The device of each block that is not on the model's own, by block index.
DeviceMap = dict[int, torch.device]


def get_memory_capacity(device: torch.device) -> int:
    """Return the total bytes and not the free ones, so that a rerun makes the same choices."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def list_weight_budgets(device: torch.device) -> dict[torch.device, float]:
    """Return the bytes of weights that the accelerator `device` and each further device may hold, in filling order."""
    gpu_indices = range(torch.cuda.device_count() if device.type == "cuda" else 0)
    other_gpus = [torch.device("cuda", index) for index in gpu_indices if index != (device.index or 0)]
    budgets = {other: MAX_WEIGHT_FRACTION * get_memory_capacity(other) for other in (*other_gpus, torch.device("cpu"))}
    return {device: FIRST_DEVICE_FRACTION * get_memory_capacity(device)} | budgets


def plan_device_map(
    model: PreTrainedModel, device: torch.device, dtype: torch.dtype, block_indices: Container[int] | None = None
) -> DeviceMap:
    """The map is empty if `device` can hold the weights as `dtype`. `model` may be on any device.

    Args:
        block_indices: The blocks that will be loaded. By default, all.
    """
    if device.type == "cpu":
        return {}
    block_sizes = [_count_weights(block) * dtype.itemsize for block in find_blocks(model)]
    used_bytes = _count_weights(model) * dtype.itemsize - sum(block_sizes)
    sizes = {index: size for index, size in enumerate(block_sizes) if block_indices is None or index in block_indices}
    if used_bytes + sum(sizes.values()) <= MAX_WEIGHT_FRACTION * get_memory_capacity(device):
        return {}
    budgets, device_map = [*list_weight_budgets(device).items()], {}
    for index, size in sizes.items():
        while len(budgets) > 1 and used_bytes + size > budgets[0][1]:
            budgets, used_bytes = budgets[1:], 0
        used_bytes += size
        device_map[index] = budgets[0][0]
    return {index: target for index, target in device_map.items() if target != device}


def move_to_devices(model: PreTrainedModel, device: torch.device, device_map: DeviceMap) -> PreTrainedModel:
    """Move `model` in place. A block of `device_map` computes on its own device, and returns its output to `device`."""
    if not device_map:
        return model.to(device)
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    blocks = find_blocks(model)
    mapped_blocks = {index: blocks[index] for index in device_map}
    for index in device_map:
        blocks[index] = nn.Identity()
    model.to(device)
    for index, block in mapped_blocks.items():
        # With `dispatch_model`, a block on the CPU would have placeholders for weights, which attacks cannot read.
        hook = AlignDevicesHook(device_map[index], io_same_device=True)
        blocks[index] = add_hook_to_module(block.to(device_map[index]), hook)
    return model


def _count_weights(module: nn.Module) -> int:
    return sum(weights.numel() for weights in module.parameters())
