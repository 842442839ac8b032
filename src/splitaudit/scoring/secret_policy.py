"""The verdict under `--policy secrets`: the findings that decide it, and its summary."""

import math
from collections.abc import Iterator, Mapping

from splitaudit.common.wire import ALWAYS_MEASURED, Channel
from splitaudit.results.schema import Finding, Measurements, SecretCounts, SecretScan, Verdict
from splitaudit.results.scores import ChannelResult
from splitaudit.scoring.reconstruction import OTHER_TOKENS
from splitaudit.scoring.summary import format_percent

# These concern tokens, and the secrets have their own gates.
_TOKEN_CODES = {"too-few-documents", "metric-uncalibrated"}
# No leak is measured by these failures, so they decide under any policy.
_SYSTEM_FAILURE_CODES = {"utility-gate", "secret-survived"}
# If no secret enters the model, no channel can reveal one, and only these findings remain.
_CODES_WITHOUT_SENT_SECRETS = {
    *_SYSTEM_FAILURE_CODES,
    *("secret-recovered", "secret-untested", "partial-audit", "defense-not-priced", "attack-failed", "no-evidence"),
}


def select_secret_findings(
    findings: list[Finding], measurements: Measurements, secrets: Mapping[str, SecretCounts]
) -> list[Finding]:
    """Return the findings of the secrets policy. `findings` are those of the text policy."""
    scans = measurements.secret_scans
    is_scan_conclusive = bool(scans) and all(scan.is_conclusive for scan in scans.values())

    def is_deciding(finding: Finding) -> bool:
        if is_scan_conclusive:
            is_attack_faulty = finding.channel == "forward" and finding.code.endswith("-control-failed")
            return finding.code in _CODES_WITHOUT_SENT_SECRETS or is_attack_faulty
        if finding.effect == "fail":
            return finding.code in (*_SYSTEM_FAILURE_CODES, "unmixed-rows-sent")
        return finding.code not in _TOKEN_CODES

    selected: list[Finding] = []
    for name, counts in secrets.items():
        if counts.survived or not counts.tested:
            continue
        if counts.recovered:
            selected += _find_read_secret(name, counts, measurements.channels)
        elif is_scan_conclusive:
            selected += _find_small_scan(name, scans[name])
        else:
            selected += _find_small_sample(name, measurements.channels)
    return [*selected, *filter(is_deciding, findings)]


def measure_other_text(channels: Mapping[Channel, ChannelResult]) -> float | None:
    """Return the highest rate at which an attack reads the tokens outside the declared secrets."""
    readings = [reading for channel in ALWAYS_MEASURED if channel in channels for reading in channels[channel].readings]
    rates = (reading.recovered.get(OTHER_TOKENS) for reading in readings if not reading.oracle)
    return max((rate.rate for rate in rates if rate), default=None)


def summarize_secret_verdict(
    verdict: Verdict,
    channels: dict[Channel, ChannelResult],
    findings: list[Finding],
    secrets: Mapping[str, SecretCounts],
) -> str:
    """Return `Report.summary`. It always says how much of the other text is read."""
    rate = measure_other_text(channels)
    other_text = "How much of the other text the server reads is unmeasured"
    if rate is not None:
        other_text = f"The server reads {format_percent(rate)} of the other text"
    if verdict == "pass":
        counts = "; ".join(f"{name}, 0 of {counts.tested:,}" for name, counts in secrets.items())
        return f"No declared secret was read ({counts}). {other_text}, and this pass does not cover it."
    if verdict == "inconclusive":
        return f"This audit cannot tell whether the secrets are safe. {findings[0].message} {other_text}."
    return " ".join([*(finding.message for finding in findings if finding.effect == "fail"), f"{other_text}."])


def _find_read_secret(name: str, counts: SecretCounts, channels: Mapping[Channel, ChannelResult]) -> Iterator[Finding]:
    """A hit by an attack that shows no leak may be chance. `secret-recovered` covers that."""
    readings = (reading for result in channels.values() for reading in result.readings)
    if any(reading.leaks and name in reading.recovered and reading.recovered[name].hits for reading in readings):
        yield Finding(
            code="secret-read",
            effect="fail",
            message=f"The server reads {counts.recovered:,} of {counts.tested:,} tested secrets of the kind {name}.",
            remedy="Keep it out of the model's input, as --defense pseudonymize does.",
        )


def _find_small_scan(name: str, scan: SecretScan) -> Iterator[Finding]:
    if scan.gate and scan.gate.exceeds_limit:
        yield Finding(
            code="too-few-secrets",
            effect="inconclusive",
            message=f"No secret of the kind {name} survives, but {scan.documents:,} documents leave a rate of up to "
            f"{scan.gate.excess:.1f}% open, and its limit is {scan.gate.limit:g}%.",
            remedy=f"Give about {scan.gate.documents_needed:,} documents that contain it, or accept that rate with "
            f"--secret-limit {name}={math.ceil(scan.gate.excess)}.",
        )


def _find_small_sample(name: str, channels: Mapping[Channel, ChannelResult]) -> Iterator[Finding]:
    """A hit by any attack rules out a pass, so on each channel the largest sample bounds the rate of them all."""
    for channel in ALWAYS_MEASURED:
        if channel not in channels or not channels[channel].readings:
            continue
        gates = [reading.gates[name] for reading in channels[channel].readings if name in reading.gates]
        gate = min(gates, key=lambda gate: gate.excess, default=None)
        if not gate or gate.exceeds_limit:
            count = f"About {gate.documents_needed:,}" if gate and gate.documents_needed else "More"
            yield Finding(
                code="too-few-documents",
                effect="inconclusive",
                channel=channel,
                message=f"No secret of the kind {name} was read on {channel}, but a rate of up to "
                f"{gate.excess if gate else 100:.1f}% is not ruled out.",
                remedy=f"{count} documents would settle it, or a higher --secret-limit.",
            )
