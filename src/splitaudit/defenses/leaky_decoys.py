import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from splitaudit.defenses.base import DefenseContext, DefenseProperties, compute_root_mean_square


@dataclass
class LeakyDecoys:
    """The decoy study's: `count` of the last `pool` rows again, with a zero gradient. For its presets only."""

    count: int = Field(48, ge=1, le=2**11)
    pool: int = Field(8192, ge=1, le=2**20)

    properties = DefenseProperties(
        incompatibility_reason="decoys must be shuffled among the rows, and causal attention needs the order",
        adds_decoys=True,
        is_reproduction_only=True,
    )

    def __post_init__(self) -> None:
        self.recent = torch.empty(0)

    def apply(self, rows: Tensor, context: DefenseContext) -> Tensor:
        self._length, decoys = rows.shape[1], []
        for frame, real in zip(rows.detach(), context.mask, strict=True):
            recent = self.recent.to(rows)
            # Until the pool has enough rows, random ones of the frame's size stand in.
            drawn = compute_root_mean_square(frame).median() * context.secret.normal_like(
                frame[:1].expand(self.count, -1)
            )
            if len(recent):
                drawn[: len(recent)] = recent[context.secret.permutation(len(recent))[: self.count]]
            decoys.append(drawn)
            self.recent = torch.cat([recent, frame[real]])[-self.pool :]
        context.add_rows(self.count)
        return torch.cat([rows, torch.stack(decoys)], 1)

    def undo(self, rows: Tensor) -> Tensor:
        return rows[:, : self._length]


DEFENSE = LeakyDecoys
