"""From measurements to findings, and from findings to the verdict. A broken measurement is never a pass."""

from collections.abc import Iterator

from splitaudit.common.wire import Channel, PolicyName
from splitaudit.results.schema import Finding, Measurements, UtilityComparison, Verdict
from splitaudit.results.scores import ChannelResult, DistinguisherResult, Gate, ReconstructionResult
from splitaudit.scoring.reconstruction import TOKEN_METRICS
from splitaudit.scoring.secret_policy import select_secret_findings, summarize_secret_verdict
from splitaudit.scoring.secrets import count_secrets, find_secret_issues
from splitaudit.scoring.summary import CHANNEL_DESCRIPTIONS, describe_invariant, format_percent, summarize_verdict

# The verdicts, from the least severe.
VERDICTS_BY_SEVERITY = ("pass", "inconclusive", "fail")
WAIVABLE_CODES = ("too-few-documents", "message-not-recorded")
EXCLUDED_BY_ONLY = "--only leaves it out."
# By the name of a distinguisher. One that is not listed gets `DEFAULT_REMEDY`.
REMEDIES = {
    "zero-support": "Send no row with a zero gradient: use `decoys`, and give a prompt a loss or noise of its own.",
    "norm-rank": "Give all gradient rows one size before the noise, as `decoys` does. Clipping alone leaves the small.",
    "replay": "Never send a row twice, even rotated. Use synthetic rows with fresh noise, as `decoys` does.",
    "learned-partition": "Made-up rows must have the real ones' distribution on every wire. Use `decoys`.",
    "link": "Send each document once, or take it that the server can tell when one is sent again.",
    "match": "Take it that the server can confirm any document that it suspects.",
    "property": "Take it that the server knows this property of each document.",
    "canary": "Treat the server's weights as holding the text.",
    "frame-size": "Pad all frames to the longest length. The defense pad:rows=N does that, except in generation.",
    "timing": "Send steps at a fixed pace, whatever their documents' lengths.",
}
DEFAULT_REMEDY = "Assume that the server can make this distinction, or add a defense that hides it and audit again."


def compute_verdict(
    measurements: Measurements, waivers: dict[Channel, str], policy: PolicyName = "text"
) -> tuple[dict[Channel, ChannelResult], list[Finding], Verdict, str]:
    """Apply the verdict rules. The arguments are not modified.

    Args:
        measurements: The result of each channel, and the findings that no score shows.
        waivers: By channel, the user's reason to accept that it is unmeasured or undecided.

    Returns:
        The channel results with the waivers applied, the findings with the failures first, the verdict and its summary.
    """
    channels = dict(measurements.channels)
    findings = [finding for finding in measurements.findings if not finding.channel]
    for channel, result in measurements.channels.items():
        channel_findings = list(_find_channel_issues(channel, result))
        channel_findings += [finding for finding in measurements.findings if finding.channel == channel]
        if channel in waivers and _is_waivable(result, channel_findings):
            channels[channel] = result.model_copy(update={"status": "waived", "reason": waivers[channel]})
        else:
            findings += channel_findings
    secrets = count_secrets(measurements)
    findings += find_secret_issues(secrets, channels)
    findings += _find_utility_violations(measurements.price)
    is_partial_audit = any(finding.code == "partial-audit" for finding in findings)
    findings += _find_unmeasured_channels(channels, is_partial_audit)
    if policy == "secrets":
        findings = select_secret_findings(findings, measurements, secrets)
    # The summary quotes the first finding, and no larger sample or waiver removes `wire-not-read`.
    findings.sort(key=lambda finding: (finding.effect != "fail", finding.code != "wire-not-read"))
    verdict: Verdict = findings[0].effect if findings else "pass"
    if policy == "secrets":
        return channels, findings, verdict, summarize_secret_verdict(verdict, channels, findings, secrets)
    return channels, findings, verdict, summarize_verdict(verdict, channels, findings)


def _is_waivable(result: ChannelResult, findings: list[Finding]) -> bool:
    """A waiver accepts missing evidence. It does not apply to a leak or to a broken measurement."""
    if findings:
        return all(finding.code in WAIVABLE_CODES for finding in findings)
    return result.status == "unmeasured"


def _find_channel_issues(channel: Channel, result: ChannelResult) -> Iterator[Finding]:
    for separation in result.separations:
        if separation.gate.leaks:
            yield _make_distinguisher_finding(channel, separation)
    leaks = [(reading, metric) for reading in result.readings for metric, gate in reading.gates.items() if gate.leaks]
    if leaks:
        reading, metric = max(leaks, key=lambda leak: _rank_leak(*leak))
        yield _make_text_leak_finding(channel, reading, metric)
    elif not result.leaks:
        yield from _find_underpowered_tests(channel, result)
    for control in result.controls:
        if not control.behaved:
            error = "missed a planted leak" if control.kind == "positive" else "found a leak where there is none"
            yield Finding(
                code=f"{control.kind}-control-failed",
                effect="inconclusive",
                channel=channel,
                message=f"The attack {control.attack} {error} in {CHANNEL_DESCRIPTIONS[channel]} ({control.traffic}), "
                "so its figures prove nothing.",
                remedy="Check the model, the cut and --attacker-model, or give more documents.",
            )


def _rank_leak(reading: ReconstructionResult, metric: str) -> tuple[bool, bool, float]:
    """A finding reports the token rate if it can, and otherwise prefers a hit rate to a contrast."""
    return metric == "tokens", metric in reading.recovered, reading.gates[metric].excess


