import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from splitaudit.defenses.base import DefenseContext, DefenseProperties


@dataclass
class Scale:
    """Multiply each row by a fresh secret sign and factor, exp(`spread` times a normal) within 0.2 and 5."""

    spread: float = Field(0.75, ge=0, allow_inf_nan=False)

    properties = DefenseProperties(
        incompatibility_reason="a transformer block does not commute with a row's scale",
        scales_rows=True,
        is_secret_key=True,
    )

    def apply(self, rows: Tensor, context: DefenseContext) -> Tensor:
        size, sign = context.secret.normal_like(torch.empty(2, *rows.shape[:2], 1)).to(rows)
        self._factor = sign.sign() * (self.spread * size).exp().clamp(0.2, 5)
        return rows * self._factor

    def undo(self, rows: Tensor) -> Tensor:
        return rows / self._factor


DEFENSE = Scale
