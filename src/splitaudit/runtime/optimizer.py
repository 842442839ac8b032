"""The weights that one side trains, with their optimizer."""

import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Protocol, get_args

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from splitaudit.common.randomness import fork_seeded_rng
from splitaudit.models.adapters import find_adaptable_layers
from splitaudit.models.parts import ServerModel, find_blocks
from splitaudit.runtime.protocol import StateField, TrainingConfig

STATE_FIELDS: tuple[StateField, ...] = get_args(StateField)


class Part(Protocol):
    def get_weights(self) -> dict[str, nn.Parameter]: ...


class Optimizer:
    """AdamW over named `weights`."""

    def __init__(self, weights: Mapping[str, Tensor], learning_rate: float) -> None:
        self.weights = weights
        self._learning_rate = learning_rate

    @cached_property
    def _master_weights(self) -> dict[str, Tensor]:
        """The tensors that AdamW updates. In float16 its second moment underflows, so those have a float32 copy."""
        return {
            name: weights.detach().float() if weights.dtype == torch.float16 else weights
            for name, weights in self.weights.items()
        }

    @cached_property
    def _optimizer(self) -> torch.optim.AdamW:
        return torch.optim.AdamW([{"params": [*self._master_weights.values()]}], self._learning_rate, fused=True)

    @torch.no_grad()
    def step(self) -> None:
        """Apply and clear the gradients."""
        pairs = [(self.weights[name], master) for name, master in self._master_weights.items()]
        copied_pairs = [(weights, master) for weights, master in pairs if master is not weights]
        for weights, master in copied_pairs:
            # Restoring a checkpoint writes to `weights`, which then differs from the rounded copy.
            master.copy_(master.where(master.to(weights.dtype) == weights, weights))
            master.grad = None if weights.grad is None else weights.grad.float()
            weights.grad = None
        self._optimizer.step()
        self._optimizer.zero_grad()
        for weights, master in copied_pairs:
            weights.copy_(master)

    def get_state(self, name: str, field: StateField) -> Tensor:
        """Return `field` of the weight `name` without a copy, so that writing to it restores a checkpoint."""
        if field == "weights":
            return self.weights[name].data
        master = self._master_weights[name]
        state = self._optimizer.state[master]
        if not state:
            state["step"] = torch.zeros((), device=master.device)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(master), torch.zeros_like(master)
        return state[field]


class PartOptimizer(Optimizer):
    """Trains the weights of `part` that `training_config.tune` selects, and freezes all others."""

    def __init__(self, part: Part, training_config: TrainingConfig) -> None:
        assert isinstance(part, nn.Module)
        is_server = isinstance(part, ServerModel)
        if training_config.tune == "lora":
            add_adapters(part.body, training_config)
        part.requires_grad_(False)
        weights = {
            name: value.requires_grad_()
            for name, value in part.get_weights().items()
            if ("lora_" in name if training_config.tune == "lora" else is_server or training_config.tune == "all")
        }
        super().__init__(weights, training_config.learning_rate)


def add_adapters(model: PreTrainedModel, training_config: TrainingConfig) -> nn.Module:
    """Put LoRA on each linear layer of the model's blocks, in place, and return peft's wrapper of it."""
    from peft import LoraConfig, get_peft_model

    blocks = find_blocks(model)
    linear = find_adaptable_layers(blocks)
    if not linear:
        return model
    targets = sorted({name.split(".", 1)[1] for name in linear})
    transposed = any(isinstance(layer, Conv1D) for layer in linear.values())
    # peft matches targets by suffix, and a vision tower has layers of the same names.
    adapted = set(linear.values())
    suffixes = tuple(f".{target}" for target in targets)
    excluded = [name for name, layer in model.named_modules() if name.endswith(suffixes) and layer not in adapted]
    config = LoraConfig(
        r=training_config.lora_rank,
        lora_alpha=2 * training_config.lora_rank,
        target_modules=targets,
        exclude_modules=excluded or None,
        fan_in_fan_out=transposed,
    )
    with fork_seeded_rng("lora"), warnings.catch_warnings(action="ignore"):
        wrapped = get_peft_model(model, config)
    # Starting each adapter from its own name, on the CPU, makes the run the same for any cut and device.
    for name in linear:
        layer: Any = blocks.get_submodule(name)
        device = layer.lora_A["default"].weight.device
        with fork_seeded_rng(name):
            layer.lora_A.cpu()
            layer.reset_lora_parameters("default", True)
            layer.lora_A.to(device)
    return wrapped
