"""A rerun reuses the finished stages of an audit, and never a stale one."""

import re
from collections import Counter

import pytest
import tiny

import splitaudit
from splitaudit.attacks import standard
from splitaudit.channels import known_plaintext
from splitaudit.channels.history import HistoryEvaluator
from splitaudit.runtime.client import Client


@pytest.fixture
def call_counts(monkeypatch):
    counts = Counter()

    def count_calls(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: counts.update([name]) or function(*args, **kwargs))

    for owner, name in ((standard, "_search_restored_rows"), (known_plaintext, "predict_fold"), (Client, "train")):
        count_calls(owner, name)
    return counts


def dump_without_timings(report):
    return re.sub(r'"(seconds\w*|finished)":[^,}]*', "", report.model_dump_json())


def test_interrupted_audit_repeats_no_finished_stage_and_gives_the_same_report(
    run_options, tmp_path, monkeypatch, call_counts
):
    options = run_options | {
        "defense": ["mid", "noise:sigma=0.2"],
        "probes": "quick",
        "waive": {"server_state": "slow"},
    }
    monkeypatch.setattr("splitaudit.simulation.target.MIN_TRAINING_SECONDS_PER_SAVED_WEIGHT", 0)
    expected = splitaudit.audit(**options)
    total_counts = call_counts.copy()
    call_counts.clear()

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(HistoryEvaluator, "evaluate", interrupt)
        splitaudit.audit(**options, out=tmp_path)
    assert call_counts["train"] == total_counts["train"] and call_counts["predict_fold"]
    resumed = splitaudit.audit(**options, out=tmp_path)
    assert call_counts <= total_counts
    assert dump_without_timings(resumed) == dump_without_timings(expected)
    assert splitaudit.verify(tmp_path).ok and not any(tmp_path.glob("private/stages/runs-*"))
    assert {"training.capture", "held-out.capture"} <= {path.name for path in tmp_path.glob("private/*")}


def test_another_policy_repeats_no_attack(three_channel_options, tmp_path, call_counts):
    options = three_channel_options | {"probes": "quick", "out": tmp_path}
    first = splitaudit.audit(**options)
    call_counts.clear()
    second = splitaudit.audit(**options, limit=5, show_text=True)
    assert call_counts.keys() == {"train"}
    first_rates, second_rates = (report.channels["forward"].readings[0].recovered for report in (first, second))
    assert first_rates["tokens"].hits == second_rates["tokens"].hits and second_rates["tokens"].gate.limit == 5
    assert second.examples[0].original and not first.examples[0].original


def test_stored_guesses_are_not_reused_after_the_attackers_weights_change(run_options, tmp_path):
    options = run_options | {"only": "forward", "attacker_model": tmp_path / "attacker", "out": tmp_path / "run"}
    rates = []
    for seed in (1, 0):
        tiny.save_model(tmp_path / "attacker", seed=seed)
        rates.append(splitaudit.audit(**options).channels["forward"].readings[0].recovered["tokens"].rate)
    assert rates[0] < 0.2 and rates[1] > 0.95
