"""One or more servers behind one interface. Replicas protect integrity only: each sees all the traffic."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from pydantic import BaseModel
from torch import Tensor

from splitaudit.common.errors import PeerError
from splitaudit.defenses.quantize import Quantize
from splitaudit.runtime.connection import Connection
from splitaudit.runtime.protocol import Body, Forward, State

# The published threshold, on the distance from the median as a share of the median's size.
MAX_RELATIVE_DEVIATION = 0.02

T = TypeVar("T")


class ReplicaFlag(BaseModel):
    """The first failure or deviation of one replica."""

    server: str
    step: int
    reason: str


class Replicas:
    def __init__(self, connections: list[Connection]) -> None:
        self.connections = connections
        self.flags: dict[str, ReplicaFlag] = {}
        self.largest_deviation = 0.0
        self._live_connections = list(connections)
        self._majority = len(connections) // 2 + 1
        self._step = 0

    @property
    def byte_count(self) -> int:
        return sum(connection.bytes for connection in self.connections)

    def send_request(
        self,
        body: Body,
        tensors: dict[str, Tensor] | None = None,
        quantizer: Quantize | None = None,
        shape: tuple[int, ...] | None = None,
    ) -> Tensor:
        """Send `body` to all live servers concurrently, and return the coordinate-wise median of their replies.

        Args:
            body: The request.
            tensors: Its tensors, by name.
            quantizer: Packs the tensor "rows" in the frame.
            shape: The expected shape of the reply, or None for an acknowledgment.

        Raises:
            PeerError: No majority of the servers replies and agrees.
        """
        if isinstance(body, Forward) and body.purpose == "train":
            self._step = body.step
        self._map_live_connections(lambda connection: connection.send(body, tensors or {}, quantizer))
        replies = self._map_live_connections(lambda connection: connection.receive(shape))
        if len(self.connections) == 1:
            return replies[0]
        median = _compute_median(reply.float() for reply in replies)
        # Optimizer moments of honest replicas need not be close, and the median already protects them.
        if not isinstance(body, State) or body.field == "weights":
            self._check_deviations(replies, median, is_response=isinstance(body, Forward))
        return median

    def _map_live_connections(self, action: Callable[[Connection], T]) -> list[T]:
        results = []
        for connection in list(self._live_connections):
            try:
                results.append(action(connection))
            except PeerError as error:
                self._live_connections.remove(connection)
                if len(self._live_connections) < self._majority:
                    raise
                self._flag_replica(connection, str(error))
        return results

    def _check_deviations(self, replies: list[Tensor], median: Tensor, is_response: bool) -> None:
        size = median.double().norm().clamp_min(1e-30)
        deviations = [float((reply.double() - median).norm() / size) for reply in replies]
        if is_response:
            self.largest_deviation = max(self.largest_deviation, *deviations)
        if sum(deviation <= MAX_RELATIVE_DEVIATION for deviation in deviations) < self._majority:
            raise PeerError(
                f"At step {self._step} no majority of the servers agrees within {MAX_RELATIVE_DEVIATION:.0%}. "
                "Replace the faulty ones, and run the same command again."
            )
        for connection, deviation in zip(self._live_connections, deviations, strict=True):
            if deviation > MAX_RELATIVE_DEVIATION:
                self._flag_replica(connection, f"Its answer was {deviation:.3g} of the median's size away from it.")

    def _flag_replica(self, connection: Connection, reason: str) -> None:
        name = connection.link.name
        self.flags.setdefault(name, ReplicaFlag(server=name, step=self._step, reason=reason))


def _compute_median(replies: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(replies)).median(0).values
