"""Predicted tokens against the ground truth: the hits of each metric, with its floor, interval and gate."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np

from splitaudit.capture.truth import GroundTruth
from splitaudit.corpus.spans import decode_token_pieces, find_spans
from splitaudit.results.scores import Gate, Rate, ReconstructionResult
from splitaudit.scoring.clusters import assign_clusters, pair_by_length
from splitaudit.scoring.thresholds import ERROR_RATE, Thresholds
from splitaudit.stats.effects import compute_bootstrap_interval
from splitaudit.stats.proportions import (
    compute_detection_bound,
    compute_effective_size,
    compute_published_gate,
    compute_wilson_interval,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase as Tokenizer

TOKEN_METRICS = ("tokens", "rare_tokens")
# With declared secrets, the metric of the tokens outside them. It has no gate.
OTHER_TOKENS = "other_tokens"
# The number of other sequences that each prediction is scored against, to estimate the floor.
MAX_MISMATCH_COUNT = 32
# The multiples of the sample size that are tried to estimate `Gate.documents_needed`.
SAMPLE_MULTIPLIERS = tuple(1.25**exponent for exponent in range(1, 80))


class ReconstructionScorer:
    """Scores predicted tokens against the ground truth of one body of traffic.

    The rows of all sequences are concatenated. Each metric is a set of row ranges, such as single tokens, names or
    documents. A range is a hit when all its scored rows are predicted correctly.

    Attributes:
        lengths: `[sequence_count]`, the number of rows of each sequence.
        starts: `[sequence_count]`, the index of each sequence's first row.
        cluster: `[sequence_count]`, as from `assign_clusters`.
        sequence: `[row_count]`, the index of each row's sequence.
        tokens: `[row_count]`, the true token ids.
        scored: `[row_count]`, whether a row is real and is not a special token.
    """

    def __init__(
        self,
        truths: Sequence[GroundTruth],
        tokenizer: Tokenizer | None,
        positional_baseline: np.ndarray | None = None,
        secrets: dict[str, str] | None = None,
        stored_arrays: dict[str, np.ndarray] | None = None,
    ) -> None:
        """Find the row ranges of each metric.

        Args:
            truths: The ground truth of each sequence.
            tokenizer: If None, spans and secrets are not scored.
            positional_baseline: From `compute_positional_baseline`, if the attack has known plaintext.
            secrets: A regular expression for each declared secret.
            stored_arrays: The prediction arrays of an earlier result on `truths`, with their clusters and windows.
        """
        self._secret_patterns = secrets or {}
        self._positional_baseline = positional_baseline
        self.lengths = np.array([len(truth.tokens) for truth in truths])
        self.starts = self.lengths.cumsum() - self.lengths
        self.sequence = np.repeat(np.arange(len(truths)), self.lengths)
        self.tokens = np.concatenate([truth.tokens for truth in truths])
        self._index_in_sequence = np.arange(len(self.tokens)) - self.starts[self.sequence]
        self._is_real = np.concatenate([truth.real_rows for truth in truths])
        # A BOS token or a template's marker is predictable without the traffic.
        is_special = np.isin(self.tokens, tokenizer.all_special_ids if tokenizer else [])
        self.scored = self._is_real & ~is_special
        if stored_arrays is None:
            self.cluster = assign_clusters(truths)
            is_later_window = np.array([truth.window_index > 0 for truth in truths])
            self._is_continuation = is_later_window & (np.diff(self.cluster, prepend=-1) == 0)
            self._is_separator = ~self._is_real
        else:
            # Format version 1 has neither windows nor separators.
            self.cluster = stored_arrays["cluster"]
            self._is_continuation = stored_arrays.get("continues", np.zeros(len(truths), bool))
            self._is_separator = stored_arrays.get("separators", np.zeros_like(self._is_real))
        self._cluster_count = len(np.unique(self.cluster))
        # By declared secret, for each range: its text, and a key that the repeats of one occurrence share.
        self._occurrences: dict[str, list[tuple[str, tuple[int, int]]]] = defaultdict(list)
        self._ranges = self._find_ranges(tokenizer) if self.scored.any() else {}
        self._positional_hits = {}
        if positional_baseline is not None:
            positions = _compute_positions(self.lengths).clip(max=len(positional_baseline) - 1)
            self._positional_hits = self._compute_hits(positional_baseline[positions])

    @classmethod
    def from_arrays(
        cls, arrays: dict[str, np.ndarray], tokenizer: Tokenizer | None, secrets: dict[str, str]
    ) -> ReconstructionScorer:
        """Rebuild the scorer from the prediction arrays that `score_attack` stored in its result."""
        boundaries = arrays["lengths"].cumsum()[:-1]
        sequences = zip(np.split(arrays["tokens"], boundaries), np.split(arrays["real"], boundaries), strict=True)
        truths = [GroundTruth(tokens, is_real, is_real, np.flatnonzero(is_real)) for tokens, is_real in sequences]
        return cls(truths, tokenizer, arrays.get("usual"), secrets, arrays)

    def score_attack(
        self, attack: str, guesses: Sequence[np.ndarray], thresholds: Thresholds, seconds: float = 0
    ) -> ReconstructionResult | None:
        """Compute all the metrics of one attack.

        Args:
            attack: The attack's name.
            guesses: For each sequence, `[length]` predicted token ids.
            thresholds: The limits, and the error rate that all metrics of this attack share.
            seconds: The attack's duration.

        Returns:
            The result, or None if no row is scored.
        """
        rates = self.compute_rates(guesses, thresholds)
        if not rates:
            return None
        predicted_ids = np.concatenate(guesses)
        scored_tokens = self.tokens[self.scored]
        is_correct = predicted_ids[self.scored] == scored_tokens
        gains = is_correct.astype(int) - (scored_tokens == np.bincount(scored_tokens).argmax())
        _, first_rows, frame_indices = np.unique(self.sequence[self.scored], return_index=True, return_inverse=True)
        row_counts = np.bincount(frame_indices)
        frame_effects = 100 * np.bincount(frame_indices, gains) / row_counts
        return ReconstructionResult(
            sheet=self._collect_prediction_arrays(predicted_ids, thresholds.alpha),
            attack=attack,
            recovered=rates,
            published_gate=self.compute_published_gate(rates["tokens"].hits, 1),
            seconds=seconds,
            effect=compute_bootstrap_interval([frame_effects]),
            frame_effects=frame_effects.tolist(),
            frame_rates=(100 * np.bincount(frame_indices, is_correct) / row_counts).tolist(),
            openings_read=is_correct[first_rows].tolist(),
            frames_read=(np.bincount(frame_indices, ~is_correct) == 0).tolist(),
            secret_hits=self.list_secret_hits(predicted_ids),
        )

    def count_token_hits(self, predicted_ids: np.ndarray) -> int:
        """Count the scored rows at which `predicted_ids`, of shape `[row_count]`, is correct."""
        return int((predicted_ids == self.tokens)[self.scored].sum())

    def compute_rates(self, guesses: Sequence[np.ndarray], thresholds: Thresholds) -> dict[str, Rate]:
        """Compute the hit rate of each metric that has at least one range.

        The floor is the lower of two scores: that of the predictions against other sequences, and the best baseline's.

        Args:
            guesses: For each sequence, `[length]` predicted token ids.
            thresholds: The limits, and the error rate that all metrics share.
        """
        predicted_ids = np.concatenate(guesses)
        mismatch_count = self._count_mismatches()
        mismatched_rates: dict[str, list[float]] = defaultdict(list)
        for shift in range(1, mismatch_count + 1):
            for metric, hits in self._compute_hits(predicted_ids[self._get_mismatched_rows(shift)]).items():
                mismatched_rates[metric].append(hits.mean())
        rates = {}
        for metric, hits in self._compute_hits(predicted_ids).items():
            positional_rate = float(np.mean(self._positional_hits.get(metric, 0)))
            baseline_rate = max(self._compute_constant_baseline(metric), positional_rate)
            mismatched_rate = float(np.mean(mismatched_rates[metric])) if mismatch_count else 1.0
            rates[metric] = self._build_rate(metric, hits, min(baseline_rate, mismatched_rate), thresholds)
        return rates

    def compute_published_gate(self, hit_count: int, attack_count: int) -> float:
        """Return the decoy study's G in points, where the best of `attack_count` attacks has `hit_count` token hits."""
        token_count = int(self.scored.sum())
        baseline_hit_count = round(self._compute_constant_baseline("tokens") * token_count)
        return compute_published_gate(hit_count, token_count, baseline_hit_count, attack_count)

    def list_secret_hits(self, predicted_ids: np.ndarray) -> dict[str, list[tuple[str, bool]]]:
        """List the distinct occurrences of each declared secret.

        Args:
            predicted_ids: `[row_count]`.

        Returns:
            By secret, the text of each occurrence and whether any of its repeats was recovered.
        """
        hits = self._compute_hits(predicted_ids)
        secret_hits = {}
        for name, occurrences in self._occurrences.items():
            recovered = set(compress(occurrences, hits[name]))
            secret_hits[name] = [(occurrence[0], occurrence in recovered) for occurrence in dict.fromkeys(occurrences)]
        return secret_hits

    def _collect_prediction_arrays(self, predicted_ids: np.ndarray, alpha: float) -> dict[str, np.ndarray]:
        """The keys are stored in private/predictions, and `from_arrays` reads them."""
        arrays = {
            "lengths": self.lengths,
            "tokens": self.tokens,
            "real": self._is_real,
            "cluster": self.cluster,
            "continues": self._is_continuation,
            "separators": self._is_separator,
            "guesses": predicted_ids.astype(np.int32),
            "tail": np.array([alpha]),
        }
        if self._positional_baseline is not None:
            arrays["usual"] = self._positional_baseline
        return arrays

    def _find_ranges(self, tokenizer: Tokenizer | None) -> dict[str, np.ndarray]:
        """Return `[range_count, 2]` for each metric: the first row of each range, and the row after its last."""
        scored_rows = np.flatnonzero(self.scored)
        _, inverse_indices, counts = np.unique(self.tokens[scored_rows], return_inverse=True, return_counts=True)
        rare_rows = scored_rows[counts[inverse_indices] <= np.median(counts)]
        # The windows of one document are scored as one text.
        document_starts = self.starts[~self._is_continuation]
        document_ranges = np.stack([document_starts, np.append(document_starts[1:], len(self.tokens))], 1)
        document_indices = np.cumsum(~self._is_continuation) - 1
        scored_documents = np.unique(document_indices[self.sequence[scored_rows]])
        ranges = {
            "tokens": np.stack([scored_rows, scored_rows + 1], 1),
            "rare_tokens": np.stack([rare_rows, rare_rows + 1], 1),
            "documents": document_ranges[scored_documents],
        }
        if tokenizer is None:
            return ranges
        ranges |= self._find_span_ranges(ranges["documents"], tokenizer)
        is_other = self.scored.copy()
        for name in self._secret_patterns:
            for start, stop in ranges.get(name, ()):
                is_other[start:stop] = False
        if self._secret_patterns and is_other.any():
            ranges[OTHER_TOKENS] = ranges["tokens"][is_other[scored_rows]]
        return ranges

    def _find_span_ranges(self, document_ranges: np.ndarray, tokenizer: Tokenizer) -> dict[str, np.ndarray]:
        """Return the ranges of each span type and declared secret, and record the secrets in `_occurrences`."""
        is_text = self._is_real | self._is_separator
        span_ranges: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for start, stop in document_ranges:
            text_rows = start + np.flatnonzero(is_text[start:stop])
            decoded = decode_token_pieces(self.tokens[text_rows].tolist(), tokenizer)
            # A row that is not real separates the text around it, as a template does two messages.
            pieces = [
                piece if is_real else "\n" for piece, is_real in zip(decoded, self._is_real[text_rows], strict=True)
            ]
            for metric, spans in find_spans(pieces, self._secret_patterns).items():
                for span in spans:
                    if not self.scored[text_rows[span]].all():
                        continue
                    span_ranges[metric].append((text_rows[span[0]], text_rows[span[-1]] + 1))
                    if metric in self._secret_patterns:
                        key = (self.cluster[self.sequence[start]], span.start)
                        self._occurrences[metric].append(("".join(pieces[span.start : span.stop]), key))
        return {metric: np.array(ranges) for metric, ranges in span_ranges.items()}

    def _compute_hits(self, predicted_ids: np.ndarray) -> dict[str, np.ndarray]:
        """Return `[range_count]` for each metric: whether the range has no error."""
        error_counts = np.append(0, ((predicted_ids != self.tokens) & self.scored).cumsum())
        return {
            metric: error_counts[ranges[:, 0]] == error_counts[ranges[:, 1]] for metric, ranges in self._ranges.items()
        }

    def _count_mismatches(self) -> int:
        return min(MAX_MISMATCH_COUNT, len(self.lengths) - 1)

    def _get_mismatched_rows(self, shift: int) -> np.ndarray:
        """Return `[row_count]`: for each row, the row at the same position of another sequence.

        A shorter sequence wraps around, so that mixed lengths do not lower the floor.
        """
        other_sequence = pair_by_length(self.lengths, shift)[self.sequence]
        return self.starts[other_sequence] + self._index_in_sequence % self.lengths[other_sequence]

    def _compute_constant_baseline(self, metric: str) -> float:
        """Return the best hit rate on `metric` of predicting one token id at every row."""
        ranges = self._ranges[metric]
        single_rows = ranges[ranges[:, 1] - ranges[:, 0] == 1, 0]
        return float(np.bincount(self.tokens[single_rows], minlength=1).max() / len(ranges))

    def _build_rate(self, metric: str, hits: np.ndarray, floor: float, thresholds: Thresholds) -> Rate:
        """Add the interval to `hits`, of shape `[range_count]`, and the gate if `metric` has a limit."""
        _, clusters = np.unique(self.cluster[self.sequence[self._ranges[metric][:, 0]]], return_inverse=True)
        hit_counts = np.bincount(clusters, hits)
        trial_counts = np.bincount(clusters).astype(float)
        rate = float(hits.mean())
        effective_size = compute_effective_size(hit_counts, trial_counts)
        low, high = compute_wilson_interval(rate, effective_size, ERROR_RATE / 2)
        # No hit in a few mismatched trials does not show that the chance rate is zero.
        mismatched_trial_count = len(hits) * self._count_mismatches()
        chance_rate = max(floor, 1 / (mismatched_trial_count + 1) if mismatched_trial_count else 0)

        def compute_gate(sample_multiplier: float) -> Gate:
            """Return the gate for a sample like this one and `sample_multiplier` times as large."""
            alpha = thresholds.per_metric.alpha
            scaled_size = compute_effective_size(hit_counts, trial_counts, sample_multiplier)
            lower_bound = compute_detection_bound(rate, scaled_size, alpha, sample_multiplier * len(hits))
            _, upper_bound = compute_wilson_interval(rate, scaled_size, alpha)
            return Gate(
                low=lower_bound,
                high=upper_bound,
                excess=100 * (upper_bound - floor),
                limit=thresholds.limits[metric],
                detected=lower_bound > chance_rate,
            )

        gate = compute_gate(1) if metric in thresholds.limits else None
        if gate and gate.is_undecided:
            index = bisect_left(SAMPLE_MULTIPLIERS, True, key=lambda factor: not compute_gate(factor).is_undecided)
            if index < len(SAMPLE_MULTIPLIERS):
                gate.documents_needed = math.ceil(SAMPLE_MULTIPLIERS[index] * self._cluster_count)
        return Rate(
            hits=hits.sum(),
            total=len(hits),
            rate=rate,
            low=low,
            high=high,
            floor=floor,
            effective_size=effective_size,
            gate=gate,
        )


def compute_positional_baseline(plaintext: Sequence[GroundTruth]) -> np.ndarray:
    """Return the most frequent token id of `plaintext` at each position, numbered as by `_compute_positions`."""
    positions = _compute_positions(np.array([len(truth.tokens) for truth in plaintext]))
    tokens = np.concatenate([truth.tokens for truth in plaintext])
    # Each pair of a position and a token id is packed into one integer.
    pairs, counts = np.unique(positions << 32 | tokens, return_counts=True)
    pairs = pairs[counts.argsort(kind="stable")]
    baseline = np.full(positions.max() + 1, -1)
    # Of several values for one index, numpy assigns the last.
    baseline[pairs >> 32] = pairs & (2**32 - 1)
    return baseline


def _compute_positions(lengths: np.ndarray) -> np.ndarray:
    """Return `[row_count]` positions from 1. A last row has position 0, as the server sees where a frame ends."""
    return np.concatenate([np.arange(1, length + 1) % length for length in lengths])
