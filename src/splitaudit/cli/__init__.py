"""Options in, exit code out."""

import gc
import io
import os
import signal
import sys

import typer

from splitaudit.cli.commands import app
from splitaudit.cli.failures import BAD_INPUT, CommandError, escape_diagnostics, print_errors, report_failure
from splitaudit.common.errors import InputError
from splitaudit.config.options import Options

INTERRUPTED = 130
CLOSED_PIPE = 141
_RESUMABLE_COMMANDS = ("train", "sweep", "reproduce")


def main() -> None:
    """Exit codes 0, 1 and 3 are verdicts, so nothing else may end with them."""
    # Torch's own switch for huge pages. On a CPU it takes about a quarter off a training step.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Text in any script must not end the run on a terminal that lacks it.
            stream.reconfigure(errors="backslashreplace")
    with escape_diagnostics():
        exit_code = _run_command()
    # Otherwise the interpreter spends seconds on collecting the objects of torch and transformers as it exits.
    gc.freeze()
    sys.exit(exit_code)


def _run_command() -> int | None:
    try:
        # Typer turns Ctrl-C into this code, and says nothing.
        if (exit_code := app(standalone_mode=False)) == INTERRUPTED:
            raise KeyboardInterrupt
        return exit_code
    except InputError as error:
        print_errors(*error.args)
        return BAD_INPUT
    except (KeyboardInterrupt, typer.Abort):
        is_resumable = any(command in _RESUMABLE_COMMANDS for command in sys.argv[1:2])
        remedy = "What was finished is kept. Run the same command to go on."
        if sys.argv[1:2] == ["audit"]:
            remedy = "The finished stages are kept in its run directory. Give that as --out to go on."
        elif not is_resumable:
            remedy = "Run the command again to start over."
        print_errors(f"Interrupted. {remedy}")
        return INTERRUPTED
    except typer.TyperException as error:
        print_errors(f"{error.format_message()} See --help.")
        return BAD_INPUT
    except CommandError as failure:
        return report_failure(failure.error, failure.options)
    except BaseException as error:
        # Both typer and rich turn a closed pipe, as after `| head`, into an exit with code 1.
        return CLOSED_PIPE if isinstance(error.__context__, BrokenPipeError) else report_failure(error, Options())