def _list_token_gates(result: ChannelResult) -> list[Gate]:
    return [gate for reading in result.readings for metric, gate in reading.gates.items() if metric in TOKEN_METRICS]


def _find_underpowered_tests(channel: Channel, result: ChannelResult) -> Iterator[Finding]:
    """For a channel with no detected leak, yield a finding if its tests could have missed one."""
    # The other metrics can fail an audit, but a wide interval on them alone does not block a pass.
    gates = _list_token_gates(result) + [separation.gate for separation in result.separations]
    if undecided_gates := [gate for gate in gates if gate.exceeds_limit]:
        document_count = max(gate.documents_needed or 0 for gate in undecided_gates)
        yield Finding(
            code="too-few-documents",
            effect="inconclusive",
            channel=channel,
            message=f"No leak through {CHANNEL_DESCRIPTIONS[channel]} is proven, but one of up to "
            f"{max(gate.excess for gate in undecided_gates):.1f} points is not ruled out.",
            remedy=f"About {document_count:,} distinct documents in each body of traffic would settle it.",
        )
    elif uncalibrated := _list_uncalibrated_metrics(result):
        yield Finding(
            code="metric-uncalibrated",
            effect="inconclusive",
            channel=channel,
            message=f"No planted leak in {CHANNEL_DESCRIPTIONS[channel]} moved these metrics, so they prove nothing: "
            f"{', '.join(f'{metric} of {attack}' for attack, metric in uncalibrated)}.",
            remedy="Give more documents, and longer ones.",
        )


def _list_uncalibrated_metrics(result: ChannelResult) -> list[tuple[str, str]]:
    """Return the sorted pairs of an attack and a metric that detected no planted leak or have no positive control."""
    required = {(separation.attack, separation.metric) for separation in result.separations}
    if _list_token_gates(result):
        required |= {("probes", metric) for metric in TOKEN_METRICS}
    calibrated = {(point.attack, metric) for point in result.calibration if point.size for metric in point.detected}
    controlled_attacks = {control.attack for control in result.controls if control.kind == "positive"}
    uncontrolled = {
        (reading.attack, "tokens") for reading in result.readings if reading.attack not in controlled_attacks
    }
    return sorted((required - calibrated) | uncontrolled)


def _make_text_leak_finding(channel: Channel, reading: ReconstructionResult, metric: str) -> Finding:
    gate = reading.gates[metric]
    attacker = reading.label if reading.known_plaintext else "the server"
    if rate := reading.recovered.get(metric):
        evidence = (
            f"reads {format_percent(rate.rate)} of {reading.traffic} {metric.replace('_', ' ')}; guessing gets "
            f"{format_percent(rate.floor)}. The gate is {gate.excess:.1f} points"
        )
    else:
        unit = "nats" if metric == "cross_entropy" else "points of AUC"
        evidence = f"prefers {reading.traffic} rows' true tokens to others. The gate is {gate.excess:.2f} {unit}"
    return Finding(
        code="text-recovered",
        effect="fail",
        channel=channel,
        message=f"From {CHANNEL_DESCRIPTIONS[channel]}, {attacker} {evidence}, and its limit {gate.limit:g}."
        f"{describe_invariant(reading)}",
        remedy="Treat this traffic as the text itself: keep it from any server that you would not show the text.",
    )


def _make_distinguisher_finding(channel: Channel, result: DistinguisherResult) -> Finding:
    evidence = f"AUC {result.auc.value:.3f} ({result.auc.low:.3f} to {result.auc.high:.3f}), {result.detail}"
    return Finding(
        code=result.attack,
        effect="fail",
        channel=channel,
        message=f"From {CHANNEL_DESCRIPTIONS[channel]}, {result.attack} tells {result.question}: {evidence}.",
        remedy=REMEDIES.get(result.attack, DEFAULT_REMEDY),
    )


def _find_unmeasured_channels(channels: dict[Channel, ChannelResult], is_partial_audit: bool) -> Iterator[Finding]:
    """The finding `partial-audit` already covers all the channels that `--only` excludes."""
    for channel, result in channels.items():
        if result.status == "unmeasured" and not (is_partial_audit and result.reason == EXCLUDED_BY_ONLY):
            yield Finding(
                code="channel-unmeasured",
                effect="inconclusive",
                channel=channel,
                message=f"The channel {channel} was not measured. {result.reason or ''}".strip(),
                remedy="Supply what is missing, or accept each with --waive CHANNEL=REASON.",
            )
    if not any(result.status == "measured" and result.readings for result in channels.values()):
        yield Finding(
            code="no-evidence",
            effect="inconclusive",
            message="No evidence: the text was not measured on any channel.",
            remedy="Give several documents of real text, and leave `forward` or `gradient` unwaived.",
        )


def _find_utility_violations(utility: UtilityComparison | None) -> Iterator[Finding]:
    # The comparison is negated so that a NaN loss fails.
    if utility and utility.added_loss is not None and not utility.added_loss <= utility.limit:
        yield Finding(
            code="utility-gate",
            effect="fail",
            message=f"The defense adds {utility.added_loss:.2f} nats of held-out loss, "
            f"and the limit is {utility.limit:g}.",
            remedy="Weaken the defense or train for longer, or raise --utility-limit if the loss is acceptable.",
        )
