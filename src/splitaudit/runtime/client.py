"""The client: the embeddings, the outer blocks, the head, the loss and the defenses."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from splitaudit.capture.format import Step, check_finite
from splitaudit.common.errors import InputError
from splitaudit.common.randomness import fork_seeded_rng
from splitaudit.common.wire import IGNORED_LABEL
from splitaudit.defenses.base import DefenseContext
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.models.generation_cache import create_generation_cache
from splitaudit.models.loading import get_position_limit
from splitaudit.models.parts import ClientModel, LMHead, RowHistory, ServerModel
from splitaudit.runtime.batch import Batch
from splitaudit.runtime.defended_batch import DefendedBatch
from splitaudit.runtime.latent import LatentClientModel
from splitaudit.runtime.optimizer import Optimizer, PartOptimizer
from splitaudit.runtime.protocol import Backward, Finish, Forward, Purpose, TrainingConfig
from splitaudit.runtime.replicas import Replicas
from splitaudit.runtime.server import compute_generation_positions


class Client:
    """Runs training, evaluation and generation steps against `servers`, with `defenses` on every message."""

    def __init__(
        self,
        client_model: ClientModel | LatentClientModel,
        servers: Replicas,
        defenses: DefensePipeline,
        training_config: TrainingConfig,
        secret: SecureGenerator,
    ) -> None:
        self.model, self.servers, self.defenses, self.training_config, self.secret = (
            client_model,
            servers,
            defenses,
            training_config,
            secret,
        )
        self.latent = client_model if isinstance(client_model, LatentClientModel) else None
        self.optimizer = PartOptimizer(client_model, training_config)
        self.defense_optimizers = {
            index: Optimizer(
                {name: weights for name, weights in module.named_parameters() if weights.requires_grad},
                getattr(module, "learning_rate", training_config.learning_rate),
            )
            for index, module in defenses.modules.items()
        }
        self.device = client_model.body.device
        self.step = 0
        # The weights that the server trains.
        self.server_shapes: dict[str, torch.Size] = {}
        # Receives the truth of each step, aligned with the rows that the server saw.
        self.truth_callback: Callable[[Step], None] = lambda truth: None
        # The server's own blocks, in one process only, for mixup's published correction.
        self.server_blocks: ServerModel | None = None
        # Whether trained parameters of the defenses were loaded with the model.
        self.has_defense_weights = False
        # Makes each activation its own response, for the baseline without a server.
        self.skips_server = False

    @property
    def byte_count(self) -> int:
        """The bytes that have crossed the cut, in both directions."""
        return self.servers.byte_count

    def train(self, batch: Batch, step: int, seed: int) -> float:
        """Run training step `step` on both sides, with dropout seeded by `seed`. Return the mean loss."""
        self.model.train(self.training_config.dropout)
        self.step = step
        secret = self._derive_secret(batch, "train")
        defended = self._defend_batch(batch, secret)
        batch = defended.sent
        round_trip = _RoundTrip(self, "train", DefenseContext.from_mask(batch.mask, secret, batch.input_ids), step)
        with fork_seeded_rng(seed, step), self.defenses.collect_losses() as defense_losses:
            final = self._run_model(round_trip, attention_mask=batch.mask.long())
            # A window that holds only prompt tokens has no label.
            loss = compute_token_losses(self.model.head, final, batch.targets).sum() / (
                batch.targets != IGNORED_LABEL
            ).sum().clamp_min(1)
            check_finite(loss[None, None], f"The loss of step {step}")
            if self.defenses.correction:
                final.retain_grad()
            adversarial_gradient: Tensor | float = 0.0
            if self.latent and step >= self.latent.warmup:
                # Before any other weight has a gradient, so these updates move the adversary alone.
                source_indices = round_trip.context.source_indices
                adversarial_gradient = self.latent.compute_adversarial_gradient(
                    round_trip.sent, source_indices, batch.input_ids, self.optimizer.step
                )
            # A defense's loss also reaches the blocks before the cut, whose graph the server's gradient still needs.
            # So does the loss itself in Zamba, whose later blocks also read the embeddings.
            retains_graph = bool(defense_losses or _collect_graph_nodes(final) & _collect_graph_nodes(round_trip.sent))
            sum(defense_losses, loss + self._get_distillation_loss()).backward(retain_graph=retains_graph)
            gradient = round_trip.backward() + adversarial_gradient
            if mixup := self.defenses.correction:
                gradient = mixup.correct_gradient(
                    gradient, self._compute_decoy_gradient(mixup.decoys, batch, final.grad)
                )
        if round_trip.sent.requires_grad:
            round_trip.sent.backward(gradient)
        for optimizer in (self.optimizer, *self.defense_optimizers.values()):
            optimizer.step()
        self.step = step + 1
        self.truth_callback(defended.build_truth(round_trip.context.source_indices))
        return loss.item()

    def evaluate(self, batch: Batch, gradient_scale: float | None = None) -> Tensor:
        """Return `[batch_size]`, the summed loss of each sequence's original tokens, with dropout off.

        Args:
            batch: The sequences to send.
            gradient_scale: If given, the gradients of this multiple of the loss cross the cut too. No weight changes.
        """
        self.model.eval()
        purpose: Purpose = "evaluate" if gradient_scale is None else "rehearse"
        secret = self._derive_secret(batch, purpose)
        defended = self._defend_batch(batch, secret)
        sent, head = defended.sent, self.model.head
        round_trip = _RoundTrip(self, purpose, DefenseContext.from_mask(sent.mask, secret, sent.input_ids))
        with torch.set_grad_enabled(gradient_scale is not None):
            final = self._run_model(round_trip, attention_mask=sent.mask.long())
            if gradient_scale is not None:
                losses = compute_token_losses(head, final, sent.targets)
                objective = losses.sum() + self._get_distillation_loss() * (sent.targets != IGNORED_LABEL).sum()
                (objective * gradient_scale).backward(inputs=[round_trip.response])
                round_trip.backward()
        if gradient_scale is None or sent is not batch:
            with torch.no_grad():
                columns, targets = defended.get_scored_rows()
                losses = compute_token_losses(head, final.take_along_dim(columns[..., None], 1), targets)
        self.truth_callback(defended.build_truth(round_trip.context.source_indices))
        return losses.detach().sum(1)

    @torch.no_grad()
    def compute_activation_step(self, batch: Batch) -> tuple[Step, Step]:
        """Return the server's view of the activation that `evaluate` would send, and its truth. Nothing is sent."""
        self.model.eval()
        secret = self._derive_secret(batch, "evaluate")
        defended = self._defend_batch(batch, secret)
        sent = defended.sent
        round_trip = _RoundTrip(self, "evaluate", DefenseContext.from_mask(sent.mask, secret, sent.input_ids))
        round_trip.stops_at_cut = True
        with suppress(_CutReached):
            self._run_model(round_trip, attention_mask=sent.mask.long())
        view = {"activation": round_trip.sent, "attention_mask": round_trip.context.mask}
        return view, defended.build_truth(round_trip.context.source_indices)

    @torch.no_grad()
    def generate(self, prompts: Batch, tokens: int) -> list[list[int]]:
        """Return up to `tokens` greedy tokens for each left-padded prompt. Each token sends one row."""
        self.model.eval()
        cache = create_generation_cache(self.model)
        if isinstance(cache, RowHistory) and self.defenses.get_stages("embedding") and tokens > 1:
            raise InputError(
                f"{type(self.model.body).__name__} recomputes earlier rows for each new token, so a defense of "
                "embeddings would perturb them again. Leave it out, or give --answer-tokens 1."
            )
        secret = self._derive_secret(prompts, "generate")
        defended = self._defend_batch(prompts, secret, "left", tokens - 1)
        new_ids, mask = defended.sent.input_ids, defended.sent.mask
        stop = self.model.body.generation_config.eos_token_id
        stops, answer_ids = new_ids.new_tensor([] if stop is None else stop), new_ids[:, :0]
        for _ in range(tokens):
            new_count = new_ids.shape[1]
            round_trip = _RoundTrip(self, "generate", DefenseContext.from_mask(mask[:, -new_count:], secret, new_ids))
            inputs = {"attention_mask": mask.long(), "position_ids": compute_generation_positions(mask, new_count)}
            final = self._run_model(round_trip, cache, logits_to_keep=1, **inputs)
            chosen = self.model.head(final[:, -1]).argmax(-1, keepdim=True)
            answer_ids = torch.cat([answer_ids, chosen], 1)
            mask = torch.cat([mask, mask[:, -1:] & ~torch.isin(chosen, stops)], 1)
            if not mask[:, -1].any():
                break
            new_ids = self.defenses.apply_to_tokens(chosen, mask[:, -1:], secret)
        self.servers.send_request(Finish())
        answer_mask = mask[:, -answer_ids.shape[1] :]
        # The last token chosen is never sent.
        defended = defended.append_answers(answer_ids[:, :-1], answer_mask[:, :-1])
        self.truth_callback(defended.build_truth(DefenseContext.from_mask(mask[:, :-1], secret).source_indices))
        return [row[row_mask].tolist() for row, row_mask in zip(answer_ids, answer_mask, strict=True)]

    def _defend_batch(
        self, batch: Batch, secret: SecureGenerator, side: str = "right", answer_length: int = 0
    ) -> DefendedBatch:
        defended = DefendedBatch.from_batch(batch, self.defenses, secret, side)
        length, max_length = defended.sent.mask.shape[1] + answer_length, get_position_limit(self.model.body)
        if defended.positions is not None and length > max_length:
            raise InputError(
                f"A defense of text lengthens a sequence to {length:,} tokens, and the model takes {max_length:,}. "
                "Give a smaller --length, or a shorter prompt."
            )
        return defended

    def _run_model(self, round_trip: "_RoundTrip", *args: Any, **inputs: Any) -> Tensor:
        """Return the `[batch_size, length, hidden_size]` final states of the tokens in the context of `round_trip`."""
        with self.defenses.hook_embeddings(self.model.body, round_trip.context):
            return self.model(round_trip.forward, *args, input_ids=round_trip.context.token_ids, **inputs)

    def _get_distillation_loss(self) -> Tensor | float:
        return self.latent.distillation if self.latent else 0.0

    def _derive_secret(self, batch: Batch, purpose: Purpose) -> SecureGenerator:
        """The same stream only for the same text at the same step. Other rows must never reuse its noise."""
        return self.secret.derive(purpose, self.step, str(batch.input_ids.tolist()))

    def _compute_decoy_gradient(self, decoys: Tensor, batch: Batch, gradient: Tensor | None) -> Tensor:
        blocks, mask, decoys = self.server_blocks, batch.mask.long(), decoys.detach().requires_grad_()
        assert blocks is not None
        final = self.model(
            lambda _: blocks(decoys, attention_mask=mask), input_ids=batch.input_ids, attention_mask=mask
        )
        return torch.autograd.grad(final, decoys, gradient)[0]


