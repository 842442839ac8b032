import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor
from torch.nn.functional import pad

from splitaudit.common.wire import MAX_ROWS
from splitaudit.defenses.base import DefenseContext, DefenseProperties, compute_root_mean_square


@dataclass
class Pad:
    """Fill every frame with random rows up to a multiple of `rows`, and tell the server that all are real."""

    rows: int = Field(32, ge=1, le=MAX_ROWS)

    @property
    def properties(self) -> DefenseProperties:
        return DefenseProperties(padding_multiple=self.rows)

    def apply(self, rows: Tensor, context: DefenseContext) -> Tensor:
        self._length = rows.shape[1]
        more = -self._length % self.rows
        real = pad(context.mask, (0, more))[..., None]
        context.add_rows(more)
        rows = pad(rows, (0, 0, 0, more))
        size = compute_root_mean_square(rows).where(real, torch.nan).nanmedian(1, keepdim=True).values
        context.mask = torch.ones_like(context.mask)
        return rows.where(real, size * context.secret.normal_like(rows))

    def undo(self, rows: Tensor) -> Tensor:
        return rows[:, : self._length]


DEFENSE = Pad
