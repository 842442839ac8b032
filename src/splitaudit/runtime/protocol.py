"""The wire protocol between the client and the server. Each frame is one safetensors blob."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from splitaudit.capture.format import is_finite
from splitaudit.common.errors import PeerError, format_validation_errors, get_first_line
from splitaudit.common.wire import Mode
from splitaudit.defenses.quantize import Quantize

VERSION = 1
MAX_HEADER_BYTES = 2**14
MAX_FRAME_BYTES = 2**28
# Packed rows unpack to many times their size, so the numbers in a message have a limit of their own.
MAX_ELEMENT_COUNT = 2**26

Count = Annotated[int, Field(ge=1, le=MAX_ELEMENT_COUNT)]
Purpose = Literal["train", "rehearse", "evaluate", "generate"]
StateField = Literal["weights", "exp_avg", "exp_avg_sq", "step"]


class FrameModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class LatentConfig(FrameModel):
    """The latent system's server takes rows of this width. Without `radial`, their scale may be secret."""

    width: int = Field(ge=2, le=4096)
    radial: bool


class TrainingConfig(FrameModel):
    """How both sides train."""

    tune: Literal["all", "server", "lora"] = "all"
    learning_rate: float = Field(5e-5, gt=0)
    lora_rank: int = Field(8, ge=1, le=1024)
    dropout: bool = True
    code: LatentConfig | None = None


class Hello(FrameModel):
    """The first frame, sent by the server. Its session id is random, so a recorded frame cannot be replayed."""

    kind: Literal["hello"] = "hello"
    version: int = VERSION
    blocks: tuple[int, int]
    weights: str
    recording: bool


class Open(FrameModel):
    kind: Literal["open"] = "open"
    mode: Mode
    plan: TrainingConfig


class Forward(FrameModel):
    """`train` and `rehearse` are followed by `Backward`, and only `train` then updates the weights."""

    kind: Literal["forward"] = "forward"
    purpose: Purpose
    step: int = 0
    reply_as: Quantize | None = None


class Backward(FrameModel):
    kind: Literal["backward"] = "backward"
    reply_as: Quantize | None = None


class Finish(FrameModel):
    """Ends a generation, and frees its cache."""

    kind: Literal["finish"] = "finish"


class State(FrameModel):
    """Fetches a tensor of the server's training state, or restores it if the frame carries one."""

    kind: Literal["state"] = "state"
    name: str
    field: StateField


class Reply(FrameModel):
    kind: Literal["reply"] = "reply"


class ErrorResponse(FrameModel):
    kind: Literal["refusal"] = "refusal"
    reason: str


Body = Hello | Open | Forward | Backward | Finish | State | Reply | ErrorResponse


class _QuantizationInfo(FrameModel):
    shape: tuple[Count, Count, Count]
    bits: int = Field(ge=2, le=8)


class _Header(FrameModel):
    session: str = Field(pattern=r"^[0-9a-f]{32}$")
    number: int
    body: Body = Field(discriminator="kind")
    packed: _QuantizationInfo | None = None


@dataclass(frozen=True)
class Envelope:
    """A message travels as the tensor `rows`."""

    session: str
    number: int
    body: Body
    tensors: dict[str, Tensor] = field(default_factory=dict)


def encode_frame(envelope: Envelope, quantizer: Quantize | None = None) -> bytes:
    """Serialize `envelope`. With `quantizer`, its tensor "rows" is sent as packed integer codes and scales."""
    tensors = {name: value.detach().cpu().contiguous() for name, value in envelope.tensors.items()}
    packed = None
    if quantizer:
        codes, tensors["scales"] = quantizer.compute_codes(tensors.pop("rows"))
        unsigned = (codes + quantizer.levels).byte().reshape(-1, 1).numpy()
        bits = np.unpackbits(unsigned, axis=1, count=quantizer.bits, bitorder="little")
        tensors["codes"] = torch.from_numpy(np.packbits(bits, bitorder="little"))
        packed = _QuantizationInfo.model_validate({"shape": codes.shape, "bits": quantizer.bits})
    header = _Header(session=envelope.session, number=envelope.number, body=envelope.body, packed=packed)
    text = bytearray(header.model_dump_json(exclude_none=True).encode())
    return save(tensors | {"header": torch.frombuffer(text, dtype=torch.uint8)})


def decode_frame(frame: bytes | str) -> Envelope:
    """Deserialize `frame`. Raise PeerError unless it is well formed and all of its numbers are finite."""
    if not isinstance(frame, bytes) or int.from_bytes(frame[:8], "little") > MAX_HEADER_BYTES:
        raise PeerError("the frame is not safetensors")
    try:
        tensors = load(frame)
    except (SafetensorError, KeyError, ValueError, RuntimeError, TypeError) as error:
        raise PeerError(f"the frame is truncated or damaged ({get_first_line(error)})") from error
    text = tensors.pop("header", None)
    if text is None or text.dtype != torch.uint8 or text.numel() > MAX_HEADER_BYTES:
        raise PeerError("the frame has no valid header")
    try:
        header = _Header.model_validate_json(text.numpy().tobytes())
    except ValidationError as error:
        raise PeerError(f"the frame's header is invalid ({format_validation_errors(error)[0]})") from error
    for name, value in tensors.items():
        if value.dtype not in _DTYPES or not value.numel():
            raise PeerError(f"the frame's {name!r} is empty, or of a type that is never sent")
    if header.packed:
        tensors["rows"] = _dequantize_rows(header.packed, tensors.pop("codes", None), tensors.pop("scales", None))
    if not all(map(is_finite, tensors.values())):
        raise PeerError("the frame holds NaN or infinity")
    return Envelope(header.session, header.number, header.body, tensors)


_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool)


def _dequantize_rows(packed: _QuantizationInfo, codes: Tensor | None, scales: Tensor | None) -> Tensor:
    count, (batch, rows, _) = math.prod(packed.shape), packed.shape
    if (
        count > MAX_ELEMENT_COUNT
        or codes is None
        or (codes.dtype, codes.shape) != (torch.uint8, (-(-count * packed.bits // 8),))
        or scales is None
        or scales.shape not in ((batch, rows, 1), (batch, 1, 1))
    ):
        raise PeerError("the frame's packed rows do not match its header, or are too many")
    bits = np.unpackbits(codes.numpy(), count=count * packed.bits, bitorder="little").reshape(count, -1)
    unsigned = bits @ (1 << np.arange(packed.bits, dtype=np.uint8))
    return (torch.from_numpy(unsigned).view(packed.shape).float() - Quantize(packed.bits).levels) * scales
