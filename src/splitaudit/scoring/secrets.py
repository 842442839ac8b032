"""The declared secrets: how many were tested and recovered, and the findings that rule out a pass."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from splitaudit.capture.truth import GroundTruth
from splitaudit.common.wire import Channel
from splitaudit.results.schema import Finding, Measurements, SecretCounts, SecretScan
from splitaudit.results.scores import GENERATED_TRAFFIC, ChannelResult, Gate, ReconstructionResult
from splitaudit.scoring.reconstruction import ReconstructionScorer
from splitaudit.scoring.summary import CHANNEL_DESCRIPTIONS
from splitaudit.scoring.thresholds import Thresholds
from splitaudit.stats.proportions import compute_wilson_interval

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

# These channels, and `GENERATED_TRAFFIC`, send held-out documents again, so their occurrences are not new ones.
_RESENT_CHANNELS = ("history", "active")


def count_recorded_secrets(
    truths: Sequence[GroundTruth], tokenizer: Tokenizer | None, patterns: dict[str, str]
) -> dict[str, int]:
    """Count the occurrences of each secret in the ground truth of captures. Repeats of a document count once.

    Args:
        truths: The ground truth of each sequence.
        tokenizer: If None, all counts are 0.
        patterns: A regular expression for each declared secret.
    """
    if not patterns:
        return {}
    # A secret in a row that is marked as template is present, although it is not scored.
    truths = [replace(truth.original or truth, template=None).restore_text_order() for truth in truths]
    scorer = ReconstructionScorer(truths, tokenizer, secrets=patterns)
    secret_hits = scorer.list_secret_hits(scorer.tokens)
    return {name: len(secret_hits.get(name, ())) for name in patterns}


def add_scan_gates(scans: Mapping[str, SecretScan], thresholds: Thresholds) -> dict[str, SecretScan]:
    """Bound the rate at which each secret that never survived would do so in other documents of the same kind."""
    gated_scans = dict(scans)
    for name, scan in scans.items():
        if scan.documents and not scan.survived:
            alpha, limit = thresholds.split_alpha(len(scans) + 1).alpha, thresholds.limits[name]
            _, high = compute_wilson_interval(0, scan.documents, alpha)
            # With no hit, the odds of Wilson's bound are inversely proportional to the sample size.
            needed_count = math.ceil(scan.documents * high / (1 - high) * (100 - limit) / limit)
            gate = Gate(low=0, high=high, excess=100 * high, limit=limit, detected=False, documents_needed=needed_count)
            gated_scans[name] = scan.model_copy(update={"gate": gate})
    return gated_scans


def count_secrets(measurements: Measurements) -> dict[str, SecretCounts]:
    """Count the tested and recovered occurrences of each secret. One that several attacks share counts once."""
    counts, channels = {}, measurements.channels
    for name, present_count in measurements.secrets_present.items():
        scan = measurements.secret_scans.get(name)
        # By body of traffic, the occurrences of each value.
        tested: dict[str | None, Counter[str]] = defaultdict(Counter)
        recovered: dict[str | None, Counter[str]] = defaultdict(Counter)
        for channel, reading in _list_readings(name, channels):
            is_resent = channel in _RESENT_CHANNELS or (
                channel == "response" and reading.traffic.startswith(GENERATED_TRAFFIC)
            )
            traffic = None if is_resent else reading.traffic
            tested[traffic] |= Counter(value for value, _ in reading.secret_hits[name])
            if reading.leaks or _exceeds_floor(name, reading):
                recovered[traffic] |= Counter(value for value, is_hit in reading.secret_hits[name] if is_hit)
        # A generated answer can contain a match that is not in the data.
        tested_count = min(present_count, max(_count_distinct_occurrences(tested), scan.checked if scan else 0))
        counts[name] = SecretCounts(
            present=present_count,
            tested=tested_count,
            recovered=min(tested_count, max(_count_distinct_occurrences(recovered), scan.survived if scan else 0)),
            survived=scan.survived if scan else None,
        )
    return counts


def find_secret_issues(
    secrets: Mapping[str, SecretCounts], channels: Mapping[Channel, ChannelResult]
) -> Iterator[Finding]:
    """Yield a finding for each secret that survives a defense, was not tested, or was recovered too rarely for a gate.

    These findings name no channel, so that no waiver applies to them.
    """
    for name, counts in secrets.items():
        exposed = [
            (channel, reading) for channel, reading in _list_readings(name, channels) if _exceeds_floor(name, reading)
        ]
        if counts.survived:
            yield Finding(
                code="secret-survived",
                effect="fail",
                message=f"The defense leaves {counts.survived:,} of {counts.tested:,} secrets of the kind {name} in "
                "the text that is sent, in whole or in part.",
                remedy="Make the defense find them. pseudonymize takes your own as patterns=FILE and words=FILE.",
            )
        elif exposed and not any(reading.leaks for _, reading in exposed):
            channel, reading = max(exposed, key=lambda pair: pair[1].recovered[name].hits)
            rate = reading.recovered[name]
            yield Finding(
                code="secret-recovered",
                effect="inconclusive",
                message=f"From {CHANNEL_DESCRIPTIONS[channel]}, {reading.label} recovered {rate.hits:,} of "
                f"{rate.total:,} secrets of the kind {name}. That is above the floor, but too few to exclude chance.",
                remedy="Treat those secrets as disclosed, and check that the defense covers every step.",
            )
        elif not counts.present:
            yield Finding(
                code="secret-untested",
                effect="inconclusive",
                message=f"No secret of the kind {name} occurs in the data, so none was tested.",
                remedy="Check its pattern or column in --secret, or audit documents that contain it.",
            )
        elif not counts.tested:
            yield Finding(
                code="secret-untested",
                effect="inconclusive",
                message=f"The data has {counts.present:,} secrets of the kind {name}, and no attack was scored on one.",
                remedy="Audit whole documents that contain it, on a channel that is measured.",
            )


def _list_readings(name: str, channels: Mapping[Channel, ChannelResult]) -> list[tuple[Channel, ReconstructionResult]]:
    return [
        (channel, reading)
        for channel, result in channels.items()
        for reading in result.readings
        if name in reading.recovered and not reading.oracle
    ]


def _exceeds_floor(name: str, reading: ReconstructionResult) -> bool:
    return reading.recovered[name].rate > reading.recovered[name].floor


def _count_distinct_occurrences(counts: dict[str | None, Counter[str]]) -> int:
    """Add up disjoint bodies of traffic. A probe scores a source whole, which overlaps its prompts and its answers."""
    total: Counter[str] = Counter()
    for source in {traffic.removesuffix(" prompts").removesuffix(" answers") for traffic in counts if traffic}:
        parts = counts.get(f"{source} prompts", Counter()) + counts.get(f"{source} answers", Counter())
        total += parts | counts.get(source, Counter())
    return (total | counts.get(None, Counter())).total()
