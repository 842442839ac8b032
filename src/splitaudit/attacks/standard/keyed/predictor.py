"""What the public model predicts after each hypothesis: the next token, and the row that a candidate would have."""

import torch
from torch import Tensor

from splitaudit.attacks.base import Knowledge
from splitaudit.attacks.standard.keyed.precision import has_float32_alternative, load_float32_scorer
from splitaudit.attacks.standard.keyed.settings import SETTINGS
from splitaudit.attacks.standard.language_prior import LanguagePrior

# This bounds the memory of a second copy of the client's weights.
MAX_FLOAT32_PARAMETERS = 2**30


class Predictor:
    """Follows a batch of prefixes of at most `max_length` tokens."""

    def __init__(self, knowledge: Knowledge, max_length: int) -> None:
        self._knowledge = knowledge
        self.scorer = knowledge.scorer
        self._prior = LanguagePrior(knowledge, max_length)
        self._token_counts = torch.zeros(self.scorer.vocabulary_size, device=knowledge.device)

    def use_float32(self) -> None:
        """Compute the rows in float32 after the next `reset`, if the weights can be loaded again and fit in memory."""
        parameter_count = sum(weights.numel() for weights in self.scorer.prefix.parameters())
        if has_float32_alternative(self._knowledge) and parameter_count <= MAX_FLOAT32_PARAMETERS:
            self.scorer = load_float32_scorer(self._knowledge)
            self.scorer.uses_trees = self._knowledge.scorer.uses_trees

    def reset(self, prefix_count: int) -> None:
        """Start from `prefix_count` empty prefixes."""
        self.prefixes = self._prior.prefixes_class(self.scorer)
        self._prior.reset(prefix_count)

    def extend(self, parent_indices: Tensor, token_ids: Tensor, positions: Tensor) -> Tensor:
        """Like `Prefixes.extend`. Returns the `[new_count, hidden_size]` activations."""
        # All empty prefixes are stored as one.
        parent_indices = parent_indices * bool(self._prior.length)
        self._prior.extend(parent_indices, token_ids)
        return self.prefixes.extend(parent_indices, token_ids, positions)

    def count_tokens(self, token_ids: Tensor) -> None:
        """Make these decoded tokens likelier in all sequences from now on."""
        self._token_counts += token_ids.bincount(minlength=len(self._token_counts))

    def compute_prior(self) -> Tensor:
        """Return the `[prefix_count, vocabulary_size]` probabilities of the next token, none of which is 0."""
        counts = self._token_counts.sqrt()
        frequencies = SETTINGS.frequency_weight * counts / (counts.sum() + 10)
        return self._prior.probabilities + (frequencies + SETTINGS.uniform_weight / len(counts))
