"""The client's connection to one server. It validates every reply."""

from typing import Protocol

import torch
from torch import Tensor

from splitaudit.common.errors import PeerError
from splitaudit.defenses.quantize import Quantize
from splitaudit.runtime.protocol import VERSION, Body, Envelope, ErrorResponse, Hello, Reply, decode_frame, encode_frame
from splitaudit.runtime.server import Server, Session


class Link(Protocol):
    """Transports frames. The first frame received is the server's `Hello`."""

    name: str

    def send(self, frame: bytes) -> None: ...

    def receive(self) -> bytes | str: ...

    def close(self) -> None: ...


class LocalLink:
    """A link to a server in this process. It carries the same frames as a TLS link."""

    def __init__(self, server: Server, name: str = "in this process") -> None:
        self.name = name
        self.session = Session(server)
        self._pending_frame = self.session.encode_hello()

    def send(self, frame: bytes) -> None:
        try:
            self._pending_frame = self.session.handle_frame(frame)
        except PeerError as error:
            self._pending_frame = self.session.encode_error(str(error))

    def receive(self) -> bytes:
        return self._pending_frame

    def close(self) -> None:
        self.session.close()


class Connection:
    """Numbers requests and checks replies. Raises PeerError if the server's `Hello` differs from `expected`."""

    def __init__(self, link: Link, expected: Hello) -> None:
        self.link = link
        self.bytes = 0
        self._sequence_number = 0
        hello_frame = self._read_envelope()
        if not isinstance(hello_frame.body, Hello) or hello_frame.body.version != VERSION:
            raise self._make_error("speaks another protocol. Install the same splitaudit on both sides")
        if hello_frame.body.blocks != expected.blocks:
            server_block_range, expected_range = (
                "{}:{}".format(*hello.blocks) for hello in (hello_frame.body, expected)
            )
            raise self._make_error(
                f"holds blocks {server_block_range}, not {expected_range}. Give both sides the same --cut"
            )
        if hello_frame.body.weights != expected.weights:
            raise self._make_error("holds other weights. Give both sides the same --model and --dtype")
        self.session, self.recording = hello_frame.session, hello_frame.body.recording

    def send(self, body: Body, tensors: dict[str, Tensor], quantizer: Quantize | None) -> None:
        self._sequence_number += 1
        frame = encode_frame(Envelope(self.session, self._sequence_number, body, tensors), quantizer)
        self.bytes += len(frame)
        self.link.send(frame)

    def receive(self, shape: tuple[int, ...] | None) -> Tensor:
        """Return the reply's rows, which must have `shape`. If `shape` is None, expect an acknowledgment."""
        reply = self._read_envelope()
        if not isinstance(reply.body, Reply) or (reply.session, reply.number) != (self.session, self._sequence_number):
            raise self._make_error("sent a frame that is replayed or out of order")
        if shape is None:
            return torch.zeros(1)
        rows = reply.tensors.get("rows")
        if rows is None or rows.shape != shape or not rows.is_floating_point():
            raise self._make_error(f"did not answer with floats of shape {list(shape)}")
        return rows

    def _read_envelope(self) -> Envelope:
        frame = self.link.receive()
        self.bytes += len(frame)
        try:
            envelope = decode_frame(frame)
        except PeerError as error:
            raise self._make_error(
                f"sent an answer that we refuse: {error}. It is faulty, or training has diverged"
            ) from error
        if isinstance(envelope.body, ErrorResponse):
            raise self._make_error(f"refused us: {envelope.body.reason}")
        return envelope

    def _make_error(self, predicate: str) -> PeerError:
        return PeerError(f"The server {self.link.name} {predicate}.")
