"""Open a data file as text, within the size limits."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from splitaudit.common.errors import InputError

MAX_CHARACTERS = 2**24
MAX_BYTES = 2**31

# A location for error messages, and a string, a chat or an object.
Record = tuple[str, Any]


def check_size(path: Path, size: int, limit: int = MAX_BYTES) -> None:
    if size > limit:
        raise InputError(f"{path} is over {limit >> 20:,} MiB. Give a sample of it.")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_lines(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for line_number, line in enumerate(iter(partial(file.readline, MAX_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_CHARACTERS:
                raise InputError(
                    f"Line {line_number} of {path} is over {MAX_CHARACTERS:,} characters long. "
                    "Put one document on each line."
                )
            if "\0" in line:
                raise InputError(f"Line {line_number} of {path} holds a NUL. Remove it, or save the file as UTF-8.")
            yield line
