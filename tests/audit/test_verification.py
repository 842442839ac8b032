"""The protocol and the seal of a run directory, and `verify`."""

import json
import shutil

import pytest
from loopback import start_command

import splitaudit
from splitaudit.audit import runner
from splitaudit.audit.directory import write_seal


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory, model, data):
    """Holds a finished audit in `run`, and its data in `text.txt`."""
    directory = tmp_path_factory.mktemp("audited")
    data_path = shutil.copy(data, directory / "text.txt")
    splitaudit.audit(model=model, cut="1:3", data=data_path, steps=4, documents=16, length=12, out=directory / "run")
    return directory


@pytest.fixture
def run_directory(source_directory, tmp_path):
    return shutil.copytree(source_directory / "run", tmp_path / "run")


def test_verify_accepts_an_unmodified_copy(run_directory):
    with start_command("verify", {}, run_directory) as process:
        assert "the predictions give the verdict fail" in process.stdout.read()
        assert process.wait() == 0


@pytest.mark.parametrize(
    "relative_path",
    [
        "report.json",
        "report.html",
        "protocol.json",
        "run.json",
        "seal.json",
        "private/predictions/index.json",
        "private/predictions/arrays.safetensors",
        "private/held-out.capture/view/00000000.safetensors",
    ],
)
def test_verify_rejects_an_edited_or_deleted_file(run_directory, relative_path):
    path = run_directory / relative_path
    path.write_bytes(path.read_bytes().replace(b"0", b"1"))
    assert not splitaudit.verify(run_directory).ok
    path.unlink()
    assert not splitaudit.verify(run_directory).ok


@pytest.mark.parametrize(
    ("relative_path", "old_text", "new_text"),
    [
        ("report.json", '"verdict": "fail"', '"verdict": "pass"'),
        ("report.json", '"rate": 1.0', '"rate": 0.0'),
        ("protocol.json", '"tokens": 1.0', '"tokens": 99.0'),
    ],
)
def test_verify_rejects_an_edit_with_a_rewritten_seal(run_directory, relative_path, old_text, new_text):
    path = run_directory / relative_path
    path.write_text(path.read_text().replace(old_text, new_text))
    write_seal(run_directory)
    assert not splitaudit.verify(run_directory).ok


def test_verify_rejects_changed_data_and_names_missing_data(source_directory, run_directory):
    data_path = source_directory / "text.txt"
    original_content = data_path.read_bytes()
    data_path.write_text("another text")
    changed_result = splitaudit.verify(run_directory)
    data_path.unlink()
    missing_result = splitaudit.verify(run_directory)
    data_path.write_bytes(original_content)
    assert "has changed" in changed_result.problems[0]
    assert missing_result.ok and "text.txt" in missing_result.unchecked[0]


def test_protocol_is_written_before_any_traffic(run_options, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "run_target_system", lambda *args, **kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        splitaudit.audit(**run_options, mode="inference", waive={"active": "attested"}, out=tmp_path)
    protocol = json.loads((tmp_path / "protocol.json").read_text())
    assert list(protocol["channels"]) == ["forward", "response", "history", "metadata", "active", "membership"]
    assert (protocol["waivers"], protocol["limits"]["tokens"]) == ({"active": "attested"}, 1.0)
