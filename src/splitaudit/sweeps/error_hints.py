"""Add hints to error messages that name an audit's flags, which `sweep` and `reproduce` do not accept."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from splitaudit.common.errors import InputError
from splitaudit.config.options import AuditOptions, ReproduceOptions, SweepOptions


def explain_flags(message: str, study_path: Path) -> str:
    """Append to `message` where the options that it names are set for the study at `study_path`."""
    is_reproduction = study_path.is_relative_to(Path(__file__).parent)
    command_options = ReproduceOptions.model_fields if is_reproduction else SweepOptions.model_fields
    names = dict.fromkeys(flag.replace("-", "_") for flag in re.findall(r"(?<![\w-])--([a-z][a-z-]*)", message))
    keys = ", ".join(name for name in names if name in AuditOptions.model_fields and name not in command_options)
    if not keys:
        return message
    if is_reproduction:
        return (
            f"{message} A reproduction has fixed options. To change {keys}, copy {study_path}, "
            "set `data` at the top of the copy, and run it with `splitaudit sweep`."
        )
    return f"{message} In a sweep, options are keys of the study file, written without dashes: {keys}."


@contextmanager
def explain_flags_in_errors(study_path: Path) -> Iterator[None]:
    """Apply `explain_flags` to each message of an InputError that the block raises."""
    try:
        yield
    except InputError as error:
        raise InputError(*(explain_flags(message, study_path) for message in error.args)) from error
