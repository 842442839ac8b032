"""A run directory belongs to one run: the same command may use it again, and a different one may not."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from splitaudit.common.errors import InputError
from splitaudit.common.files import write_file
from splitaudit.common.ownership import (
    ARCHIVE,
    create_archive_directory,
    list_files,
    path_exists,
    record_outputs,
    select_unmodified_outputs,
)

VERSION = 1
RUN_RECORD_FILE = "run.json"
AUDIT_FILES = ("report.json", "report.html", "protocol.json", "seal.json")
_TRAIN_RESULT = "train.json"
_LOCK = ".lock"
_OUTPUTS = ("private", "model", _TRAIN_RESULT, ARCHIVE, "cells", "results.csv", "results.html", *AUDIT_FILES)
_COMMANDS = ("audit", "train", "sweep")
# The keys by which a run.json of `audit` or `train` is distinguished from another tool's.
_RUN_KEYS = {"model", "cut", "defense", "learning_rate"}


@contextmanager
def lock_output_directory(
    directory: Path, command: str, options: dict[str, Any], data: Path | None, result_patterns: list[str]
) -> Iterator[None]:
    """Lock the run `directory`, and write its run.json.

    Args:
        options: What identifies the run, together with the hash of `data`.
        result_patterns: Glob patterns of finished results. Until one matches, a run with other options is accepted.

    Raises:
        InputError: The directory is in use, or holds another run or another tool's output. It is left untouched.
    """
    if path_exists(directory) and not directory.is_dir():
        raise InputError(f"{directory} is a file. Give --out a directory.")
    data_id = None
    if data is not None:
        data_id = compute_sha256(data) if data.exists() else str(data)
    record = {"version": VERSION, "command": command, "data": data_id} | options
    _check_no_foreign_output(directory, command)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / _LOCK).acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"Another run is using {directory}. Wait for it, or choose another --out.") from error
    with lock:
        # Another run may have finished here since the first check.
        _check_no_foreign_output(directory, command)
        stored = read_run_record(directory, command)
        differing_keys = [key for key, value in record.items() if stored.get(key, value) != value]
        if differing_keys and any(path for pattern in result_patterns for path in directory.glob(pattern)):
            raise InputError(
                f"{directory} holds a run with another {', '.join(differing_keys)}. "
                "Choose another --out, or delete that run first."
            )
        # Keys that the user added are kept.
        write_file(directory / RUN_RECORD_FILE, json.dumps(stored | record, indent=2), 0o644)
        if command == "train":
            with _preserve_edits(directory, _TRAIN_RESULT):
                yield
        else:
            yield


def read_run_record(directory: Path, command: str) -> dict[str, Any]:
    """Return the run.json that `command` wrote in `directory`, or an empty dictionary if there is none."""
    try:
        stored = json.loads((directory / RUN_RECORD_FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, RecursionError):
        return {}
    required_keys = {"version", "data"} | (_RUN_KEYS if command in ("audit", "train") else set())
    is_match = isinstance(stored, dict) and stored.get("command") == command and stored.keys() >= required_keys
    return stored if is_match else {}


def _check_no_foreign_output(directory: Path, command: str) -> None:
    # Some versions of filelock truncate the lock file.
    names = [_LOCK] if any(file.lstat().st_size for file in list_files(directory / _LOCK)) else []
    if not read_run_record(directory, command):
        names += [name for name in _OUTPUTS if path_exists(directory / name)]
        has_known_record = any(read_run_record(directory, known_command) for known_command in _COMMANDS)
        if path_exists(directory / RUN_RECORD_FILE) and not has_known_record:
            names.append(RUN_RECORD_FILE)
    if names:
        raise InputError(f"{directory} already holds another kind of run, with its {names[0]}. Choose another --out.")


@contextmanager
def _preserve_edits(directory: Path, name: str) -> Iterator[None]:
    """Copy the file `name`, which the `with` block replaces, to `earlier/N` unless it is an unmodified output."""
    path = directory / name
    if path.is_file() and not select_unmodified_outputs(directory, [path]):
        shutil.copy2(path, create_archive_directory(directory))
    try:
        yield
    finally:
        if path.is_file():
            record_outputs(directory, [path])


def list_visible_files(path: Path) -> list[Path]:
    """Return `path` if it is no directory, and otherwise the files below it that have no hidden path component."""
    if not path.is_dir():
        return [path]
    files = (file for file in path.rglob("*") if file.is_file())
    return sorted(file for file in files if not any(part.startswith(".") for part in file.relative_to(path).parts))


def compute_sha256(path: Path) -> str:
    """Return the SHA-256 of a file, or of the names and hashes of a directory's visible files."""
    if path.is_dir():
        lines = [f"{compute_sha256(file)} {file.relative_to(path).as_posix()}\n" for file in list_visible_files(path)]
        return hashlib.sha256("".join(lines).encode(errors="replace")).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
