"""The displayed status of each channel and each message."""

from dataclasses import dataclass

from splitaudit.common.wire import MESSAGES, Channel, Message
from splitaudit.results.schema import Report
from splitaudit.results.scores import ChannelResult
from splitaudit.scoring.summary import describe_invariant, format_percent

# What the server observes on each channel.
CHANNEL_OBSERVATIONS: dict[Channel, str] = {
    "forward": "the activations",
    "gradient": "the gradients",
    "joint": "all messages together",
    "response": "its own output",
    "history": "repeats of a document",
    "server_state": "its trained weights",
    "metadata": "message sizes and timing",
    "active": "responses that it alters",
    "membership": "texts that it suspects",
}
# The symbols distinguish the statuses in a monochrome print.
_STATUS_SYMBOLS = {
    "leaks": "✕",
    "holds": "✓",
    "unsettled": "?",
    "unmeasured": "?",
    "not recorded": "?",
    "waived": "–",
    "absent": "–",
}
_MESSAGE_CHANNELS: dict[Message, Channel] = {
    "activation": "forward",
    "response": "response",
    "response_grad": "gradient",
    "activation_grad": "gradient",
}


@dataclass(frozen=True)
class ChannelStatus:
    """The status of the channel or message `name`. `label` is a key of `_STATUS_SYMBOLS`."""

    name: str
    label: str
    description: str = ""

    @property
    def symbol(self) -> str:
        return _STATUS_SYMBOLS[self.label]


def list_channel_statuses(report: Report) -> list[ChannelStatus]:
    return [
        ChannelStatus(channel, _get_status_label(report, channel), _describe_channel(result))
        for channel, result in report.channels.items()
    ]


def list_message_statuses(report: Report) -> list[ChannelStatus]:
    statuses = []
    for message in MESSAGES:
        label = _get_status_label(report, _MESSAGE_CHANNELS[message])
        if message not in report.setup.recorded and label not in ("absent", "waived"):
            label = "not recorded"
        statuses.append(ChannelStatus(message, label))
    return statuses


def _get_status_label(report: Report, channel: Channel) -> str:
    effects = {finding.effect for finding in report.findings if finding.channel == channel}
    result = report.channels[channel]
    # Under the secrets policy, a channel that leaks or is undecided may have no finding.
    if "fail" in effects or result.leaks:
        return "leaks"
    if result.status != "measured":
        return result.status
    is_undecided = not result.is_within_limits or any(test.gate.exceeds_limit for test in result.separations)
    return "unsettled" if "inconclusive" in effects or is_undecided else "holds"


def _describe_channel(result: ChannelResult) -> str:
    """Describe the strongest reconstruction, and the AUC that is farthest from chance."""
    sentences = []
    if reconstructions := [reconstruction for reconstruction in result.readings if not reconstruction.oracle]:
        strongest = max(reconstructions, key=lambda reconstruction: (reconstruction.leaks, reconstruction.leak))
        token_rate = strongest.recovered["tokens"]
        qualifier = " with known plaintext" if strongest.known_plaintext else ""
        sentences.append(
            f"{format_percent(token_rate.rate)} of {strongest.traffic} tokens{qualifier}, "
            f"against {format_percent(token_rate.floor)} by chance.{describe_invariant(strongest)}"
        )
    if result.separations:
        distinguisher = max(result.separations, key=lambda candidate: abs(candidate.auc.value - 0.5))
        sentences.append(f"AUC {distinguisher.auc.value:.2f} in telling {distinguisher.question}.")
    if result.reason:
        sentences.append(result.reason)
    return " ".join(sentences)
