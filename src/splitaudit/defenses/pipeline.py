"""Defenses applied in order. The client, the audit and the attacker's calibration all go through this."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import PreTrainedTokenizerBase as Tokenizer

from splitaudit.common.errors import InputError
from splitaudit.common.randomness import fork_seeded_rng
from splitaudit.common.wire import MESSAGES, Message, Site
from splitaudit.defenses.base import Defense, DefenseContext, DefenseProperties, ModelDescription, SpanReplacer
from splitaudit.defenses.latent import Latent
from splitaudit.defenses.mixup import Mixup
from splitaudit.defenses.quantize import Quantize
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.defenses.spec import DefenseStage, build_stage
from splitaudit.models.parts import measure_hidden_width

SENT: tuple[Message, ...] = ("activation", "response_grad")


class DefensePipeline:
    def __init__(self, specs: Iterable[str | Defense] = ()) -> None:
        self.stages = [build_stage(spec) for spec in specs]
        for stage in self.stages:
            if stage.properties.mixing_pool_size and len(stage.messages) > 1:
                raise InputError(f"{stage.description} keeps one pool. Give one mixup for each message.")
            if stage.properties.is_codec and (stage is not self.stages[0] or stage.messages != SENT[:1]):
                raise InputError("The other defenses act on the code that `latent` makes. Give it first, with no on=.")
        self.tokenizer: Tokenizer | None = None
        # A list only during `collect_losses`.
        self._losses: list[Tensor] | None = None

    def setup(self, model: PreTrainedModel, get_tokenizer: Callable[[], Tokenizer]) -> None:
        """Describe `model` to the defenses that ask for it, and create their parameters on its device."""
        embeddings = model.get_input_embeddings().weight
        setups = [setup for stage in self.stages if (setup := getattr(stage.defense, "setup", None))]
        hidden_size = measure_hidden_width(model) if setups or self.modules else 0
        with fork_seeded_rng("defense setup"):
            if setups or self.get_stages("text") or self.get_stages("tokens"):
                self.tokenizer = get_tokenizer()
            if setups:
                table = embeddings.detach().to(torch.float32, copy=True)
                for setup in setups:
                    setup(ModelDescription(table, hidden_size, self.tokenizer))
            for stage in self.stages:
                if stage.module is not None:
                    stage.module.to(embeddings.device).eval()
                    width = embeddings.shape[1] if stage.messages[0] == "embedding" else hidden_size
                    _initialize_lazy_parameters(stage.module, torch.ones(1, 2, width, device=embeddings.device))

    @property
    def modules(self) -> dict[int, nn.Module]:
        """The trainable defenses, by the index of their stage."""
        return {index: stage.module for index, stage in enumerate(self.stages) if stage.module is not None}

    @property
    def codec(self) -> Latent | None:
        return next((cast(Latent, stage.defense) for stage in self.stages if stage.properties.is_codec), None)

    @property
    def properties(self) -> list[DefenseProperties]:
        return [stage.properties for stage in self.stages]

    @property
    def shuffles_rows(self) -> bool:
        return any(properties.shuffles_rows for properties in self.properties)

    @property
    def span_replacer(self) -> SpanReplacer | None:
        """The first defense of text, if it reports what it replaces."""
        first = next((stage.defense for stage in self.get_stages("text")), None)
        return first if isinstance(first, SpanReplacer) else None

    @property
    def restores_text(self) -> bool:
        """Whether every defense of text only replaces spans, and puts them back into an answer."""
        defenses = (stage.defense for stage in self.get_stages("text"))
        return all(isinstance(defense, SpanReplacer) and hasattr(defense, "undo") for defense in defenses)

    @property
    def runnable_count(self) -> int:
        """The number of leading stages that can really run. The next has a key that the server cannot work under."""
        for index, stage in enumerate(self.stages):
            if stage.properties.is_secret_key and not (self.codec and stage.is_reversible):
                return index
        return len(self.stages)

    @property
    def view_only_descriptions(self) -> list[str]:
        """The stages that an audit applies only to the server's view."""
        return [stage.description for stage in self.stages[self.runnable_count :]]

    def get_stages(self, site: Site) -> list[DefenseStage]:
        return [stage for stage in self.stages if site in stage.messages]

    def get_transport_quantizer(self, message: Site) -> Quantize | None:
        """Return the quantizer that is adjacent to the transport, if any. The sender applies it in `encode_frame`."""
        stages = self.get_stages(message)
        nearest = stages[-1 if message in SENT else 0] if stages and message in MESSAGES else None
        return cast(Quantize, nearest.defense) if nearest and nearest.properties.is_transport_quantizer else None

    def apply(self, message: Site, rows: Tensor, context: DefenseContext) -> Tensor:
        """Apply the defenses of `message`, except its transport quantizer, to `[batch_size, row_count, width]`.

        Padding rows are sent as zeros, because they may depend on the text.

        Raises:
            InputError: A defense returns another shape, or detaches the gradient.
        """
        context.message = message
        stages = self.get_stages(message)
        if self.get_transport_quantizer(message):
            stages = stages[:-1] if message in SENT else stages[1:]
        for stage in stages:
            rows = self._apply_stage(stage, rows, context)
        return rows.where(context.mask[..., None], 0) if message in SENT else rows

    def apply_to_text(self, text: str, secret: SecureGenerator) -> str:
        """Apply the defenses of text. Raises InputError if one returns no string."""
        context = replace(DefenseContext.from_mask(torch.ones(1, 0), secret), message="text")
        for stage in self.get_stages("text"):
            if not isinstance(text := _call_defense(stage, text, context), str):
                raise InputError(f"The defense {stage.description} returned {type(text).__name__}. Return a string.")
        return text

    def apply_to_tokens(self, token_ids: Tensor, mask: Tensor, secret: SecureGenerator) -> Tensor:
        """Apply the defenses of tokens to `[batch_size, length]` ids, where `mask` is true and no token is special.

        Raises:
            InputError: A defense returns another shape, or an id outside the vocabulary.
        """
        for stage in self.get_stages("tokens"):
            assert self.tokenizer
            mask = mask & ~torch.isin(token_ids, token_ids.new_tensor(self.tokenizer.all_special_ids))
            context = replace(DefenseContext.from_mask(mask, secret, token_ids), message="tokens")
            output = _call_defense(stage, token_ids.clone(), context)
            is_valid = isinstance(output, Tensor) and output.shape == token_ids.shape and not output.is_floating_point()
            if not is_valid or ((output < 0) | (output >= len(self.tokenizer)))[mask].any():
                raise InputError(
                    f"The defense {stage.description} must return token ids from 0 to {len(self.tokenizer) - 1} as "
                    f"{list(token_ids.shape)}. To change the number of tokens, write a defense of text."
                )
            token_ids = output.to(token_ids).where(mask, token_ids)
        return token_ids

    @contextmanager
    def hook_embeddings(self, model: PreTrainedModel, context: DefenseContext) -> Iterator[None]:
        """Apply the defenses of `embedding` in each forward pass of `model`, whose input `context` describes."""
        with ExitStack() as hooks:
            if self.get_stages("embedding"):
                hooks.enter_context(
                    model.get_input_embeddings().register_forward_hook(
                        lambda module, args, rows: self.apply("embedding", rows, replace(context))
                    )
                )
            yield

    @contextmanager
    def collect_losses(self) -> Iterator[list[Tensor]]:
        """Put the trainable defenses in training mode, and yield the list that receives their auxiliary losses."""
        self._losses = []
        modules = nn.ModuleList(self.modules.values()).train()
        try:
            yield self._losses
        finally:
            self._losses = None
            modules.eval()

    def compute_server_view(self, message: Message, rows: Tensor, context: DefenseContext) -> Tensor:
        """Return `rows` as the server sees them. Defenses that the client applies on receipt have no effect on that."""
        if message not in SENT:
            return rows
        rows, quantizer = self.apply(message, rows, context), self.get_transport_quantizer(message)
        return quantizer.apply(rows, context) if quantizer else rows

    def undo(self, response: Tensor) -> Tensor:
        """Invert the reversible defenses on `response`, last first."""
        for stage in reversed(self.stages):
            if stage.is_reversible:
                response = stage.defense.undo(response)  # type: ignore[attr-defined]
        return response

    def undo_text(self, answer: str) -> str:
        """Pass a generated `answer` through the `undo` of each defense of text that has one, last first."""
        for stage in reversed(self.get_stages("text")):
            answer = getattr(stage.defense, "undo", str)(answer)
        return answer

    @property
    def correction(self) -> Mixup | None:
        return next((cast(Mixup, stage.defense) for stage in self.stages if stage.properties.corrects_gradient), None)

    def state_dict(self) -> dict[str, Tensor]:
        """The defenses' parameters, buffers and public tensor attributes, which checkpoints keep."""
        return {
            f"{index}.{name}": value.detach().clone()
            for index, stage in enumerate(self.stages)
            for name, value in (_get_public_tensors(stage.defense) | _get_module_state(stage)).items()
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        module_states = [*map(_get_module_state, self.stages)]
        for key, value in state.items():
            index, name = key.split(".", 1)
            if name in module_states[int(index)]:
                module_states[int(index)][name].copy_(value)
            else:
                setattr(self.stages[int(index)].defense, name, value)

    def _apply_stage(self, stage: DefenseStage, rows: Tensor, context: DefenseContext) -> Tensor:
        weights = None if stage.module is None else next(stage.module.parameters(), None)
        inputs = rows if weights is None else rows.to(weights.dtype)
        outputs = _call_defense(stage, inputs, context)
        _validate_output(stage, outputs, rows, context)
        if self._losses is not None and (compute_loss := getattr(stage.module, "compute_loss", None)):
            loss = compute_loss(inputs, outputs, context)
            if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.isfinite():
                raise InputError(
                    f"compute_loss of the defense {stage.description} must return one finite number as a tensor."
                )
            self._losses.append(loss.sum())
        return outputs.to(rows.dtype)


def _call_defense(stage: DefenseStage, values: Any, context: DefenseContext) -> Any:
    # A defense that draws from torch's generator must not follow the run's seed either.
    with fork_seeded_rng(str(context.secret.uniform(2).tolist())):
        return (stage.defense.apply if stage.module is None else stage.module)(values, context)


@torch.no_grad()
def _initialize_lazy_parameters(module: nn.Module, rows: Tensor) -> None:
    if any(map(nn.parameter.is_lazy, module.parameters())):
        module(rows, DefenseContext.from_mask(torch.ones_like(rows[..., 0]), SecureGenerator(b"setup")))


def _get_public_tensors(defense: Defense) -> dict[str, Tensor]:
    attributes = getattr(defense, "__dict__", {})
    return {name: value for name, value in attributes.items() if isinstance(value, Tensor) and name[0] != "_"}


def _get_module_state(stage: DefenseStage) -> dict[str, Tensor]:
    return {} if stage.module is None else stage.module.state_dict()


def _validate_output(stage: DefenseStage, after: Tensor, before: Tensor, context: DefenseContext) -> None:
    expected = [*context.mask.shape, before.shape[2]]
    if not isinstance(after, Tensor) or list(after.shape) != expected:
        actual = list(after.shape) if isinstance(after, Tensor) else type(after).__name__
        raise InputError(f"The defense {stage.description} returned {actual}. Return a tensor of {expected}.")
    if before.requires_grad and not after.requires_grad:
        raise InputError(
            f"The defense {stage.description} cuts off the gradient, so the client could not learn. "
            "Return rows + (changed - rows).detach() to pass it straight through."
        )
