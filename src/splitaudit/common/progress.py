"""Progress bars on standard error, shown only on a terminal, and escaping of text for the terminal."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

T = TypeVar("T")

console = Console(stderr=True)


def track_progress(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    with _create_progress(BarColumn(), MofNCompleteColumn()) as progress:
        yield from progress.track(items, total=total, description=escape_control_characters(label))


@contextmanager
def show_spinner(label: str) -> Iterator[None]:
    """Show an indeterminate progress bar within the `with` block."""
    with _create_progress(BarColumn()) as progress:
        progress.add_task(escape_control_characters(label), total=None)
        yield


def _create_progress(*columns: BarColumn | MofNCompleteColumn) -> Progress:
    return Progress(
        TextColumn("{task.description}", markup=False),
        *columns,
        TimeElapsedColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_terminal,
    )


def escape_control_characters(text: str) -> str:
    """Escape unprintable characters, so that text from a document or a peer cannot control the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
