import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from splitaudit.defenses.base import DefenseContext


@dataclass
class TopK:
    """Keep the `fraction` of each row's entries that are largest in magnitude, and zero the others.

    With `alpha`, each of the k draws takes one of the other entries with that probability.
    """

    fraction: float = Field(0.04, gt=0, le=1)
    alpha: float = Field(0.0, ge=0, le=1)

    def apply(self, rows: Tensor, context: DefenseContext) -> Tensor:
        width = rows.shape[-1]
        count = max(1, round(self.fraction * width))
        indices = rows.detach().abs().topk(count).indices
        is_kept = torch.zeros_like(rows, dtype=torch.bool).scatter_(-1, indices, True)
        if self.alpha:
            swap_counts = (context.secret.uniform(*indices.shape) < self.alpha).sum(-1, keepdim=True)
            # In this random order the largest entries come first. A window of `count` slides past some of them.
            ranks = (context.secret.uniform(*rows.shape) - is_kept.cpu().double()).argsort().argsort()
            ranks -= swap_counts.clamp_max(width - count)
            is_kept = ((ranks >= 0) & (ranks < count)).to(rows.device)
        return rows * is_kept


DEFENSE = TopK
