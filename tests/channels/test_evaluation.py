"""The evaluator table, and the handling of an evaluator's outcome."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

import splitaudit
from splitaudit import InputError
from splitaudit.channels import evaluation
from splitaudit.channels.base import UnmeasurableError
from splitaudit.channels.distinguishing import evaluate_with_controls
from splitaudit.channels.outcome import collect_outcomes
from splitaudit.common.wire import CHANNELS
from splitaudit.config.objects import ThreatModel
from splitaudit.stats.ranks import LabeledScores


@dataclass(frozen=True)
class LeakThenErrorEvaluator:
    error: Exception
    name = "leak-then-error"

    def evaluate(self, context, channel, thresholds, previous):
        return collect_outcomes(self._run_steps(thresholds))

    def _run_steps(self, thresholds):
        scores = LabeledScores.from_scores(np.arange(100.0), np.arange(100) >= 50)
        yield evaluate_with_controls("frame-size", "high from low", scores, scores, "the same scores", thresholds)
        raise self.error


class UnmeasurableEvaluator:
    name = "unmeasurable"

    def evaluate(self, context, channel, thresholds, previous):
        raise UnmeasurableError("The capture lacks data.")


@pytest.fixture
def audit_with_evaluator(tmp_path, monkeypatch):
    """Return a function that audits a capture with the given evaluators on `metadata`."""
    with splitaudit.record(tmp_path / "capture") as capture:
        for length in range(4, 44):
            capture.add(activation=torch.randn(1, length, 4), input_ids=tiny.draw_token_ids(1, length, seed=length))
    build_table = evaluation.build_evaluator_table

    def run_audit(*evaluators):
        monkeypatch.setattr(
            evaluation, "build_evaluator_table", lambda *args: build_table(*args) | {"metadata": evaluators}
        )
        return splitaudit.audit(capture=tmp_path / "capture", only="metadata", out=tmp_path / "run")

    return run_audit


def test_evaluator_table_covers_every_channel_and_ends_with_server_state():
    table = evaluation.build_evaluator_table(ThreatModel(("standard",), None, "auto", "short", ()), has_model=True)
    assert table.keys() == set(CHANNELS)
    assert list(table)[-1] == "server_state"


def test_added_evaluator_is_declared_and_retains_leak_before_unmeasurable_error(audit_with_evaluator, tmp_path):
    report = audit_with_evaluator(LeakThenErrorEvaluator(UnmeasurableError("The second step lacks data.")))
    protocol = json.loads((tmp_path / "run" / "protocol.json").read_text())
    assert protocol["channels"]["metadata"] == ["leak-then-error"]
    assert report.verdict == "fail"
    assert report.channels["metadata"].status == "measured"
    assert report.channels["metadata"].reason == "The second step lacks data."


@pytest.mark.parametrize("order", [1, -1])
def test_documented_evaluator_marks_channel_measured_in_either_order(audit_with_evaluator, order):
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    namespace = {}
    exec(re.search(r"## Adding a channel evaluator.*?```python(.*?)```", page, re.DOTALL)[1], namespace)
    report = audit_with_evaluator(*[UnmeasurableEvaluator(), namespace["StepLengthEvaluator"]()][::order])
    assert (report.verdict, report.channels["metadata"].status) == ("fail", "measured")
    assert report.channels["metadata"].separations[0].auc.value == 1


def test_protocol_declares_every_attack_of_an_evaluator():
    attack_names = evaluation.list_attack_names(ThreatModel(("standard",), None, "auto", "short", ()), has_model=True)
    assert attack_names["metadata"] == ["frame-size", "timing"]
    assert attack_names["membership"] == ["match", "property"]


def test_unexpected_error_becomes_finding_and_retains_earlier_leak(audit_with_evaluator):
    report = audit_with_evaluator(LeakThenErrorEvaluator(ZeroDivisionError()))
    assert report.verdict == "fail"
    assert "attack-failed" in {finding.code for finding in report.findings}


def test_input_error_in_evaluator_aborts_audit(audit_with_evaluator):
    with pytest.raises(InputError, match="invalid input"):
        audit_with_evaluator(LeakThenErrorEvaluator(InputError("invalid input")))
