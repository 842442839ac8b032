"""Removing temporary paths, even if this process is killed."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# The read returns when the parent process ends, as that closes the pipe.
_CLEANUP_SCRIPT = """
import signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
import os, shutil, sys
sys.stdin.read()
for path in filter(os.path.exists, sys.argv[1:]):
    shutil.rmtree(path, ignore_errors=True) if os.path.isdir(path) else os.unlink(path)
"""


@contextmanager
def remove_on_exit(*paths: Path) -> Iterator[None]:
    """Remove `paths`, which the `with` block creates, when it ends.

    If this process or its process group is killed, a cleanup process in another session removes them.
    """
    absolute_paths = [path.absolute() for path in paths]
    with subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _CLEANUP_SCRIPT, *absolute_paths],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as cleanup_process:
        try:
            yield
        finally:
            remove_paths(*absolute_paths)
            # A forked child may hold the pipe open, so closing it is not enough.
            cleanup_process.kill()


def remove_paths(*paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
