"""`membership`: whether a document that the server suspects was in the traffic, and a property that the user names."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress, islice

import numpy as np
import torch
from torch import Tensor

from splitaudit.attacks.model_free.matching import (
    FINGERPRINT_ROW_COUNT,
    compute_max_frame_count,
    compute_similarity,
    predict_rows_from_token_means,
    summarize_frames,
)
from splitaudit.attacks.model_free.structural import score_documents_with_classifier
from splitaudit.capture.truth import GroundTruth
from splitaudit.capture.view import SequenceTensors
from splitaudit.channels.base import AuditContext, UnmeasurableError
from splitaudit.channels.distinguishing import evaluate_with_controls
from splitaudit.channels.outcome import EvaluatorOutcome, collect_outcomes
from splitaudit.channels.synthetic_leaks import SyntheticLeak, inject_codewords
from splitaudit.common.wire import Channel
from splitaudit.models.candidate_forward import CandidateForward, RaggedLayout
from splitaudit.scoring.clusters import assign_clusters, select_auxiliary_split
from splitaudit.scoring.thresholds import Thresholds
from splitaudit.simulation.labeled_capture import LabeledCapture
from splitaudit.stats.ranks import LabeledScores

MIN_DOCUMENT_COUNT = 12
# The documents and the tokens that are tried first once the text is read.
SAMPLE_BUDGET = (64, 2**15)


class MembershipEvaluator:
    name = "match"

    def list_attack_names(self) -> list[str]:
        return [self.name, "property"]

    def evaluate(
        self, context: AuditContext, channel: Channel, thresholds: Thresholds, previous: EvaluatorOutcome
    ) -> EvaluatorOutcome:
        sources, thresholds = context.list_sources("forward"), thresholds.split_alpha(2)
        if context.is_text_read and all(truth.attribute_label is None for truth in sources[0].truths):
            sample = sources[0].select_first_sequences(*SAMPLE_BUDGET)
            outcome = collect_outcomes(self._run_attacks(context, [sample], thresholds))
            if outcome.leaks or [sample] == sources:
                return outcome
        return collect_outcomes(self._run_attacks(context, sources, thresholds))

    def _run_attacks(
        self, context: AuditContext, sources: list[LabeledCapture], thresholds: Thresholds
    ) -> Iterator[EvaluatorOutcome]:
        sequences, truths, whole_texts, positions = _select_documents(sources)
        activations = [sequence.messages["activation"] for sequence in sequences]
        # The server observes the traffic of a random half, and is queried on every document.
        # The second seed keeps that half independent of the negative control's shuffle.
        is_member = np.random.default_rng([context.seed, 1]).permutation(len(activations)) % 2 == 0
        if context.knowledge:
            predicted_activations = _predict_activations(context.knowledge.scorer, whole_texts, positions)
            observed = _score_matches(predicted_activations, activations, is_member)
            planted = _score_matches(predicted_activations, predicted_activations, is_member)
            leak_description = "an undefended wire"
        else:
            texts = [text[positions[positions < len(text)]] for text in whole_texts]
            planted_sequences = inject_codewords(sequences, truths, SyntheticLeak())
            planted_activations = [sequence.messages["activation"] for sequence in planted_sequences]
            observed = _score_with_known_plaintext(activations, truths, texts, is_member)
            planted = _score_with_known_plaintext(planted_activations, truths, texts, is_member)
            leak_description = "codewords"
        question = "documents that were sent from others"
        outcome = evaluate_with_controls(self.name, question, observed, planted, leak_description, thresholds)
        yield outcome
        if not outcome.separations:
            raise UnmeasurableError("No document could be scored. Give more of them.")
        if any(truth.attribute_label is not None for truth in truths):
            yield _evaluate_property_inference(activations, truths, thresholds)


def _select_documents(
    sources: list[LabeledCapture],
) -> tuple[list[SequenceTensors], list[GroundTruth], list[Tensor], Tensor]:
    """Select one frame of each document, as many as fit in memory.

    Returns:
        The frames and their truths at the compared positions, the whole texts, and those positions.

    Raises:
        UnmeasurableError: If fewer than `MIN_DOCUMENT_COUNT` documents have activations.
    """
    truths = [truth for source in sources for truth in source.truths]
    if not truths:
        raise UnmeasurableError("It is measured on `activation`. Record that.")
    sequence_indices = _select_sequences(truths)
    positions = _select_positions([truths[index].restore_text_order().tokens for index in sorted(sequence_indices)])
    labeled_sequences = (pair for source in sources for pair in source.iter_labeled_sequences())
    documents = (
        (*_select_rows(sequence, truth, positions), torch.from_numpy(truth.restore_text_order().tokens))
        for index, (sequence, truth) in enumerate(labeled_sequences)
        if index in sequence_indices and "activation" in sequence.messages and len(truth.order)
    )
    max_frame_count = compute_max_frame_count(sources[0].view.widths["activation"], FINGERPRINT_ROW_COUNT)
    selected = list(islice(documents, max_frame_count))
    if len(selected) < MIN_DOCUMENT_COUNT:
        raise UnmeasurableError(f"It needs at least {MIN_DOCUMENT_COUNT} distinct documents, and got {len(selected)}.")
    sequences, selected_truths, texts = map(list, zip(*selected, strict=True))
    return sequences, selected_truths, texts, torch.from_numpy(positions)


def _select_sequences(truths: Sequence[GroundTruth]) -> set[int]:
    """Return one sequence index for each document: its window with the most text that no other document shares."""
    clusters = assign_clusters(truths).tolist()
    texts = [truth.tokens.tobytes() for truth in truths]
    document_counts = Counter(text for text, _ in set(zip(texts, clusters, strict=True)))
    scored_counts = [int(truth.restore_text_order().real_rows.sum()) for truth in truths]
    ranking = sorted(range(len(truths)), key=lambda index: (document_counts[texts[index]], -scored_counts[index]))
    return set({clusters[index]: index for index in reversed(ranking)}.values())


def _select_positions(texts: Sequence[np.ndarray]) -> np.ndarray:
    """Return up to `FINGERPRINT_ROW_COUNT` ascending positions from 0, spread over those where `texts` differ.

    The server holds these texts, so it can skip a shared system prompt.
    """
    token_positions = np.concatenate([np.arange(len(text)) for text in texts])
    if token_positions.max(initial=0) < FINGERPRINT_ROW_COUNT:
        return np.arange(FINGERPRINT_ROW_COUNT)
    pairs, pair_counts = np.unique(token_positions << 32 | np.concatenate(texts), return_counts=True)
    majority_counts = np.zeros(token_positions.max() + 1)
    np.maximum.at(majority_counts, pairs >> 32, pair_counts)
    cumulative_weights = (np.bincount(token_positions) - majority_counts + 1e-3).cumsum()
    quantiles = np.linspace(0, cumulative_weights[-1], FINGERPRINT_ROW_COUNT, endpoint=False)[1:]
    return np.union1d([0], np.searchsorted(cumulative_weights, quantiles))


def _select_rows(
    sequence: SequenceTensors, truth: GroundTruth, positions: np.ndarray
) -> tuple[SequenceTensors, GroundTruth]:
    indices = positions[positions < len(sequence)]
    selected_truth = replace(
        truth,
        tokens=truth.tokens[indices],
        real_rows=truth.real_rows[indices],
        label_mask=truth.label_mask[indices],
        order=np.searchsorted(indices, truth.order[np.isin(truth.order, indices)]),
        template=None,
    )
    return sequence.select_messages(["activation"]).select_rows(torch.from_numpy(indices)), selected_truth


def _predict_activations(forward: CandidateForward, texts: Sequence[Tensor], positions: Tensor) -> list[Tensor]:
    """Return the public model's activations at `positions` of each text, as `[position_count, width]`."""
    lengths = [len(text) for text in texts]
    token_positions = torch.cat([torch.arange(length) for length in lengths]).to(forward.device)
    layout = RaggedLayout(token_positions.new_tensor(lengths), token_positions)
    token_ids = torch.cat(list(texts)).to(forward.device)
    row_indices = layout.rows[torch.isin(token_positions, positions.to(token_positions))]
    activations = forward.compute_candidate_activations(layout, token_ids, row_indices, token_ids[row_indices]).cpu()
    return list(activations.split([int((positions < length).sum()) for length in lengths]))


