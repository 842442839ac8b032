from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from splitaudit.defenses.base import DefenseContext, DefenseProperties


@dataclass
class Clip:
    """Shrink each row that is longer than `norm`."""

    norm: float = Field(1.0, gt=0, allow_inf_nan=False)

    @property
    def properties(self) -> DefenseProperties:
        # A subclass may change the rows further.
        return DefenseProperties(max_row_norm=self.norm if type(self) is Clip else None)

    def apply(self, rows: Tensor, context: DefenseContext) -> Tensor:
        return rows * (self.norm / rows.norm(dim=-1, keepdim=True).clamp_min(self.norm))


DEFENSE = Clip
