"""Data of format version 1 opens, verifies and resumes. See fixtures/write_version_1.py."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

import splitaudit
from splitaudit.results.schema import Report
from splitaudit.sweeps import sweep as sweep_module

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "version-1"
STORED_LENGTH = 32
SYSTEM = {"model": "model", "cut": "1:2", "data": "records.txt"}
WAIVERS = dict.fromkeys(("history", "membership", "server_state", "active"), "not under test")
SWEEPS = [("study.toml", "sweep"), ("capture-study.toml", "capture-sweep")]


@pytest.fixture(autouse=True)
def copy_fixtures(tmp_path, monkeypatch):
    """The stored paths are relative to the fixture directory."""
    monkeypatch.chdir(shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "stored"))


def read_json(path):
    return json.loads(Path(path).read_bytes())


def assert_is_subset(stored, loaded, path="report"):
    """Every stored value is loaded unchanged. The schema may have gained fields."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_is_subset(value, loaded[key], f"{path}.{key}")
    elif isinstance(stored, list):
        for index, (value, loaded_value) in enumerate(zip(stored, loaded, strict=True)):
            assert_is_subset(value, loaded_value, f"{path}[{index}]")
    else:
        assert stored == loaded, path


def test_stored_capture_is_recovered_in_full():
    tokenizer = AutoTokenizer.from_pretrained("model")
    lines = Path("records.txt").read_text(encoding="utf-8").splitlines()[:8]
    expected_texts = [tokenizer.decode(token_ids[:STORED_LENGTH]) for token_ids in tokenizer(lines).input_ids]
    assert [sequence.text for sequence in splitaudit.recover("capture", channel="forward")] == expected_texts


@pytest.mark.parametrize("capture", ["capture", "audit/private/held-out.capture"])
def test_stored_capture_is_audited_with_all_four_messages(capture):
    report = splitaudit.audit(capture=capture, only="forward")
    assert report.verdict == "fail"
    assert report.setup.recorded == ["activation", "response", "response_grad", "activation_grad"]
    documents = report.channels["forward"].readings[0].recovered["documents"]
    assert (documents.hits, documents.total) == (8, 8)


def test_stored_report_loads_every_value():
    report = Report.model_validate_json(Path("audit/report.json").read_bytes())
    assert_is_subset(read_json("audit/report.json"), report.model_dump(mode="json"))
    assert report.channels["forward"].readings[0].recovered["record"].hits == 8


@pytest.mark.parametrize(
    "run_directory",
    ["audit", "sweep/cells/22cf7c2493c0", "sweep/cells/3fb9f43907f3", "capture-sweep/cells/277b057f2ca3"],
)
def test_stored_audit_verifies(run_directory):
    verified = splitaudit.verify(run_directory)
    assert (verified.problems, verified.unchecked, verified.verdict) == ([], [], "fail")


def test_stored_audit_resumes_with_its_stored_length():
    options = SYSTEM | {"steps": 2, "documents": 8, "secret": {"record": r"MRN_\d+"}, "waive": WAIVERS}
    report = splitaudit.audit(**options, out="audit")
    assert report.verdict == "fail"
    assert (report.setup.documents.length, report.setup.documents.held_out) == (STORED_LENGTH, 8)
    assert read_json("audit/run.json")["length"] == STORED_LENGTH
    assert splitaudit.verify("audit").ok


@pytest.mark.parametrize(("study", "output_directory"), SWEEPS)
def test_stored_sweep_repeats_no_finished_cell(study, output_directory, monkeypatch):
    monkeypatch.setattr(sweep_module, "run_cell", lambda *_: pytest.fail("A finished cell was run again."))
    stored_cells = read_json(f"{output_directory}/results.json")["cells"]
    # The second run reads the run.json that the first has rewritten.
    for _ in range(2):
        result = splitaudit.sweep(study, out=output_directory)
        assert_is_subset(stored_cells, result.model_dump(mode="json")["cells"])


def test_stored_sweep_grows_with_its_stored_length_and_a_new_one_uses_documents_whole():
    Path("study.toml").write_text(Path("study.toml").read_text().replace('"2:3"]', '"2:3", "1:3"]'))
    resumed = splitaudit.sweep("study.toml", out="sweep")
    assert [(cell.usage.length, cell.usage.cut_short) for cell in resumed.cells] == [(STORED_LENGTH, 10)] * 3
    assert "truncated to 32 tokens (`length`) in 3 of 3 cells" in " ".join(resumed.notes)
    new = splitaudit.sweep("study.toml", out="new")
    assert [(cell.usage.length, cell.usage.cut_short) for cell in new.cells] == [(None, 0)] * 3


@pytest.mark.parametrize("name", ["results.csv", "results.html", "confirmation.csv"])
def test_stored_sweep_keeps_a_file_of_another_tool(name):
    Path("sweep", name).write_text("written by another tool")
    with pytest.raises(splitaudit.InputError, match="not written by this sweep"):
        splitaudit.sweep("study.toml", out="sweep")
    assert Path("sweep", name).read_text() == "written by another tool"


def test_stored_training_run_restores_its_weights_and_held_out_documents():
    stored = read_json("train/train.json")
    result = splitaudit.train(**SYSTEM, steps=2, out="train")
    assert (result.resumed_at, result.losses) == (2, stored["losses"])
    assert result.held_out_loss == pytest.approx(stored["held_out_loss"], abs=1e-5)


def test_stored_training_run_continues_with_its_stored_length():
    stored_losses = read_json("train/train.json")["losses"]
    result = splitaudit.train(**SYSTEM, steps=4, out="train")
    assert (result.resumed_at, result.losses[:2], len(result.losses)) == (2, stored_losses, 4)
    assert result.documents.length == read_json("train/run.json")["length"] == STORED_LENGTH
