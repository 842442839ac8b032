"""A capture with its ground truth."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from uuid import UUID, uuid4

from splitaudit.capture.truth import GroundTruth
from splitaudit.capture.truth_reader import read_truth
from splitaudit.capture.view import SequenceTensors, View
from splitaudit.common.wire import CHANNEL_MESSAGES, Channel
from splitaudit.corpus.documents import count_within_budget


@dataclass(frozen=True, eq=False)
class LabeledCapture:
    """`truths` has one entry for each sequence of `view`, or fewer if the client was killed."""

    name: str
    view: View
    truths: list[GroundTruth]
    # A larger sample is recorded at the same path, so the path cannot identify the traffic.
    cache_key: UUID = field(default_factory=uuid4)

    @classmethod
    def open(cls, name: str, path: Path, truth_path: Path | None = None) -> "LabeledCapture":
        """`truth_path` is the capture that holds the truth, if it is not `path`."""
        view = View(path)
        return cls(name, view, read_truth(view, truth_path))

    def iter_sequences(self) -> Iterator[SequenceTensors]:
        """Yield the sequences that have a truth."""
        return islice(self.view, len(self.truths))

    def iter_labeled_sequences(self) -> Iterator[tuple[SequenceTensors, GroundTruth]]:
        return zip(self.view, self.truths, strict=False)

    def select_first_sequences(self, max_count: int, token_budget: int) -> "LabeledCapture":
        """Return the capture of the sequences that `count_within_budget` selects, or this one if it selects all."""
        count = count_within_budget(self.truths, max_count, token_budget)
        return self if count == len(self.truths) else replace(self, truths=self.truths[:count])

    def has_channel(self, channel: Channel) -> bool:
        if channel == "joint":
            return self.has_channel("forward") and self.has_channel("gradient")
        return any(self.view.rows[message] for message in CHANNEL_MESSAGES[channel])

    def split_prompts_and_answers(self) -> dict[str, list[GroundTruth]]:
        """Return the truths by traffic name. Prompts and answers are attacked together, and scored apart."""
        has_answers = any(truth.label_mask.any() for truth in self.truths)
        has_prompts = not all(truth.label_mask[:1].all() for truth in self.truths)
        if self.view.manifest.mode == "training" or not (has_answers and has_prompts):
            return {self.name: self.truths}
        return {
            f"{self.name} prompts": [truth.select_labeled_rows(False) for truth in self.truths],
            f"{self.name} answers": [truth.select_labeled_rows(True) for truth in self.truths],
        }
