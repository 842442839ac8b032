from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from splitaudit.defenses.base import DefenseContext, DefenseProperties


@dataclass
class Latent:
    """Freeze the model, and send a learned code of `width` numbers a row to a server that commutes with rotations.

    It is more than a transform, so these are only its settings: `runtime/latent.py` runs it. The encoder
    trains against an adversary from step `warmup` on.
    """

    width: int = Field(64, ge=2, le=4096)
    warmup: int = Field(200, ge=0)

    properties = DefenseProperties(is_codec=True)

    def apply(self, rows: Tensor, context: DefenseContext) -> Tensor:
        """The rows are already encoded."""
        return rows


DEFENSE = Latent
