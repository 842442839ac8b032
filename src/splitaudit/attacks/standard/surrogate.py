"""Variants of the attacker's client that share its weight matrices, so that their memory use is small at any size."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from splitaudit.attacks.linear import normalize_rows
from splitaudit.common.randomness import fork_seeded_rng
from splitaudit.models.candidate_forward import CandidateForward


class LowRankUpdate(nn.Module):
    """Adds `inputs @ down @ up` to a layer's output. `down` is `[input_width, rank]`, `up` `[rank, output_width]`."""

    def __init__(self, inputs: Tensor, output_width: int, rank: int) -> None:
        """`up` starts at zero, and `down` at the principal directions of the `[row_count, input_width]` `inputs`."""
        super().__init__()
        rows = normalize_rows(inputs)
        directions = torch.linalg.qr(rows.T @ (rows @ torch.randn(rows.shape[1], rank).to(rows))).Q
        self.down = nn.Parameter(directions.to(inputs.dtype).contiguous())
        self.up = nn.Parameter(inputs.new_zeros(directions.shape[1], output_width))

    def forward(self, inputs: Tensor, output: Tensor) -> Tensor:
        """Map the layer's `[..., input_width]` inputs and `[..., output_width]` output to the updated output."""
        codes = inputs.flatten(0, -2) @ self.down
        if torch.is_grad_enabled():
            return output + (codes @ self.up).view_as(output)
        return output.flatten(0, -2).addmm_(codes, self.up).view_as(output)


def copy_with_shared_matrices(scorer: CandidateForward) -> CandidateForward:
    """Copy the modules, the weight vectors and the low-rank updates of `scorer`, and share all other tensors."""
    prefix = scorer.prefix
    copied_weights = {*list_weight_vectors(scorer), *list_update_factors(scorer)}
    shared_weights = [weights for weights in prefix.parameters() if weights not in copied_weights]
    duplicate = copy.copy(scorer)
    duplicate.prefix = copy.deepcopy(prefix, {id(tensor): tensor for tensor in (*shared_weights, *prefix.buffers())})
    return duplicate


def list_linear_layers(scorer: CandidateForward) -> list[nn.Linear | Conv1D]:
    return [module for module in scorer.prefix.modules() if isinstance(module, nn.Linear | Conv1D)]


def list_weight_vectors(scorer: CandidateForward) -> list[Tensor]:
    """Return the biases and the gains of the norms."""
    return [weights for weights in scorer.prefix.parameters() if weights.ndim == 1]


def list_update_factors(scorer: CandidateForward) -> list[Tensor]:
    updates = [module for module in scorer.prefix.modules() if isinstance(module, LowRankUpdate)]
    return [factor for update in updates for factor in (update.down, update.up)]


@torch.no_grad()
def add_low_rank_updates(scorer: CandidateForward, rank: int, **inputs: Tensor) -> None:
    """Give a `LowRankUpdate` to each linear layer that a forward pass on `inputs` calls. The output is unchanged."""
    updates: dict[nn.Module, LowRankUpdate] = {}

    def create_update(layer: nn.Module, args: tuple, output: Any) -> None:
        # A router of experts may be a linear layer that returns a tuple.
        if args and isinstance(output, Tensor):
            updates[layer] = LowRankUpdate(args[0].flatten(0, -2), output.shape[-1], rank)

    with ExitStack() as stack:
        for layer in list_linear_layers(scorer):
            stack.enter_context(layer.register_forward_hook(create_update))
        scorer.prefix(**inputs)
    for module, update in updates.items():
        module.add_module("low_rank_update", update)
        module.register_forward_hook(_apply_update)


@contextmanager
def perturb_matrices(scorer: CandidateForward, matrices: list[Tensor], scale: float) -> Iterator[None]:
    """Add one draw of uniform noise to `matrices`, up to `scale` times the standard deviation of each.

    A perturbed matrix exists only while its module runs, and is drawn again from its seed in each call.
    """
    seeds = dict(zip(matrices, torch.randint(2**31, (len(matrices),)).tolist(), strict=True))

    def set_perturbed_weights(name: str, weights: Tensor, module: nn.Module, *_: Any) -> None:
        with fork_seeded_rng(seeds[weights]):
            noise = torch.empty_like(weights).uniform_(-1, 1)
        setattr(module, name, nn.Parameter(noise.mul_(scale * weights.std()).add_(weights), requires_grad=False))

    def restore_weights(name: str, weights: Tensor, module: nn.Module, *_: Any) -> None:
        setattr(module, name, weights)

    with ExitStack() as stack:
        for module in scorer.prefix.modules():
            for name, weights in module.named_parameters(recurse=False):
                if weights in seeds:
                    restore = partial(restore_weights, name, weights)
                    stack.enter_context(module.register_forward_pre_hook(partial(set_perturbed_weights, name, weights)))
                    stack.enter_context(module.register_forward_hook(restore, always_call=True))
        yield


def _apply_update(layer: nn.Module, args: tuple, output: Tensor) -> Tensor:
    return layer.get_submodule("low_rank_update")(args[0], output)
