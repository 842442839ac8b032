"""The gradient that a text would send across the cut of the public model."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from splitaudit.attacks.base import Knowledge
from splitaudit.common.wire import Message
from splitaudit.models.candidate_forward import RaggedLayout
from splitaudit.models.devices import scale_batch_size
from splitaudit.models.parts import ClientModel, LMHead, ServerModel

ROWS_PER_BATCH = 512


@dataclass(frozen=True)
class ForwardGraph:
    """The retained forward pass of a batch of sequences, through which any labels can be backpropagated.

    Attributes:
        rows: `[row_count]`, the index in the layout of each label. Row `rows - 1` predicts it.
    """

    rows: Tensor
    _head: LMHead
    _logit_bias: Tensor | float
    # `[batch_size, length]`, false for padding.
    _row_mask: Tensor
    # `[batch_size, length, width]`: the tensor at the cut, and the input of the head.
    _cut_states: Tensor
    _final_states: Tensor

    def iter_predictions(self) -> Iterator[tuple[slice, Tensor]]:
        """Yield slices of `rows`, each with its `[slice_length, vocabulary_size]` label probabilities.

        Only the first slice is cached, so that a long sequence fits in memory.
        """
        slice_length = self._head.max_rows_per_call
        for start in range(0, len(self.rows), slice_length):
            row_slice = slice(start, start + slice_length)
            yield row_slice, self._predict_labels(row_slice) if start else self._first_predictions

    @cached_property
    def _first_predictions(self) -> Tensor:
        return self._predict_labels(slice(self._head.max_rows_per_call))

    @torch.no_grad()
    def _predict_labels(self, row_slice: slice) -> Tensor:
        logits = self._head(self._final_states[self._row_mask][row_slice])
        return logits.float().add_(self._logit_bias).softmax(-1)

    @cached_property
    @torch.no_grad()
    def expected_output_embeddings(self) -> Tensor:
        """`[row_count, width]`: the mean of `embed_labels` under each row's predicted distribution."""
        return torch.cat(
            [self.embed_distribution(probabilities, row_slice) for row_slice, probabilities in self.iter_predictions()]
        )

    def embed_distribution(self, probabilities: Tensor, row_slice: slice = slice(None)) -> Tensor:
        """Average `embed_labels` over `[row_count, vocabulary_size]` probabilities, for the rows in `row_slice`."""
        head = self._head
        if (slope := head.constant_slope) is not None:
            return slope * (probabilities.to(head.weight.dtype) @ head.weight).float()
        slopes = head.compute_slopes(head.project(self._final_states.detach()[self._row_mask][row_slice]))
        return ((probabilities * slopes).to(head.weight.dtype) @ head.weight).float()

    def embed_labels(self, token_ids: Tensor) -> Tensor:
        """Compute the gradient of each row's logit for `[row_count]` `token_ids` with respect to the head's input.

        Returns:
            `[row_count, width]`: the output embeddings, times the slope of the logits' scale or softcap.
        """
        head = self._head
        embeddings = head.weight[token_ids].float()
        if (slope := head.constant_slope) is not None:
            return slope * embeddings
        return head.compute_slopes(head.project(self._final_states.detach()[self._row_mask], token_ids)) * embeddings

    def compute_gradient(self, errors: Tensor) -> Tensor:
        """Backpropagate errors from the head's input to the cut.

        Args:
            errors: `[row_count, width]`. A label's error is `expected_output_embeddings - embed_labels(label)`.

        Returns:
            `[row_count, width]`, differentiable with respect to `errors` if they require a gradient.
        """
        final_states = self._final_states
        padded_errors = torch.zeros_like(final_states).index_put((self._row_mask,), errors.to(final_states.dtype))
        (gradient,) = torch.autograd.grad(
            final_states, self._cut_states, padded_errors, retain_graph=True, create_graph=errors.requires_grad
        )
        return gradient[self._row_mask].float()


class Backprop:
    """Builds the forward graphs from which one gradient message is predicted.

    Args:
        message: The gradient to predict, `activation_grad` or `response_grad`.
        observed: A `[row_count, width]` `activation` or `response`, which replaces the one computed from the tokens.
    """

    def __init__(self, knowledge: Knowledge, message: Message, observed: dict[Message, Tensor] | None = None) -> None:
        self.message = message
        self._observed = observed or {}
        if message == "activation_grad":
            self._observed = {name: rows for name, rows in self._observed.items() if name == "activation"}
        server_block_range = knowledge.server_block_range
        skipped_blocks = range(server_block_range.stop) if self._observed else server_block_range
        cache_key = f"parts without {skipped_blocks}"
        if cache_key not in knowledge.cache:
            knowledge.cache[cache_key] = (
                ClientModel(knowledge.model, skipped_blocks),
                ServerModel(knowledge.model, server_block_range),
            )
        self._client_model, self._server_model = knowledge.cache[cache_key]
        self.head = self._client_model.head

    def __call__(
        self, layout: RaggedLayout, token_ids: Tensor, sequence_mask: Tensor, logit_bias: Tensor | float = 0.0
    ) -> Iterator[ForwardGraph]:
        """Yield one graph for each batch of sequences, longest first.

        Args:
            token_ids: `[row_count]`, concatenated as in `layout`.
            sequence_mask: `[sequence_count]`, the sequences to run. One with a single row has no label, and is skipped.
            logit_bias: A scalar or `[vocabulary_size]`, added to the logits.
        """
        pending = (sequence_mask & (layout.lengths > 1)).nonzero()[:, 0]
        pending = pending[layout.lengths[pending].argsort(descending=True, stable=True)]
        max_row_count = min(scale_batch_size(ROWS_PER_BATCH, token_ids.device), self.head.max_rows_per_call)
        while len(pending):
            max_length = int(layout.lengths[pending[0]])
            batch, pending = pending.tensor_split([max(1, max_row_count // max_length)])
            offsets = torch.arange(max_length - 1, device=token_ids.device)
            row_mask = offsets < layout.lengths[batch, None] - 1
            row_indices = layout.starts[batch, None] + offsets * row_mask
            states = self._run_model(token_ids[row_indices], layout.positions[row_indices], row_indices)
            yield ForwardGraph(row_indices[row_mask] + 1, self.head, logit_bias, row_mask, *states)

    @torch.enable_grad()
    def _run_model(self, token_ids: Tensor, positions: Tensor, row_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tensor at the cut and the head's input, for `[batch_size, length]` arguments."""
        inputs = {"attention_mask": torch.ones_like(token_ids), "position_ids": positions}
        cut_states: dict[str, Tensor] = {}

        def run_server(activation: Tensor) -> Tensor:
            observed = {name: rows[row_indices].to(activation) for name, rows in self._observed.items()}
            activation = observed.get("activation", activation).detach()
            activation.requires_grad_(self.message == "activation_grad")
            response = observed["response"] if "response" in observed else self._server_model(activation, **inputs)
            cut_states.update(activation_grad=activation, response_grad=response.requires_grad_())
            return response

        final_states = self._client_model(run_server, input_ids=token_ids, **inputs)
        return cut_states[self.message], final_states