def _score_matches(
    predicted_activations: Sequence[Tensor], activations: Sequence[Tensor], is_member: np.ndarray
) -> LabeledScores:
    """Score each document by the highest similarity of its prediction to the activations of a member."""
    similarities = compute_similarity(predicted_activations, list(compress(activations, is_member)))
    return LabeledScores.from_scores(similarities.amax(1).numpy(), is_member)


def _score_with_known_plaintext(
    activations: list[Tensor], truths: list[GroundTruth], texts: list[Tensor], is_member: np.ndarray
) -> LabeledScores:
    """Learn each token's mean row from the first third of the documents, and score the others."""
    known_count = len(activations) // 3
    known_truths = truths[:known_count]
    known_rows = [rows[torch.from_numpy(truth.order)] for rows, truth in zip(activations, known_truths, strict=False)]
    known_tokens = [torch.from_numpy(truth.tokens[truth.order]) for truth in known_truths]
    predicted_activations = predict_rows_from_token_means(known_rows, known_tokens, texts[known_count:])
    return _score_matches(predicted_activations, activations[known_count:], is_member[known_count:])


def _evaluate_property_inference(
    activations: list[Tensor], truths: list[GroundTruth], thresholds: Thresholds
) -> EvaluatorOutcome:
    """Distinguish the property's most frequent value from the others, trained on half of the documents.

    Raises:
        UnmeasurableError: If either half has only one class.
    """
    values = np.array([-1 if truth.attribute_label is None else truth.attribute_label for truth in truths])
    unique_values, counts = np.unique(values, return_counts=True)
    labels = values == unique_values[counts.argmax()]
    known_mask = select_auxiliary_split(truths)
    features = summarize_frames(activations).numpy()
    if len(np.unique(labels[known_mask])) < 2 or len(np.unique(labels[~known_mask])) < 2:
        raise UnmeasurableError("The --property has next to no documents with a second value. Name another column.")
    planted_features = features + labels[:, None] / np.sqrt(features.shape[1])
    observed = LabeledScores.from_scores(
        score_documents_with_classifier(features, known_mask, labels[known_mask]), labels
    )
    planted = LabeledScores.from_scores(
        score_documents_with_classifier(planted_features, known_mask, labels[known_mask]), labels
    )
    return evaluate_with_controls(
        "property", "documents by the named property", observed, planted, "a mark on one kind's frames", thresholds
    )
