"""The bound on what any attacker reads from clipped activations under Gaussian noise."""

import math
from collections.abc import Sequence

import numpy as np

from splitaudit.defenses.base import DefenseProperties
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.results.schema import RecoveryBound
from splitaudit.results.scores import ReconstructionResult
from splitaudit.scoring.clusters import assign_clusters
from splitaudit.simulation.inputs import AuditInputs
from splitaudit.stats.gaussian_mechanism import compute_recovery_bound


def compute_bound(inputs: AuditInputs, readings: Sequence[ReconstructionResult]) -> RecoveryBound | None:
    """Return the bound beside the best of the `forward` `readings`, or None if the defenses give none.

    Training traffic also shapes the weights, and the server can steer a generated answer, so neither is covered.
    """
    mechanism = _find_mechanism(DefensePipeline(inputs.defenses))
    readings = [
        reading
        for reading in readings
        if not reading.oracle and reading.traffic != "training" and not reading.traffic.endswith(" answers")
    ]
    if not mechanism or not readings or inputs.unknown_defenses:
        return None
    clipping, std = mechanism
    truths = [truth for source in inputs.sources if source.name != "training" for truth in source.truths]
    if clipping.max_frame_norm:
        # Each generated token is sent in a frame of its own.
        counts = [1 + int(truth.label_mask.sum()) * (inputs.manifest.mode == "inference") for truth in truths]
    else:
        counts = [len(truth.tokens) for truth in truths]
    # A document's first token affects all its rows, each time that it is sent.
    max_count = np.bincount(assign_clusters(truths), counts).max()
    shift = 2 * (clipping.max_frame_norm or clipping.max_row_norm or 0) * math.sqrt(max_count) / std
    best = max(readings, key=lambda reading: reading.recovered["tokens"].rate)
    blind_rate = _compute_blind_rate(best.sheet["tokens"], best.sheet["lengths"], best.sheet["real"])
    return RecoveryBound(
        traffic=best.traffic,
        shift=shift,
        blind_rate=blind_rate,
        tokens=compute_recovery_bound(blind_rate, shift),
        measured=best.recovered["tokens"].rate,
    )


def _find_mechanism(defenses: DefensePipeline) -> tuple[DefenseProperties, float] | None:
    """Return the properties of a limit on the norm, and the deviation of Gaussian noise that directly follows it."""
    stages = [stage.properties for stage in defenses.get_stages("activation")]
    for index, properties in enumerate(stages):
        if properties.mixing_pool_size or properties.adds_decoys:
            # A document then also affects the frames of others.
            return None
        std = properties.gaussian_std or next((later.gaussian_std for later in stages[index + 1 : index + 2]), None)
        if (properties.max_row_norm or properties.max_frame_norm) and std:
            return properties, std
    return None


def _compute_blind_rate(token_ids: np.ndarray, lengths: np.ndarray, is_real: np.ndarray) -> float:
    """Return the rate of the most frequent token at each position. The arrays are those of a scorer."""
    positions = np.concatenate([np.arange(length) for length in lengths])
    pairs, counts = np.unique(np.stack([positions, token_ids])[:, is_real], axis=1, return_counts=True)
    best_counts = np.zeros(lengths.max())
    np.maximum.at(best_counts, pairs[0], counts)
    return float(best_counts.sum() / counts.sum())
