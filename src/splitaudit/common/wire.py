"""The definitions that every layer shares: the cut, the messages that cross it, and the channels."""

import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Literal, get_args

from splitaudit.common.errors import InputError

Mode = Literal["training", "inference"]
PolicyName = Literal["text", "secrets"]
Message = Literal["activation", "response", "response_grad", "activation_grad"]
# Where a defense can act: on the client's input, or on a message.
Site = Literal["text", "tokens", "embedding", Message]
Channel = Literal[
    "forward", "gradient", "joint", "response", "history", "server_state", "metadata", "active", "membership"
]

# The label of a row that has no loss. It is the default `ignore_index` of torch's cross-entropy.
IGNORED_LABEL = -100
MESSAGES: tuple[Message, ...] = get_args(Message)
CHANNELS: tuple[Channel, ...] = get_args(Channel)
GRADIENTS: tuple[Message, ...] = ("response_grad", "activation_grad")
# These are measured even when waived, so that a waiver cannot hide recoverable text.
ALWAYS_MEASURED: tuple[Channel, ...] = ("forward", "gradient", "joint")
# The limit for one step.
MAX_ROWS = 2**16

# The messages that an attack receives on each text-recovery channel.
CHANNEL_MESSAGES: dict[Channel, tuple[Message, ...]] = {
    "forward": ("activation",),
    "gradient": GRADIENTS,
    "joint": MESSAGES,
    "response": ("response",),
    "active": ("response", "response_grad"),
}


def get_first_gradient(messages: Container[Message]) -> Message | None:
    """Return the gradient in `messages`, preferring `response_grad`: `activation_grad` is computed from it."""
    return next((name for name in GRADIENTS if name in messages), None)


@dataclass(frozen=True)
class Cut:
    """The server holds blocks `start` to `stop - 1`, or to the last block where `stop` is None."""

    start: int
    stop: int | None = None

    @classmethod
    def parse(cls, value: "int | str | Cut") -> "Cut":
        """Parse "START" or "START:STOP". Raises InputError if `value` is malformed or the range is empty."""
        match = re.fullmatch(r"\s*([0-9]{1,6})\s*(?::\s*([0-9]{1,6})?\s*)?", str(value))
        if not match or (match[2] and int(match[2]) <= int(match[1])):
            raise InputError(
                f"The cut {str(value)!r} names no blocks. Write 6 to give the server blocks 6 to the last, "
                "or 6:10 for blocks 6, 7, 8 and 9."
            )
        return cls(int(match[1]), int(match[2]) if match[2] else None)

    def get_block_range(self, block_count: int) -> range:
        """Return the indices of the server's blocks. Raises InputError if they exceed `block_count`."""
        if self.start >= block_count or (self.stop or block_count) > block_count:
            raise InputError(
                f"The cut {self} is out of range: the model has {block_count} blocks. "
                f"Start at 0 to {block_count - 1}, and end at {block_count} or before."
            )
        return range(self.start, self.stop or block_count)

    def __str__(self) -> str:
        return str(self.start) if self.stop is None else f"{self.start}:{self.stop}"
