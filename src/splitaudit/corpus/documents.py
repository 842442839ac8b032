"""The token sequences that cross the cut, and the statistics of a sample of them."""

import math
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Protocol

from pydantic import BaseModel


@dataclass(frozen=True)
class Document:
    """One sequence: a whole document, one window of a long document, or a packed block."""

    tokens: tuple[int, ...]
    # The number of leading tokens that the loss ignores.
    prompt_length: int = 0
    # The class index of its value in the column that `--property` names.
    attribute_label: int | None = None
    # The indices of the tokens that are not scored: the chat template and a shared system prompt.
    template: frozenset[int] = frozenset()
    # Identifies its record. Sequences of one record are not independent.
    document_id: int | None = None
    # The index of its text in the corpus. A record such as a preference pair has several texts.
    text_index: int = 0
    window_index: int = 0
    # In inference only: the index of the first token of the recorded answer, or `len(tokens)` if there is none.
    answer_start: int | None = None
    # In inference only: whether the model generates an answer after these tokens.
    generates_answer: bool = False

    @property
    def label_count(self) -> int:
        """The number of tokens that the loss covers. The first token is never a label."""
        return max(0, len(self.tokens) - max(1, self.prompt_length))

    @property
    def has_recorded_answer(self) -> bool:
        """Whether it has both a prompt to generate from, and a recorded answer after it."""
        return 0 < (self.answer_start or 0) < len(self.tokens)

    def select_tokens(self, indices: Sequence[int]) -> "Document":
        """Return the sequence of the tokens at these ascending `indices`, with every index field renumbered."""
        answer_start = self.answer_start
        return replace(
            self,
            tokens=tuple(self.tokens[index] for index in indices),
            prompt_length=sum(index < self.prompt_length for index in indices),
            template=frozenset(new for new, old in enumerate(indices) if old in self.template),
            answer_start=None if answer_start is None else sum(index < answer_start for index in indices),
        )

    def split_windows(self, max_length: int) -> list["Document"]:
        """Split into the fewest consecutive windows of at most `max_length` tokens, of near-equal lengths."""
        token_count = len(self.tokens)
        if token_count <= max_length:
            return [self]
        window_count = math.ceil(token_count / max_length)
        starts = [index * token_count // window_count for index in range(window_count + 1)]
        return [
            replace(
                self.select_tokens(range(starts[index], starts[index + 1])),
                window_index=index,
                generates_answer=self.generates_answer and index == window_count - 1,
            )
            for index in range(window_count)
        ]


def group_windows(sequences: Iterable[Document]) -> list[list[Document]]:
    """Return the windows of each document."""
    groups: list[list[Document]] = []
    for sequence in sequences:
        if groups and sequence.window_index:
            groups[-1].append(sequence)
        else:
            groups.append([sequence])
    return groups


class HasTokens(Protocol):
    @property
    def tokens(self) -> Sized: ...


def count_within_budget(sequences: Sequence[HasTokens], max_count: int, token_budget: int) -> int:
    """Return how many leading sequences fit `token_budget`: at most `max_count`, and at least four if present."""
    token_totals = accumulate(len(sequence.tokens) for sequence in sequences[:max_count])
    return min(len(sequences), max_count, max(4, sum(total <= token_budget for total in token_totals)))


class DatasetStatistics(BaseModel):
    """Counts of used, truncated and skipped documents. The skipped counts cover only the documents drawn."""

    available: int
    # `--length`, or None where documents are used whole.
    length: int | None
    training: int = 0
    held_out: int = 0
    # The tokens of the training and held-out documents that were sent.
    tokens: int = 0
    # The documents that `length` truncated, and the tokens and the declared secrets that it removed from them.
    cut_short: int = 0
    truncated_tokens: int = 0
    truncated_secrets: dict[str, int] = {}
    # The documents that were sent in several windows of at most `window_length` tokens.
    windowed: int = 0
    window_length: int | None = None
    empty: int = 0
    repeats: int = 0
    unlabelled: int = 0
    only_template: int = 0
    too_short: int = 0
    # Hidden files, READMEs and licenses under a data directory.
    skipped_files: int = 0
    packed: bool = False
    column: str | None = None

    def describe(self) -> str:
        counts = {
            "trained on": self.training,
            "held out": self.held_out,
            f"sent in windows of up to {self.window_length} tokens": self.windowed,
            "skipped as empty": self.empty,
            "skipped as too short": self.too_short,
            "skipped as repeats": self.repeats,
            "skipped with no token to predict": self.unlabelled,
            "skipped with only template tokens": self.only_template,
        }
        uses = ", ".join(f"{count:,} {use}" for use, count in counts.items() if count)
        column = f" in the column {self.column}" if self.column else ""
        packing = f", packed into blocks of {self.length} tokens" if self.packed else ""
        sentences = [f"Of {self.available:,} documents{column}{packing}: {uses}.", self.describe_truncation()]
        if self.skipped_files:
            sentences.append(f"Hidden files, READMEs and licenses were not read: {self.skipped_files:,} files.")
        return " ".join(filter(None, sentences))

    def describe_truncation(self) -> str | None:
        if not self.cut_short:
            return None
        summary = f"--length {self.length} truncated {self.cut_short:,} documents"
        # Reports of format version 1 have no token counts.
        if not self.tokens:
            return f"{summary}."
        omitted = [f"{self.truncated_tokens:,} of {self.tokens + self.truncated_tokens:,} tokens"]
        omitted += [f"{count:,} secrets of the kind {name}" for name, count in self.truncated_secrets.items()]
        return f"{summary}, and left out {', '.join(omitted)}."


@dataclass(frozen=True)
class DatasetSplit:
    """The windows of one document are consecutive in `training` and in `held_out`."""

    training: list[Document]
    held_out: list[Document]
    usage: DatasetStatistics
    # The indices of the texts that were drawn.
    text_indices: Sequence[int] = ()
    # Whether a larger sample would hold out no further document.
    is_exhausted: bool = False
