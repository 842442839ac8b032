import math
from typing import Literal

from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from splitaudit.defenses.base import DefenseContext, DefenseProperties, compute_root_mean_square


@dataclass
class Noise:
    """Add noise whose standard deviation is `sigma` times each row's RMS (1 by default), or is `std`."""

    sigma: float | None = Field(None, ge=0, allow_inf_nan=False)
    std: float | None = Field(None, ge=0, allow_inf_nan=False)
    distribution: Literal["gaussian", "laplace"] = "gaussian"

    def __post_init__(self) -> None:
        if self.sigma is not None and self.std is not None:
            raise ValueError("give sigma or std, not both")

    @property
    def properties(self) -> DefenseProperties:
        # A subclass may add other noise.
        is_gaussian = self.distribution == "gaussian" and type(self) is Noise
        return DefenseProperties(gaussian_std=self.std if is_gaussian else None)

    def apply(self, rows: Tensor, context: DefenseContext) -> Tensor:
        sigma = 1.0 if self.sigma is None else self.sigma
        size = sigma * compute_root_mean_square(rows) if self.std is None else self.std
        if self.distribution == "laplace":
            return rows + size / math.sqrt(2) * context.secret.laplace_like(rows)
        return rows + size * context.secret.normal_like(rows)


DEFENSE = Noise
