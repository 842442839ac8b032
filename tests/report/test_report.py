"""report.html in a real browser, and the privacy of the files in a run directory."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

import splitaudit
from splitaudit.corpus.synthetic import generate_synthetic_records
from splitaudit.report.page import render_report
from splitaudit.results.schema import Report
from splitaudit.results.scores import CalibrationPoint

INJECTION_PAYLOAD = '<img src=x onerror="document.title=1"></p><b id=injected>\x1b[2J'
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
BROWSER_FLAGS = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
# Chromium refuses to start as root with its sandbox on.
if hasattr(os, "geteuid") and os.geteuid() == 0:
    BROWSER_FLAGS.append("--no-sandbox")


@pytest.fixture(scope="module")
def audit_options(tmp_path_factory, model):
    records = [
        {"note": f"{index:02} {INJECTION_PAYLOAD} {record[:20]}", "who": record[8:14]}
        for index, record in enumerate(generate_synthetic_records(30))
    ]
    data_path = tmp_path_factory.mktemp("data") / "records.jsonl"
    data_path.write_text("\n".join(map(json.dumps, records)))
    return {
        "model": model,
        "cut": 2,
        "data": data_path,
        "steps": 2,
        "documents": 16,
        "length": 80,
        "secret": ["opening=^\\d\\d", "person=@Who", "never=Jane Doe"],
        "defense": "quantize",
        "waive": dict.fromkeys(["response", "active"], "not under test"),
    }


@pytest.fixture(scope="module")
def default_audit(tmp_path_factory, audit_options):
    """The report and the run directory of an audit without `show_text`."""
    run_directory = tmp_path_factory.mktemp("default") / "run"
    return splitaudit.audit(**audit_options, out=run_directory), run_directory


@pytest.fixture(scope="module")
def show_text_directory(tmp_path_factory, audit_options):
    """The run directory of an audit with `show_text`."""
    run_directory = tmp_path_factory.mktemp("show_text") / "run"
    splitaudit.audit(**audit_options, show_text=True, out=run_directory)
    return run_directory


def evaluate_in_browser(tmp_path, page, width, expression):
    """Evaluate `expression` on the document `d`. The page forbids scripts, so this runs outside its iframe."""
    script = f"const d = this.contentDocument; document.title = JSON.stringify({expression})"
    frame_path = tmp_path / "frame.html"
    frame_path.write_text(
        f'<iframe width={width} onload="{html.escape(script)}" srcdoc="{html.escape(page)}"></iframe>'
    )
    command = [BROWSER, *BROWSER_FLAGS, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", frame_path]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    return json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
@pytest.mark.parametrize("width", [360, 1100])
def test_page_fits_the_viewport_loads_no_resources_and_escapes_text(show_text_directory, tmp_path, width):
    report = Report.model_validate_json((show_text_directory / "report.json").read_text())
    report.channels["forward"].calibration = [
        CalibrationPoint(attack="probes", coverage=coverage, effects={"tokens": 90 * coverage}, detected=[])
        for coverage in (0.1, 1)
    ]
    expression = """{
        unusedWidth: d.documentElement.clientWidth - d.documentElement.scrollWidth,
        injectedCount: d.querySelectorAll('img, script, link, iframe, #injected').length,
        plotHeight: d.querySelector('svg').getBoundingClientRect().height,
        headings: [...d.querySelectorAll('h1, h2')].map(h => h.innerText),
        text: d.querySelector('bdi').innerText}"""
    measured = evaluate_in_browser(tmp_path, render_report(report), width, expression)
    assert (measured["unusedWidth"], measured["injectedCount"], measured["plotHeight"] > 100) == (0, 0, True)
    assert INJECTION_PAYLOAD.replace("\x1b", "\\x1b") in measured["text"]
    assert (measured["headings"][0], measured["headings"][-1], len(measured["headings"])) == (
        "✕ Fail",
        "Provenance",
        13,
    )
    assert "http" not in render_report(report).replace("http-equiv", "")


def test_world_readable_files_contain_no_text_or_secret(default_audit, show_text_directory):
    report, run_directory = default_audit
    for path in run_directory.rglob("*"):
        if "private" in path.relative_to(run_directory).parts:
            assert path.stat().st_mode & 0o077 == 0
        else:
            assert not re.search("onerror|Jane|Patient", path.read_text())
    assert "onerror" not in repr(report) + report._repr_html_()
    assert (show_text_directory / "report.html").stat().st_mode & 0o077 == 0


def test_report_has_a_rate_for_each_declared_secret(default_audit):
    report, run_directory = default_audit
    rates = report.channels["forward"].readings[0].recovered
    assert (rates["opening"].hits, rates["opening"].total, rates["person"].rate) == (16, 16, 1)
    assert dict(report.secrets["never"]) == {"present": 0, "tested": 0, "recovered": 0, "survived": None}
    assert splitaudit.verify(run_directory).ok


def test_notebook_representation_contains_the_page(default_audit):
    report, _ = default_audit
    assert isinstance(report, Report) and repr(report).startswith("<splitaudit fail: The server can read")
    assert "The nine channels" in report._repr_html_()
