"""Reasons why a low reading may be the measurement's fault. Each rules out a pass."""

from collections.abc import Iterator

from splitaudit.common.errors import describe_exception, is_out_of_memory
from splitaudit.common.wire import CHANNEL_MESSAGES, Channel
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.models.block_identification import find_closer_block
from splitaudit.results.schema import Finding, Flag
from splitaudit.results.scores import Rate
from splitaudit.scoring.summary import CHANNEL_DESCRIPTIONS, format_percent
from splitaudit.simulation.inputs import AuditInputs

PARTIAL_AUDIT_FINDING = Finding(
    code="partial-audit",
    effect="inconclusive",
    message="This was a quick look at some channels, without the traffic of any training that it ran.",
    remedy="Leave out --only for an audit that can pass.",
)


def find_unrecorded_messages(channel: Channel, inputs: AuditInputs) -> Iterator[Finding]:
    """Yield a finding for each message of `channel` that was recorded for only some rows."""
    if channel == "joint":
        return
    # A complete capture may lack gradients, as none crosses while a client only evaluates.
    views = [source.view for source in inputs.sources if not source.view.manifest.is_complete]
    for message in CHANNEL_MESSAGES[channel]:
        if any(
            view.manifest.left_out or view.rows[message] < sum(int(mask.sum()) for mask in view.masks) for view in views
        ):
            remedy = f"Record it in every step, or waive {channel}."
            yield _make_inconclusive_finding(
                channel, "message-not-recorded", f"The server saw more of {message} than was recorded.", remedy
            )


def make_unscored_finding(channel: Channel, traffic: str) -> Finding:
    message = f"The {traffic} traffic has too few distinct documents for the probes, so it was not scored."
    return _make_inconclusive_finding(
        channel, "traffic-unscored", message, "Record more documents in each session, or in one."
    )


def list_opaque_defenses(channel: Channel, inputs: AuditInputs, defenses: DefensePipeline) -> list[str]:
    """Return the defenses under which a low recovery rate proves nothing.

    Those are unknown ones, those with a key, those of text, which may only have encoded it, and the trainable ones of a
    capture, whose parameters the attacker lacks.
    """
    restores_order = channel in ("forward", "joint")
    return inputs.unknown_defenses + [
        stage.description
        for stage in defenses.stages
        if (
            stage.has_secret_key
            or stage.properties.acts_on == "text"
            or (stage.module is not None and not inputs.target_system)
        )
        and not (stage.properties.padding_multiple or (restores_order and stage.properties.shuffles_rows))
    ]


def make_not_adapted_finding(channel: Channel, opaque_defenses: list[str]) -> Finding:
    return _make_inconclusive_finding(
        channel,
        "attack-not-adapted",
        f"The attack on {CHANNEL_DESCRIPTIONS[channel]} found no leak under {', '.join(opaque_defenses)}. It cannot "
        "prove a secret key, rewritten text or an unknown transform safe: a server may undo it in a way that was not "
        "tried.",
        "Name a defense of your own with --defense FILE.py:Class. Take one that has a secret key as unproven.",
    )


def check_recovery_rate(channel: Channel, observed: Rate, expected: Rate | None) -> Iterator[Flag]:
    """Flag an `observed` recovery rate that is significantly below half of the `expected` one."""
    if expected and observed.high < expected.low / 2:
        yield Flag(
            code="capture-mismatch",
            channel=channel,
            trigger=f"From {CHANNEL_DESCRIPTIONS[channel]}, a system as declared gives away "
            f"{format_percent(expected.rate)} of its tokens, and this one {format_percent(observed.rate)}.",
            reason="The capture does not fit the declared model, cut and defenses.",
            remedy="Check the model, the cut and that input_ids line up with the rows. Declare every defense.",
        )


def check_declared_cut(similarities: list[float], declared_block: int) -> Iterator[Flag]:
    """Flag a block whose input has a clearly higher cosine similarity to the activations than the declared one."""
    if (best_block := find_closer_block(similarities, declared_block)) is not None:
        yield Flag(
            code="capture-mismatch",
            channel="forward",
            trigger=f"The activations are closer to the input of block {best_block} "
            f"(cosine {similarities[best_block]:.2f}) than to that of block {declared_block} "
            f"({similarities[declared_block]:.2f}).",
            reason="The capture does not fit the declared cut.",
            remedy=f"Audit it with --cut {best_block}.",
        )


def make_not_converged_flag(channel: Channel, attack: str, traffic: str) -> Flag:
    return Flag(
        code="not-converged",
        channel=channel,
        trigger=f"{attack} ended its search of {traffic} {CHANNEL_DESCRIPTIONS[channel]} with many tokens unsettled.",
        reason="A server with more time may read more.",
        remedy="Take its figure as a lower bound. Declare every defense, or give closer weights as --attacker-model.",
    )


def make_not_read_flag(traffic: str, correlations: dict[str, float]) -> Flag:
    """`correlations` has, by description, each statistic of the activations that depends on the text."""
    statistic = max(correlations, key=correlations.__getitem__)
    return Flag(
        code="wire-not-read",
        channel="forward",
        trigger=f"No attack with the model read most of the {traffic} activations, but they depend on the text through "
        f"{statistic} (correlation {correlations[statistic]:.2f}).",
        reason="They were not read, which does not make them private: a better attack may read them.",
        remedy="Do not take the recovery rate as a bound. Declare every defense, or give closer weights as "
        "--attacker-model.",
    )


def make_attack_failed_finding(channel: Channel, attack: str, error: Exception, show_text: bool) -> Finding:
    message = f"The attack {attack} failed to run: {describe_exception(error, show_text)}."
    remedy = "Free some memory, or audit fewer documents." if is_out_of_memory(error) else "Report the fault."
    if not show_text:
        remedy += " --show-text shows the exception's message, which may quote the data."
    return _make_inconclusive_finding(channel, "attack-failed", message, remedy)


def _make_inconclusive_finding(channel: Channel, code: str, message: str, remedy: str) -> Finding:
    return Finding(code=code, effect="inconclusive", channel=channel, message=message, remedy=remedy)
