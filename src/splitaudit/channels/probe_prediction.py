"""Training probes on one half of a dataset, and predicting the tokens of the other half."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from splitaudit.attacks.cache import Tensors
from splitaudit.attacks.model_free.features import Features, ViewName, batch_frames, extract_features
from splitaudit.attacks.model_free.probes import Probe
from splitaudit.capture.view import SequenceTensors
from splitaudit.channels.probe_dataset import MIN_TRAINING_FRAME_COUNT, ProbeDataset
from splitaudit.channels.stored_results import decode_json, encode_json
from splitaudit.scoring.clusters import pair_by_length

ROWS_PER_BATCH = 1024
# Log-probabilities are clamped, so that one confident error does not outweigh all the other rows.
MIN_LOG_PROBABILITY = -16

# Its `repr` must identify it in any process, as stored predictions are found by it.
ProbeFactory = Callable[[Features, Tensor], Probe]
_ARRAY_FIELDS = ("variant_tokens", "selected_tokens", "gains")


@dataclass(frozen=True)
class ProbePredictions:
    """One probe's predictions for one target. Each list but `variant_names` has an entry for each scored sequence.

    Attributes:
        variant_tokens: `[variant_count, token_count]`, each variant's predicted tokens.
        selected_tokens: `[token_count]`, those of the variant that the probe selected.
        gains: `[retained_row_count]`, as `_apply_probe` returns them.
    """

    variant_names: list[str]
    variant_tokens: list[np.ndarray]
    selected_tokens: list[np.ndarray]
    gains: list[np.ndarray]
    seconds: float

    def concatenate(self, other: "ProbePredictions") -> "ProbePredictions":
        return ProbePredictions(
            self.variant_names,
            self.variant_tokens + other.variant_tokens,
            self.selected_tokens + other.selected_tokens,
            self.gains + other.gains,
            self.seconds + other.seconds,
        )


@dataclass(frozen=True)
class FoldPredictions:
    scored_indices: list[int]
    # By probe name and target.
    predictions: dict[tuple[str, str], ProbePredictions]

    def concatenate(self, other: "FoldPredictions") -> "FoldPredictions":
        """Append `other`, which is empty or has the same probes and targets."""
        if not other.predictions:
            return self
        predictions = {key: first.concatenate(other.predictions[key]) for key, first in self.predictions.items()}
        return FoldPredictions(self.scored_indices + other.scored_indices, predictions)

    def to_tensors(self) -> Tensors:
        tensors, entries = {}, []
        for index, (key, predictions) in enumerate(self.predictions.items()):
            entries.append([key, predictions.variant_names, predictions.seconds])
            for name in _ARRAY_FIELDS:
                arrays = getattr(predictions, name)
                tensors[f"{index} {name}"] = torch.from_numpy(np.concatenate(arrays, -1))
                tensors[f"{index} {name} lengths"] = torch.tensor([array.shape[-1] for array in arrays])
        return tensors | {
            "other": encode_json({"scored_indices": [*map(int, self.scored_indices)], "entries": entries})
        }

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> "FoldPredictions":
        other, predictions = decode_json(tensors["other"]), {}
        for index, ((probe_name, target), variant_names, seconds) in enumerate(other["entries"]):
            arrays = {
                name: [
                    part.numpy()
                    for part in tensors[f"{index} {name}"].split(tensors[f"{index} {name} lengths"].tolist(), -1)
                ]
                for name in _ARRAY_FIELDS
            }
            predictions[probe_name, target] = ProbePredictions(variant_names, **arrays, seconds=seconds)
        return cls(other["scored_indices"], predictions)


def predict_fold(
    probes: Mapping[str, ProbeFactory],
    dataset: ProbeDataset,
    view: ViewName,
    known_mask: np.ndarray,
    targets: Sequence[str],
    device: torch.device,
) -> FoldPredictions:
    """Train each probe on the sequences in `known_mask`, for all `targets` at once, and apply it to the others.

    Returns:
        The predictions. They are empty if either half has too few usable sequences.
    """
    training_set = dataset.sample_training_set(view, known_mask)
    scored_indices = [index for index, _ in dataset.select_sequences(view, ~known_mask)]
    if len(training_set) < MIN_TRAINING_FRAME_COUNT or not scored_indices:
        return FoldPredictions([], {})
    features = extract_features([sequence.to(device) for _, sequence in training_set], view)
    training_indices = [index for index, _ in training_set]
    training_labels = torch.stack([dataset.build_training_labels(training_indices, target) for target in targets])
    training_labels = training_labels.to(device)
    if not (training_labels[0] >= 0).any():
        return FoldPredictions([], {})
    label_pairs = _build_label_pairs(dataset, scored_indices, targets).to(device)
    boundaries = np.cumsum([dataset.keep_masks[index].sum() for index in scored_indices])[:-1]
    predictions = {}
    for probe_name, fit_probe in probes.items():
        start_time = time.perf_counter()
        probe = fit_probe(features, training_labels)
        sequences = (sequence.to(device) for _, sequence in dataset.select_sequences(view, ~known_mask))
        tokens, gains = _apply_probe(probe, sequences, view, label_pairs, training_labels[0])
        for target_index, target in enumerate(targets):
            variant_tokens = [
                dataset.convert_to_text_order(index, row_tokens, target)
                for index, row_tokens in zip(scored_indices, np.split(tokens[target_index], boundaries, 1), strict=True)
            ]
            predictions[probe_name, target] = ProbePredictions(
                variant_names=probe.arms,
                variant_tokens=variant_tokens,
                selected_tokens=[sequence_tokens[probe.chosen[target_index]] for sequence_tokens in variant_tokens],
                gains=np.split(gains[target_index], boundaries),
                seconds=time.perf_counter() - start_time,
            )
    return FoldPredictions(scored_indices, predictions)


def _build_label_pairs(dataset: ProbeDataset, indices: list[int], targets: Sequence[str]) -> Tensor:
    """Return each row's label and that of another document at the same position, as `[target_count, row_count, 2]`."""
    lengths = np.array([len(dataset.truths[index].order) for index in indices])
    partner_indices = np.array(indices)[pair_by_length(lengths)]
    partner_texts = [dataset.truths[index].restore_text_order().tokens for index in partner_indices]
    label_pairs = []
    for target in targets:
        true_labels = [dataset.build_labels(index, target) for index in indices]
        partner_labels = [
            dataset.build_labels(index, target, text) for index, text in zip(indices, partner_texts, strict=True)
        ]
        label_pairs.append(torch.stack([torch.cat(true_labels), torch.cat(partner_labels)], -1))
    return torch.stack(label_pairs)


