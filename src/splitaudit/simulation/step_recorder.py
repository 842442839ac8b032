"""Record and time the steps of a client and a server that run in one process."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from splitaudit.capture.format import Manifest, Step
from splitaudit.capture.recorder import Recorder
from splitaudit.simulation.view_defenses import ViewDefenses


@dataclass
class StepTimings:
    token_count: int = 0
    # For each step: its duration in seconds, and its number of sequences.
    steps: list[tuple[float, int]] = field(default_factory=list)

    def compute_median_seconds(self, batch_size: int | None) -> float:
        """The median ignores warm-up. With `batch_size`, each step is scaled to that many sequences."""
        return statistics.median(seconds * (batch_size or count) / count for seconds, count in self.steps)


class StepRecorder:
    """The server's observer and the client's truth callback. It joins the two halves of each step."""

    def __init__(self, manifest: Manifest, view_defenses: ViewDefenses) -> None:
        self.timings = StepTimings()
        self._view_defenses = view_defenses
        self._manifest = manifest
        self._view: Step = {}
        self._recorder: Recorder | None = None
        self._step_start = time.perf_counter()

    def add(self, **tensors: Tensor) -> None:
        # The timing of one process says nothing about a deployment's.
        self._view = {key: value for key, value in tensors.items() if key != "arrived"}

    def close(self) -> None:
        self._view = {}

    def add_truth(self, truth: Step) -> None:
        # Counting waits for a GPU to finish the step, so it precedes reading the clock.
        self.timings.token_count += int(truth["real_rows"].sum())
        self.timings.steps.append((time.perf_counter() - self._step_start, len(truth["real_rows"])))
        if self._recorder:
            self._recorder.add(**self._view_defenses.transform_step(self._view | truth))
        self._step_start = time.perf_counter()

    def reset_timings(self) -> None:
        self.timings = StepTimings()
        self._step_start = time.perf_counter()

    @contextmanager
    def record_capture(self, path: Path) -> Iterator[None]:
        try:
            with Recorder(path, self._manifest.model_copy()) as self._recorder:
                yield
        finally:
            self._recorder = None
