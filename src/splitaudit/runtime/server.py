"""The server: its blocks, and one session for each client. It is the same in one process and over TLS."""

import copy
import math
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from splitaudit.capture.format import Step
from splitaudit.common.errors import PeerError
from splitaudit.common.randomness import fork_seeded_rng
from splitaudit.common.wire import MAX_ROWS, Mode
from splitaudit.models.equivariant import EquivariantServerModel
from splitaudit.models.generation_cache import GenerationCache, create_generation_cache
from splitaudit.models.loading import compute_fingerprint, get_position_limit
from splitaudit.models.parts import ServerModel
from splitaudit.runtime.optimizer import PartOptimizer
from splitaudit.runtime.protocol import (
    MAX_FRAME_BYTES,
    Backward,
    Envelope,
    ErrorResponse,
    Finish,
    Forward,
    Hello,
    Open,
    Reply,
    State,
    TrainingConfig,
    decode_frame,
    encode_frame,
)

# The latent system's server compares every two rows of a frame.
MAX_ROW_PAIRS = 2**24

# Dropout draws from torch's global generator, so only one session computes at a time.
_COMPUTE_LOCK = threading.RLock()


class Observer(Protocol):
    """Receives the tensors of each step as the server saw them."""

    def add(self, **tensors: Tensor) -> None: ...

    def close(self) -> None: ...


class Server:
    """Holds the blocks as they were loaded. A training session works on a copy."""

    def __init__(
        self, model: PreTrainedModel, server_block_range: range, observe: Callable[[str, Mode], Observer] | None = None
    ) -> None:
        self.model = ServerModel(model, server_block_range).requires_grad_(False)
        self.observe = observe
        self.hello = Hello(
            blocks=(server_block_range.start, server_block_range.stop),
            weights=compute_fingerprint(self.model.get_weights(), model.dtype),
            recording=observe is not None,
        )
        self.device, self.dtype = model.device, model.dtype
        self.width, self.positions = self.model.width, get_position_limit(model)
        # Restoring a checkpoint sends whole weight matrices, and a median of replicas is in float32.
        largest = max(4 * weights.numel() for weights in self.model.get_weights().values())
        self.max_frame_bytes = max(MAX_FRAME_BYTES, largest + 2**20)

    def create_trainable_model(self, training_config: TrainingConfig) -> ServerModel | EquivariantServerModel:
        """Return the model of one training session. It shares the blocks' memory until that session changes them."""
        if training_config.code:
            return EquivariantServerModel(training_config.code.radial).to(self.device)
        views = {id(weights): nn.Parameter(weights.data, False) for weights in self.model.parameters()}
        return copy.deepcopy(self.model, views)


@dataclass
class _PendingForward:
    """A forward pass that waits for its gradient."""

    activation: Tensor
    response: Tensor
    trains: bool