def _apply_probe(
    probe: Probe, sequences: Iterator[SequenceTensors], view: ViewName, label_pairs: Tensor, training_labels: Tensor
) -> tuple[np.ndarray, np.ndarray]:
    """Predict each row's token, and compare the two labels of its pair.

    Args:
        label_pairs: `[target_count, row_count, 2]`.
        training_labels: The labels that give the prior of each token.

    Returns:
        The most probable tokens, as `[target_count, variant_count, row_count]`, and the gains, as
        `[target_count, row_count]`. A gain is the selected variant's log-probability ratio of the first label to the
        second, minus that of the prior, in nats. It is NaN unless both are among the probe's classes.
    """
    class_indices = torch.searchsorted(probe.classes, label_pairs).clamp_max(len(probe.classes) - 1)
    known_labels = training_labels[torch.isin(training_labels, probe.classes)]
    log_prior = (torch.searchsorted(probe.classes, known_labels).bincount(minlength=len(probe.classes)) + 0.5).log()
    predicted_tokens = []
    pair_scores = []
    row_offset = 0
    for batch in batch_frames(sequences):
        features = extract_features(batch, view)
        for frame_indices in torch.arange(len(batch), device=label_pairs.device).split(
            max(1, ROWS_PER_BATCH // features.mask.shape[1])
        ):
            log_probabilities = probe(features[frame_indices])
            predicted_tokens.append(probe.classes[log_probabilities.argmax(-1)])
            rows = slice(row_offset, row_offset + log_probabilities.shape[2])
            row_offset = rows.stop
            scores_by_target = [
                log_probabilities[target_index, variant_index].gather(1, class_indices[target_index, rows])
                for target_index, variant_index in enumerate(probe.chosen)
            ]
            pair_scores.append(torch.stack(scores_by_target))
    log_ratios = torch.cat(pair_scores, 1).clamp_min(MIN_LOG_PROBABILITY) - log_prior[class_indices]
    is_comparable = (probe.classes[class_indices] == label_pairs).all(-1)
    gains = (log_ratios[..., 0] - log_ratios[..., 1]).where(is_comparable, torch.nan)
    return torch.cat(predicted_tokens, -1).cpu().numpy(), gains.cpu().double().numpy()
