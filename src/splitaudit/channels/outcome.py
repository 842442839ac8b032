"""The value that an evaluator returns, and the functions that combine several."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch

from splitaudit.channels.examples import select_most_exposed
from splitaudit.common.errors import InputError
from splitaudit.results.schema import Example, Finding, Flag
from splitaudit.results.scores import (
    CalibrationPoint,
    ChannelResult,
    Control,
    DistinguisherResult,
    ReconstructionResult,
)

# These abort the audit. Any other exception stops only the evaluator that raised it.
FATAL_ERRORS = (InputError, OSError, torch.OutOfMemoryError)
MIN_COMPLETE_RATE = 0.5


@dataclass(frozen=True)
class EvaluatorOutcome:
    """All that one evaluator measured on one channel.

    Attributes:
        readings: Scores of attacks that reconstruct tokens.
        separations: Scores of attacks that distinguish two classes.
        controls: Positive and negative controls of those attacks.
        calibration: Their response to synthetic leaks of known sizes.
        reason: A note that the report shows beside the channel's status.
        findings: Findings that no score shows.
        flags: Signs that a reading understates the leak.
        examples: The most exposed documents of one capture.
        error: The exception that stopped the evaluator. The other fields then hold its partial results.
    """

    readings: tuple[ReconstructionResult, ...] = ()
    separations: tuple[DistinguisherResult, ...] = ()
    controls: tuple[Control, ...] = ()
    calibration: tuple[CalibrationPoint, ...] = ()
    reason: str | None = None
    findings: tuple[Finding, ...] = ()
    flags: tuple[Flag, ...] = ()
    examples: tuple[Example, ...] = ()
    error: Exception | None = None

    @property
    def leaks(self) -> bool:
        return self.to_channel_result().leaks

    @property
    def has_partial_reading(self) -> bool:
        """Whether a secret key hid most tokens of some traffic. Other attacks may then read more, even after a leak."""
        return bool({reading.traffic for reading in self.readings if reading.invariant} - self._read_traffic)

    @property
    def is_text_read(self) -> bool:
        """Whether it shows a leak, and most tokens of each body of traffic were recovered."""
        return self.leaks and self._read_traffic == {reading.traffic for reading in self.readings} != set()

    @property
    def exact_readings(self) -> frozenset[tuple[str, str]]:
        """The attack and the traffic of each adaptive reading that recovered every token."""
        exact = (reading for reading in self.readings if reading.recovered["tokens"].rate == 1)
        return frozenset((reading.attack, reading.traffic) for reading in exact if reading.knows_defenses)

    @property
    def _read_traffic(self) -> set[str]:
        return {reading.traffic for reading in self.readings if reading.recovered["tokens"].rate >= MIN_COMPLETE_RATE}

    def merge(self, later: "EvaluatorOutcome") -> "EvaluatorOutcome":
        """Concatenate the results. `later` overrides `reason` and `error`, and the more exposed examples remain."""
        return EvaluatorOutcome(
            readings=self.readings + later.readings,
            separations=self.separations + later.separations,
            controls=self.controls + later.controls,
            calibration=self.calibration + later.calibration,
            reason=later.reason or self.reason,
            findings=self.findings + later.findings,
            flags=self.flags + later.flags,
            examples=select_most_exposed(self.examples, later.examples),
            error=later.error or self.error,
        )

    def to_channel_result(self, is_measured: bool = True) -> ChannelResult:
        return ChannelResult(
            status="measured" if is_measured else "unmeasured",
            reason=self.reason,
            readings=list(self.readings),
            separations=list(self.separations),
            controls=list(self.controls),
            calibration=list(self.calibration),
        )


def collect_outcomes(outcomes: Iterable[EvaluatorOutcome]) -> EvaluatorOutcome:
    """Merge a generator's outcomes up to its first error, so that a late error cannot hide a measured leak.

    Returns:
        The merged outcome. Its `error` is the exception that the generator raised or yielded, if any.

    Raises:
        InputError, OSError, torch.OutOfMemoryError: If the generator raises one.
    """
    merged = EvaluatorOutcome()
    try:
        for outcome in outcomes:
            merged = merged.merge(outcome)
            if merged.error:
                break
    except FATAL_ERRORS:
        raise
    except Exception as error:
        return replace(merged, error=error)
    return merged


def evaluate_until_leak(
    sample_sizes: Iterable[int], evaluate_sample: Callable[[int], Iterable[EvaluatorOutcome]]
) -> EvaluatorOutcome:
    """Run an experiment at each of the ascending `sample_sizes`, until one shows a leak or an error.

    Returns:
        The outcome at the last size that ran, with the most exposed examples of any size.
    """
    outcome = EvaluatorOutcome()
    for sample_size in sample_sizes:
        outcome = EvaluatorOutcome(examples=outcome.examples).merge(collect_outcomes(evaluate_sample(sample_size)))
        if outcome.leaks or outcome.error:
            break
    return outcome
