"""What one run of a system has produced. It is all in one directory, from which a killed audit resumes."""

import shutil
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from splitaudit.attacks.base import Knowledge
from splitaudit.common.files import write_file
from splitaudit.simulation.labeled_capture import LabeledCapture

RECORD_FILE = "artifacts.json"


class _Record(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")
    has_checkpoint: bool = False
    # Bytes per token, and seconds per step.
    speed: tuple[float, float] | None = None
    # By the name of each finished experiment, its loss.
    losses: dict[str, float | None] = {}


class TrainingArtifacts:
    """Opens `directory`, which may hold the results of an earlier process.

    Args:
        records_training: Whether the training steps are captured.
        keep_checkpoint: Whether another audit of this process will need the trained weights.
        is_resumable: Whether `directory` outlives a kill, and so is deleted only when the audit has finished.
    """

    def __init__(
        self, directory: Path, records_training: bool, keep_checkpoint: bool = False, is_resumable: bool = False
    ) -> None:
        self.directory = directory
        self.records_training = records_training
        self.keep_checkpoint = keep_checkpoint
        self.is_resumable = is_resumable
        self.white_box_attacker: Knowledge | None = None
        self._captures: dict[str, LabeledCapture] = {}
        try:
            self.record = _Record.model_validate_json((directory / RECORD_FILE).read_bytes())
        except (FileNotFoundError, ValidationError):
            self.record = _Record()

    def run_once(self, name: str, experiment: Callable[[], float | None]) -> float | None:
        """Return the loss of `experiment`, which may also record a capture at `get_capture_path(name)`."""
        if name not in self.record.losses:
            shutil.rmtree(self.get_capture_path(name), ignore_errors=True)
            self.record.losses[name] = experiment()
            self.save_record()
        return self.record.losses[name]

    def get_capture_path(self, name: str) -> Path:
        return self.directory / f"{name}.capture"

    def open_capture(self, name: str) -> LabeledCapture:
        """The name of its traffic is `name` without a directory, and without a count after its last dot."""
        if name not in self._captures:
            traffic_name = Path(name).name.rsplit(".", 1)[0]
            self._captures[name] = LabeledCapture.open(traffic_name, self.get_capture_path(name))
        return self._captures[name]

    def clear_record(self) -> None:
        self.record = _Record()
        self.save_record()

    def save_record(self) -> None:
        write_file(self.directory / RECORD_FILE, self.record.model_dump_json())
