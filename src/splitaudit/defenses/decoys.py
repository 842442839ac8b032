"""Decoys that cannot be told from real rows, on either wire or on both together.

Real rows first lose what would set them apart as a group: their sizes, and the mean that a frame's rows share.
Decoys are synthetic, with the second moment of earlier rows, so no private row is ever sent again. Both kinds
then get the same fresh noise, once, which covers what a second moment does not describe.
"""

from functools import partial

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor
from torch.nn.functional import normalize, pad

from splitaudit.defenses.base import DefenseContext, DefenseProperties
from splitaudit.defenses.noise import Noise
from splitaudit.defenses.permute import Permute
from splitaudit.defenses.secure_generator import SecureGenerator

# The weight of the running second moment, in rows. One row contributes at most the inverse to a decoy.
MOMENT_WINDOW_ROWS = 1024
GRADIENT_NORM = 0.01


@dataclass
class Decoys:
    """Shuffle `count` synthetic rows into each frame, give them gradients, and add noise of `sigma` times the RMS."""

    count: int = Field(48, ge=1, le=2**11)
    sigma: float = Field(2.8, ge=2, allow_inf_nan=False)

    properties = DefenseProperties(
        incompatibility_reason="decoys must be shuffled among the rows, and causal attention needs the order",
        adds_decoys=True,
    )

    def __post_init__(self) -> None:
        self.row_moment = self.gradient_moment = torch.empty(0)
        self._shuffle, self._noise = Permute(), Noise(self.sigma, None)

    def apply(self, rows: Tensor, context: DefenseContext) -> Tensor:
        self._length = rows.shape[1]
        context.add_rows(self.count)
        # Padding turns into decoys too.
        context.mask, self._real, self._context = torch.ones_like(context.mask), context.source_indices >= 0, context
        rows, self.row_moment = self._insert_synthetic_rows(pad(rows, (0, 0, 0, self.count)), self.row_moment)
        return self._shuffle.apply(self._noise.apply(rows, context), context)

    def undo(self, rows: Tensor) -> Tensor:
        rows = self._shuffle.undo(rows)
        if rows.requires_grad:
            rows.register_hook(partial(self._obfuscate_gradient, normalize(rows.detach(), dim=-1)))
        return rows[:, : self._length]

    def _obfuscate_gradient(self, response: Tensor, gradient: Tensor) -> Tensor:
        gradient, self.gradient_moment = self._insert_synthetic_rows(gradient, self.gradient_moment)
        # A clipped response has a gradient at right angles to it, and the server knows the response.
        gradient = normalize(gradient - response * (gradient * response).sum(-1, keepdim=True), dim=-1)
        return GRADIENT_NORM * self._noise.apply(gradient, self._context)

    def _insert_synthetic_rows(self, rows: Tensor, moment: Tensor) -> tuple[Tensor, Tensor]:
        """Return unit rows, real and synthetic, and `moment` updated with the real ones.

        Args:
            rows: `[batch_size, row_count, width]`.
            moment: `[width, width]`, the second moment of earlier rows, or an empty tensor in the first step.
        """
        width = rows.shape[2]
        moment = moment.to(rows) if len(moment) else torch.eye(width).to(rows) / width
        real_directions = _center_directions(rows, self._real)
        # A lone row is its own mean, so nothing is left of it to send.
        keep_mask = self._real & (real_directions.norm(dim=-1) > 0.5)
        synthetic = _sample_directions(moment, keep_mask.numel(), self._context.secret).view_as(rows)
        counted = real_directions.detach()[keep_mask]
        moment = (MOMENT_WINDOW_ROWS * moment + counted.T @ counted) / (MOMENT_WINDOW_ROWS + len(counted))
        return real_directions.where(keep_mask[..., None], _center_directions(synthetic, ~keep_mask)), moment


def _center_directions(rows: Tensor, members: Tensor) -> Tensor:
    """Return unit rows with a near-zero mean over each frame's `members`. Two passes, as scaling shifts the mean."""
    weights = (members / members.sum(1, keepdim=True).clamp_min(1)).to(rows)[:, None]
    rows = normalize(rows, dim=-1, eps=1e-30)
    for _ in range(2):
        rows = normalize(rows - weights @ rows, dim=-1, eps=1e-4)
    return rows


def _sample_directions(moment: Tensor, count: int, secret: SecureGenerator) -> Tensor:
    """Return `[count, width]` unit rows with the second moment `moment`, which is restored after each scaling."""
    rows = secret.normal_like(moment[:1].expand(max(count, 8 * len(moment)), -1))
    for _ in range(4):
        whitened = torch.linalg.solve_triangular(
            _compute_cholesky_factor(rows.T @ rows / len(rows)), rows.T, upper=False
        )
        rows = normalize((_compute_cholesky_factor(moment) @ whitened).T, dim=-1)
    return rows[:count]


def _compute_cholesky_factor(moment: Tensor) -> Tensor:
    return torch.linalg.cholesky(moment + 1e-5 * moment.trace() * torch.eye(len(moment)).to(moment))


DEFENSE = Decoys
