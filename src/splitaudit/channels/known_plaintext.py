"""Scoring probes that are trained on half of the documents, against the truth of the others."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase as Tokenizer

from splitaudit.attacks.model_free.features import ViewName
from splitaudit.capture.truth import GroundTruth
from splitaudit.channels.probe_dataset import ProbeDataset
from splitaudit.channels.probe_prediction import FoldPredictions, ProbeFactory, ProbePredictions, predict_fold
from splitaudit.channels.stored_results import ResultStore
from splitaudit.results.scores import ProbeVariantResult, ReconstructionResult
from splitaudit.scoring.clusters import select_auxiliary_split
from splitaudit.scoring.distinguishers import compute_contrasts
from splitaudit.scoring.reconstruction import TOKEN_METRICS, ReconstructionScorer, compute_positional_baseline
from splitaudit.scoring.thresholds import Thresholds
from splitaudit.stats.effects import is_degenerate

# The second fold runs if each undecided gate needs at most this multiple of the scored sequences.
MAX_SAMPLE_GROWTH = 2.5


@dataclass(frozen=True)
class ProbeExperiment:
    probes: dict[str, ProbeFactory]
    tokenizer: Tokenizer | None
    secret_patterns: dict[str, str]
    thresholds: Thresholds
    store: ResultStore
    device: torch.device
    # Whether to swap the halves and score the other one too, if that could decide a gate.
    allow_second_fold: bool = True

    def evaluate_probes(
        self, dataset: ProbeDataset, view: ViewName, targets: Sequence[str]
    ) -> list[ReconstructionResult]:
        """Return a reading for each probe and target, or none if `dataset` has too few usable sequences."""
        dataset = dataset.split_into_windows()
        known_mask = select_auxiliary_split(dataset.truths)
        fold = self._predict_fold(dataset, view, known_mask, targets)
        known_truths = [truth.restore_text_order() for truth in compress(dataset.truths, known_mask)]
        readings = self._score_fold(dataset, fold, known_truths, view)
        if self.allow_second_fold and _needs_second_fold(readings, len(fold.scored_indices)):
            fold = fold.concatenate(self._predict_fold(dataset, view, ~known_mask, targets))
            readings = self._score_fold(dataset, fold, known_truths, view)
        return readings

    def _predict_fold(
        self, dataset: ProbeDataset, view: ViewName, known_mask: np.ndarray, targets: Sequence[str]
    ) -> FoldPredictions:
        def iter_inputs() -> Iterator[Tensor]:
            arrays = [array for truth in dataset.truths for array in (truth.tokens, truth.real_rows, truth.order)]
            templates = [truth.template for truth in dataset.truths if truth.template is not None]
            yield from map(torch.tensor, (known_mask, *dataset.keep_masks, *arrays, *templates))
            for _, sequence in dataset.select_sequences(view, np.ones_like(known_mask)):
                yield from sequence.messages.values()

        tensors = self.store.load_or_compute(
            f"{self.probes} {view} {targets}",
            iter_inputs(),
            lambda: predict_fold(self.probes, dataset, view, known_mask, targets, self.device).to_tensors(),
        )
        return FoldPredictions.from_tensors(tensors)

    def _score_fold(
        self, dataset: ProbeDataset, fold: FoldPredictions, known_truths: list[GroundTruth], view: ViewName
    ) -> list[ReconstructionResult]:
        # By the first position that is scored. No row has a text's first token as its next token.
        scorers: dict[int, ReconstructionScorer] = {}
        readings = []
        for (probe_name, target), predictions in fold.predictions.items():
            start = int(target == "next")
            if start not in scorers:
                truths = [dataset.truths[index].restore_text_order() for index in fold.scored_indices]
                truths = [replace(truth, real_rows=truth.real_rows & (truth.order >= start)) for truth in truths]
                baseline = compute_positional_baseline(known_truths)
                scorers[start] = ReconstructionScorer(truths, self.tokenizer, baseline, self.secret_patterns)
            if reading := self._score_predictions(probe_name, predictions, scorers[start]):
                reading.view = view
                reading.target = target
                readings.append(reading)
        return readings

    def _score_predictions(
        self, probe_name: str, predictions: ProbePredictions, scorer: ReconstructionScorer
    ) -> ReconstructionResult | None:
        reading = scorer.score_attack(probe_name, predictions.selected_tokens, self.thresholds, predictions.seconds)
        if not reading:
            return None
        reading.known_plaintext = True
        reading.arms = [
            ProbeVariantResult(
                name=name, hits=scorer.count_token_hits(tokens), degenerate=is_degenerate(tokens[scorer.scored])
            )
            for name, tokens in zip(
                predictions.variant_names, np.concatenate(predictions.variant_tokens, 1), strict=True
            )
        ]
        max_hit_count = max(variant.hits for variant in reading.arms)
        reading.published_gate = scorer.compute_published_gate(max_hit_count, len(reading.arms))
        gains = np.concatenate(predictions.gains)
        clusters = np.repeat(scorer.cluster, [len(sequence_gains) for sequence_gains in predictions.gains])
        is_finite = np.isfinite(gains)
        reading.sheet |= {"gains": gains[is_finite], "gain_cluster": clusters[is_finite]}
        reading.contrasts = compute_contrasts(gains[is_finite], clusters[is_finite], self.thresholds)
        return reading


def _needs_second_fold(readings: list[ReconstructionResult], scored_count: int) -> bool:
    gates = [reading.gates[metric] for reading in readings for metric in TOKEN_METRICS]
    required_counts = [gate.documents_needed or np.inf for gate in gates if gate.exceeds_limit and not gate.detected]
    if not required_counts or any(gate.leaks for gate in gates):
        return False
    return max(required_counts) <= MAX_SAMPLE_GROWTH * scored_count
