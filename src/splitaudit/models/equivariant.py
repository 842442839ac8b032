"""The server of the `latent` defense. It uses only cosines and norms, so it commutes with rotation and permutation."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from splitaudit.common.randomness import fork_seeded_rng

LAYER_COUNT = 2
EXPERT_COUNT = 8


class EquivariantServerModel(nn.Module):
    """Attention over the directions of the rows. The names of its parameters are checkpoint keys.

    Args:
        radial: Whether the layers also update each row's norm. If not, the model commutes with scaling each row too.
    """

    def __init__(self, radial: bool) -> None:
        super().__init__()
        # All replicas must have the same initial weights.
        with fork_seeded_rng("equivariant"):
            self.layers = nn.ModuleList(_EquivariantLayer(radial) for _ in range(LAYER_COUNT))
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, activation: Tensor, cache: None = None, *, attention_mask: Tensor) -> Tensor:
        """Map `[batch, rows, width]` `activation` to a response of that shape. `attention_mask` is `[batch, rows]`."""
        norms = activation.norm(dim=-1, keepdim=True)
        directions = normalize(activation, dim=-1)
        for layer in self.layers:
            norms, directions = layer(norms, directions, attention_mask.bool())
        return self.gain * norms * directions

    def get_weights(self) -> dict[str, nn.Parameter]:
        return dict(self.named_parameters("equivariant"))


class _EquivariantLayer(nn.Module):
    def __init__(self, radial: bool) -> None:
        super().__init__()
        self.radial = radial
        self.router = nn.Linear(3, EXPERT_COUNT)
        self.log_sharpness = _create_expert_parameter(0.0)
        self.signed = _create_expert_parameter(0.0)
        self.step = _create_expert_parameter(0.1)
        if radial:
            self.growth = _create_expert_parameter(0.1)
            self.slope = _create_expert_parameter(1.0)
            self.offset = _create_expert_parameter(0.0)

    def forward(self, norms: Tensor, directions: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the updated `[batch, rows, 1]` `norms` and `[batch, rows, width]` `directions`."""
        cosines = directions @ directions.mT
        squared_cosines = cosines.square()
        expert_weights = self.router(_compute_router_features(squared_cosines, mask)).softmax(-1)
        sharpness = self.log_sharpness.exp().clamp(0.05, 20)
        # `[batch, query row, expert, key row]`
        scores = sharpness[:, None] * squared_cosines[:, :, None] + self.signed[:, None] * cosines[:, :, None]
        attention = scores.masked_fill(~mask[:, None, None], -1e9).softmax(-1)
        mixed_attention = ((expert_weights * self.step)[:, :, None] @ attention)[:, :, 0]
        directions = normalize(directions + (mixed_attention * cosines) @ directions, dim=-1)
        if self.radial:
            gates = (self.slope * norms + self.offset).sigmoid()
            norms = norms * (1 + (expert_weights * self.growth * gates).sum(-1, keepdim=True))
        return norms, directions


def _create_expert_parameter(initial_value: float) -> nn.Parameter:
    return nn.Parameter(torch.full((EXPERT_COUNT,), initial_value))


def _compute_router_features(squared_cosines: Tensor, mask: Tensor) -> Tensor:
    """Return `[batch, rows, 3]`: the mean, standard deviation and maximum of `squared_cosines` over the other rows."""
    other_row_mask = mask[:, None] & ~torch.eye(mask.shape[1], dtype=torch.bool, device=mask.device)
    weights = other_row_mask / other_row_mask.sum(-1, keepdim=True).clamp_min(1)
    mean = (weights * squared_cosines).sum(-1)
    standard_deviation = ((weights * (squared_cosines - mean[..., None]).square()).sum(-1) + 1e-12).sqrt()
    return torch.stack([mean, standard_deviation, (squared_cosines * other_row_mask).amax(-1)], -1)
