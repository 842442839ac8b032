"""An inversion attack after a known-plaintext alignment, which undoes any fixed linear map of the activations."""

import time
from collections.abc import Iterator
from itertools import compress, islice

import numpy as np
import torch

from splitaudit.attacks.alignment import find_alignment
from splitaudit.attacks.base import CHUNK_ROWS, Traffic, run_attack
from splitaudit.capture.truth import GroundTruth
from splitaudit.capture.view import SequenceTensors
from splitaudit.channels.attack_runner import AttackRunner
from splitaudit.channels.outcome import EvaluatorOutcome
from splitaudit.scoring.clusters import select_auxiliary_split
from splitaudit.scoring.reconstruction import ReconstructionScorer, compute_positional_baseline
from splitaudit.scoring.thresholds import Thresholds
from splitaudit.simulation.labeled_capture import LabeledCapture


def evaluate_aligned_attack(runner: AttackRunner, source: LabeledCapture, thresholds: Thresholds) -> EvaluatorOutcome:
    """Fit a linear map on half of the documents of `source`, and attack the mapped activations of the others.

    Returns:
        An outcome with one reading, or with none if the rows are out of order or no map fits.
    """
    start_time = time.perf_counter()
    known_mask = select_auxiliary_split(source.truths)
    max_length = max(len(truth.tokens) for truth in source.truths)
    training_set = list(islice(_iter_real_activations(source, known_mask), max(2, CHUNK_ROWS // max_length)))
    # Only the truth could restore the row order of the scored half.
    if len(training_set) < 2 or any((truth.order != np.arange(len(truth.order))).any() for truth in source.truths):
        return EvaluatorOutcome()
    device = runner.adaptive_knowledge.device
    known_truths = [truth for _, truth in training_set]
    known_tokens = torch.from_numpy(np.concatenate([truth.tokens for truth in known_truths])).to(device)
    known_traffic = Traffic.from_sequences([sequence for sequence, _ in training_set], device)
    mapping = find_alignment(known_traffic, known_tokens, runner.adaptive_knowledge)
    if mapping is None:
        return EvaluatorOutcome()
    scored_truths = [truth for _, truth in _iter_real_activations(source, ~known_mask)]
    if not scored_truths:
        return EvaluatorOutcome()
    aligned_sequences = (
        SequenceTensors({"activation": sequence.messages["activation"].to(mapping) @ mapping}, sequence.positions)
        for sequence, _ in _iter_real_activations(source, ~known_mask)
    )
    guesses = run_attack(runner.attack, aligned_sequences, runner.channel, runner.nonadaptive_knowledge)
    predictions = [guess.tokens.numpy() for guess in guesses]
    baseline = compute_positional_baseline(known_truths)
    scorer = ReconstructionScorer(scored_truths, runner.context.tokenizer, baseline, runner.context.secret_patterns)
    reading = scorer.score_attack(runner.name, predictions, thresholds, time.perf_counter() - start_time)
    if not reading:
        return EvaluatorOutcome()
    reading.traffic = source.name
    reading.known_plaintext = True
    reading.view = "aligned"
    return EvaluatorOutcome(readings=(reading,))


def _iter_real_activations(
    source: LabeledCapture, selection_mask: np.ndarray
) -> Iterator[tuple[SequenceTensors, GroundTruth]]:
    """Yield the real activation rows and the truth of each selected sequence, in text order."""
    for sequence, truth in compress(source.iter_labeled_sequences(), selection_mask):
        if "activation" in sequence.messages and len(truth.order):
            activations = sequence.select_messages(["activation"]).drop_decoy_rows(torch.from_numpy(truth.order))
            yield activations, truth.restore_text_order()