class _CutReached(Exception):
    """Ends a forward pass of which only the activation is needed."""


class _RoundTrip:
    """One step's four messages, each through its defenses."""

    sent: Tensor
    response: Tensor
    stops_at_cut = False

    def __init__(self, client: Client, purpose: Purpose, context: DefenseContext, step: int = 0) -> None:
        self.servers, self.defenses, self.purpose, self.step = client.servers, client.defenses, purpose, step
        self.context = context
        self.skips_server = client.skips_server

    def forward(self, activation: Tensor) -> Tensor:
        defenses, restored = self.defenses, replace(self.context)
        self.sent = defenses.apply("activation", activation, self.context)
        if self.stops_at_cut:
            raise _CutReached
        if self.skips_server:
            self.response = self.sent.detach().requires_grad_(torch.is_grad_enabled())
            return self.response
        check_finite(self.sent.detach(), f"activation in step {self.step}")
        request = Forward(purpose=self.purpose, step=self.step, reply_as=defenses.get_transport_quantizer("response"))
        tensors = {"rows": self.sent, "attention_mask": self.context.mask}
        reply = self.servers.send_request(
            request, tensors, defenses.get_transport_quantizer("activation"), self.sent.shape
        )
        self.response = reply.to(activation).requires_grad_(torch.is_grad_enabled())
        return defenses.apply("response", defenses.undo(self.response), restored)

    def backward(self) -> Tensor:
        defenses = self.defenses
        assert self.response.grad is not None
        if self.skips_server:
            return self.response.grad
        gradient = defenses.apply("response_grad", self.response.grad, self.context)
        check_finite(gradient, f"response_grad in step {self.step}")
        request = Backward(reply_as=defenses.get_transport_quantizer("activation_grad"))
        reply = self.servers.send_request(
            request, {"rows": gradient}, defenses.get_transport_quantizer("response_grad"), gradient.shape
        )
        return defenses.apply("activation_grad", reply.to(gradient), self.context)


def _collect_graph_nodes(tensor: Tensor) -> set[Any]:
    """Return the autograd nodes that a backward pass from `tensor` would free."""
    nodes: set[Any] = set()
    pending = [tensor.grad_fn]
    while pending:
        node = pending.pop()
        if node and node.next_functions and node not in nodes:
            nodes.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return nodes


def compute_token_losses(head: LMHead, final: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy of each of `[batch_size, length]` `targets`, from `[batch_size, length, width]` states.

    A row with no label has the loss 0, and is not sent through the head.
    Beyond `head.max_rows_per_call` rows, the backward pass recomputes the logits of each slice to save memory.
    """

    def compute_losses(rows: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(head(rows).float(), targets, reduction="none")

    label_mask = targets != IGNORED_LABEL
    parts = [*zip(*(item[label_mask].split(head.max_rows_per_call) for item in (final, targets)), strict=True)]
    checkpointed_losses = [checkpoint(compute_losses, *part, use_reentrant=False) for part in parts[:-1]]
    losses = torch.cat([*checkpointed_losses, compute_losses(*parts[-1])])
    return losses.new_zeros(targets.shape).index_put((label_mask,), losses)
