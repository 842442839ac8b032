from pydantic.dataclasses import dataclass
from torch import Tensor

from splitaudit.defenses.base import DefenseContext, DefenseProperties, KeyScope


@dataclass
class PermuteFeatures:
    """Permute the entries of each row by a secret key, with one key for each `scope`: run, sequence or row."""

    scope: KeyScope = "sequence"

    properties = DefenseProperties(is_secret_key=True)

    def apply(self, rows: Tensor, context: DefenseContext) -> Tensor:
        return rows.gather(2, context.draw_key("permutation", self.scope, rows).argsort(2).to(rows.device))


DEFENSE = PermuteFeatures
