"""Atomic file writes, and directories that only their owner can read."""

import hashlib
import os
import secrets
from pathlib import Path

from platformdirs import user_cache_path

from splitaudit.common.cleanup import remove_on_exit

_GITIGNORE_CONTENT = b"*\n"
# For a directory that splitaudit did not create. It differs, so that a later call keeps the mode too.
_FOREIGN_GITIGNORE_CONTENT = b"# splitaudit keeps private data here.\n*\n"


def get_cache_directory() -> Path:
    return Path(os.environ.get("SPLITAUDIT_CACHE") or user_cache_path("splitaudit"))


def hash_file_metadata(files: list[Path]) -> str:
    """Return a hash that any write changes, without reading `files`. Unlike `st_mtime`, `st_ctime` cannot be reset."""
    metadata = []
    for path in files:
        status = path.stat()
        metadata.append((str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return hashlib.sha256(str(metadata).encode()).hexdigest()


def create_private_directory(path: Path) -> Path:
    """Create a directory that only its owner can open and that git ignores.

    A directory that already holds someone else's files keeps its mode, and an existing `.gitignore` is never replaced.
    """
    path.mkdir(parents=True, exist_ok=True, mode=0o700)
    ignore_file = path / ".gitignore"
    if not any(path.iterdir()) or (ignore_file.is_file() and ignore_file.read_bytes() == _GITIGNORE_CONTENT):
        path.chmod(0o700)
        if not ignore_file.exists():
            write_file(ignore_file, _GITIGNORE_CONTENT)
    elif not os.path.lexists(ignore_file):
        write_file(ignore_file, _FOREIGN_GITIGNORE_CONTENT)
    return path


def write_file(path: Path, content: bytes | str, mode: int = 0o600) -> None:
    """Replace `path` atomically, so that a crash or a full disk never leaves a partial file."""
    temporary_path = path.with_name(f".writing-{secrets.token_hex(8)}")
    with remove_on_exit(temporary_path):
        temporary_path.touch(mode=0o600, exist_ok=False)
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)
        temporary_path.chmod(mode)
        temporary_path.replace(path)
