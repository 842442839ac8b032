"""Telling the files that splitaudit wrote from those that someone added or edited since.

A directory's manifest holds the size and modification time of each output. Hashing would read every checkpoint twice.
A file that does not match, or has no entry, belongs to the user and is never deleted.
"""

import json
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from splitaudit.common.files import create_private_directory, write_file

OUTPUT_MANIFEST = ".splitaudit-outputs.json"
ARCHIVE = "earlier"


def list_files(path: Path) -> list[Path]:
    """Return `path` or everything below it, without directories. Hidden files and symbolic links are included."""
    if path.is_dir() and not path.is_symlink():
        return [file for child in sorted(path.iterdir()) for file in list_files(child)]
    return [path] if path_exists(path) else []


def path_exists(path: Path) -> bool:
    """Unlike `Path.exists`, this is true for a dangling symbolic link."""
    return path.is_symlink() or path.exists()


def get_signature(file: Path) -> list[int]:
    status = file.lstat()
    return [status.st_size, status.st_mtime_ns]


def record_outputs(directory: Path, files: Iterable[Path]) -> None:
    """Add `files`, which lie below `directory` and were just written, to its manifest."""
    manifest = {name: value for name, value in _read_manifest(directory).items() if (directory / name).exists()}
    manifest |= {file.relative_to(directory).as_posix(): get_signature(file) for file in files}
    write_file(directory / OUTPUT_MANIFEST, json.dumps(manifest))


def select_unmodified_outputs(directory: Path, files: Iterable[Path]) -> list[Path]:
    """Return those of `files` that the manifest of `directory` lists and that are unmodified."""
    manifest = _read_manifest(directory)
    return [file for file in files if manifest.get(file.relative_to(directory).as_posix()) == get_signature(file)]


def create_archive_directory(run_directory: Path) -> Path:
    """Create the first free `earlier/N`, for files that are in the way of a new output."""
    parent = create_private_directory(run_directory / ARCHIVE)
    return create_private_directory(next(path for number in count(1) if not path_exists(path := parent / str(number))))


def _read_manifest(directory: Path) -> dict[str, list[int]]:
    try:
        return dict(json.loads((directory / OUTPUT_MANIFEST).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}
