"""Probes: token classifiers that are fitted on known plaintext.

Each is constructed from `features` and from `labels` of shape `[label_set_count, frame_count, length]`, with -1 for
an unlabeled row. It fits all label sets at once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, one_hot

from splitaudit.attacks.linear import compute_second_moment, compute_whitening_matrix
from splitaudit.attacks.model_free.features import Features
from splitaudit.attacks.model_free.networks import NETWORKS, BatchedLinear
from splitaudit.attacks.nearest import compute_topk_indices
from splitaudit.common.randomness import fork_seeded_rng
from splitaudit.models.devices import choose_search_dtype

ROWS_PER_STEP = 512
# The maximum epoch count by network family, and its default.
MAX_EPOCHS_BY_FAMILY = {"transformer": 50}
DEFAULT_MAX_EPOCHS = 20
# An epoch repeats a small training set until it has at least this many steps.
MIN_STEPS_PER_EPOCH = 16
EARLY_STOPPING_EPOCHS = 4
# Training stops after half as many if every copy overfits: its validation loss is this many nats above its best.
OVERFITTING_LOSS = 0.1
# A network predicts only the most frequent tokens. It has too few examples of the rest, which the linear probe covers.
MAX_CLASS_COUNT = 512
# One frame in this many is held out for validation.
VALIDATION_STRIDE = 5
# The nearest-neighbor probe stores this many rows, and calibrates its confidence on this many.
MAX_REFERENCE_ROWS = 2**15
MAX_CALIBRATION_ROWS = 2**13

# The target that `cross_entropy` ignores.
_IGNORE_INDEX = -100
# Below every cosine, so that an excluded reference row is never the nearest.
_EXCLUDED_SIMILARITY = -2


class Probe(Protocol):
    """A fitted classifier with one or more variants.

    Attributes:
        classes: `[class_count]`, the sorted token ids that it can predict.
        arms: The name of each variant.
        chosen: For each label set, the index of the variant with the lowest validation loss.
    """

    classes: Tensor
    arms: list[str]
    chosen: list[int]

    def __call__(self, features: Features) -> Tensor:
        """Return `[label_set_count, variant_count, row_count, class_count]` log-probabilities, without padding rows."""


@dataclass(frozen=True)
class Scaler:
    """Standardizes each feature. Norms, cosines and positions differ in scale by more than a layer norm can correct."""

    # The standard deviation and the mean, by field of `Features`.
    moments: dict[str, tuple[Tensor, Tensor]]

    @classmethod
    def from_rows(cls, features: Features) -> "Scaler":
        rows = {name: getattr(features, name)[features.mask] for name in ("coordinates", "invariants")}
        return cls({name: torch.std_mean(values, 0, correction=0) for name, values in rows.items()})

    def __call__(self, features: Features) -> Features:
        scaled = {name: (getattr(features, name) - mean) / (std + 1e-6) for name, (std, mean) in self.moments.items()}
        return replace(features, **{name: values.clamp(-30, 30) for name, values in scaled.items()})


class _GaussianClassifier(NamedTuple):
    projection: Tensor
    quadratic_weights: Tensor
    weights: Tensor
    bias: Tensor

    def compute_log_probabilities(self, rows: Tensor) -> Tensor:
        projected = rows @ self.projection
        terms = torch.cat([projected.square() @ self.quadratic_weights, projected], 1)
        return torch.addmm(self.bias, terms, self.weights).log_softmax(-1)


class LinearProbe:
    """Gaussian classes in closed form. Each class mean is shrunk by its count and by the signal-to-noise ratio."""

    def __init__(self, features: Features, labels: Tensor) -> None:
        self.arms = ["linear"]
        self.chosen = [0] * len(labels)
        self.classes = labels[labels >= 0].unique()
        self._scaler = Scaler.from_rows(features)
        rows = self._extract_rows(features)
        self._classifiers = [
            self._fit_classifier(rows[row_labels >= 0], row_labels[row_labels >= 0])
            for row_labels in labels[:, features.mask]
        ]

    def __call__(self, features: Features) -> Tensor:
        rows = self._extract_rows(features)
        return torch.stack([classifier.compute_log_probabilities(rows) for classifier in self._classifiers])[:, None]

    def _extract_rows(self, features: Features) -> Tensor:
        return self._scaler(features).concatenate_columns()[features.mask]

    def _fit_classifier(self, rows: Tensor, labels: Tensor) -> _GaussianClassifier:
        """Fit one label set, from `[row_count, width]` rows and `[row_count]` token ids."""
        row_count, width = rows.shape
        class_indices = torch.searchsorted(self.classes, labels)
        counts = class_indices.bincount(minlength=len(self.classes)).float()[:, None]
        means = rows.new_zeros(len(counts), width).index_add_(0, class_indices, rows) / counts.clamp_min(1)
        residuals = rows - means[class_indices]
        degrees_of_freedom = row_count - int(counts.count_nonzero())
        # Few repeats of a token give a poor estimate of the noise, so it has an isotropic prior.
        noise_covariance = (residuals.T @ residuals + width * torch.eye(width).to(rows)) / (degrees_of_freedom + width)
        whitening = compute_whitening_matrix(noise_covariance)
        total_covariance = compute_second_moment(rows @ whitening) if row_count else noise_covariance
        eigenvalues, eigenvectors = torch.linalg.eigh(total_covariance)
        # A direction with no signal scores all classes equally, so it is dropped.
        signal_mask = eigenvalues > 1
        signal = eigenvalues[signal_mask] - 1
        projection = whitening @ eigenvectors[:, signal_mask]
        # Classes with equal counts have equal variances, so they share one quadratic term.
        unique_counts, group_indices = counts[:, 0].unique(return_inverse=True)
        group_variances = 1 + signal / (unique_counts[:, None] * signal + 1)
        variances = group_variances[group_indices]
        centers = means @ projection * (counts * signal / (counts * signal + 1))
        return _GaussianClassifier(
            projection=projection,
            quadratic_weights=-0.5 / group_variances.T,
            weights=torch.cat([one_hot(group_indices), centers / variances], 1).T,
            bias=(counts[:, 0] + 0.01).log() - (centers.square() / variances + variances.log()).sum(1) / 2,
        )


class NearestProbe:
    """The label of the nearest known row, weighted by the accuracy of equally similar matches among the known rows.

    It detects a leak that exposes a few rows completely, which a fit to all rows averages out.
    """

    def __init__(self, features: Features, labels: Tensor) -> None:
        self.arms = ["nearest"]
        self.chosen = [0] * len(labels)
        self.classes = labels[labels >= 0].unique()
        self._scaler = Scaler.from_rows(features)
        self._references = self._extract_rows(features)[:MAX_REFERENCE_ROWS]
        self._search_references = self._references.to(choose_search_dtype(self._references.device))
        labels = labels[:, features.mask][:, :MAX_REFERENCE_ROWS].contiguous()
        self._reference_classes = torch.searchsorted(self.classes, labels).where(labels >= 0, -1)
        counts = _count_classes(self._reference_classes, len(self.classes)) + 0.01
        self._priors = counts / counts.sum(1, keepdim=True)
        self._bin_edges, self._match_weights = self._calibrate_weights(features.mask.nonzero()[:MAX_REFERENCE_ROWS, 0])

    def __call__(self, features: Features) -> Tensor:
        similarities, neighbor_indices = self._find_neighbors(self._extract_rows(features))
        neighbor_classes = self._reference_classes[:, neighbor_indices, None]
        weights = self._match_weights[:, torch.bucketize(similarities, self._bin_edges), None] * (neighbor_classes >= 0)
        probabilities = (self._priors[:, None] * (1 - weights)).scatter_add_(2, neighbor_classes.clamp_min(0), weights)
        return probabilities.log_()[:, None]

    def _calibrate_weights(self, frame_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Match reference rows with those of other frames, and measure the accuracy above chance by similarity.

        Args:
            frame_indices: `[reference_count]`, the frame of each reference row.

        Returns:
            The `[bin_count - 1]` edges of the similarity bins, and the `[label_set_count, bin_count]` weights.
        """
        query_count = min(MAX_CALIBRATION_ROWS, len(frame_indices))
        matches = [
            self._find_neighbors(self._references[batch], frame_indices[batch, None] == frame_indices)
            for batch in torch.arange(query_count, device=frame_indices.device).split(512)
        ]
        similarities, neighbor_indices = map(torch.cat, zip(*matches, strict=True))
        # The bins halve toward the highest similarity. Exact repeats differ by rounding, and must share a bin.
        bin_edges = similarities.quantile(1 - 0.5 ** torch.arange(1, 9).to(similarities)).clamp_max(0.999).unique()
        bin_indices = torch.bucketize(similarities, bin_edges)
        bin_count = len(bin_edges) + 1
        weights = []
        for classes, prior in zip(self._reference_classes, self._priors, strict=True):
            expected = classes[:query_count]
            predicted = classes[neighbor_indices]
            is_labeled = ((expected >= 0) & (predicted >= 0)).float()
            chance = prior[predicted]
            excess_hits = bin_indices.bincount(is_labeled * ((expected == predicted).float() - chance), bin_count)
            max_excess_hits = bin_indices.bincount(is_labeled * (1 - chance), bin_count)
            weights.append((excess_hits / (max_excess_hits + 4)).clamp(0, 0.99))
        return bin_edges, torch.stack(weights)

    def _find_neighbors(self, rows: Tensor, exclusion_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Rank the reference rows in the search dtype, and rescore the best four in float32.

        Args:
            rows: `[row_count, width]`, of unit norm.
            exclusion_mask: `[row_count, reference_count]`, true for pairs that must not match.

        Returns:
            The cosine and the index of each row's nearest reference row, both `[row_count]`.
        """
        approximate = rows.to(self._search_references) @ self._search_references.T
        if exclusion_mask is not None:
            approximate.masked_fill_(exclusion_mask, _EXCLUDED_SIMILARITY)
        candidates = compute_topk_indices(approximate, min(4, len(self._references)))
        exact = (self._references[candidates] @ rows[..., None])[..., 0]
        exact = exact.where(approximate.gather(1, candidates) > _EXCLUDED_SIMILARITY, _EXCLUDED_SIMILARITY)
        similarities, best_columns = exact.max(1)
        return similarities, candidates.gather(1, best_columns[:, None])[:, 0]

    def _extract_rows(self, features: Features) -> Tensor:
        return normalize(self._scaler(features).coordinates[features.mask])


class TrainedProbes:
    """Neural probes, each with the weights of its best epoch.

    Args:
        families: Keys of `NETWORKS`.
        restart_count: Independently initialized variants for each family.
    """

    def __init__(self, features: Features, labels: Tensor, families: Sequence[str], restart_count: int) -> None:
        self.arms = [f"{family} {restart + 1}" for family in families for restart in range(restart_count)]
        token_ids, counts = labels[0][labels[0] >= 0].unique(return_counts=True)
        self.classes = token_ids[counts.argsort(descending=True, stable=True)[:MAX_CLASS_COUNT]].sort().values
        class_indices = torch.searchsorted(self.classes, labels).clamp_max(len(self.classes) - 1)
        targets = class_indices.where(self.classes[class_indices] == labels, _IGNORE_INDEX)
        targets = targets.repeat_interleave(restart_count, 0)
        self._scaler = Scaler.from_rows(features)
        scaled = self._scaler(features)
        with fork_seeded_rng("probes"):
            results = [_train_network(family, scaled, targets, len(self.classes)) for family in families]
        self._networks = [network for network, _ in results]
        self.chosen = torch.cat([losses.view(len(labels), -1) for _, losses in results], 1).argmin(1).tolist()

    def __call__(self, features: Features) -> Tensor:
        scaled = self._scaler(features)
        row_count = int(features.mask.sum())
        scores = scaled.invariants.new_empty(len(self.chosen), len(self.arms), row_count, len(self.classes))
        batch_size = 4 * ROWS_PER_STEP
        for (backbone, head), family_scores in zip(self._networks, scores.chunk(len(self._networks), 1), strict=True):
            with torch.no_grad(), _enable_autocast(features.mask.device):
                hidden = backbone(scaled)[:, features.mask]
                for batch, output in zip(hidden.split(batch_size, 1), family_scores.split(batch_size, 2), strict=True):
                    output.copy_(head(batch).float().log_softmax(-1).view(output.shape))
        return scores


@torch.enable_grad()
def _train_network(family: str, features: Features, targets: Tensor, class_count: int) -> tuple[nn.Sequential, Tensor]:
    """Train one copy of a network for each set of targets, with early stopping.

    Args:
        targets: `[copy_count, frame_count, length]` class indices, or _IGNORE_INDEX.

    Returns:
        The backbone and head with each copy's best weights, and the `[copy_count]` validation losses of those.
    """
    copy_count = len(targets)
    backbone = NETWORKS[family](copy_count, features)
    head = BatchedLinear(copy_count, backbone.width, class_count)
    network = nn.Sequential(backbone, head).to(targets.device)
    frame_indices = torch.arange(len(features), device=targets.device)
    validation_frames = frame_indices[::VALIDATION_STRIDE]
    training_frames = frame_indices[frame_indices % VALIDATION_STRIDE > 0]
    # The bias starts at the log class frequencies, so that no steps are spent on learning them.
    head.bias.data = (_count_classes(targets[:, training_frames], class_count)[:, None] + 0.5).log()
    label_mask = (targets >= 0).any(0)
    validation_counts = (targets[:, validation_frames] >= 0).sum((1, 2))
    rows_per_frame = max(features.mask.shape[1] // 4, int(label_mask.sum(1).max()), 1)
    batch_size = max(1, ROWS_PER_STEP // rows_per_frame)
    passes_per_epoch = math.ceil(MIN_STEPS_PER_EPOCH * batch_size / max(1, len(training_frames)))

    def compute_losses(batch: Tensor) -> Tensor:
        # The backbone needs decoys and padding as context, but the head skips them. The row count is rounded up to
        # a multiple of 32, because the backend compiles a matrix product for each new shape.
        batch_mask = label_mask[batch].flatten()
        row_indices = batch_mask.argsort(descending=True, stable=True)[: 32 * math.ceil(int(batch_mask.sum()) / 32)]
        with _enable_autocast(features.mask.device):
            logits = head(backbone(features[batch]).flatten(1, 2).index_select(1, row_indices))
        batch_targets = targets[:, batch].flatten(1)[:, row_indices]
        losses = cross_entropy(logits.flatten(0, 1), batch_targets.flatten(), reduction="none")
        return losses.float().view(copy_count, -1).sum(1)

    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-3, fused=True)
    best_parameters = [parameter.detach().clone() for parameter in network.parameters()]
    best_losses = torch.full((copy_count,), torch.inf, device=targets.device)
    epochs_without_improvement = 0
    for _ in range(MAX_EPOCHS_BY_FAMILY.get(family, DEFAULT_MAX_EPOCHS)):
        permutations = [training_frames[torch.randperm(len(training_frames))] for _ in range(passes_per_epoch)]
        for batch in torch.cat(permutations).split(batch_size):
            (compute_losses(batch).sum() / ROWS_PER_STEP).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            losses = torch.stack([compute_losses(batch) for batch in validation_frames.split(4 * batch_size)]).sum(0)
            improved_mask = losses < best_losses
            best_losses = losses.minimum(best_losses)
            for best_parameter, parameter in zip(best_parameters, network.parameters(), strict=True):
                best_parameter[improved_mask] = parameter[improved_mask]
        epochs_without_improvement = 0 if improved_mask.any() else epochs_without_improvement + 1
        is_overfitting = bool((losses - best_losses > OVERFITTING_LOSS * validation_counts).all())
        if epochs_without_improvement >= EARLY_STOPPING_EPOCHS // (2 if is_overfitting else 1):
            break
    for best_parameter, parameter in zip(best_parameters, network.parameters(), strict=True):
        parameter.data = best_parameter
    return network, best_losses


def _count_classes(class_indices: Tensor, class_count: int) -> Tensor:
    """Count the nonnegative entries of `[label_set_count, ...]` indices, as `[label_set_count, class_count]`."""
    return torch.stack([indices[indices >= 0].bincount(minlength=class_count) for indices in class_indices])


def _enable_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=choose_search_dtype(device) == torch.bfloat16)
