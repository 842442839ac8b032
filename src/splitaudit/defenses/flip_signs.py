from pydantic.dataclasses import dataclass
from torch import Tensor

from splitaudit.defenses.base import DefenseContext, DefenseProperties, KeyScope


@dataclass
class FlipSigns:
    """Give each entry of a row a secret sign, with one key for each `scope`: run, sequence or row."""

    scope: KeyScope = "row"

    properties = DefenseProperties(is_secret_key=True)

    def apply(self, rows: Tensor, context: DefenseContext) -> Tensor:
        return rows.where((context.draw_key("signs", self.scope, rows) < 0.5).to(rows.device), -rows)


DEFENSE = FlipSigns
