"""`forward`: a test of whether activations that no attack read depend on the text. It uses the truth."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from splitaudit.attacks.base import Knowledge
from splitaudit.capture.truth import GroundTruth
from splitaudit.channels import diagnostics
from splitaudit.channels.base import AuditContext
from splitaudit.channels.invariant_features import iter_feature_pairs
from splitaudit.channels.outcome import EvaluatorOutcome
from splitaudit.common.progress import show_spinner
from splitaudit.common.wire import Channel
from splitaudit.models.candidate_forward import RaggedLayout
from splitaudit.scoring.clusters import assign_clusters
from splitaudit.scoring.thresholds import Thresholds
from splitaudit.simulation.labeled_capture import LabeledCapture
from splitaudit.stats.permutation import BlockCorrelations, compute_mean_correlation, is_correlation_significant

# For one look. An audit has at most five, so its rate is at most 0.1%.
FALSE_ALARM_RATE = 0.0002
# Additive noise never removes all dependence, so a smaller mean correlation is accepted. See docs/verdict.md.
MIN_CORRELATION = 0.1
# Texts are permuted within blocks of about this many documents, which are adjacent in length.
BLOCK_SIZE = 8
MAX_BLOCK_COUNT = 32
MAX_SEQUENCE_LENGTH = 1024
# No block is added once the sample has this many rows.
ROW_BUDGET = 16384

# The `[sequence_count, row_count, width]` observed and reference rows, and the `[sequence_count, row_count]` tokens.
Block = tuple[Tensor, Tensor, Tensor]


class DependenceEvaluator:
    """Flags each capture that depends on the text, unless an inversion attack read it."""

    name = "dependence"

    def needs_error_rate(self, context: AuditContext) -> bool:
        """A flag causes neither a pass nor a failure, so it has its own `FALSE_ALARM_RATE`."""
        return False

    def evaluate(
        self, context: AuditContext, channel: Channel, thresholds: Thresholds, previous: EvaluatorOutcome
    ) -> EvaluatorOutcome:
        assert context.knowledge
        # A probe names only the tokens of its known plaintext, so its rate may understate the leak too.
        inversions = [reading for reading in previous.readings if reading.view in (None, "aligned")]
        if any(reading.gates["tokens"].leaks for reading in inversions) and not previous.has_partial_reading:
            return EvaluatorOutcome()
        sources = context.list_sources(channel)
        flags = []
        for source in sources:
            with show_spinner(f"Testing {source.name} activations for dependence on the text"):
                correlations = find_dependence(_iter_blocks(source, context.knowledge), FALSE_ALARM_RATE / len(sources))
            if correlations:
                flags.append(diagnostics.make_not_read_flag(source.name, correlations))
        return EvaluatorOutcome(flags=tuple(flags))


def find_dependence(blocks: Iterable[Block], alpha: float) -> dict[str, float]:
    """Return, by description, the mean correlation of each statistic that is significant and not negligible.

    Args:
        alpha: The probability that any statistic is significant if the rows are independent of the text.
    """
    statistics: dict[str, list[BlockCorrelations]] = defaultdict(list)
    for block in blocks:
        for description, observed, expected in iter_feature_pairs(*block):
            statistics[description].append(BlockCorrelations.from_features(observed.numpy(), expected.numpy()))
    return {
        description: correlation
        for description, results in statistics.items()
        if (correlation := compute_mean_correlation(results)) >= MIN_CORRELATION
        and is_correlation_significant(results, alpha / len(statistics))
    }


def select_blocks(truths: Sequence[GroundTruth]) -> list[tuple[np.ndarray, int]]:
    """Return a bounded random sample of blocks: the sequence indices of each, and the row count that they share.

    A document that is repeated, or split into windows, contributes only its first sequence.
    """
    lengths = np.array([len(truth.order) for truth in truths])
    indices = np.unique(assign_clusters(truths), return_index=True)[1]
    indices = indices[lengths[indices] > 1]
    if len(indices) < 2:
        return []
    blocks = np.array_split(indices[lengths[indices].argsort(kind="stable")], max(1, len(indices) // BLOCK_SIZE))
    selected = []
    total_row_count = 0
    for block_index in np.random.default_rng(0).permutation(len(blocks))[:MAX_BLOCK_COUNT]:
        block = blocks[block_index]
        # The server sees where a frame ends, so a last row is compared only with last rows.
        row_count = min(MAX_SEQUENCE_LENGTH, int(lengths[block].min()) - bool(np.ptp(lengths[block])))
        selected.append((block, row_count))
        total_row_count += len(block) * row_count
        if total_row_count >= ROW_BUDGET:
            break
    return selected


def _iter_blocks(source: LabeledCapture, knowledge: Knowledge) -> Iterator[Block]:
    """Yield the real rows of the selected blocks in text order, on the CPU."""
    blocks = select_blocks(source.truths)
    row_counts = {index: row_count for indices, row_count in blocks for index in indices}
    activations = {}
    token_ids = {}
    for index, (sequence, truth) in enumerate(source.iter_labeled_sequences()):
        if index in row_counts and "activation" in sequence.messages:
            row_indices = truth.order[: row_counts[index]]
            activations[index] = sequence.messages["activation"][row_indices]
            token_ids[index] = torch.from_numpy(truth.tokens[row_indices]).long()
    for indices, _ in blocks:
        if recorded := [index for index in indices if index in activations]:
            observed = torch.stack([activations[index].float() for index in recorded])
            block_ids = torch.stack([token_ids[index] for index in recorded])
            # Every text starts at position 0, so that the reference depends on the text alone.
            device_ids = block_ids.to(knowledge.device)
            reference = knowledge.scorer.forward(RaggedLayout.from_tokens(device_ids), device_ids.flatten())
            yield observed, reference.float().cpu().view_as(observed), block_ids
