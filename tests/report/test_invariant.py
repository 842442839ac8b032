"""What a report says about a wire that a secret key hides."""

import json
from dataclasses import replace

import pytest
import torch
from rich.console import Console

import splitaudit
from splitaudit.attacks import sipit
from splitaudit.attacks.standard import run_standard_attack
from splitaudit.report.terminal import print_report

INVARIANT = "the sorted values of a row"


@pytest.fixture
def audit_with_guess(run_options, tmp_path, monkeypatch):
    """Return a function that audits with the guesses of `standard`, as changed by `edit_guess`."""

    def run_audit(edit_guess, **options):
        monkeypatch.setattr(sipit, "ATTACK", lambda *args: edit_guess(run_standard_attack(*args)))
        return splitaudit.audit(**run_options | options | {"steps": 0}, only="forward", attack="sipit", out=tmp_path)

    return run_audit


def get_terminal_text(report):
    console = Console(record=True, width=1000)
    print_report(report, console)
    return console.export_text()


def test_invariant_that_leaked_is_named_in_every_output_and_verifies(audit_with_guess, tmp_path):
    report = audit_with_guess(lambda guess: replace(guess, invariant=INVARIANT))
    assert report.channels["forward"].readings[0].invariant == INVARIANT
    assert report.findings[0].code == "text-recovered"
    files = [(tmp_path / name).read_text() for name in ("report.json", "report.html")]
    for text in report.summary, report.findings[0].message, get_terminal_text(report), *files:
        assert f"does not hide {INVARIANT}" in text
    assert splitaudit.verify(tmp_path).ok


def test_undeclared_row_order_halves_the_error_rate_of_each_scoring(audit_with_guess):
    (single,) = audit_with_guess(lambda guess: guess).channels["forward"].readings
    report = audit_with_guess(lambda guess: replace(guess, order=torch.arange(len(guess.tokens))))
    alphas = [reading.sheet["tail"][0] for reading in report.channels["forward"].readings]
    assert alphas == pytest.approx([single.sheet["tail"][0] / 2] * 2)
    assert single.invariant is None
    assert "secret key" not in report.summary


def test_view_only_defense_is_reported_as_unpriced_and_never_passes(audit_with_guess, tmp_path):
    report = audit_with_guess(
        lambda guess: replace(guess, tokens=torch.zeros_like(guess.tokens)),
        defense=["noise:sigma=0.01", "permute-features:scope=row"],
    )
    stored_setup = json.loads((tmp_path / "report.json").read_text())["setup"]
    assert stored_setup["view_only_defenses"] == ["permute-features:scope=row"]
    for text in get_terminal_text(report), (tmp_path / "report.html").read_text():
        assert "For permute-features:scope=row, the audit changed only what the server observes" in text
        assert "This excludes permute-features:scope=row" in text
    assert {"attack-not-adapted", "wire-not-read"} <= {finding.code for finding in report.findings}