class Session:
    """The protocol state of one client: its model, optimizer, KV cache and step in progress."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.id = secrets.token_hex(16)
        self.model: ServerModel | EquivariantServerModel = server.model
        self._sequence_number = 0
        self._open_request: Open | None = None
        self._optimizer: PartOptimizer | None = None
        self._owns_weights = False
        self._observer: Observer | None = None
        self._pending: _PendingForward | None = None
        self._cache: GenerationCache | None = None
        # The step in progress. A generation has one part for the prompt and one for each further token.
        self._step_parts: list[Step] = []
        self._arrival_time = torch.zeros(1)

    def encode_hello(self) -> bytes:
        return encode_frame(Envelope(self.id, 0, self.server.hello))

    def encode_error(self, reason: str) -> bytes:
        return encode_frame(Envelope(self.id, self._sequence_number, ErrorResponse(reason=reason[:1000])))

    def handle_frame(self, frame: bytes | str) -> bytes:
        """Return the encoded reply to `frame`. Raise PeerError for a frame that must end the session."""
        request = decode_frame(frame)
        if (request.session, request.number) != (self.id, self._sequence_number + 1):
            raise PeerError("the frame is replayed or out of order")
        self._sequence_number += 1
        with _COMPUTE_LOCK:
            rows = self._dispatch_request(request)
        quantizer = request.body.reply_as if isinstance(request.body, Forward | Backward) else None
        return encode_frame(
            Envelope(self.id, self._sequence_number, Reply(), {} if rows is None else {"rows": rows}), quantizer
        )

    def close(self) -> None:
        self._end_step()
        if self._observer:
            self._observer.close()

    def _dispatch_request(self, request: Envelope) -> Tensor | None:
        body, tensors = request.body, request.tensors
        match body:
            case Open() if not self._open_request:
                self._open_session(body)
            case Forward() if self._open_request and not self._pending:
                return self._run_forward(body, tensors, self._open_request)
            case Backward() if self._pending:
                return self._run_backward(tensors, self._pending)
            case Finish() if self._cache is not None:
                self._end_step()
            case State() if self._optimizer and not self._pending and body.name in self._optimizer.weights:
                if tensors:
                    self._copy_trained_weights()
                state = self._optimizer.get_state(body.name, body.field)
                if not tensors:
                    return state
                state.copy_(_require_tensor(tensors, "rows", state.shape))
            case _:
                raise PeerError(f"a {body.kind!r} frame is not expected here")
        return None

    def _open_session(self, request: Open) -> None:
        if request.plan.code and (request.mode, request.plan.tune) != ("training", "all"):
            raise PeerError("the latent system only trains, and trains all of its weights")
        self._open_request = request
        if request.mode == "training":
            self.model = self.server.create_trainable_model(request.plan)
            self._optimizer = PartOptimizer(self.model, request.plan)
        if self.server.observe:
            self._observer = self.server.observe(self.id, request.mode)

    def _copy_trained_weights(self) -> None:
        if self._optimizer and not self._owns_weights:
            for weights in self._optimizer.weights.values():
                weights.data = weights.data.clone()
            self._owns_weights = True

    def _run_forward(self, request: Forward, tensors: Step, open_request: Open) -> Tensor:
        needs_gradient, trains = request.purpose in ("train", "rehearse"), request.purpose == "train"
        is_out_of_order = open_request.plan.code if request.purpose == "generate" else self._cache is not None
        if is_out_of_order or (needs_gradient and not self._optimizer):
            raise PeerError(f"a forward pass to {request.purpose} is not expected here")
        received = self._validate_inputs(tensors, open_request.plan)
        if trains:
            self._copy_trained_weights()
        self._arrival_time = (
            self._arrival_time if self._step_parts else torch.tensor([time.time()], dtype=torch.float64)
        )
        self._step_parts.append(received)
        inputs = {"attention_mask": torch.cat([part["attention_mask"] for part in self._step_parts], 1).long()}
        if request.purpose == "generate":
            self._cache = create_generation_cache(self.server.model) if self._cache is None else self._cache
            inputs["position_ids"] = compute_generation_positions(
                inputs["attention_mask"], received["activation"].shape[1]
            )
        activation = received["activation"].detach().requires_grad_(needs_gradient)
        self.model.train(trains and open_request.plan.dropout)
        # The client's seed never crosses, so dropout follows from the step alone, and a resumed run repeats it.
        with fork_seeded_rng("server", request.step), torch.set_grad_enabled(needs_gradient):
            response = self.model(activation, self._cache, **inputs)
        received["response"] = response.detach().where(received["attention_mask"][..., None], 0)
        if needs_gradient:
            self._pending = _PendingForward(activation, response, trains)
        elif self._cache is None:
            self._end_step()
        return received["response"]

    def _run_backward(self, tensors: Step, pending: _PendingForward) -> Tensor:
        gradient = _require_tensor(tensors, "rows", pending.response.shape).to(pending.response)
        pending.response.backward(gradient, inputs=None if pending.trains else [pending.activation])
        if pending.trains and self._optimizer:
            self._optimizer.step()
        result = pending.activation.grad
        assert result is not None
        self._step_parts[-1] |= {"response_grad": gradient, "activation_grad": result}
        self._end_step()
        return result

    def _validate_inputs(self, tensors: Step, training_config: TrainingConfig) -> Step:
        mask = tensors.get("attention_mask")
        if mask is None or mask.ndim != 2 or mask.dtype != torch.bool:
            raise PeerError("the frame lacks a boolean attention mask")
        rows = _require_tensor(
            tensors, "rows", (*mask.shape, training_config.code.width if training_config.code else self.server.width)
        )
        length = mask.shape[1] + sum(part["activation"].shape[1] for part in self._step_parts)
        max_length = math.isqrt(MAX_ROW_PAIRS // len(mask)) if training_config.code else self.server.positions
        if length > max_length or length * len(mask) > MAX_ROWS:
            raise PeerError(
                f"the batch has {len(mask)} sequences of {length} rows, and the limits are "
                f"{max_length} rows a sequence and {MAX_ROWS} in all"
            )
        if self._step_parts and len(mask) != len(self._step_parts[0]["activation"]):
            raise PeerError("the batch changed size in mid-generation")
        device, dtype = self.server.device, torch.float32 if training_config.code else self.server.dtype
        return {"activation": rows.to(device, dtype), "attention_mask": mask.to(device)}

    def _end_step(self) -> None:
        parts = [part for part in self._step_parts if "response" in part]
        self._step_parts, self._pending, self._cache = [], None, None
        if parts and self._observer:
            step = {key: torch.cat([part[key] for part in parts], 1) for key in parts[0]}
            self._observer.add(**step, arrived=self._arrival_time)


def compute_generation_positions(mask: Tensor, new_rows: int) -> Tensor:
    """Return `[batch_size, new_rows]` position ids from the left-padded `mask` `[batch_size, length]`."""
    return (mask.cumsum(1) - 1).clamp_min(0)[:, -new_rows:]


def _require_tensor(tensors: Step, name: str, shape: tuple[int, ...]) -> Tensor:
    value = tensors.get(name)
    if value is None or value.shape != shape or not value.is_floating_point():
        raise PeerError(f"the frame lacks floats of shape {list(shape)}")
    return value
