"""The sentence that summarizes a verdict."""

from splitaudit.common.wire import Channel
from splitaudit.results.schema import Finding, Verdict
from splitaudit.results.scores import ChannelResult, ReconstructionResult

CHANNEL_DESCRIPTIONS: dict[Channel, str] = {
    "forward": "activations",
    "gradient": "gradients",
    "joint": "both together",
    "response": "responses",
    "history": "repeated frames",
    "server_state": "the server's weights",
    "metadata": "frame metadata",
    "active": "perturbed steps",
    "membership": "frames set against known texts",
}
# A failure is summarized from the first of these groups that has a leak.
_CHANNEL_GROUPS = (("forward", "gradient", "joint"), ("response", "history", "active"))


def summarize_verdict(verdict: Verdict, channels: dict[Channel, ChannelResult], findings: list[Finding]) -> str:
    """Return `Report.summary`. `findings` must list the failures first, and may be empty only for a pass."""
    if verdict == "pass":
        caveats = [result.reason for result in channels.values() if result.status == "measured" and result.reason]
        return " ".join(["No leak above the limits was found.", describe_coverage(channels), *caveats])
    if verdict == "inconclusive":
        return f"This audit cannot tell whether the text is safe. {findings[0].message} {findings[0].remedy}"
    reading = _find_largest_leak(channels)
    if reading is None:
        return findings[0].message
    documents = reading.recovered["documents"]
    return (
        f"The server can read {format_percent(reading.recovered['tokens'].rate)} of the tokens, and "
        f"{documents.hits:,} of {documents.total:,} documents word for word ({reading.traffic} traffic)."
        f"{describe_invariant(reading)}"
    )


def describe_invariant(reading: ReconstructionResult) -> str:
    """Return a sentence, with a leading space, that names the invariant that leaked. It is empty if none did."""
    if not (reading.invariant and reading.leaks):
        return ""
    return f" The secret key does not hide {reading.invariant}, which the attack matched."


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage. Only exactly 0 and 1 are shown as 0% and 100%."""
    if fraction in (0, 1):
        return f"{fraction:.0%}"
    decimal_count = 1 if 0.001 <= fraction <= 0.999 else 2
    return f"{min(max(fraction, 0.0001), 0.9999):.{decimal_count}%}"


def _find_largest_leak(channels: dict[Channel, ChannelResult]) -> ReconstructionResult | None:
    """Probes are excluded: a probe's rate is mostly its floor, so its finding is the better summary."""
    for group in _CHANNEL_GROUPS:
        readings = [reading for channel, result in channels.items() if channel in group for reading in result.readings]
        if leaking := [reading for reading in readings if reading.leaks and not reading.known_plaintext]:
            return max(
                leaking, key=lambda reading: (reading.recovered["tokens"].rate, reading.recovered["documents"].rate)
            )
    return None


def describe_coverage(channels: dict[Channel, ChannelResult]) -> str:
    """Return the sentences of a pass that name its attacks, its waivers and its smallest detected planted leaks."""
    attack_names = []
    smallest_leaks = []
    for channel, result in channels.items():
        if result.status != "measured":
            continue
        attack_names += [reading.attack for reading in result.readings]
        attack_names += [separation.attack for separation in result.separations]
        if points := result.smallest_detected.values():
            smallest_leaks.append(f"{channel}, {min(points, key=lambda point: point.size).description}")
    waived = ", ".join(channel for channel, result in channels.items() if result.status == "waived") or "none"
    planted = f" The smallest planted leak that was detected: {'; '.join(smallest_leaks)}." * bool(smallest_leaks)
    return f"Attacks tried: {', '.join(dict.fromkeys(attack_names))}. Channels waived: {waived}.{planted}"
