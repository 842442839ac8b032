"""Fit a run's default precision and tuning to the device's memory, before any weights are loaded."""

from dataclasses import replace

import torch

from splitaudit.common.errors import InputError
from splitaudit.common.wire import Cut
from splitaudit.config.objects import SystemConfig
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.models.device_map import MAX_WEIGHT_FRACTION, get_memory_capacity, list_weight_budgets
from splitaudit.models.devices import choose_device, choose_model_dtype, choose_search_dtype
from splitaudit.models.loading import load_meta_model
from splitaudit.models.parts import find_blocks

# A trained weight also has a gradient and AdamW's two moments.
TRAINING_COPY_COUNT = 3


def fit_to_memory(system: SystemConfig, is_audit: bool) -> tuple[SystemConfig, list[str]]:
    """Replace the options that the user left out by cheaper ones, until the estimate fits.

    Returns:
        The system, and a sentence for each change.

    Raises:
        InputError: The weights alone exceed the memory.
    """
    device = choose_device(system.device)
    if system.remote or device.type not in ("cpu", "cuda"):
        return system, []
    model = load_meta_model(system.model)
    blocks = find_blocks(model)
    server_blocks = [blocks[index] for index in Cut.parse(system.cut).get_block_range(len(blocks))]
    counts = model.num_parameters(), sum(weights.numel() for block in server_blocks for weights in block.parameters())
    capacity, is_latent = get_memory_capacity(device), DefensePipeline(system.defenses).codec is not None

    def estimate_bytes(system: SystemConfig) -> int:
        return estimate_weight_bytes(replace(system, tune="lora") if is_latent else system, device, *counts, is_audit)

    notes, is_training = [], system.mode == "training" and not is_latent
    if estimate_bytes(system) > MAX_WEIGHT_FRACTION * capacity and is_training and not system.is_tune_given:
        notes.append(
            f"Training all weights needs about {_format_bytes(estimate_bytes(system))} of {_format_bytes(capacity)}, "
            "so this run trains LoRA adapters. --tune overrides that."
        )
        system = replace(system, tune="lora")
    # Updates of trained weights would vanish in 16 bits.
    is_frozen = not is_training or system.tune == "lora"
    smaller = replace(system, dtype="bfloat16")
    is_too_large = estimate_bytes(system) > MAX_WEIGHT_FRACTION * capacity or (notes and device.type == "cuda")
    if is_too_large and is_frozen and system.dtype == "auto" and estimate_bytes(smaller) < estimate_bytes(system):
        notes.append("To save memory, the frozen weights are in bfloat16. --dtype overrides that.")
        system = smaller
    total_capacity = sum(list_weight_budgets(device).values()) if device.type == "cuda" else capacity
    # Only a single copy of frozen weights is spread over several devices.
    dtype = choose_model_dtype(system.dtype, device, system.mode == "training")
    is_single_copy = estimate_bytes(system) == counts[0] * dtype.itemsize
    if is_single_copy and device.type == "cuda" and MAX_WEIGHT_FRACTION * capacity < estimate_bytes(system):
        notes.append(f"{device} cannot hold all blocks, so the last run on any other GPUs, and then on the CPU.")
        capacity = int(total_capacity)
    if estimate_bytes(system) > capacity:
        cheapest = replace(system, tune="lora", dtype="bfloat16")
        remedy = f"a {'GPU' if device.type == 'cuda' else 'machine'} with more memory"
        if estimate_bytes(cheapest) <= total_capacity:
            remedy = f"{'--tune lora ' * (not is_frozen)}--dtype bfloat16, or {remedy}"
        raise InputError(
            f"The weights of {system.model} need about {_format_bytes(estimate_bytes(system))} in this run, and "
            f"{device} has {_format_bytes(capacity)}. Use {remedy}."
        )
    return system, notes


def estimate_weight_bytes(
    system: SystemConfig, device: torch.device, weight_count: int, server_weight_count: int, is_audit: bool
) -> int:
    """Return the bytes of all copies of the weights, and of the optimizer's state."""
    dtype = choose_model_dtype(system.dtype, device, system.mode == "training")
    copied_count = weight_count
    if system.mode == "training" and system.tune != "lora":
        # Each replica trains a copy of the server's blocks.
        trained_count = system.replica_count * server_weight_count
        copied_count += trained_count
        trained_count += (weight_count - server_weight_count) * system.trains_client
        copied_count += TRAINING_COPY_COUNT * trained_count
    attacker_dtype = choose_search_dtype(device)
    has_attacker_copy = is_audit and (system.trains_client or attacker_dtype != dtype)
    return copied_count * dtype.itemsize + has_attacker_copy * weight_count * attacker_dtype.itemsize


def _format_bytes(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB"
