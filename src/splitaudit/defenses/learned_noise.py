import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor, cosine_similarity, nn

from splitaudit.defenses.base import DefenseContext, ModelDescription, compute_root_mean_square
from splitaudit.defenses.trainable import TrainableDefense

HEAD_COUNT = 4
# In units of an embedding's RMS. An unbounded deviation diverges.
MAX_DEVIATION = 4.0
INITIAL_DEVIATION_LOGIT = -3.0
# The mutual information compares all pairs of at most this many rows.
MAX_SAMPLE_SIZE = 256


@dataclass(eq=False)
class LearnedNoise(TrainableDefense):
    """Add Gaussian noise to the embeddings, with a mean and a deviation that a small causal transformer predicts.

    A reimplementation after the Stained Glass Transform. The loss gains `weight` times three terms: the absolute cosine
    with the clean embedding, the relative change of its norm, and an estimate of the mutual information per entry.
    """

    weight: float = Field(1.0, ge=0, allow_inf_nan=False)
    width: int = Field(128, ge=HEAD_COUNT, le=2**12, multiple_of=HEAD_COUNT)
    learning_rate: float = Field(1e-3, gt=0, le=1)

    messages = ("embedding",)

    def setup(self, model: ModelDescription) -> None:
        embedding_width = model.embeddings.shape[1]
        self.input_layer = nn.Linear(embedding_width, self.width)
        self.block = nn.TransformerEncoderLayer(self.width, HEAD_COUNT, 2 * self.width, 0.0, batch_first=True)
        self.output_layer = nn.Linear(self.width, 2 * embedding_width)
        for weights in self.output_layer.parameters():
            nn.init.zeros_(weights)

    def predict_distribution(self, rows: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the deviation of the output for `[batch, length, width]` rows, each in that shape."""
        size = compute_root_mean_square(rows).clamp_min(1e-12)
        positions = torch.arange(rows.shape[1], device=rows.device)
        is_visible = (mask[:, None] & (positions[:, None] > positions)) | (positions[:, None] == positions)
        states = self.block(self.input_layer(rows / size), ~is_visible.repeat_interleave(HEAD_COUNT, 0))
        shift, logits = self.output_layer(states).chunk(2, -1)
        return rows + size * shift, size * (MAX_DEVIATION * (logits + INITIAL_DEVIATION_LOGIT).sigmoid() + 1e-3)

    def forward(self, rows: Tensor, context: DefenseContext) -> Tensor:
        mean, deviation = self.predict_distribution(rows, context.mask)
        return mean + deviation * context.secret.normal_like(rows)

    def compute_loss(self, inputs: Tensor, outputs: Tensor, context: DefenseContext) -> Tensor:
        """Only the transformer is trained by these terms, so the output is rebuilt from detached embeddings."""
        clean = inputs.detach()
        mean, deviation = (values[context.mask] for values in self.predict_distribution(clean, context.mask))
        clean = clean[context.mask]
        noisy = mean + deviation * context.secret.normal_like(mean)
        norm_loss = (mean.norm(dim=1) / clean.norm(dim=1).clamp_min(1e-12) - 1).abs().mean()
        sample = slice(None, None, len(mean) // MAX_SAMPLE_SIZE + 1)
        information = estimate_mutual_information(noisy[sample], mean[sample], deviation[sample])
        return self.weight * (cosine_similarity(clean, noisy).abs().mean() + norm_loss + information)


def estimate_mutual_information(samples: Tensor, means: Tensor, deviations: Tensor) -> Tensor:
    """Return the mean log-density of each of `[count, width]` samples under its own Gaussian, less that under any.

    This bounds the mutual information from above, in nats per entry.
    """
    precisions = deviations**-2
    squares = (
        samples.square() @ precisions.T - 2 * samples @ (means * precisions).T + (means.square() * precisions).sum(1)
    )
    log_densities = -squares / 2 - deviations.log().sum(1)
    return (log_densities.diagonal() - log_densities.mean(1)).mean() / samples.shape[1]


DEFENSE = LearnedNoise
