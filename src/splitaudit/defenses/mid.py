from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.nn.functional import softplus

from splitaudit.defenses.base import DefenseContext, ModelDescription, compute_root_mean_square
from splitaudit.defenses.trainable import TrainableDefense

# The deviation of the noise starts at softplus of this, which is about 0.05.
INITIAL_DEVIATION_LOGIT = -3.0


@dataclass(eq=False)
class Mid(TrainableDefense):
    """Send each row through a variational bottleneck, and add `weight` times its mean KL divergence to the loss.

    The bottleneck takes rows of unit RMS and starts near the identity, so that the server's blocks can run behind it.
    """

    weight: float = Field(0.01, ge=0, allow_inf_nan=False)
    learning_rate: float = Field(1e-3, gt=0, le=1)

    def setup(self, model: ModelDescription) -> None:
        self.mean_layer, self.deviation_layer, self.decoder = (
            nn.Linear(model.hidden_size, model.hidden_size) for _ in range(3)
        )
        for weights in self.parameters():
            nn.init.zeros_(weights)

    def encode_rows(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the deviation of the code of `[..., hidden_size]` rows, each in that shape."""
        unit_rows = rows / compute_root_mean_square(rows).clamp_min(1e-12)
        # Adam moves every weight by about the learning rate, which unscaled inputs would multiply by their width.
        features = unit_rows * rows.shape[-1] ** -0.5
        return unit_rows + self.mean_layer(features), softplus(
            self.deviation_layer(unit_rows) + INITIAL_DEVIATION_LOGIT
        ) + 1e-6

    def forward(self, rows: Tensor, context: DefenseContext) -> Tensor:
        mean, deviation = self.encode_rows(rows)
        code = mean + deviation * context.secret.normal_like(mean)
        return (code + self.decoder(code * rows.shape[-1] ** -0.5)) * compute_root_mean_square(rows)

    def compute_loss(self, inputs: Tensor, outputs: Tensor, context: DefenseContext) -> Tensor:
        mean, deviation = self.encode_rows(context.select_real_rows(inputs)[0])
        return self.weight * ((mean.square() + deviation.square() - 1) / 2 - deviation.log()).mean()


DEFENSE = Mid
