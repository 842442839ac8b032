"""`history`: linking the repeats of a document, and averaging them to reduce their noise."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from splitaudit.attacks.base import run_attack
from splitaudit.attacks.model_free.matching import (
    FINGERPRINT_ROW_COUNT,
    average_linked_frames,
    compute_max_frame_count,
    compute_similarity,
)
from splitaudit.capture.truth import GroundTruth
from splitaudit.capture.view import SequenceTensors
from splitaudit.channels.base import AuditContext, UnmeasurableError
from splitaudit.channels.distinguishing import evaluate_with_controls
from splitaudit.channels.outcome import EvaluatorOutcome, collect_outcomes, evaluate_until_leak
from splitaudit.channels.synthetic_leaks import SyntheticLeak, inject_codewords
from splitaudit.common.wire import Channel
from splitaudit.scoring.reconstruction import ReconstructionScorer
from splitaudit.scoring.thresholds import Thresholds
from splitaudit.simulation.labeled_capture import LabeledCapture
from splitaudit.simulation.target import MAX_EPOCHS
from splitaudit.stats.ranks import LabeledScores

MIN_REPEAT_COUNT = 4
MAX_DOCUMENT_COUNT = 256
# Each frame's repeat is ranked among at most this many frames of other texts.
MAX_NEGATIVE_COUNT = 32
MAX_AVERAGED_TEXT_COUNT = 64
# Frames are compared within groups of similar length, each with at least this many texts.
MIN_GROUP_TEXT_COUNT = 8


class HistoryEvaluator:
    name = "link"

    def evaluate(
        self, context: AuditContext, channel: Channel, thresholds: Thresholds, previous: EvaluatorOutcome
    ) -> EvaluatorOutcome:
        thresholds = thresholds.split_alpha(4)
        target_system = context.inputs.target_system
        if not target_system:
            return collect_outcomes(self._link_repeats(context, context.list_sources("forward"), thresholds))
        repeat_count = min(MAX_EPOCHS, max(MIN_REPEAT_COUNT, target_system.epoch_count))

        def evaluate_sample(sequence_count: int) -> Iterator[EvaluatorOutcome]:
            source = target_system.capture_repeated_traffic(sequence_count, repeat_count)
            yield from self._link_repeats(context, [source], thresholds)

        sample_sizes = context.get_sample_sizes(target_system.split.held_out[:MAX_DOCUMENT_COUNT])
        return evaluate_until_leak(sample_sizes, evaluate_sample)

    def _link_repeats(
        self, context: AuditContext, sources: list[LabeledCapture], thresholds: Thresholds
    ) -> Iterator[EvaluatorOutcome]:
        """Yield the score of linking, and if that succeeds, the score of `standard` on the averaged repeats."""
        sequences, truths = _select_repeated_sequences(sources)
        texts = [truth.get_user_tokens().tobytes().hex() for truth in truths]
        _, first_indices, text_ids = np.unique(texts, return_index=True, return_inverse=True)
        activations = [sequence.messages["activation"] for sequence in sequences]
        planted_sequences = inject_codewords(sequences, truths, SyntheticLeak())
        planted_activations = [sequence.messages["activation"] for sequence in planted_sequences]
        group_ids = _group_by_length(np.array([len(rows) for rows in activations]), text_ids)
        similarities = _compare_within_groups(activations, group_ids)
        planted_similarities = _compare_within_groups(planted_activations, group_ids)
        outcome = evaluate_with_controls(
            self.name,
            "a document's repeats from other documents",
            _sample_pairs(similarities.numpy(), text_ids, group_ids),
            _sample_pairs(planted_similarities.numpy(), text_ids, group_ids),
            "a codeword in every row",
            thresholds,
        )
        yield outcome
        if not outcome.separations:
            remedy = "Give more documents." if context.inputs.target_system else "Record more of them, over two epochs."
            raise UnmeasurableError(f"It needs repeats of two distinct documents. {remedy}")
        if outcome.separations[0].gate.detected and context.knowledge:
            indices = np.sort(first_indices)[:MAX_AVERAGED_TEXT_COUNT]
            averaged_sequences = (
                SequenceTensors(
                    {"activation": average_linked_frames(activations, similarities, index)}, sequences[index].positions
                )
                for index in indices
            )
            knowledge = context.knowledge.with_defenses([])
            guesses = run_attack(context.get_attack("standard"), averaged_sequences, "forward", knowledge)
            pairs = [
                truths[index].align_prediction(guess.tokens.numpy()[truths[index].order])
                for index, guess in zip(indices, guesses, strict=True)
            ]
            ordered_truths, predictions = zip(*pairs, strict=True)
            scorer = ReconstructionScorer(ordered_truths, context.tokenizer, secrets=context.secret_patterns)
            if reading := scorer.score_attack("standard", predictions, thresholds):
                reading.traffic = "averaged"
                yield EvaluatorOutcome(readings=(reading,))


def _select_repeated_sequences(sources: Sequence[LabeledCapture]) -> tuple[list[SequenceTensors], list[GroundTruth]]:
    """Return the activations and truths of the texts that occur more than once, as many as fit in memory.

    Raises:
        UnmeasurableError: If no text occurs twice.
    """
    truths = [truth for source in sources for truth in source.truths]
    texts = [truth.get_user_tokens().tobytes() for truth in truths]
    text_counts = Counter(filter(None, texts))
    if max(text_counts.values(), default=0) < 2:
        raise UnmeasurableError("No document occurs twice in the recorded activations. Record more than one epoch.")
    max_length = max(len(truth.tokens) for truth in truths)
    max_frame_count = compute_max_frame_count(sources[0].view.widths["activation"], max_length)
    repeated_texts = (text for text, count in text_counts.items() if count > 1)
    selected_texts = set(islice(repeated_texts, max(2, max_frame_count // MIN_REPEAT_COUNT)))
    max_repeat_count = max(MIN_REPEAT_COUNT, max_frame_count // len(selected_texts))
    selected_counts: Counter[bytes] = Counter()
    selected_sequences = []
    selected_truths = []
    labeled_sequences = (pair for source in sources for pair in source.iter_labeled_sequences())
    for (sequence, truth), text in zip(labeled_sequences, texts, strict=True):
        if text in selected_texts and "activation" in sequence.messages and selected_counts[text] < max_repeat_count:
            selected_counts[text] += 1
            selected_sequences.append(sequence.select_messages(["activation"]))
            selected_truths.append(truth)
    return selected_sequences, selected_truths


def _group_by_length(lengths: np.ndarray, text_ids: np.ndarray) -> np.ndarray:
    """Return a group id for each frame. Frames of one length, and frames of one text, share a group."""
    text_lengths = np.zeros(text_ids.max() + 1, int)
    np.maximum.at(text_lengths, text_ids, lengths)
    _, length_indices, text_counts = np.unique(text_lengths, return_inverse=True, return_counts=True)
    group_ids = []
    group_id = 0
    group_size = 0
    remaining_count = len(text_lengths)
    for text_count in text_counts:
        if min(group_size, remaining_count) >= MIN_GROUP_TEXT_COUNT:
            group_id += 1
            group_size = 0
        group_ids.append(group_id)
        group_size += text_count
        remaining_count -= text_count
    return np.array(group_ids)[length_indices][text_ids]


def _compare_within_groups(activations: Sequence[Tensor], group_ids: np.ndarray) -> Tensor:
    """Return the similarity of each pair of frames in one group, as `[frame_count, frame_count]`.

    A frame's length is metadata, so a group's frames are truncated to its shortest. All of the remaining rows are
    compared, as the first ones may be a shared system prompt.
    """
    similarities = torch.zeros(len(activations), len(activations))
    for group_id in np.unique(group_ids):
        members = torch.from_numpy(np.flatnonzero(group_ids == group_id))
        length = min(len(activations[member]) for member in members)
        for row_indices in torch.arange(length).tensor_split(-(-length // FINGERPRINT_ROW_COUNT)):
            segments = [activations[member][row_indices] for member in members]
            similarities[members[:, None], members] += compute_similarity(segments, segments)
    return similarities


def _sample_pairs(similarities: np.ndarray, text_ids: np.ndarray, group_ids: np.ndarray) -> LabeledScores:
    """Pair each frame with its latest earlier repeat, and with random frames of other texts in its group."""
    rng = np.random.default_rng(0)
    pairs = [np.empty((0, 2), int)]
    for index, text_id in enumerate(text_ids):
        earlier_repeats = np.flatnonzero(text_ids[:index] == text_id)
        candidates = np.flatnonzero((text_ids != text_id) & (group_ids == group_ids[index]))
        partners = np.concatenate([earlier_repeats[-1:], rng.permutation(candidates)[:MAX_NEGATIVE_COUNT]])
        pairs.append(np.column_stack([np.full(len(partners), index), partners]))
    frame_indices, partner_indices = np.concatenate(pairs).T
    scores = similarities[frame_indices, partner_indices].astype(float)
    is_repeat = text_ids[frame_indices] == text_ids[partner_indices]
    return LabeledScores(scores, is_repeat, frame_indices, text_ids[frame_indices])
