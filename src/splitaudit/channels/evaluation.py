"""The table of each channel's evaluators, and the loop that runs them."""

from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, replace

from splitaudit.channels import diagnostics
from splitaudit.channels.active import ActiveEvaluator
from splitaudit.channels.base import (
    AuditContext,
    ChannelEvaluator,
    UnmeasurableError,
    count_error_rate_shares,
    list_declared_attacks,
)
from splitaudit.channels.comparisons import find_attack_ranking_violations
from splitaudit.channels.dependence import DependenceEvaluator
from splitaudit.channels.generated_answers import GeneratedAnswerEvaluator
from splitaudit.channels.history import HistoryEvaluator
from splitaudit.channels.integrity import find_integrity_issues
from splitaudit.channels.inversion import InversionEvaluator
from splitaudit.channels.membership import MembershipEvaluator
from splitaudit.channels.metadata import MetadataEvaluator
from splitaudit.channels.outcome import FATAL_ERRORS, EvaluatorOutcome
from splitaudit.channels.probing import PROBE_SUITES, ProbingEvaluator
from splitaudit.channels.server_state import CanaryEvaluator
from splitaudit.channels.structure import StructureEvaluator
from splitaudit.common.wire import CHANNEL_MESSAGES, Channel
from splitaudit.config.objects import ThreatModel
from splitaudit.results.schema import Example, Finding, Flag
from splitaudit.results.scores import ChannelResult
from splitaudit.scoring.thresholds import Thresholds

# These channels consist of recorded messages.
_MESSAGE_CHANNELS: tuple[Channel, ...] = ("forward", "gradient", "joint", "response")


@dataclass(frozen=True)
class Evaluation:
    # For each channel that was evaluated.
    results: dict[Channel, ChannelResult]
    # The findings that no score shows.
    findings: list[Finding]
    flags: list[Flag]
    examples: list[Example]


def build_evaluator_table(threat_model: ThreatModel, has_model: bool) -> dict[Channel, list[ChannelEvaluator]]:
    """Return each channel's evaluators. Channels and evaluators run in the order of this table."""
    declared_inversions = [InversionEvaluator(spec) for spec in dict.fromkeys(threat_model.attack_specs) if has_model]
    # The baseline attacks read neither a response nor the traffic that a perturbed response causes.
    standard_inversions = [InversionEvaluator("standard")] if has_model else []
    probes = ProbingEvaluator(PROBE_SUITES[threat_model.probes])
    dependence_tests = [DependenceEvaluator()] if has_model else []
    return {
        "forward": [*declared_inversions, probes, StructureEvaluator(), *dependence_tests],
        "gradient": [*declared_inversions, probes, StructureEvaluator()],
        "joint": [*declared_inversions, probes, StructureEvaluator()],
        "response": [*standard_inversions, probes, GeneratedAnswerEvaluator([*standard_inversions, probes])],
        "active": [ActiveEvaluator([*standard_inversions, probes])],
        "history": [HistoryEvaluator()],
        "metadata": [MetadataEvaluator()],
        "membership": [MembershipEvaluator()],
        # This must stay last, as it changes the server's weights.
        "server_state": [CanaryEvaluator()],
    }


def list_attack_names(threat_model: ThreatModel, has_model: bool) -> dict[Channel, list[str]]:
    """Return the attacks that each channel declares in the protocol."""
    table = build_evaluator_table(threat_model, has_model)
    return {channel: list_declared_attacks(evaluators) for channel, evaluators in table.items()}


def evaluate_channels(
    context: AuditContext, channels: Collection[Channel], waivers: Container[Channel], thresholds: Thresholds
) -> Evaluation:
    """Run the evaluators of `channels`.

    Args:
        waivers: The channels that rule out a pass only if they leak.
        thresholds: The limits, and the error rate of each channel.

    Raises:
        InputError, OSError, torch.OutOfMemoryError: If an evaluator raises one. Other exceptions become findings.
    """
    is_partial_audit = bool(context.threat_model.selected_channels)
    context = replace(context, can_pass=not is_partial_audit)
    results: dict[Channel, ChannelResult] = {}
    merged = EvaluatorOutcome()
    for channel, evaluators in build_evaluator_table(context.threat_model, context.knowledge is not None).items():
        if channel not in channels:
            continue
        outcome, is_measured = _evaluate_channel(context, channel, evaluators, thresholds)
        merged = merged.merge(outcome)
        results[channel] = outcome.to_channel_result(is_measured)
        is_waived = channel in waivers and not outcome.leaks
        context = replace(context, can_pass=context.can_pass and (is_waived or results[channel].is_within_limits))
        if channel == "forward" and not is_partial_audit:
            is_text_read = outcome.is_text_read and context.is_decided_by(outcome.readings)
            context = replace(context, is_text_read=is_text_read, exact_readings=outcome.exact_readings)
    flags = [*merged.flags, *find_attack_ranking_violations(results)]
    findings = [
        *find_integrity_issues(context.inputs.sources),
        *context.inputs.findings,
        *merged.findings,
        *(flag.to_finding() for flag in flags),
    ]
    if is_partial_audit:
        findings.append(diagnostics.PARTIAL_AUDIT_FINDING)
    return Evaluation(results, findings, flags, list(merged.examples))


def _evaluate_channel(
    context: AuditContext, channel: Channel, evaluators: Sequence[ChannelEvaluator], thresholds: Thresholds
) -> tuple[EvaluatorOutcome, bool]:
    """Return the merged outcome of `evaluators`, and whether `channel` counts as measured."""
    if channel in _MESSAGE_CHANNELS and not context.list_sources(channel):
        return EvaluatorOutcome(reason=_describe_missing_messages(channel)), False
    thresholds = thresholds.split_alpha(count_error_rate_shares(evaluators, context))
    merged = EvaluatorOutcome()
    is_unmeasurable = has_failure = False
    for evaluator in evaluators:
        try:
            outcome = evaluator.evaluate(context, channel, thresholds, merged)
        except FATAL_ERRORS:
            raise
        except Exception as error:
            outcome = EvaluatorOutcome(error=error)
        merged = merged.merge(replace(outcome, error=None))
        if isinstance(outcome.error, UnmeasurableError):
            merged = replace(merged, reason=str(outcome.error))
            is_unmeasurable = True
        elif outcome.error:
            finding = diagnostics.make_attack_failed_finding(channel, evaluator.name, outcome.error, context.show_text)
            merged = merged.merge(EvaluatorOutcome(findings=(finding,)))
            has_failure = True
    lacks_scores = has_failure and not (merged.readings or merged.separations)
    is_measured = merged.leaks or not (is_unmeasurable or lacks_scores)
    if channel in CHANNEL_MESSAGES and not merged.readings and not merged.reason:
        return replace(merged, reason="No token was scored. Give several distinct documents."), False
    if channel in _MESSAGE_CHANNELS:
        findings = tuple(diagnostics.find_unrecorded_messages(channel, context.inputs))
        merged = merged.merge(EvaluatorOutcome(findings=findings))
    return merged, is_measured


def _describe_missing_messages(channel: Channel) -> str:
    if channel == "joint":
        messages = "`activation` and a gradient"
    else:
        messages = " or ".join(f"`{message}`" for message in CHANNEL_MESSAGES[channel])
    return f"The server saw {messages}. Give it to capture.add."
