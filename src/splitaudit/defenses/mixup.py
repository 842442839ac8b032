import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from splitaudit.defenses.base import DefenseContext, DefenseProperties, compute_root_mean_square


@dataclass
class Mixup:
    """Send `weight` of each row, and the rest from one of the last `pool` rows.

    `correct` turns on the published gradient correction, which needs the server's blocks at the unmixed
    decoys. A real client would have to send those, so it runs in one process only.
    """

    weight: float = Field(0.75, gt=0, le=1)
    pool: int = Field(256, ge=1, le=2**20)
    correct: bool = False

    def __post_init__(self) -> None:
        self.recent = torch.empty(0)
        self._decoys = torch.empty(0)

    @property
    def properties(self) -> DefenseProperties:
        return DefenseProperties(mixing_pool_size=self.pool, corrects_gradient=self.correct)

    def apply(self, rows: Tensor, context: DefenseContext) -> Tensor:
        decoys = rows.detach().clone()
        for frame, real in zip(decoys, context.mask, strict=True):
            if not real.any():
                continue
            real_rows, recent = frame[real], self.recent.to(rows)
            # The study sends the first frame unmixed. Random rows of its own size stand in for a pool.
            pool = (
                recent
                if len(recent)
                else compute_root_mean_square(real_rows).median() * context.secret.normal_like(real_rows)
            )
            frame[real] = pool[context.secret.permutation(len(pool))[torch.arange(len(real_rows)) % len(pool)]]
            self.recent = torch.cat([recent, real_rows])[-self.pool :]
        self._decoys = decoys
        return self.weight * rows + (1 - self.weight) * decoys

    @property
    def decoys(self) -> Tensor:
        return self._decoys

    def correct_gradient(self, gradient: Tensor, decoy_gradient: Tensor) -> Tensor:
        """Return the gradient to propagate through `apply`, which multiplies it by `weight` again."""
        return (gradient - (1 - self.weight) * decoy_gradient) / self.weight**2


DEFENSE = Mixup
