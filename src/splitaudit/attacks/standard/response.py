"""Recover text from the server's own output: the public last blocks give the client's next-token predictions."""

import torch
from torch import Tensor

from splitaudit.attacks.backprop import Backprop
from splitaudit.attacks.base import Guess, Knowledge
from splitaudit.attacks.standard.prior import get_first_token_prior
from splitaudit.models.candidate_forward import RaggedLayout


def predict_tokens_from_response(layout: RaggedLayout, response: Tensor, knowledge: Knowledge) -> Guess:
    """Guess each token from the previous row of the `[row_count, hidden_size]` response."""
    token_ids = get_first_token_prior(knowledge).argmax().repeat(len(response))
    confidence = torch.zeros(len(response), device=response.device)
    for graph in Backprop(knowledge, "response_grad", {"response": response})(
        layout, token_ids.clone(), layout.lengths > 0
    ):
        for row_slice, probabilities in graph.iter_predictions():
            confidence[graph.rows[row_slice]], token_ids[graph.rows[row_slice]] = probabilities.max(1)
    return Guess(token_ids, confidence)
