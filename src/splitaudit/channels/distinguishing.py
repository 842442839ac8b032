"""The score of an attack that distinguishes two classes, with its controls and calibration."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from splitaudit.channels.outcome import EvaluatorOutcome
from splitaudit.results.scores import CalibrationPoint, Control
from splitaudit.scoring.distinguishers import evaluate_distinguisher
from splitaudit.scoring.thresholds import Thresholds
from splitaudit.stats.ranks import LabeledScores

# The fractions of the documents that carry the synthetic leak.
CALIBRATION_COVERAGES = (0.03, 0.1, 0.3, 1.0)


def evaluate_with_controls(
    attack: str,
    question: str,
    observed: LabeledScores,
    planted: LabeledScores,
    leak_description: str,
    thresholds: Thresholds,
    metric: str = "document_auc",
) -> EvaluatorOutcome:
    """Score a distinguishing attack, run both controls, and calibrate it unless it shows a leak.

    Args:
        attack: The attack's name in the report.
        question: The two classes, as "A from B".
        observed: The attack's scores on the audited traffic.
        planted: The same items' scores with a synthetic leak, for the positive control and the calibration.
        leak_description: That leak, for the report.
        metric: "document_auc" if the items are documents, and "auc" if they are rows.

    Returns:
        An outcome with one separation, or with none if no group of `observed` has items of both classes.
    """
    separation = evaluate_distinguisher(attack, question, observed, metric, thresholds)
    controls = []
    # Nothing is claimed from a positive control, so it spends none of the audit's error rate.
    if positive := evaluate_distinguisher(attack, question, planted, metric, Thresholds(thresholds.limits)):
        controls.append(Control.from_result(attack, "positive", leak_description, positive))
    shuffled = (observed if separation else planted).shuffle_labels()
    if negative := evaluate_distinguisher(attack, question, shuffled, metric, thresholds):
        controls.append(Control.from_result(attack, "negative", "the same scores against a shuffled truth", negative))
    if not separation:
        return EvaluatorOutcome(controls=tuple(controls))
    calibration = (
        () if separation.gate.leaks else _run_calibration_sweep(attack, question, observed, planted, thresholds, metric)
    )
    return EvaluatorOutcome(separations=(separation,), controls=tuple(controls), calibration=tuple(calibration))


def _run_calibration_sweep(
    attack: str, question: str, observed: LabeledScores, planted: LabeledScores, thresholds: Thresholds, metric: str
) -> Iterator[CalibrationPoint]:
    """Give a growing fraction of the documents their `planted` scores."""
    draws = np.random.default_rng(0).random(planted.cluster.max() + 1)[planted.cluster]
    background_scores = np.where(np.isfinite(planted.scores), np.resize(observed.scores, len(draws)), np.nan)
    for coverage in CALIBRATION_COVERAGES:
        mixed = replace(planted, scores=np.where(draws < coverage, planted.scores, background_scores))
        if result := evaluate_distinguisher(attack, question, mixed, metric, thresholds):
            yield CalibrationPoint(
                attack=attack,
                coverage=coverage,
                effects={metric: 100 * abs(result.auc.value - 0.5)},
                detected=[metric] if result.gate.detected else [],
            )
