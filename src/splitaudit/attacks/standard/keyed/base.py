"""The interface of an invariant: a function of the rows that a secret key leaves unchanged."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from splitaudit.attacks.base import Knowledge

# These bound the memory of a batch. Each hypothesis has a score for every token.
MAX_HYPOTHESES = 512
MAX_PADDED_ROWS = 8192


@dataclass(frozen=True)
class Frames:
    """The observed activations of a few sequences.

    Attributes:
        rows: `[sequence_count, length, hidden_size]` in float32, with zeros as padding.
        lengths: `[sequence_count]`.
    """

    rows: Tensor
    lengths: Tensor

    @classmethod
    def from_sequences(cls, sequences: Sequence[Tensor]) -> "Frames":
        """Pad `[length, hidden_size]` tensors."""
        rows = pad_sequence([*sequences], batch_first=True).float()
        return cls(rows, torch.tensor([len(sequence) for sequence in sequences], device=rows.device))

    @cached_property
    def visible_mask(self) -> Tensor:
        """`[sequence_count, length]`, false for padding and for the rows that were withheld from the server."""
        return self.rows.any(-1)

    def list_targets(self, length: int, is_shuffled: bool) -> Tensor:
        """Return `[sequence_count, target_count]`: the rows that the token after a prefix of `length` may have."""
        rows = torch.arange(self.rows.shape[1], device=self.rows.device)
        return (rows if is_shuffled else rows.new_tensor([length])).expand(len(self.rows), -1)

    def sample_later_rows(self, count: int) -> Tensor:
        """Return at most `count` evenly spaced visible rows that are not first in their sequence."""
        rows = self.rows[:, 1:][self.visible_mask[:, 1:]]
        return rows[:: -(-len(rows) // count)]


@dataclass(frozen=True)
class Hypotheses:
    """Decoded prefixes of one length. A sequence may have several.

    Attributes:
        sequences: `[hypothesis_count]`, the index of each one's sequence in the frames.
        token_ids: `[hypothesis_count, length]`.
        matched_rows: `[hypothesis_count, length]`, the observed row that each token matched.
        targets: `[hypothesis_count, target_count]`, from `Frames.list_targets`.
        memory: `[hypothesis_count, ...]`, the result of `Invariant.extend_memory`.
    """

    sequences: Tensor
    token_ids: Tensor
    matched_rows: Tensor
    targets: Tensor
    memory: Tensor

    @property
    def length(self) -> int:
        return self.token_ids.shape[1]

    def select(self, indices: Tensor) -> "Hypotheses":
        return Hypotheses(**{name: values[indices] for name, values in vars(self).items()})


@dataclass(frozen=True)
class SearchLimits:
    """How much work one position of one sequence gets.

    Attributes:
        max_candidates: The candidate forwards, while the sequence matches.
        fallback_candidates: The same after a position at which nothing matched.
        trial_candidates: If no first row matches exactly, a few sequences are tried with this `max_candidates`. Unless
            one matches, all get only `fallback_candidates`. 0 disables the trial.
        candidates_per_later_row: Is added to `max_candidates` for each later row, which a wrong token would lose,
            while all earlier rows were exact.
        max_exact_error: A wrong token can have a larger error than this, whatever the other candidates have. Such a
            match is not certain, and must also win among `fallback_candidates`.
        exact_candidates: Replaces both limits in that case, if all earlier rows of the sequence were exact.
        repair_candidates: The `exact_candidates` of a second search, of sequences with outliers. 0 disables it.
        outlier_log_odds: The log-odds that settle a position even if its error is unusually large.
        beam_width: The hypotheses that are kept while several are plausible.
        opening_length: So many leading positions fit many tokens each, and only later rows tell which is right.
        opening_candidates: Replaces `max_candidates` up to the first position after those, with a value for each
            attempt. A sequence gets the next attempt if none of its rows matched.
    """

    max_candidates: int
    fallback_candidates: int
    trial_candidates: int = 0
    candidates_per_later_row: int = 0
    max_exact_error: float = math.inf
    exact_candidates: int = 0
    repair_candidates: int = 0
    outlier_log_odds: float = 14.0
    beam_width: int = 4
    opening_length: int = 0
    opening_candidates: tuple[int, ...] = (0,)


class Invariant(ABC):
    """Compares candidate activations with `frames`, in a way that does not depend on the key.

    Attributes:
        description: What is compared, as a noun phrase for the report.
        is_rowwise: Whether each observed row belongs to one token.
        min_fit_scale: A smaller difference in `measure_fit` than this cannot be told from chance.
    """

    description: str
    limits: SearchLimits
    is_rowwise = True
    min_fit_scale = 0.1

    def __init__(self, knowledge: Knowledge, frames: Frames) -> None:
        self.knowledge = knowledge
        self.frames = frames

    @abstractmethod
    def measure_fit(self) -> float:
        """Return a statistic of `frames` that is higher for the model's own rows than for noise, with no search."""

    @abstractmethod
    def rank_tokens(self, hypotheses: Hypotheses) -> Tensor:
        """Return `[hypothesis_count, vocabulary_size]` approximate log-likelihoods of the next token, from its key."""

    @abstractmethod
    def compute_first_errors(self, row_count: int, tokens: slice) -> Tensor:
        """Compare a slice of the vocabulary, as first tokens, with the first `row_count` rows of each sequence.

        Returns:
            `[sequence_count, token_count, row_count]` errors, as in `compute_errors`.
        """

    @abstractmethod
    def compute_errors(self, hypotheses: Hypotheses, activations: Tensor) -> Tensor:
        """Compare candidates for the next token with the observed rows.

        Args:
            activations: `[hypothesis_count, candidate_count, hidden_size]`.

        Returns:
            `[hypothesis_count, candidate_count, target_count]` positive squared errors.
        """

    @abstractmethod
    def get_inverse_temperature(self, length: int) -> float:
        """Return the nats for each factor of e by which an error is lower, after a prefix of `length` tokens."""

    def compute_score_offset(self, length: int, typical_log_errors: Tensor) -> Tensor:
        """Return the `[sequence_count]` nats that make a candidate's score a likelihood ratio against a wrong token."""
        return self.get_inverse_temperature(length) * typical_log_errors

    def extend_memory(self, hypotheses: Hypotheses, activations: Tensor) -> Tensor:
        """Return the memory of `hypotheses`, whose last tokens have the `[hypothesis_count, hidden_size]` rows."""
        return hypotheses.memory


def split_batches(indices: list[int], lengths: list[int], beam_width: int = 1) -> Iterator[list[int]]:
    """Yield runs of the sequences at `indices` whose padded rows and hypotheses fit in memory."""
    while indices:
        batch = indices[: max(1, MAX_HYPOTHESES // beam_width)]
        while len(batch) > 1 and len(batch) * max(lengths[index] for index in batch) > MAX_PADDED_ROWS:
            batch.pop()
        yield batch
        indices = indices[len(batch) :]
