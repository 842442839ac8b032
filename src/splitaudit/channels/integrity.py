"""Traffic that is missing or degenerate. A low reading of it proves nothing, so each finding rules out a pass."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from splitaudit.common.progress import escape_control_characters
from splitaudit.common.wire import GRADIENTS, Message
from splitaudit.results.schema import Finding
from splitaudit.simulation.labeled_capture import LabeledCapture


def find_integrity_issues(sources: Sequence[LabeledCapture]) -> Iterator[Finding]:
    """Yield findings on missing and degenerate traffic. They name no channel, so that no waiver applies."""
    for source in sources:
        manifest = source.view.manifest
        if manifest.left_out:
            reason = escape_control_characters(manifest.left_out_reason or "a message was left out")
            yield Finding(
                code="traffic-missing",
                effect="inconclusive",
                message=f"The {source.name} traffic is not all that crossed the cut: {reason}.",
                remedy="Remove that cause and record again, or record each step with capture.add.",
            )
        if counts := _count_degenerate_frames(source):
            frame_summary = ", ".join(f"{count:,} of {message}" for message, count in counts.items())
            yield Finding(
                code="degenerate-traffic",
                effect="inconclusive",
                message=f"The {source.name} traffic has frames that are zero, constant, or equal for different "
                f"texts: {frame_summary}.",
                remedy="Check that the tensors are those that cross the cut, and that no defense erases them.",
            )


def _count_degenerate_frames(source: LabeledCapture) -> dict[Message, int]:
    """Count by message the frames that are zero, constant, or equal to a frame of another text."""
    frame_counts: Counter[Message] = Counter()
    degenerate_counts: Counter[Message] = Counter()
    # By the hash of a frame, the hash of the first text that had it.
    text_hashes: dict[bytes, int] = {}
    for sequence, truth in source.iter_labeled_sequences():
        text_hash = hash(truth.tokens.tobytes())
        has_distinct_tokens = len(np.unique(truth.tokens)) > 1
        for message, rows in sequence.messages.items():
            # The last row has no label, so its gradient is zero.
            rows = rows[:-1] if message in GRADIENTS else rows
            if len(rows):
                is_constant = has_distinct_tokens and len(rows) > 1 and bool((rows == rows[0]).all())
                is_repeated = text_hashes.setdefault(_hash_frame(message, rows), text_hash) != text_hash
                frame_counts[message] += 1
                degenerate_counts[message] += is_constant or is_repeated or not rows.any()
    # A sequence with no label, or with a loss weight of 0, has a zero gradient by design.
    return {
        message: count
        for message, count in degenerate_counts.items()
        if count > (frame_counts[message] / 2 if message in GRADIENTS else 0)
    }


def _hash_frame(message: Message, rows: Tensor) -> bytes:
    return hashlib.sha256(rows.contiguous().view(torch.uint8).numpy().data).digest() + message.encode()
