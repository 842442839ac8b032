"""The verdict on simulated captures whose leak is known, and on hand-built measurements."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from splitaudit.results.schema import Measurements
from splitaudit.results.scores import ChannelResult
from splitaudit.scoring.distinguishers import evaluate_distinguisher
from splitaudit.scoring.thresholds import Thresholds
from splitaudit.scoring.verdict import DEFAULT_REMEDY, REMEDIES, compute_verdict
from splitaudit.stats.ranks import LabeledScores

audit_simulated_capture = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/verdicts.py"))[
    "audit_simulated_capture"
]


@pytest.mark.trained_probes
@pytest.mark.parametrize("has_correlated_text", [False, True])
def test_independent_traffic_with_too_few_documents_is_inconclusive(has_correlated_text):
    reports = [audit_simulated_capture(seed, 64, has_correlated_text) for seed in range(500, 503)]
    assert [report.verdict for report in reports] == ["inconclusive"] * 3
    assert all("documents in each body of traffic would settle it" in report.summary for report in reports)


@pytest.mark.parametrize(
    ("leak_unit", "expected_verdict", "expected_codes"),
    [(None, "pass", []), ("rows", "fail", ["text-recovered"]), ("documents", "fail", ["text-recovered"])],
)
def test_default_limits_pass_without_a_leak_and_fail_with_two_points(leak_unit, expected_verdict, expected_codes):
    report = audit_simulated_capture(500, 5000, leak=leak_unit, trained=False)
    assert (report.verdict, [finding.code for finding in report.findings]) == (expected_verdict, expected_codes)


@pytest.mark.parametrize(("attack", "expected_remedy"), [("link", REMEDIES["link"]), ("new-attack", DEFAULT_REMEDY)])
def test_distinguisher_leak_fails_with_its_remedy_or_the_default(attack, expected_remedy):
    is_positive = np.arange(200) % 2 == 0
    scores = LabeledScores.from_scores(is_positive + np.linspace(0, 0.5, 200), is_positive)
    result = evaluate_distinguisher(attack, "even from odd", scores, "document_auc", Thresholds.from_limits())
    channels = {"history": ChannelResult(status="measured", separations=[result])}
    _, findings, verdict, _ = compute_verdict(Measurements(channels=channels, findings=[], price=None), {})
    assert (verdict, findings[0].code, findings[0].remedy) == ("fail", attack, expected_remedy)
