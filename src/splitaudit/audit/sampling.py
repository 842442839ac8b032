"""The default sample: its sizes in turn, the error rate that each may spend, and when it stops growing."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from splitaudit.corpus.documents import DatasetSplit
from splitaudit.corpus.partition import Partitioner, SampleSize
from splitaudit.results.schema import Finding, Report
from splitaudit.scoring.reconstruction import TOKEN_METRICS

# The tokens of each body of traffic, at each look. A look is one whole measurement, and each has a larger sample.
TOKEN_BUDGETS = (2**12, 2**14, 2**16, 2**18, 2**20)
# A sample of short documents ends at one held-out document, or one training step, for this many tokens of its budget.
TOKENS_PER_DOCUMENT = 16
TOKENS_PER_STEP = 32
# A defense's added loss depends on the training length, so it ends the growth only after this many steps.
UTILITY_STEP_COUNT = 128
HELD_OUT_FRACTION = 0.75

# Findings that more documents can remove.
_SAMPLE_LIMITED_CODES = {
    "too-few-documents",
    "metric-uncalibrated",
    "positive-control-failed",
    "channel-unmeasured",
    "no-evidence",
}
# Findings that rule out a pass at any sample size.
_PERMANENT_CODES = {
    "partial-audit",
    "no-evidence",
    "attack-failed",
    "attack-not-adapted",
    "wire-not-read",
    "defense-not-priced",
    "degenerate-traffic",
    "secret-untested",
    "secret-recovered",
    "too-few-secrets",
}


@dataclass(frozen=True)
class Look:
    index: int
    partition: DatasetSplit
    step_count: int
    is_last: bool
    # Whether the training traffic is larger at the next look.
    grows_training: bool = False

    @property
    def error_rate_fraction(self) -> float:
        """Each look spends an equal fraction, and the last all that is left. The data alone decides which is last."""
        return (len(TOKEN_BUDGETS) - self.index if self.is_last else 1) / len(TOKEN_BUDGETS)

    def needs_larger_sample(self, findings: Sequence[Finding], is_training_undecided: bool = False) -> bool:
        """Whether the verdict is undecided and another look may decide it.

        Where no sample can pass, only a failure is left to find, and the sample grows once.

        Args:
            is_training_undecided: A gate on the training traffic is broken by a wide interval.
        """
        if self.is_last:
            return False
        if failures := {finding.code for finding in findings if finding.effect == "fail"}:
            return failures == {"utility-gate"} and self.grows_training and self.step_count < UTILITY_STEP_COUNT
        codes = {finding.code for finding in findings}
        can_pass = not codes & _PERMANENT_CODES and (self.grows_training or not is_training_undecided)
        return bool(codes & _SAMPLE_LIMITED_CODES) and (can_pass or self.index == 0)


def is_training_undecided(report: Report) -> bool:
    """Return whether a deciding token gate on the training traffic exceeds its limit, on a channel with no waiver."""
    return report.policy == "text" and any(
        gate.exceeds_limit
        for result in report.channels.values()
        for reading in result.readings
        for metric, gate in reading.gates.items()
        if result.status == "measured" and reading.traffic == "training" and metric in TOKEN_METRICS
    )


def draw_looks(
    partitioner: Partitioner, document_count: int | None, step_count: int | None, batch_size: int
) -> Iterator[Look]:
    """Yield the samples in turn. Each holds out all the documents that the one before did.

    Args:
        document_count: `--documents`. If it is given, there is one look.
        step_count: `--steps`, and 0 for inference. If it is None, the training set grows with the held-out set.
    """
    for index, budget in enumerate(TOKEN_BUDGETS):
        held_out = SampleSize(document_count) if document_count else SampleSize(budget // TOKENS_PER_DOCUMENT, budget)
        if step_count is not None:
            training = SampleSize(step_count * batch_size)
        elif document_count:
            training = SampleSize(UTILITY_STEP_COUNT * batch_size)
        else:
            training = SampleSize(budget // TOKENS_PER_STEP * batch_size, budget)
        partition = partitioner.draw_partition(held_out, training, HELD_OUT_FRACTION if training.count else 1.0)
        grows_training = step_count is None and not document_count
        is_last = bool(document_count) or partition.is_exhausted or budget == TOKEN_BUDGETS[-1]
        steps = _count_default_steps(partition, batch_size) if grows_training else training.count // batch_size
        yield Look(index, partition, steps, is_last, grows_training)
        if is_last:
            return


def _count_default_steps(partition: DatasetSplit, batch_size: int) -> int:
    """One epoch. A small training set is repeated until it fills the first budget."""
    sequence_count = len(partition.training)
    mean_length = sum(len(sequence.tokens) for sequence in partition.training) / sequence_count
    filling_steps = int(TOKEN_BUDGETS[0] / max(mean_length * batch_size, TOKENS_PER_STEP))
    return max(-(-sequence_count // batch_size), filling_steps)
