"""Comparisons between readings: what the gradient adds, and whether a weaker attack beat a stronger one."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from splitaudit.common.wire import ALWAYS_MEASURED, Channel
from splitaudit.results.schema import Flag, GradientGain
from splitaudit.results.scores import ChannelResult, Rate
from splitaudit.scoring.summary import CHANNEL_DESCRIPTIONS, format_percent
from splitaudit.simulation.labeled_capture import LabeledCapture
from splitaudit.stats.effects import compute_crossed_bootstrap
from splitaudit.stats.ranks import LabeledScores, compute_auc

PRESENCE_TOKEN_COUNT = 3


def compute_gradient_gains(channels: dict[Channel, ChannelResult]) -> Iterator[GradientGain]:
    """Yield the paired difference between each `joint` reading and the same attack's `forward` reading."""
    forward_readings = {(reading.traffic, reading.label): reading for reading in channels["forward"].readings}
    for joint in channels["joint"].readings:
        forward = forward_readings.get((joint.traffic, joint.label))
        if forward and len(forward.frame_effects) == len(joint.frame_effects):
            token_gains = np.subtract(joint.frame_effects, forward.frame_effects)
            document_gains = 100 * np.subtract(joint.frames_read, forward.frames_read, dtype=float)
            yield GradientGain(
                traffic=joint.traffic,
                attack=joint.label,
                tokens=compute_crossed_bootstrap(token_gains[None]),
                documents=compute_crossed_bootstrap(document_gains[None]),
            )


def measure_token_presence(source: LabeledCapture) -> float | None:
    """Measure how well the norm of `activation_grad` predicts whether a document contains a token.

    Returns:
        The largest `200 * abs(AUC - 0.5)` over the `PRESENCE_TOKEN_COUNT` tokens that occur in closest to half of the
        documents, or None if no token occurs in only some.
    """
    norms = []
    token_sets = []
    for sequence, truth in source.iter_labeled_sequences():
        if "activation_grad" in sequence.messages:
            norms.append(float(sequence.messages["activation_grad"].float().norm(dim=-1).sum()))
            token_sets.append(set(truth.tokens[truth.real_rows].tolist()))
    document_counts = Counter(token for token_set in token_sets for token in sorted(token_set))
    tokens = [token for token, count in document_counts.items() if count < len(token_sets)]
    tokens.sort(key=lambda token: abs(document_counts[token] - len(token_sets) / 2))
    advantages = []
    for token in tokens[:PRESENCE_TOKEN_COUNT]:
        is_present = np.array([token in token_set for token_set in token_sets])
        auc, _ = compute_auc(LabeledScores.from_scores(np.array(norms), is_present))
        advantages.append(200 * abs(auc - 0.5))
    return max(advantages, default=None)


def find_attack_ranking_violations(results: Mapping[Channel, ChannelResult]) -> Iterator[Flag]:
    """Flag where `standard` recovers significantly less than a baseline, or less on `joint` than on a part of it."""
    # By channel, traffic and attack, the highest token recovery rate without known plaintext.
    best_rates: dict[tuple[Channel, str, str], Rate] = {}
    for channel in filter(results.__contains__, ALWAYS_MEASURED):
        for reading in sorted(results[channel].readings, key=lambda reading: reading.recovered["tokens"].rate):
            if not reading.known_plaintext:
                best_rates[channel, reading.traffic, reading.attack] = reading.recovered["tokens"]
    for (channel, traffic, attack), rate in best_rates.items():
        if attack != "standard":
            continue
        comparable = [
            (other_channel, other_attack, other_rate)
            for (other_channel, other_traffic, other_attack), other_rate in best_rates.items()
            if other_traffic == traffic and channel in ("joint", other_channel)
        ]
        other_channel, other_attack, other_rate = max(comparable, key=lambda entry: entry[2].low)
        if other_rate.low > rate.high:
            yield Flag(
                code="weaker-attack-won",
                channel=channel,
                trigger=f"{other_attack} read {format_percent(other_rate.rate)} of {traffic} tokens from "
                f"{CHANNEL_DESCRIPTIONS[other_channel]}, and standard {format_percent(rate.rate)} from "
                f"{CHANNEL_DESCRIPTIONS[channel]}.",
                reason="The stronger attack does not suit this traffic, so a better one may read more than either.",
                remedy="Check the model, the cut and the declared defenses, and go by the higher figure.",
            )
