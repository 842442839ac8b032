import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from splitaudit.defenses.base import DefenseContext, ModelDescription
from splitaudit.defenses.trainable import TrainableDefense

# The estimate takes time quadratic in its rows.
MAX_SAMPLE_SIZE = 1024


@dataclass(eq=False)
class NoPeek(TrainableDefense):
    """Add `weight` times the distance correlation between the rows and their tokens' embeddings to the loss."""

    weight: float = Field(8.0, ge=0, allow_inf_nan=False)

    def setup(self, model: ModelDescription) -> None:
        self._embeddings = model.embeddings

    def forward(self, rows: Tensor, context: DefenseContext) -> Tensor:
        return rows

    def compute_loss(self, inputs: Tensor, outputs: Tensor, context: DefenseContext) -> Tensor:
        rows, token_ids = context.select_real_rows(outputs)
        sample = slice(None, None, len(rows) // MAX_SAMPLE_SIZE + 1)
        return self.weight * compute_distance_correlation(rows[sample].float(), self._embeddings[token_ids[sample]])


def compute_distance_correlation(first: Tensor, second: Tensor) -> Tensor:
    """Return the sample distance correlation of two `[sample_size, width]` tensors, from 0 to 1."""
    a, b = (_center_distances(rows) for rows in (first, second))
    variance_product = (a.square().mean() * b.square().mean()).clamp_min(1e-30)
    return ((a * b).mean() * variance_product.rsqrt()).clamp_min(1e-12).sqrt()


def _center_distances(rows: Tensor) -> Tensor:
    distances = torch.cdist(rows, rows, compute_mode="donot_use_mm_for_euclid_dist")
    return distances - distances.mean(0) - distances.mean(1, keepdim=True) + distances.mean()


DEFENSE = NoPeek
