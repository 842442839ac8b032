from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor, cosine_similarity

from splitaudit.defenses.base import DefenseContext, ModelDescription, compute_root_mean_square
from splitaudit.defenses.trainable import TrainableDefense, build_mlp, reverse_gradient


@dataclass(eq=False)
class Adversarial(TrainableDefense):
    """Change each row by a network that is trained against an adversary, which predicts the token's embedding.

    The network minimizes the task's loss, plus `distance` times the relative size of its change, less `weight` times
    the adversary's loss. The client's blocks get only the task's gradient.
    """

    weight: float = Field(1.0, ge=0, allow_inf_nan=False)
    distance: float = Field(1.0, ge=0, allow_inf_nan=False)
    width: int = Field(200, ge=1, le=2**14)
    learning_rate: float = Field(1e-3, gt=0, le=1)

    def setup(self, model: ModelDescription) -> None:
        self._embeddings, self._mean_embedding = model.embeddings, model.embeddings.mean(0)
        self.mapping = build_mlp(model.hidden_size, self.width, model.hidden_size, starts_at_zero=True)
        self.adversary = build_mlp(model.hidden_size, self.width, model.embeddings.shape[1])

    def forward(self, rows: Tensor, context: DefenseContext) -> Tensor:
        return rows + self.mapping(rows) * compute_root_mean_square(rows)

    def compute_loss(self, inputs: Tensor, outputs: Tensor, context: DefenseContext) -> Tensor:
        rows, token_ids = context.select_real_rows(inputs.detach())
        mapped = self(rows, context)
        predicted = self.adversary(reverse_gradient(mapped, self.weight))
        adversary_loss = 1 - cosine_similarity(predicted, self._embeddings[token_ids] - self._mean_embedding).mean()
        return adversary_loss + self.distance * ((mapped - rows).norm(dim=1) / rows.norm(dim=1).clamp_min(1e-12)).mean()


DEFENSE = Adversarial
