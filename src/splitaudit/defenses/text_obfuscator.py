import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.nn.functional import normalize

from splitaudit.defenses.base import DefenseContext, ModelDescription
from splitaudit.defenses.trainable import TrainableDefense

KMEANS_SAMPLE_SIZE = 4096


@dataclass(eq=False)
class TextObfuscator(TrainableDefense):
    """Train the rows toward the prototype of their token's cluster, and add Laplace noise of the scale 1 / `epsilon`.

    The loss gains `close` times the mean squared distance to it, less `away` times the distance between prototypes.
    """

    epsilon: float = Field(1.0, gt=0, allow_inf_nan=False)
    clusters: int = Field(100, ge=2, le=KMEANS_SAMPLE_SIZE)
    close: float = Field(0.5, ge=0, allow_inf_nan=False)
    away: float = Field(0.1, ge=0, allow_inf_nan=False)

    def setup(self, model: ModelDescription) -> None:
        """Cluster the public embeddings, so that the clusters do not depend on the text."""
        from sklearn.cluster import KMeans

        directions = normalize(model.embeddings - model.embeddings.mean(0)).cpu().numpy()
        sample = directions[:: len(directions) // KMEANS_SAMPLE_SIZE + 1]
        kmeans = KMeans(min(self.clusters, len(sample)), max_iter=20, random_state=0).fit(sample)
        self.cluster_ids = nn.Buffer(torch.from_numpy(kmeans.predict(directions)).long())
        self.prototypes = nn.Parameter(torch.zeros(self.clusters, model.hidden_size))
        self.is_initialized = nn.Buffer(torch.zeros(self.clusters, dtype=torch.bool))

    def forward(self, rows: Tensor, context: DefenseContext) -> Tensor:
        return rows + context.secret.laplace_like(rows) / self.epsilon

    def compute_loss(self, inputs: Tensor, outputs: Tensor, context: DefenseContext) -> Tensor:
        # A first row is an attention sink, whose size would dominate the loss. The paper leaves it out too.
        rows, token_ids = context.select_real_rows(inputs, min_index=1)
        cluster_ids = self.cluster_ids[token_ids]
        self._initialize_prototypes(rows.detach(), cluster_ids)
        distances = torch.pdist(self.prototypes[self.is_initialized])
        close_loss = (rows - self.prototypes[cluster_ids]).square().sum() / max(1, rows.numel())
        return self.close * close_loss - self.away * distances.sum() / max(1, len(distances))

    @torch.no_grad()
    def _initialize_prototypes(self, rows: Tensor, cluster_ids: Tensor) -> None:
        """A prototype starts at the mean of its cluster's rows, in the first step that has any."""
        membership = (cluster_ids == torch.arange(self.clusters, device=rows.device)[:, None]).to(rows)
        is_new = membership.any(1) & ~self.is_initialized
        self.prototypes[is_new] = normalize(membership[is_new], p=1) @ rows
        self.is_initialized.logical_or_(is_new)


DEFENSE = TextObfuscator
