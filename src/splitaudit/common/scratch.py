"""Temporary directories for private data, removed even if the process is killed."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from splitaudit.common.cleanup import remove_on_exit, remove_paths
from splitaudit.common.files import create_private_directory, get_cache_directory

# Hidden, so that an audit's seal leaves it out.
_PREFIX = ".splitaudit-scratch-"


@contextmanager
def create_scratch_directory(output_directory: Path | None) -> Iterator[Path]:
    """Yield an empty directory for captures and other private data, never in the system's temporary directory.

    Args:
        output_directory: A run directory that the caller has locked; the scratch directory lies under its
            `private/`. With None, it lies under `scratch/` in the user's cache directory.
    """
    parent = output_directory / "private" if output_directory else get_cache_directory() / "scratch"
    with create_staging_directory(create_private_directory(parent)) as directory:
        yield directory


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield an empty directory in `parent` that only its owner can open, and remove it at the end.

    It is removed after a kill too. After a power failure, the next call with the same `parent` removes it.
    """
    _remove_stale_directories(parent)
    directory = parent.resolve() / f"{_PREFIX}{secrets.token_hex(8)}"
    lock_path = _get_lock_path(directory)
    with remove_on_exit(directory, lock_path), FileLock(lock_path, mode=0o600):
        directory.mkdir(mode=0o700)
        yield directory


def _remove_stale_directories(parent: Path) -> None:
    """A directory is stale if no process holds its lock."""
    for directory in parent.glob(_PREFIX + "[0-9a-f]" * 16):
        with suppress(Timeout, PermissionError):
            FileLock(_get_lock_path(directory)).acquire(timeout=0).lock.release()
            remove_paths(directory, _get_lock_path(directory))


def _get_lock_path(directory: Path) -> Path:
    return directory.with_name(f"{directory.name}.lock")
