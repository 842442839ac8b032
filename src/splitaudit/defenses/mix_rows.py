import math

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor
from torch.nn.functional import pad

from splitaudit.defenses.base import DefenseContext, DefenseProperties, compute_root_mean_square


@dataclass
class MixRows:
    """Multiply each frame from the left by a fresh secret matrix of the condition number `condition`.

    `added` random rows, of `added_scale` times the size of the median row, are mixed in too.
    """

    condition: float = Field(10.0, ge=1, allow_inf_nan=False)
    added: int = Field(0, ge=0, le=2**11)
    added_scale: float = Field(10.0, gt=0, allow_inf_nan=False)

    properties = DefenseProperties(is_secret_key=True)

    def apply(self, rows: Tensor, context: DefenseContext) -> Tensor:
        context.add_rows(self.added)
        frames = zip(pad(rows, (0, 0, 0, self.added)), context.mask, strict=True)
        return torch.stack([frame.index_put((mask,), self._mix_frame(frame[mask], context)) for frame, mask in frames])

    def _mix_frame(self, rows: Tensor, context: DefenseContext) -> Tensor:
        """Mix `[row_count, width]` rows without padding, of which the last `added` are still zero."""
        row_count = len(rows)
        if row_count == self.added:
            return rows
        real_rows, added_rows = rows.float().split([row_count - self.added, self.added])
        if self.added:
            size = self.added_scale * compute_root_mean_square(real_rows).median()
            added_rows = size * context.secret.normal_like(added_rows)
        left, right = context.secret.rotation(2, row_count, row_count)
        singular_values = torch.logspace(0, -math.log10(self.condition), row_count)
        matrix = (left * singular_values @ right).to(rows.device)
        return (matrix @ torch.cat([real_rows, added_rows])).to(rows.dtype)


DEFENSE = MixRows
