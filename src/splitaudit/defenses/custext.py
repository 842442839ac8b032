import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from splitaudit.defenses.base import ModelDescription
from splitaudit.defenses.substitution import TOKENS_PER_BATCH, TokenSubstitution


@dataclass
class CusText(TokenSubstitution):
    """Replace each token by one of its group of `size` near tokens, by the exponential mechanism at `epsilon`."""

    epsilon: float = Field(1.0, gt=0, allow_inf_nan=False)
    size: int = Field(20, ge=2, le=256)

    def setup(self, model: ModelDescription) -> None:
        """In the order of the ids, each token that has no group forms one with its nearest such tokens."""
        super().setup(model)
        is_assigned = torch.zeros_like(self._squared_norms, dtype=torch.bool).index_fill_(0, self._special_ids, True)
        # `[vocabulary_size, size]`, the members of each token's group. A smaller group is padded with -1.
        self._groups = torch.full((len(is_assigned), self.size), -1, device=is_assigned.device)
        self._groups[self._special_ids, 0] = self._special_ids
        while len(token_ids := (~is_assigned).nonzero()[: TOKENS_PER_BATCH // 4, 0]):
            for token_id, distances in zip(token_ids, self._compute_distances(token_ids), strict=True):
                if not is_assigned[token_id]:
                    distances[token_id] = -1
                    count = min(self.size, int((~is_assigned).sum()))
                    members = distances.masked_fill_(is_assigned, torch.inf).topk(count, largest=False).indices
                    self._groups[members, :count] = members
                    is_assigned[members] = True

    def compute_probabilities(self, token_ids: Tensor) -> Tensor:
        members = self._groups[token_ids]
        is_padding = members < 0
        members = members.where(~is_padding, token_ids[:, None])
        distances = (self._embeddings[members] - self._embeddings[token_ids, None]).norm(dim=-1)
        scores = -distances / distances.amax(1, keepdim=True).clamp_min(1e-12)
        weights = (self.epsilon / 2 * scores).masked_fill(is_padding, -torch.inf).softmax(1)
        return weights.new_zeros(len(token_ids), len(self._groups)).scatter_add_(1, members, weights)


DEFENSE = CusText
