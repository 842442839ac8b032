"""The public model's prediction of the next token, for a batch of prefixes that grow from left to right."""

from functools import partial

import torch
from torch import Tensor

from splitaudit.attacks.base import Knowledge
from splitaudit.attacks.standard.prior import get_first_token_prior, get_line_start_prior
from splitaudit.models.prefixes import choose_prefixes_class

# A model predicts badly from the first token of a sequence, which is an attention sink. So the prior reads this first.
PREAMBLE = "end.\n"


class LanguagePrior:
    """Follows prefixes of at most `max_length` tokens.

    Attributes:
        probabilities: `[prefix_count, vocabulary_size]`, of each prefix's next token.
    """

    probabilities: Tensor

    def __init__(self, knowledge: Knowledge, max_length: int) -> None:
        self._knowledge = knowledge
        self._run_model = partial(knowledge.full_model, lambda activation: activation)
        self.prefixes_class = choose_prefixes_class(knowledge.scorer, self._run_model, max_length)
        self.preamble_ids = knowledge.tokenizer(PREAMBLE, add_special_tokens=False).input_ids
        self._first_prior = (get_line_start_prior(knowledge) + get_first_token_prior(knowledge).exp()) / 2

    def reset(self, prefix_count: int) -> None:
        """Start from `prefix_count` empty prefixes."""
        self._prefixes = self.prefixes_class(self._knowledge.scorer, self._run_model)
        zero = torch.zeros(1, dtype=torch.long, device=self._knowledge.device)
        for position, token_id in enumerate(self.preamble_ids):
            self._prefixes.extend(zero, zero + token_id, zero + position)
        self.length = 0
        self.probabilities = self._first_prior.expand(prefix_count, -1)

    def extend(self, parent_indices: Tensor, token_ids: Tensor) -> None:
        """Replace the prefixes by those at `[new_count]` `parent_indices`, each with one more token."""
        position = min(len(self.preamble_ids) + self.length, self._knowledge.position_limit - 1)
        # All empty prefixes are stored as one.
        states = self._prefixes.extend(
            parent_indices * bool(self.length), token_ids, torch.full_like(token_ids, position)
        )
        logits = self._knowledge.full_model.head(states)
        self.probabilities = logits[:, : self._knowledge.scorer.vocabulary_size].float().softmax(-1)
        self.length += 1
