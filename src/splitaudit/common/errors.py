"""The errors that users see as one message, with no traceback."""

import difflib
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from splitaudit.common.progress import escape_control_characters

T = TypeVar("T")


class InputError(ValueError):
    """An input from the user is invalid. The message names the cause and the remedy.

    Each argument is one problem and becomes one line. Control characters are escaped, newlines included.
    """

    def __init__(self, *messages: str) -> None:
        super().__init__(*map(escape_control_characters, messages))

    def __str__(self) -> str:
        return "\n".join(self.args)


class PeerError(InputError):
    """The other side of the cut disconnected, rejected a request, or violated the protocol."""


def make_unknown_name_error(kind: str, name: str, known_names: Iterable[str]) -> InputError:
    names = sorted(known_names)
    close_matches = difflib.get_close_matches(name.lower(), names, n=1)
    hint = f"Did you mean {close_matches[0]!r}? " if close_matches else ""
    return InputError(f"There is no {kind} {name!r}. {hint}Choose from: {', '.join(names)}.")


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its type. Use it only if the message cannot quote data."""
    return escape_control_characters(next(iter(str(error).strip().splitlines()), type(error).__name__))


def describe_exception(error: BaseException, show_text: bool = False) -> str:
    """Return the exception's type and where it was raised. Its message may quote the data, so it needs `show_text`."""
    frames = traceback.extract_tb(error.__traceback__)
    location = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    description = escape_control_characters(type(error).__name__ + location)
    return f"{description}: {get_first_line(error)}" if show_text else description


def is_gpu_out_of_memory(error: BaseException) -> bool:
    # By name, as importing torch would slow --help.
    return type(error).__name__ == "OutOfMemoryError"


def is_out_of_memory(error: BaseException) -> bool:
    # On a CPU, torch raises a plain RuntimeError.
    return isinstance(error, MemoryError) or is_gpu_out_of_memory(error) or "DefaultCPUAllocator" in str(error)


def format_validation_errors(error: ValidationError) -> list[str]:
    """Format each distinct problem in `error` as "field: message"."""
    lines = []
    for problem in error.errors():
        field = "".join(f"{key}: " for key in problem["loc"][:1])
        message = problem["msg"].removeprefix("Value error, ")
        lines.append(field + message[:1].lower() + message[1:])
    return list(dict.fromkeys(lines))


@contextmanager
def collect_input_errors() -> Iterator[Callable[[Callable[[], T]], T]]:
    """Yield a function that calls its argument and returns the result, or None if that raises InputError.

    Raises:
        InputError: At the end of the `with` block, with the messages of all calls that failed.
    """
    messages: list[str] = []

    def run_check(action: Callable[[], T]) -> Any:
        try:
            return action()
        except InputError as error:
            messages.extend(error.args)

    yield run_check
    if messages:
        raise InputError(*dict.fromkeys(messages))
