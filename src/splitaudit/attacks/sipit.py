"""SipIt (arXiv 2510.15511): from left to right, gradient descent proposes tokens, and forward passes verify them."""

import copy
import math

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor
from transformers import Cache, DynamicCache

from splitaudit.attacks.base import Guess, Knowledge, Traffic
from splitaudit.attacks.public_text import find_most_frequent_token
from splitaudit.models.parts import ClientPrefix

# A token is accepted once its squared activation error is below this value.
TOLERANCE = 1e-5
# Iterations between projections of the embedding onto a token, at a sequence's first row and at later rows.
FIRST_ROW_PROJECTION_PERIOD = 150
PROJECTION_PERIOD = 50
SEQUENCES_PER_BATCH = 64


class _RowObjective:
    """The squared activation error of the next row of each sequence, after the prefix in `cache`."""

    def __init__(self, model: ClientPrefix, cache: Cache, positions: Tensor, observed: Tensor) -> None:
        self.model = model
        self.cache = cache
        self.positions = positions
        self.observed = observed

    def compute_errors(self, embeddings: Tensor) -> Tensor:
        """Return `[batch_size]` errors for `[batch_size, width]` embeddings, leaving the prefix unchanged."""
        # A cache layer replaces its tensors as it grows, so shallow copies of the layers suffice.
        cache = copy.copy(self.cache)
        cache.layers = [copy.copy(layer) for layer in cache.layers]
        return (self._run_model(cache, embeddings).float() - self.observed).square().sum(-1)

    def extend_prefix(self, embeddings: Tensor) -> None:
        self._run_model(self.cache, embeddings)

    def _run_model(self, cache: Cache, embeddings: Tensor) -> Tensor:
        return self.model(cache, inputs_embeds=embeddings[:, None], position_ids=self.positions[:, None])[:, 0]


@dataclass(frozen=True)
class SipIt:
    """SipIt, which tries up to `budget` tokens for each row. It uses only activations, and gives no confidence."""

    budget: int = Field(default=128, ge=1, le=2**20)

    def __call__(self, traffic: Traffic, knowledge: Knowledge) -> Guess:
        layout = traffic.layout
        token_ids = find_most_frequent_token(knowledge).repeat(len(layout.rows))
        confidence = torch.zeros(len(token_ids))
        if "activation" not in traffic.messages:
            return Guess(token_ids, confidence)
        generator = torch.Generator().manual_seed(0)
        table = knowledge.embeddings
        for batch in layout.sequence[layout.starts].split(SEQUENCES_PER_BATCH):
            cache = DynamicCache(config=knowledge.scorer.config)
            for index in range(int(layout.lengths[batch].max())):
                active_mask = index < layout.lengths[batch]
                row_indices = layout.starts[batch] + index * active_mask
                observed = traffic.messages["activation"][row_indices].float()
                objective = _RowObjective(knowledge.scorer.prefix, cache, layout.positions[row_indices], observed)
                initial_ids = torch.randint(len(table), row_indices.shape, generator=generator).to(row_indices)
                period = PROJECTION_PERIOD if index else FIRST_ROW_PROJECTION_PERIOD
                best_ids = self._search_tokens(objective, table, initial_ids, period)
                token_ids[row_indices[active_mask]] = best_ids[active_mask]
                objective.extend_prefix(table[best_ids])
        return Guess(token_ids, confidence)

    def _search_tokens(self, objective: _RowObjective, table: Tensor, initial_ids: Tensor, period: int) -> Tensor:
        """Alternate a gradient step on the embedding with a test of its nearest untried token.

        Args:
            table: `[vocabulary_size, width]` input embeddings.
            initial_ids: `[batch_size]`, the tokens at which the descent starts.
            period: Iterations between projections onto a token. The step size decays over the first period.

        Returns:
            `[batch_size]`, the tested tokens with the lowest error.
        """
        embeddings = table[initial_ids].float()
        batch_indices = torch.arange(len(initial_ids))
        best_ids = initial_ids
        best_errors = embeddings.new_full(initial_ids.shape, math.inf)
        # Subtracting half the squared norm from an inner product ranks tokens by distance. Tested tokens get infinity.
        penalties = (table.float().square().sum(-1) / 2).repeat(len(initial_ids), 1)
        for iteration in range(self.budget):
            with torch.enable_grad():
                variable = embeddings.clone().requires_grad_()
                (gradient,) = torch.autograd.grad(objective.compute_errors(variable.to(table.dtype)).sum(), variable)
            step_size = 1 - 0.99 * min(iteration / period, 1)
            embeddings -= step_size * gradient / gradient.norm(dim=-1, keepdim=True).clamp_min(1)
            candidate_ids = ((embeddings.to(table.dtype) @ table.T).float() - penalties).argmax(1)
            penalties[batch_indices, candidate_ids] = math.inf
            errors = objective.compute_errors(table[candidate_ids])
            best_ids = candidate_ids.where(errors < best_errors, best_ids)
            best_errors = errors.minimum(best_errors)
            if (best_errors < TOLERANCE).all():
                break
            if (iteration + 1) % period == 0:
                embeddings = table[candidate_ids].float()
        return best_ids


ATTACK = SipIt()
