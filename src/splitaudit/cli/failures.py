"""Errors, warnings and library logs on the terminal: escaped, and with no text from the data."""

import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from rich.text import Text

from splitaudit.cli.memory import describe_memory_remedies
from splitaudit.common.errors import describe_exception, is_out_of_memory
from splitaudit.common.progress import console, escape_control_characters
from splitaudit.config.options import AuditOptions, Options

BAD_INPUT = 2
CRASH = 4


class CommandError(Exception):
    """A command that ran with `options` raised `error`, which is no `InputError`."""

    def __init__(self, error: BaseException, options: Options) -> None:
        super().__init__()
        self.error = error
        self.options = options


def print_errors(*messages: str) -> None:
    for message in messages:
        console.print(Text.assemble(("Error: ", "bold red"), escape_control_characters(message)), soft_wrap=True)


def report_failure(error: BaseException, options: Options) -> int:
    """Print an error whose message may quote the data, and return the exit code."""
    show_text = isinstance(options, AuditOptions) and options.show_text
    if is_out_of_memory(error):
        print_errors(describe_memory_remedies(options, error))
        return BAD_INPUT
    if isinstance(error, OSError):
        # With an errno, the text is the operating system's.
        reason = str(error) if error.errno else describe_exception(error, show_text)
        print_errors(f"{reason}. Check the path, its permissions and the free space.")
        return BAD_INPUT
    lines = list(_format_traceback(error, show_text))
    if not show_text:
        remedy = "Add --show-text" if isinstance(options, AuditOptions) else "Call the command's Python function"
        lines.append(f"The exception's message is hidden, as it may quote the data. {remedy} to see it.")
    for line in lines:
        console.print(Text(escape_control_characters(line)), soft_wrap=True)
    return CRASH


@contextmanager
def escape_diagnostics() -> Iterator[None]:
    """Escape control characters in warnings and in every library's log records."""
    record_factory = logging.getLogRecordFactory()
    logging.setLogRecordFactory(_EscapedLogRecord)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            yield
    finally:
        logging.setLogRecordFactory(record_factory)


class _EscapedLogRecord(logging.LogRecord):
    def getMessage(self) -> str:
        return escape_control_characters(super().getMessage())


def _print_warning(message: Warning | str, *_: object, **__: object) -> None:
    console.print(Text.assemble(("Warning: ", "bold yellow"), escape_control_characters(str(message))), soft_wrap=True)


def _format_traceback(error: BaseException, show_text: bool) -> Iterator[str]:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    for exception in reversed(chain):
        yield "Traceback (most recent call last):"
        for frame in traceback.extract_tb(exception.__traceback__):
            yield f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}'
        yield type(exception).__name__ + (f": {exception}" if show_text else "")
