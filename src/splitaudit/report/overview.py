"""The first screen of a report, in plain words: the secrets, and what was and was not tested."""

from collections import defaultdict
from collections.abc import Iterator

from splitaudit.report.status import CHANNEL_OBSERVATIONS
from splitaudit.results.schema import Report, SecretCounts

# Each stands beside the first table or chart that uses its terms.
TERMS = {
    "channels": "A channel is one kind of thing that the server can observe. Activations are the numbers that the "
    "client sends in place of each token, and gradients are those that training adds. Chance is what guessing gets. "
    "An AUC measures how well two groups are told apart: 0.5 is chance, and 1 is always.",
    "recovery": "Held-out documents were not trained on. An interval is the range that the true rate probably lies in. "
    "Rare tokens are the less frequent half of the distinct tokens, and other tokens are those outside the secrets.",
    "gates": "The floor is what guessing gets. A gate is the most by which an attack may exceed it, in percentage "
    "points, given the size of the sample. Known plaintext means that the attacker has the text of other documents.",
    "price": "The loss measures how badly the model predicts the text, in nats. Each 0.35 nats multiply the "
    "perplexity, the number of tokens that it hesitates between, by 1.4.",
}


def list_overview_sections(report: Report) -> dict[str, list[str]]:
    """Return the sentences of each section, by its title."""
    secrets = [_describe_secret(name, counts) for name, counts in report.secrets.items()]
    return {
        "Secrets": secrets or ["None was declared. --secret NAME=PATTERN counts one kind, such as card numbers."],
        "What was tested": [*_iter_tested(report)],
        "What was not tested": [*_iter_untested(report)],
    }


def _describe_secret(name: str, counts: SecretCounts) -> str:
    if not counts.tested:
        return f"{name}: none was tested. The data has {counts.present:,}."
    description = f"{name}: {counts.recovered:,} read, out of {counts.tested:,} tested"
    if counts.tested < counts.present:
        description += f" and {counts.present:,} in the data"
    return f"{description}." + (f" The defense missed {counts.survived:,}." if counts.survived else "")


def _has_timing(report: Report) -> bool:
    return any(distinguisher.attack == "timing" for distinguisher in report.channels["metadata"].separations)


def _iter_tested(report: Report) -> Iterator[str]:
    sample = "the recorded traffic"
    if statistics := report.setup.documents:
        sample = f"{statistics.held_out + statistics.training:,} of {statistics.available:,} documents"
    measured = [CHANNEL_OBSERVATIONS[name] for name, result in report.channels.items() if result.status == "measured"]
    yield f"We acted as the server on {sample}, and counted the tokens (words or parts of words) that it can read."
    observations = "; ".join(measured) or "nothing that could be scored"
    yield f"The server used: {observations if _has_timing(report) else observations.replace(' and timing', '')}."
    if any(counts.survived is not None for counts in report.secrets.values()):
        yield "Every document was checked for secrets that the defense leaves in the text."


def _iter_untested(report: Report) -> Iterator[str]:
    observations_by_reason: dict[str, list[str]] = defaultdict(list)
    for channel, result in report.channels.items():
        if result.status in ("waived", "unmeasured"):
            reason = f"{result.status.capitalize()}: {result.reason or ''}"
            observations_by_reason[reason].append(CHANNEL_OBSERVATIONS[channel])
    for reason, observations in observations_by_reason.items():
        yield f"What the server learns from {'; '.join(observations)}. {reason}"
    timing = "the time between steps, " * (report.channels["metadata"].status == "measured" and not _has_timing(report))
    yield f"Other text, other weights, {timing}stronger attacks, and a server that has access to the client."
    if report.policy == "secrets":
        yield "Secrets that were not declared, and what the rest of the text implies about the declared ones."
    if report.setup.documents and (truncation := report.setup.documents.describe_truncation()):
        yield truncation
    if view_only_caveat := report.setup.describe_view_only_defenses():
        yield view_only_caveat
    if not report.cost:
        yield "Whether the capture is all the traffic, and the price of its defenses."
