"""The training of the neural probes."""

import math
from unittest.mock import patch

import pytest
import torch

from splitaudit.attacks.model_free import probes
from splitaudit.attacks.model_free.features import extract_features
from splitaudit.capture.view import SequenceTensors


@pytest.mark.parametrize("amplitude", [0.0, 0.15])
def test_stopping_at_overfitting_saves_steps_and_changes_no_prediction(amplitude):
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(40, (100, 8), generator=generator)
    codewords = torch.randn(40, 128, generator=generator)
    rows = torch.randn(100, 8, 128, generator=generator) + amplitude * codewords[labels]
    features = extract_features([SequenceTensors({"activation": frame}, torch.arange(8)) for frame in rows], "forward")

    def train_probe(overfitting_loss):
        with (
            patch.object(probes, "OVERFITTING_LOSS", overfitting_loss),
            patch.object(probes, "cross_entropy", wraps=probes.cross_entropy) as compute_loss,
        ):
            return probes.TrainedProbes(features, labels[None], ["coordinate"], 1)(features), compute_loss.call_count

    expected, full_step_count = train_probe(math.inf)
    actual, step_count = train_probe(probes.OVERFITTING_LOSS)
    assert torch.equal(actual, expected)
    assert step_count < full_step_count
