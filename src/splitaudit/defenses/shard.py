from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from splitaudit.common.wire import MAX_ROWS
from splitaudit.defenses.base import DefenseContext, DefenseProperties


@dataclass
class Shard:
    """Show the server a sequence's first row, and then one after each `gap` rows. The others are zero in its view."""

    gap: int = Field(3, ge=1, le=MAX_ROWS)

    properties = DefenseProperties(is_secret_key=True)

    def apply(self, rows: Tensor, context: DefenseContext) -> Tensor:
        is_visible = (context.mask.cumsum(1) - 1) % (self.gap + 1) == 0
        return rows.where(is_visible[..., None], 0)


DEFENSE = Shard
