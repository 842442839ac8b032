"""Running one inversion attack on a capture, and matching its guesses with the truth."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

import numpy as np

from splitaudit.attacks.base import Attack, Guess, Knowledge, run_attack
from splitaudit.capture.truth import GroundTruth
from splitaudit.capture.view import SequenceTensors
from splitaudit.channels.base import AuditContext
from splitaudit.common.progress import track_progress
from splitaudit.common.wire import Channel
from splitaudit.results.scores import ReconstructionResult
from splitaudit.scoring.reconstruction import ReconstructionScorer
from splitaudit.scoring.thresholds import Thresholds
from splitaudit.simulation.baselines import CONTROL_DOCUMENT_COUNT
from splitaudit.simulation.labeled_capture import LabeledCapture


@dataclass(frozen=True)
class AttackRunner:
    """One attack on one channel."""

    name: str
    attack: Attack
    channel: Channel
    context: AuditContext
    # This attacker knows the declared defenses.
    adaptive_knowledge: Knowledge

    @property
    def nonadaptive_knowledge(self) -> Knowledge:
        return self.adaptive_knowledge.with_defenses([])

    def run_cached(
        self,
        sequences: Iterable[SequenceTensors],
        sequence_count: int,
        source: LabeledCapture,
        knowledge: Knowledge,
        messages: tuple[str, ...] = (),
    ) -> tuple[list[Guess], float]:
        """Attack `sequences` of `source`. Audits that share `knowledge` attack each capture once.

        Args:
            messages: The messages that `sequences` were restricted to, if any. They are part of the cache key.

        Returns:
            A guess for each sequence, and the attack's duration in seconds.
        """
        cache_key = str((self.name, self.channel, source.cache_key, sequence_count, messages))
        if cache_key not in knowledge.cache:
            start_time = time.perf_counter()
            description = f"Reading {source.name} traffic: {self.channel}"
            pending_guesses = run_attack(self.attack, sequences, self.channel, knowledge)
            guesses = list(track_progress(pending_guesses, description, sequence_count))
            knowledge.cache[cache_key] = guesses, time.perf_counter() - start_time
        return knowledge.cache[cache_key]

    def run_on_control(self, control: LabeledCapture, audited: LabeledCapture, knowledge: Knowledge) -> list[Guess]:
        """Attack the first sequences of `control`, with only those messages that `audited` has."""
        messages = tuple(audited.view.rows)
        sequences = (sequence.select_messages(messages) for sequence in islice(control.view, CONTROL_DOCUMENT_COUNT))
        return self.run_cached(sequences, CONTROL_DOCUMENT_COUNT, control, knowledge, messages)[0]

    def score_guesses(
        self, truths: list[GroundTruth], guesses: list[Guess], thresholds: Thresholds
    ) -> ReconstructionResult | None:
        """Score each guess, in the order that the attack predicts, against the truth at the same index."""
        scorer, predictions = self.build_scorer(truths, list(map(get_reordered_tokens, guesses, truths)))
        return scorer.score_attack(self.name, predictions, thresholds) if scorer else None

    def build_scorer(
        self, truths: list[GroundTruth], predictions: list[np.ndarray]
    ) -> tuple[ReconstructionScorer | None, list[np.ndarray]]:
        """Return a scorer for the sequences whose prediction is not empty, if there are any, and those predictions."""
        pairs = [
            truth.align_prediction(tokens) for truth, tokens in zip(truths, predictions, strict=False) if len(tokens)
        ]
        if not pairs:
            return None, []
        ordered_truths = [truth for truth, _ in pairs]
        scorer = ReconstructionScorer(ordered_truths, self.context.tokenizer, secrets=self.context.secret_patterns)
        return scorer, [tokens for _, tokens in pairs]


def get_row_tokens(guess: Guess, keep_mask: np.ndarray, truth: GroundTruth) -> np.ndarray:
    """Return the token guessed for each real row, in text order. It is empty if the guess is.

    Args:
        keep_mask: `[row_count]`, the rows that the attack was given. Other rows get the token -1.
    """
    if not len(guess.tokens):
        return guess.tokens.numpy()
    tokens = np.full(len(keep_mask), -1)
    tokens[keep_mask] = guess.tokens.numpy()
    return tokens[truth.order]


def get_reordered_tokens(guess: Guess, truth: GroundTruth) -> np.ndarray:
    """Return the guessed tokens in the order that the attack predicts, resized to the text's length unless empty."""
    length = len(truth.order) if len(guess.tokens) else 0
    return np.resize(guess.sort_rows().tokens.numpy(), length)
