import math

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from splitaudit.defenses.base import ModelDescription
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.defenses.substitution import TokenSubstitution, sample_categories

# From an epsilon of 2, the published noise is divided by a·ln(b·epsilon + c) + d. These are a to d.
DIVISOR_COEFFICIENTS = (0.01658160142016071, 19.064721649556482, -38.1294334077209, 9.311083811697406)
# `compute_probabilities` averages over the radii at these quantiles.
RADIUS_QUANTILES = (0.125, 0.375, 0.625, 0.875)


@dataclass
class RanText(TokenSubstitution):
    """Replace each token by one within a random radius, by the exponential mechanism, and each number by a random one.

    The radius is `radius` times the norm of Laplace noise whose scale is the range of each column of the embeddings.
    """

    epsilon: float = Field(6.0, gt=0, allow_inf_nan=False)
    radius: float = Field(1.0, gt=0, allow_inf_nan=False)

    def setup(self, model: ModelDescription) -> None:
        super().setup(model)
        a, b, c, d = DIVISOR_COEFFICIENTS
        divisor = self.epsilon if self.epsilon < 2 else a * math.log(b * self.epsilon + c) + d
        self._scales = self.radius * (self._embeddings.amax(0) - self._embeddings.amin(0)) / divisor
        texts = model.tokenizer.batch_decode(torch.arange(len(self._embeddings))[:, None].tolist())
        self._is_number = torch.tensor([text.strip().isdecimal() for text in texts], device=self._scales.device)
        radii = self._draw_radii(1024, SecureGenerator(b"radii"))
        self._typical_radii = radii.quantile(radii.new_tensor(RADIUS_QUANTILES))

    def compute_probabilities(self, token_ids: Tensor) -> Tensor:
        distances = self._compute_distances(token_ids)
        parts = (self._compute_conditional(token_ids, distances, radius) for radius in self._typical_radii)
        return sum(parts, next(parts)).div_(len(RADIUS_QUANTILES))

    def _replace_tokens(self, token_ids: Tensor, secret: SecureGenerator) -> Tensor:
        distances, radii = self._compute_distances(token_ids), self._draw_radii(len(token_ids), secret)
        return sample_categories(self._compute_conditional(token_ids, distances, radii[:, None]), secret)

    def _draw_radii(self, count: int, secret: SecureGenerator) -> Tensor:
        return (secret.laplace_like(self._scales.expand(count, -1)) * self._scales).norm(dim=1)

    def _compute_conditional(self, token_ids: Tensor, distances: Tensor, radii: Tensor) -> Tensor:
        logits = (distances * (-self.epsilon / 2 / radii)).masked_fill_(distances >= radii, -torch.inf)
        logits[self._is_number[token_ids]] = self._is_number.float().log()
        return logits.softmax(1)


DEFENSE = RanText
