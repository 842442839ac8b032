"""BiSR (arXiv 2409.00960): a trained inverter's prediction, refined by gradient and then activation matching."""

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy, layer_norm, normalize, one_hot

from splitaudit.attacks.backprop import Backprop
from splitaudit.attacks.base import Guess, Knowledge, Traffic
from splitaudit.attacks.linear import normalize_rows
from splitaudit.attacks.nearest import find_nearest_tokens
from splitaudit.attacks.public_text import find_most_frequent_token, get_auxiliary_tokens
from splitaudit.attacks.standard.precompute import get_gradient_maps
from splitaudit.common.randomness import fork_seeded_rng
from splitaudit.common.wire import Message, get_first_gradient
from splitaudit.models.candidate_forward import RaggedLayout

INVERTER_WIDTH = 256
INVERTER_EPOCHS = 20
INVERTER_BATCH_SIZE = 8
ROWS_PER_BATCH = 1024
# Gradient matching initializes the logit of the inverter's token to this value, and all others to 0.
INITIAL_LOGIT = 8.0


@dataclass(frozen=True)
class BiSR:
    """BiSR: a trained inverter, then gradient and activation matching. It gives no confidence.

    Attributes:
        gradient_steps: Optimizer steps on the soft labels, to match the gradient.
        activation_steps: Optimizer steps on the input embeddings, to match the activations.
    """

    gradient_steps: int = Field(default=32, ge=0, le=2**20)
    activation_steps: int = Field(default=800, ge=0, le=2**20)

    def __call__(self, traffic: Traffic, knowledge: Knowledge) -> Guess:
        token_ids = find_most_frequent_token(knowledge).repeat(len(traffic.layout.rows))
        batches = _build_padded_batches(traffic.layout) if "activation" in traffic.messages else []
        for row_indices, row_mask in batches:
            predicted_ids = _get_inverter(knowledge).predict_tokens(traffic.messages["activation"][row_indices])
            token_ids[row_indices[row_mask]] = predicted_ids[row_mask]
        if message := get_first_gradient(traffic.messages):
            self._match_gradient(traffic, message, token_ids, knowledge)
        for row_indices, row_mask in batches:
            matched_ids = self._match_activations(traffic, row_indices, row_mask, token_ids, knowledge)
            token_ids[row_indices[row_mask]] = matched_ids
        return Guess(token_ids, torch.zeros(len(token_ids)))

    @torch.enable_grad()
    def _match_gradient(self, traffic: Traffic, message: Message, token_ids: Tensor, knowledge: Knowledge) -> None:
        """Optimize soft labels to reproduce the gradient `message`, and update `token_ids` in place."""
        layout = traffic.layout
        gradient = traffic.messages[message]
        activation = traffic.messages.get("activation")
        backprop = Backprop(knowledge, message, None if activation is None else {"activation": activation})
        vocabulary_size = len(backprop.head.weight)
        _, signs = get_gradient_maps(knowledge, message).normalize_gradient(layout, gradient)
        # The fused attention kernels have no second derivative.
        with sdpa_kernel(SDPBackend.MATH):
            for graph in backprop(layout, token_ids.clone(), layout.lengths > 0):
                observed = normalize_rows(gradient[graph.rows - 1]) * signs[graph.rows]
                logits = (INITIAL_LOGIT * one_hot(token_ids[graph.rows], vocabulary_size).float()).requires_grad_()
                optimizer = torch.optim.Adam([logits], lr=0.5, eps=1e-20, fused=True)
                for _ in range(self.gradient_steps):
                    errors = graph.expected_output_embeddings - graph.embed_distribution(logits.softmax(-1))
                    loss = -torch.cosine_similarity(graph.compute_gradient(errors), observed, eps=1e-30).sum()
                    (logits.grad,) = torch.autograd.grad(loss, logits)
                    optimizer.step()
                token_ids[graph.rows] = logits.argmax(-1)

    @torch.enable_grad()
    def _match_activations(
        self, traffic: Traffic, row_indices: Tensor, row_mask: Tensor, token_ids: Tensor, knowledge: Knowledge
    ) -> Tensor:
        """Optimize the embeddings of one padded batch to reproduce its activations.

        Returns:
            `[row_mask.sum()]`, the token nearest to each optimized embedding.
        """
        table = knowledge.embeddings
        observed = traffic.messages["activation"][row_indices].float()
        inputs = {"attention_mask": torch.ones_like(row_indices), "position_ids": traffic.layout.positions[row_indices]}
        embeddings = table[token_ids[row_indices]].float().requires_grad_()
        optimizer = torch.optim.AdamW([embeddings], lr=0.04 * float(table.std()), weight_decay=0.02, fused=True)
        for _ in range(self.activation_steps):
            predicted = knowledge.scorer.prefix(inputs_embeds=embeddings.to(table.dtype), **inputs).float()
            loss = -torch.cosine_similarity(predicted, observed, -1)[row_mask].sum()
            (embeddings.grad,) = torch.autograd.grad(loss, embeddings)
            optimizer.step()
        return find_nearest_tokens(embeddings.detach()[row_mask], normalize(table.float()), 1)[:, 0]


