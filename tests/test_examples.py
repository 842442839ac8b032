import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import splitaudit
from splitaudit.cli.commands import app

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL_SAMPLE = ["--documents", "4", "--limit", "20", "--waive", "response,history,active=not under test"]


@pytest.fixture
def run_example(model, data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_script(name):
        monkeypatch.setattr(sys, "argv", [name, model, str(data)])
        runpy.run_path(str(EXAMPLES / name))
        return capsys.readouterr().out

    return run_script


def test_audit_example_recovers_every_document(run_example):
    assert "documents: 16 of 16" in run_example("audit_model.py")


def test_defense_example_prints_added_loss(run_example):
    assert "nats of held-out loss" in run_example("own_defense.py")


def test_commands_of_the_secrets_page_exit_as_it_says(chat_model, tmp_path, monkeypatch, capsys):
    """The page runs with a tiny model, on 80 chats of which 4 are attacked."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["write_chats.py", "80"])
    runpy.run_path(str(EXAMPLES / "write_chats.py"))
    Path("chats.jsonl").write_text(capsys.readouterr().out)
    script = "".join(re.findall(r"```sh\n(.*?)```", (EXAMPLES.parent / "docs/secrets.md").read_text(), re.DOTALL))
    script = script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(chat_model)).replace("4:26", "1:3")
    *steps, _ = re.split(r"  # exits (\d)\n", script.replace("\\\n", ""))
    assert len(steps) == 10
    for index, (lines, expected_code) in enumerate(zip(steps[::2], steps[1::2], strict=True)):
        preparation, _, command = lines.rpartition("splitaudit ")
        subprocess.run(preparation, shell=True, check=True)
        small_sample = [*SMALL_SAMPLE, "--out", f"run-{index}"] * command.startswith("audit")
        result = CliRunner().invoke(app, [*shlex.split(command), *small_sample], standalone_mode=False)
        assert (result.exception, result.return_value or 0) == (None, int(expected_code)), result.output
    assert Path("audit.xml").is_file()


def run_gate(*arguments, **variables):
    """Execute the script as a CI job does: unchanged, by its path, from another working directory."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    command = [EXAMPLES / "ci_gate.sh", *arguments]
    return subprocess.run(command, env=environment | variables, capture_output=True, text=True)


def test_ci_gate_fails_on_capture_from_recording_example(run_example):
    assert "The server can read" in run_example("record_loop.py")
    process = run_gate("loop.capture")
    assert (process.returncode, process.stdout[:4]) == (1, "FAIL")
    assert Path("runs/gate/report.html").is_file()


@pytest.mark.parametrize(
    ("document_count", "expected_code", "expected_verdict"), [(1200, 0, "PASS"), (16, 3, "INCONCLUSIVE")]
)
def test_ci_gate_passes_independent_traffic_only_with_enough_documents(
    tmp_path, monkeypatch, document_count, expected_code, expected_verdict
):
    monkeypatch.chdir(tmp_path)
    generator = np.random.default_rng(0)
    token_ids = generator.zipf(1.2, (document_count, 8)) % 200
    activation, response = generator.normal(size=(2, document_count, 8, 8)).astype(np.float32)
    with splitaudit.record("a capture", mode="inference") as capture:
        capture.add(activation=activation, response=response, input_ids=token_ids)
    options = ["--limit", "10", "--rare-limit", "10", "--waive", "history=No document is sent twice."]
    process = run_gate("a capture", *options, OUTPUT_DIRECTORY="a run")
    assert (process.returncode, process.stdout.partition(":")[0]) == (expected_code, expected_verdict)
    assert ("Verified" in process.stdout) == (expected_code == 0)
    assert Path("a run/report.html").is_file()


@pytest.mark.parametrize(("arguments", "expected_message"), [([], "Usage:"), (["absent.capture"], "absent.capture")])
def test_ci_gate_exits_2_without_a_capture(tmp_path, monkeypatch, arguments, expected_message):
    monkeypatch.chdir(tmp_path)
    process = run_gate(*arguments)
    assert process.returncode == 2 and expected_message in process.stderr
