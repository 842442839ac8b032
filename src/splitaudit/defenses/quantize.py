from typing import Literal

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from splitaudit.defenses.base import DefenseContext, DefenseProperties


@dataclass
class Quantize:
    """Round to `bits` bits, with one `scale` for each row or each document. Gradients pass straight through."""

    bits: int = Field(8, ge=2, le=8)
    scale: Literal["row", "document"] = "row"

    @property
    def levels(self) -> int:
        """The number of levels on each side of zero."""
        return 2 ** (self.bits - 1) - 1

    def compute_codes(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return integer codes in the shape of `rows`, and scales `[batch_size, row_count or 1, 1]`."""
        rows = rows.detach().float()
        scales = rows.abs().amax((2,) if self.scale == "row" else (1, 2), keepdim=True) / self.levels
        return (rows / scales.clamp_min(torch.finfo().tiny)).round(), scales

    @property
    def properties(self) -> DefenseProperties:
        # The transport would skip the `apply` of a subclass.
        return DefenseProperties(is_transport_quantizer=type(self) is Quantize)

    def apply(self, rows: Tensor, context: DefenseContext) -> Tensor:
        codes, scales = self.compute_codes(rows * context.mask[..., None])
        return (codes * scales).to(rows.dtype) + (rows - rows.detach())


DEFENSE = Quantize
