"""What the defenses that replace each token independently have in common."""

import torch
from torch import Tensor

from splitaudit.defenses.base import DefenseContext, DefenseProperties, ModelDescription
from splitaudit.defenses.secure_generator import SecureGenerator

TOKENS_PER_BATCH = 256


class TokenSubstitution:
    """A subclass gives the distribution of a token's replacement. A special token is never a replacement."""

    @property
    def properties(self) -> DefenseProperties:
        return DefenseProperties(acts_on="tokens")

    def setup(self, model: ModelDescription) -> None:
        # A table may have unused rows after the last token.
        self._embeddings = model.embeddings[: len(model.tokenizer)]
        self._squared_norms = self._embeddings.square().sum(1)
        self._special_ids = torch.tensor(model.tokenizer.all_special_ids, dtype=torch.long).to(model.embeddings.device)

    def compute_probabilities(self, token_ids: Tensor) -> Tensor:
        """Return the `[token_count, vocabulary_size]` probabilities of the replacements of `[token_count]` ids."""
        raise NotImplementedError

    def apply(self, token_ids: Tensor, context: DefenseContext) -> Tensor:
        batches = token_ids.flatten().split(TOKENS_PER_BATCH)
        return torch.cat([self._replace_tokens(batch, context.secret) for batch in batches]).view_as(token_ids)

    def _replace_tokens(self, token_ids: Tensor, secret: SecureGenerator) -> Tensor:
        return sample_categories(self.compute_probabilities(token_ids), secret)

    def _compute_distances(self, token_ids: Tensor) -> Tensor:
        """Return the `[token_count, vocabulary_size]` Euclidean distances between embeddings."""
        distances = self._compute_distances_from(self._embeddings[token_ids])
        return distances.scatter_(1, token_ids[:, None], 0)

    def _compute_distances_from(self, points: Tensor) -> Tensor:
        squares = torch.addmm(self._squared_norms, points, self._embeddings.T, alpha=-2)
        distances = squares.add_(points.square().sum(1, keepdim=True)).clamp_min_(0).sqrt_()
        return distances.index_fill_(1, self._special_ids, torch.inf)


def sample_categories(probabilities: Tensor, secret: SecureGenerator) -> Tensor:
    """Draw one index from each row of `[row_count, category_count]`."""
    totals = probabilities.cpu().cumsum(1, dtype=torch.float64)
    return torch.searchsorted(totals, secret.uniform(len(totals), 1) * totals[:, -1:])[:, 0].to(probabilities.device)
