"""The interface of a channel evaluator, and the read-only context that it is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch
from transformers import PreTrainedTokenizerBase as Tokenizer

from splitaudit.attacks.base import Attack, Knowledge, find_attack
from splitaudit.channels.outcome import EvaluatorOutcome
from splitaudit.channels.row_analysis import RowAnalysis
from splitaudit.channels.stored_results import ResultStore
from splitaudit.common.wire import Channel
from splitaudit.config.objects import ThreatModel
from splitaudit.corpus.documents import Document, count_within_budget
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.results.scores import ReconstructionResult
from splitaudit.scoring.thresholds import Thresholds
from splitaudit.simulation.inputs import AuditInputs
from splitaudit.simulation.labeled_capture import LabeledCapture

# The maximum numbers of documents and tokens in an experiment's first sample. It grows only if that shows no leak.
FIRST_SAMPLE_BUDGET = (16, 1024)
# The same for its second sample, if the audit can no longer pass.
SECOND_SAMPLE_BUDGET = (128, 8192)


class UnmeasurableError(Exception):
    """The inputs do not suffice to measure a channel. The message says what is missing, and how to supply it."""


@dataclass(frozen=True)
class AuditContext:
    inputs: AuditInputs
    defenses: DefensePipeline
    threat_model: ThreatModel
    attacks: dict[str, Attack]
    # A capture that names no model has neither, and the latent system's traffic is no model's hidden state.
    tokenizer: Tokenizer | None
    knowledge: Knowledge | None
    secret_patterns: dict[str, str]
    # Whether only a recovered secret can fail the audit, so that a leak of other text ends no search.
    is_secret_hit_needed: bool
    seed: int
    show_text: bool
    private_directory: Path
    # Returns unrelated text across the same cut: with the declared defenses if its argument is true, or else with none.
    capture_unrelated_traffic: Callable[[bool], LabeledCapture]
    store: ResultStore
    device: torch.device
    # False if `--only` or an earlier channel rules out a pass. It only limits the sample size of experiments.
    can_pass: bool = True
    # Whether the activations gave most of the text, and so decided the verdict. A later channel then stops
    # at its first leak, and runs no controls for it.
    is_text_read: bool = False
    # Each attack and traffic for which the activations alone gave every token, so that a gradient can add nothing.
    exact_readings: frozenset[tuple[str, str]] = frozenset()
    # Memoized, as several channels need the same analysis. Its result depends on its arguments alone.
    _analyze_rows: Callable[[tuple[LabeledCapture, ...], bool], RowAnalysis] = field(
        default_factory=lambda: cache(RowAnalysis), repr=False
    )

    def get_attack(self, spec: str) -> Attack:
        """The guesses of a built-in attack are stored. Any other may depend on code that has changed since."""
        attack = self.attacks[spec] if spec in self.attacks else find_attack(spec)
        return self.store.wrap_attack(spec, attack) if attack.__module__.startswith("splitaudit.") else attack

    def is_decided_by(self, readings: Sequence[ReconstructionResult]) -> bool:
        """Return whether `readings` show a leak after which further attacks cannot change the verdict."""
        leaks = [reading for reading in readings if reading.leaks]
        hits = (is_hit for reading in leaks for values in reading.secret_hits.values() for _, is_hit in values)
        return any(hits) if self.is_secret_hit_needed else bool(leaks)

    def get_sample_sizes(self, sequences: Sequence[Document]) -> list[int]:
        """Return the ascending numbers of `sequences` that an experiment runs on."""
        last_size = len(sequences) if self.can_pass else count_within_budget(sequences, *SECOND_SAMPLE_BUDGET)
        return sorted({count_within_budget(sequences, *FIRST_SAMPLE_BUDGET), last_size})

    def list_sources(self, channel: Channel) -> list[LabeledCapture]:
        """Return the audited captures that hold the messages of `channel`."""
        return [source for source in self.inputs.sources if source.has_channel(channel)]

    def get_row_analysis(self, source: LabeledCapture | None = None) -> RowAnalysis:
        """Return the analysis of all audited captures, or of `source` alone if it is not one of them."""
        sources = self.inputs.sources if source is None or source in self.inputs.sources else [source]
        declares_decoys = any(properties.adds_decoys for properties in self.defenses.properties)
        return self._analyze_rows(tuple(sources), declares_decoys)


class ChannelEvaluator(Protocol):
    @property
    def name(self) -> str:
        """The name in protocol.json, and in the finding if the evaluator fails."""

    def evaluate(
        self, context: AuditContext, channel: Channel, thresholds: Thresholds, previous: EvaluatorOutcome
    ) -> EvaluatorOutcome:
        """Measure `channel`, and modify none of the arguments.

        An evaluator with several steps yields an outcome for each and returns `collect_outcomes` of them, which
        preserves the partial results if a later step raises.

        Args:
            thresholds: The limits, and this evaluator's share of the error rate.
            previous: The merged outcomes of the preceding evaluators of the same channel.

        Returns:
            Only this evaluator's results.

        Raises:
            UnmeasurableError: If the inputs do not suffice.
        """


@runtime_checkable
class MultiAttackEvaluator(Protocol):
    """An evaluator that declares several attacks in protocol.json instead of its `name`."""

    def list_attack_names(self) -> list[str]: ...


@runtime_checkable
class ConditionalEvaluator(Protocol):
    """An evaluator that does not always produce gates, and so does not always get a share of the error rate."""

    def needs_error_rate(self, context: AuditContext) -> bool:
        """Return False if `evaluate` will produce no gate. The result must not depend on any score."""


class TokenEvaluator(ChannelEvaluator, Protocol):
    """An evaluator that reconstructs tokens, and can do so from any captures."""

    def evaluate_sources(
        self,
        context: AuditContext,
        channel: Channel,
        thresholds: Thresholds,
        previous: EvaluatorOutcome,
        sources: list[LabeledCapture],
    ) -> EvaluatorOutcome:
        """Like `evaluate`, but on `sources` instead of the audited captures."""


def count_error_rate_shares(evaluators: Sequence[ChannelEvaluator], context: AuditContext) -> int:
    """Return the number of `evaluators` among which their channel's error rate is divided, and at least 1."""
    shares = (not isinstance(item, ConditionalEvaluator) or item.needs_error_rate(context) for item in evaluators)
    return max(1, sum(shares))


def list_declared_attacks(evaluators: Sequence[ChannelEvaluator]) -> list[str]:
    """Return the names that `evaluators` declare in protocol.json."""
    names = []
    for evaluator in evaluators:
        names += evaluator.list_attack_names() if isinstance(evaluator, MultiAttackEvaluator) else [evaluator.name]
    return names
