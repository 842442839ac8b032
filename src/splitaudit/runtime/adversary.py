"""The adversary of the latent system's encoder: prediction heads and a mutual information critic."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

UPDATES_PER_STEP = 3
INFORMATION_WEIGHT = 0.1
HIDDEN_SIZE = 128
# Token ids are folded into this many classes. A head for the whole vocabulary would double the time of a step.
CLASS_COUNT = 1024


class Adversary(nn.Module):
    def __init__(self, width: int, model_width: int) -> None:
        super().__init__()
        self.sizes = [CLASS_COUNT, 1, model_width, HIDDEN_SIZE]
        self.heads = nn.Sequential(nn.Linear(width, HIDDEN_SIZE), nn.GELU(), nn.Linear(HIDDEN_SIZE, sum(self.sizes)))
        self.critic = nn.Linear(model_width, HIDDEN_SIZE)

    def compute_gradient(self, sent: Tensor, tokens: Tensor, states: Tensor, update: Callable[[], None]) -> Tensor:
        """Train the adversary on `sent`, then return the gradient on `sent` that increases its prediction loss.

        Args:
            sent: `[row_count, width]`, the real rows that crossed the cut.
            tokens: `[row_count]`, the token id of each row.
            states: `[row_count, model_width]`, the normalized hidden state of each row.
            update: Applies and clears the adversary's gradients.
        """
        for _ in range(UPDATES_PER_STEP):
            prediction_loss, mutual_information = self._compute_losses(sent, tokens, states)
            (prediction_loss - mutual_information).backward()
            update()
        sent = sent.clone().requires_grad_()
        prediction_loss, mutual_information = self._compute_losses(sent, tokens, states)
        return torch.autograd.grad(INFORMATION_WEIGHT * mutual_information - prediction_loss, sent)[0]

    def _compute_losses(self, sent: Tensor, tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        token, rarity, state, key = self.heads(sent).split(self.sizes, -1)
        # The property is being one of the batch's rarer tokens, as tokenizers number the common ones first.
        prediction_loss = (
            cross_entropy(token, tokens % CLASS_COUNT)
            + binary_cross_entropy_with_logits(rarity[:, 0], (tokens > tokens.median()).float())
            + mse_loss(state, states)
        )
        # The Donsker-Varadhan bound, with every pair of a row and a state as the independent sample.
        scores = key @ self.critic(states).T / math.sqrt(HIDDEN_SIZE)
        return prediction_loss, scores.diagonal().mean() - scores.logsumexp((0, 1)) + math.log(scores.numel())