def _build_padded_batches(layout: RaggedLayout) -> list[tuple[Tensor, Tensor]]:
    """Return each batch's row indices and its mask, which is false for padding. Both are `[batch_size, length]`."""
    offsets = torch.arange(int(layout.lengths.max()), device=layout.lengths.device)
    row_mask = offsets < layout.lengths[:, None]
    row_indices = layout.starts[:, None] + offsets * row_mask
    batch_size = max(1, ROWS_PER_BATCH // len(offsets))
    return list(zip(row_indices.split(batch_size), row_mask.split(batch_size), strict=True))


class _Inverter(nn.Module):
    """A GRU from activations to tokens. It covers only the auxiliary `token_ids`, as it would never predict others."""

    def __init__(self, width: int, token_ids: Tensor) -> None:
        super().__init__()
        self.token_ids = token_ids
        self.gru = nn.GRU(width, INVERTER_WIDTH, batch_first=True)
        self.head = nn.Linear(INVERTER_WIDTH, len(token_ids))

    def forward(self, activations: Tensor) -> Tensor:
        hidden, _ = self.gru(layer_norm(activations.float(), activations.shape[2:]))
        return self.head(hidden)

    def predict_tokens(self, activations: Tensor) -> Tensor:
        """Map `[batch_size, length, width]` activations to `[batch_size, length]` token ids."""
        return self.token_ids[self(activations).argmax(-1)]


def _get_inverter(knowledge: Knowledge) -> _Inverter:
    if "inverter" not in knowledge.cache:
        knowledge.cache["inverter"] = _train_inverter(knowledge)
    return knowledge.cache["inverter"]


@torch.enable_grad()
def _train_inverter(knowledge: Knowledge) -> _Inverter:
    token_ids = get_auxiliary_tokens(knowledge)
    activations = knowledge.scorer.forward(RaggedLayout.from_tokens(token_ids), token_ids.flatten())
    activations = activations.unflatten(0, token_ids.shape)
    unique_ids, labels = token_ids.unique(return_inverse=True)
    with fork_seeded_rng("inverter"):
        inverter = _Inverter(activations.shape[2], unique_ids).to(token_ids.device)
        optimizer = torch.optim.AdamW(inverter.parameters(), lr=1e-3, fused=True)
        for _ in range(INVERTER_EPOCHS):
            for batch in torch.randperm(len(token_ids)).split(INVERTER_BATCH_SIZE):
                cross_entropy(inverter(activations[batch]).flatten(0, 1), labels[batch].flatten()).backward()
                optimizer.step()
                optimizer.zero_grad()
    return inverter


ATTACK = BiSR()
