import math

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor
from torch.nn.functional import normalize

from splitaudit.defenses.base import DefenseContext, DefenseProperties
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.defenses.substitution import TokenSubstitution


@dataclass
class DChi(TokenSubstitution):
    """Add noise whose density falls as exp(-`eta` * its norm) to each embedding. `snap` sends the nearest token."""

    eta: float = Field(100.0, gt=0, allow_inf_nan=False)
    snap: bool = False

    messages = ("embedding",)

    @property
    def properties(self) -> DefenseProperties:
        return DefenseProperties(acts_on="tokens" if self.snap else "rows")

    def apply(self, values: Tensor, context: DefenseContext) -> Tensor:
        return super().apply(values, context) if self.snap else self._add_noise(values, context.secret)

    def compute_probabilities(self, token_ids: Tensor) -> Tensor:
        """An approximation: each token is weighted by the probability that it is nearer than the original."""
        deviation = math.sqrt(self._embeddings.shape[1] + 1) / self.eta
        weights = torch.special.ndtr(self._compute_distances(token_ids).div_(-2 * deviation))
        return normalize(weights.scatter_(1, token_ids[:, None], 1), p=1)

    def _replace_tokens(self, token_ids: Tensor, secret: SecureGenerator) -> Tensor:
        return self._compute_distances_from(self._add_noise(self._embeddings[token_ids], secret)).argmin(1)

    def _add_noise(self, rows: Tensor, secret: SecureGenerator) -> Tensor:
        # A sum of `width` exponential variables has the gamma distribution of that shape.
        radii = -secret.uniform(*rows.shape).log().sum(-1, keepdim=True) / self.eta
        return rows + radii.to(rows) * normalize(secret.normal_like(rows), dim=-1)


DEFENSE = DChi
