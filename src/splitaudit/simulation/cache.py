"""Results that the audits of one process reuse. They hold private text, so they end with the scratch directory."""

import hashlib
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Hashable
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, TypeVar

from splitaudit.common.files import create_private_directory
from splitaudit.simulation.artifacts import TrainingArtifacts

T = TypeVar("T")


class AuditCache:
    """Memoizes by kind and key. Until it is given a `scratch_directory`, nothing can be written to disk."""

    def __init__(self, scratch_directory: Path = Path(os.devnull), is_resumable: bool = True) -> None:
        self.scratch_directory = scratch_directory
        # If false, `resume_directory` is never set, so that a run of a system outlives the audit that made it.
        self.is_resumable = is_resumable
        # Set while a later audit needs the training run of the current one.
        self.keeps_checkpoint = False
        # If set, runs of a system are kept in this directory instead, where another process finds them.
        self.resume_directory: Path | None = None
        self._entries: dict[str, dict[Hashable, Any]] = defaultdict(dict)

    def create_directory(self) -> Path:
        return Path(mkdtemp(dir=self.scratch_directory))

    def open_artifacts(
        self, key: Hashable, records_training: bool = False, needs_weights: bool = False
    ) -> TrainingArtifacts:
        """Return the artifacts of the run whose `key` has this `repr`.

        Args:
            needs_weights: Whether experiments follow the first capture, so that resuming needs a checkpoint.
        """
        if self.resume_directory:
            directory = create_private_directory(
                self.resume_directory / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
            )
        else:
            directory = self.create_directory()
        is_resumable = needs_weights and self.resume_directory is not None
        return TrainingArtifacts(directory, records_training, needs_weights and self.keeps_checkpoint, is_resumable)

    def get_or_compute(self, kind: str, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._entries[kind]:
            self._entries[kind][key] = compute()
        return self._entries[kind][key]

    def get_or_replace(self, kind: str, key: Hashable, compute: Callable[[], T]) -> T:
        """Keep one entry of `kind`. The previous one is evicted before `compute` runs."""
        if key not in self._entries[kind]:
            self.evict_entries(kind)
        return self.get_or_compute(kind, key, compute)

    def evict_entries(self, kind: str) -> None:
        for value in self._entries.pop(kind, {}).values():
            if isinstance(value, TrainingArtifacts) and not value.is_resumable:
                shutil.rmtree(value.directory)
