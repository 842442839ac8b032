"""The structural attacks' score for each row of some captures, and the rows that they predict to be real."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice

import numpy as np

from splitaudit.attacks.model_free.matching import compute_max_frame_count
from splitaudit.attacks.model_free.structural import extract_row_features, score_rows, score_rows_with_classifier
from splitaudit.capture.truth import GroundTruth
from splitaudit.capture.view import SequenceTensors
from splitaudit.channels.synthetic_leaks import inject_structural_leak
from splitaudit.common.wire import Channel
from splitaudit.scoring.clusters import assign_clusters, select_auxiliary_split
from splitaudit.scoring.distinguishers import group_scores_by_frame
from splitaudit.simulation.labeled_capture import LabeledCapture
from splitaudit.stats.ranks import compute_auc

LEARNED_ATTACK = "learned-partition"
STRUCTURAL_ATTACKS: dict[Channel, tuple[str, ...]] = {"forward": ("replay",), "gradient": ("zero-support", "norm-rank")}
MAX_CONTROL_FRAME_COUNT = 128
# A structural attack filters the rows for the reconstruction attacks only if its AUC exceeds this.
MIN_FILTER_AUC = 0.75

# By attack, one `[row_count]` array for each frame.
RowScores = dict[str, list[np.ndarray]]


class RowAnalysis:
    """Each score is computed on first use, and depends only on the constructor's arguments.

    Args:
        sources: The captures, which are analyzed together.
        declares_decoys: Whether a declared defense adds decoy rows.
    """

    def __init__(self, sources: Sequence[LabeledCapture], declares_decoys: bool) -> None:
        # A decoy may repeat a row of an earlier capture, and training precedes the held-out traffic.
        self._sources = sorted(sources, key=lambda source: source.name != "training")
        self._declares_decoys = declares_decoys
        self.truths = [truth for source in self._sources for truth in source.truths]
        self.real_masks = [truth.real_rows for truth in self.truths]
        self.clusters = assign_clusters(self.truths)
        self.has_decoys = not all(mask.all() for mask in self.real_masks)

    @cached_property
    def scores(self) -> RowScores:
        """The scores of the attacks that need no training."""
        return _score_frames(self._iter_sequences(), self.real_masks)

    @cached_property
    def learned_scores(self) -> list[np.ndarray]:
        return self._learn_scores(self._iter_sequences(), self.scores, self.truths)

    @cached_property
    def planted_scores(self) -> RowScores:
        """Every attack's scores on the first frames, with a synthetic structural leak."""
        width = sum(self._sources[0].view.widths.values())
        max_length = max(len(mask) for mask in self.real_masks)
        frame_count = min(MAX_CONTROL_FRAME_COUNT, compute_max_frame_count(width, max_length))
        real_masks = self.real_masks[:frame_count]
        sequences = inject_structural_leak(list(islice(self._iter_sequences(), frame_count)), real_masks)
        scores = _score_frames(sequences, real_masks)
        return scores | {LEARNED_ATTACK: self._learn_scores(sequences, scores, self.truths[:frame_count])}

    def predict_real_row_masks(self, channel: Channel, source: LabeledCapture) -> list[np.ndarray]:
        """Predict the real rows with the attack that has the highest AUC on the known half of `source`.

        Returns:
            A boolean `[row_count]` array for each sequence of `source`, which must be one of the analyzed captures.
        """
        start = sum(len(other.truths) for other in self._sources[: self._sources.index(source)])
        frames = slice(start, start + len(source.truths))
        keep_masks = [np.ones_like(mask) for mask in self.real_masks[frames]]
        best_auc = MIN_FILTER_AUC
        all_attacks = STRUCTURAL_ATTACKS["forward"] + STRUCTURAL_ATTACKS["gradient"]
        for attack in STRUCTURAL_ATTACKS.get(channel, all_attacks) if self.has_decoys else ():
            scores = self.scores[attack][frames]
            known_scores = [
                frame_scores if is_known else frame_scores * np.nan
                for frame_scores, is_known in zip(scores, select_auxiliary_split(source.truths), strict=True)
            ]
            known = group_scores_by_frame(known_scores, self.real_masks[frames], self.clusters[frames]).select_usable()
            if len(known.scores) and (auc := compute_auc(known)[0]) > best_auc:
                threshold = np.sort(known.scores)[(~known.marked).sum() - 1]
                keep_masks = [frame_scores > threshold for frame_scores in scores]
                best_auc = auc
        if channel in ("gradient", "joint", "active"):
            # A last row has no label. That its gradient is zero is public, and must not tell a probe where texts end.
            for keep_mask, support in zip(keep_masks, self.scores["zero-support"][frames], strict=True):
                keep_mask[-1:] &= support[-1:] != 0
        return keep_masks

    def _iter_sequences(self) -> Iterator[SequenceTensors]:
        return (sequence for source in self._sources for sequence in source.iter_sequences())

    def _learn_scores(
        self, sequences: Iterable[SequenceTensors], scores: RowScores, truths: Sequence[GroundTruth]
    ) -> list[np.ndarray]:
        """Train a classifier of real rows on the known half of the frames, and return its scores."""
        real_masks = [truth.real_rows for truth in truths]
        # Padding comes last by design, so without decoys a row's position reveals only the distribution of lengths.
        uses_positions = self._declares_decoys or any(map(has_interleaved_decoys, truths))
        features = np.column_stack([extract_row_features(sequences, uses_positions), np.concatenate(scores["replay"])])
        known_mask = np.repeat(select_auxiliary_split(truths), [len(mask) for mask in real_masks])
        labels = np.concatenate(real_masks)[known_mask]
        if len(np.unique(labels)) < 2 or known_mask.all():
            return _split_by_frame(np.full(len(known_mask), np.nan), real_masks)
        return _split_by_frame(score_rows_with_classifier(features, known_mask, labels), real_masks)


def has_interleaved_decoys(truth: GroundTruth) -> bool:
    """Return whether a decoy row precedes a real row."""
    return bool((np.diff(truth.real_rows.astype(int)) > 0).any())


def _score_frames(sequences: Iterable[SequenceTensors], real_masks: Sequence[np.ndarray]) -> RowScores:
    return {attack: _split_by_frame(scores, real_masks) for attack, scores in score_rows(sequences).items()}


def _split_by_frame(scores: np.ndarray, real_masks: Sequence[np.ndarray]) -> list[np.ndarray]:
    return np.split(scores, np.cumsum([len(mask) for mask in real_masks])[:-1])
