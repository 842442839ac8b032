import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor

from splitaudit.defenses.substitution import TokenSubstitution


@dataclass
class SanText(TokenSubstitution):
    """Replace each token by one whose probability falls with `epsilon` / 2 times the distance of their embeddings.

    With `sensitive` below 1 this is SanText+: replacements come from that fraction of the vocabulary, which has the
    highest ids and so the rarest tokens, and any other token is replaced with `probability`.
    """

    epsilon: float = Field(14.0, gt=0, allow_inf_nan=False)
    sensitive: float = Field(1.0, ge=0.01, le=1)
    probability: float = Field(0.3, ge=0, le=1)

    def compute_probabilities(self, token_ids: Tensor) -> Tensor:
        logits = self._compute_distances(token_ids).mul_(-self.epsilon / 2)
        frequent_count = int((1 - self.sensitive) * logits.shape[1])
        logits[:, :frequent_count] = -torch.inf
        kept = (1 - self.probability) * (token_ids < frequent_count)[:, None]
        return logits.softmax(1).mul_(1 - kept).scatter_add_(1, token_ids[:, None], kept)


DEFENSE = SanText
