from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from splitaudit.defenses.base import DefenseContext, DefenseProperties
from splitaudit.stats.gaussian_mechanism import calibrate_gaussian_noise


@dataclass
class DpForward:
    """Clip each frame to the Frobenius norm `norm`, and add the Gaussian noise that (`epsilon`, `delta`)-DP needs.

    Replacing a sequence moves its frame by up to twice `norm`. The released code assumes 1, as `sensitivity=1` does.
    """

    epsilon: float = Field(8.0, gt=0, le=1e12)
    delta: float = Field(1e-5, gt=0, lt=1)
    norm: float = Field(1.0, gt=0, allow_inf_nan=False)
    sensitivity: float | None = Field(None, gt=0, allow_inf_nan=False)

    def __post_init__(self) -> None:
        self._std = (self.sensitivity or 2 * self.norm) * calibrate_gaussian_noise(self.epsilon, self.delta)

    @property
    def properties(self) -> DefenseProperties:
        return DefenseProperties(max_frame_norm=self.norm, gaussian_std=self._std)

    def apply(self, rows: Tensor, context: DefenseContext) -> Tensor:
        rows = rows.float() * context.mask[..., None]
        factors = self.norm / rows.flatten(1).norm(dim=1).clamp_min(self.norm)
        return rows * factors[:, None, None] + self._std * context.secret.normal_like(rows)


DEFENSE = DpForward
