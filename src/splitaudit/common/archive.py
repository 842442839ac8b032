"""Moving a run directory's previous audit to `earlier/N`: its verdict must neither outlive a crash nor be lost."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from splitaudit.common.files import create_private_directory
from splitaudit.common.ownership import (
    create_archive_directory,
    get_signature,
    list_files,
    record_outputs,
    select_unmodified_outputs,
)
from splitaudit.common.run_directory import AUDIT_FILES, RUN_RECORD_FILE

# Every path that an audit writes. Anything else in a run directory stays where it is.
OUTPUT_PATTERNS = (*AUDIT_FILES, "private/*.capture", "private/recovered-*.jsonl", "private/predictions")
# The truth that `generate --out` keeps.
_SESSION_CAPTURE = re.compile(r"[0-9a-f]{32}\.capture")


@contextmanager
def archive_previous_audit(directory: Path, input_paths: list[Path]) -> Iterator[None]:
    """Archive the previous outputs, and record those of the audit that runs in the `with` block.

    The archive is deleted only if it holds nothing but unmodified outputs, and they are those of an unfinished
    audit or of one that the new audit repeats exactly.

    Args:
        directory: A locked run directory.
        input_paths: What the new audit reads. These are not moved.
    """
    outputs = _find_outputs(directory, input_paths)
    files = [file for path in outputs for file in list_files(path)]
    is_unmodified = select_unmodified_outputs(directory, files) == files
    was_finished = directory / "report.json" in outputs
    archive = _move_to_archive(directory, outputs) if outputs else None
    if archive and is_unmodified and not was_finished:
        _remove_archive(archive)
        archive = None
    signatures = _get_signatures(archive) if archive else {}
    try:
        yield
    finally:
        record_outputs(directory, [file for path in _find_outputs(directory, input_paths) for file in list_files(path)])
    if archive and is_unmodified and _get_signatures(archive) == signatures and _has_same_result(archive, directory):
        _remove_archive(archive)


def _find_outputs(directory: Path, input_paths: list[Path]) -> list[Path]:
    inputs = [path.resolve() for path in input_paths]
    return [
        path
        for pattern in OUTPUT_PATTERNS
        for path in sorted(directory.glob(pattern))
        if not _SESSION_CAPTURE.fullmatch(path.name) and not any(_is_input(path.resolve(), source) for source in inputs)
    ]


def _is_input(path: Path, input_path: Path) -> bool:
    """Return whether the output `path` contains `input_path`, or is a capture in the directory `input_path`."""
    return input_path.is_relative_to(path) or (path.suffix == ".capture" and path.parent == input_path)


def _move_to_archive(directory: Path, outputs: list[Path]) -> Path:
    archive = create_archive_directory(directory)
    shutil.copy(directory / RUN_RECORD_FILE, archive)
    for path in outputs:
        destination = archive / path.relative_to(directory)
        create_private_directory(destination.parent)
        shutil.move(path, destination)
    return archive


def _remove_archive(archive: Path) -> None:
    shutil.rmtree(archive)
    ignore_file = archive.parent / ".gitignore"
    if list(archive.parent.iterdir()) == [ignore_file] and ignore_file.read_bytes() == b"*\n":
        ignore_file.unlink()
        archive.parent.rmdir()


def _get_signatures(directory: Path) -> dict[Path, list[int]]:
    return {file: get_signature(file) for file in list_files(directory)}


def _has_same_result(first: Path, second: Path) -> bool:
    names = ("protocol.json", "report.json")
    return all(_read_without_timings(first / name) == _read_without_timings(second / name) for name in names)


def _read_without_timings(path: Path) -> list[str]:
    lines = path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else []
    return [line for line in lines if not line.lstrip().startswith(('"seconds', '"finished"'))]
