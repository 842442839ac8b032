"""No command replaces or deletes a file that it did not write."""

import json
import shutil
import stat

import pytest
import tiny
import torch

import splitaudit
from splitaudit import InputError
from splitaudit.audit import runner
from splitaudit.common.files import create_private_directory

USER_TEXT = "written by the user\n"
AUDIT_OPTIONS = {"cut": "1:3", "steps": 0, "batch": 3, "documents": 4, "length": 12, "only": "forward"}


@pytest.fixture
def audit_options(model, data, tmp_path):
    return AUDIT_OPTIONS | {"model": model, "data": data, "out": tmp_path / "out"}


@pytest.fixture(scope="module")
def finished_audit_directory(model, data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished") / "out"
    splitaudit.audit(**AUDIT_OPTIONS, model=model, data=data, out=directory)
    return directory


@pytest.fixture
def train_options(run_options, tmp_path):
    return run_options | {"steps": 1, "length": 12, "out": tmp_path / "out"}


@pytest.fixture
def capture(model, tmp_path):
    with splitaudit.record(tmp_path / "capture", model=model, cut=1, mode="inference") as recorder:
        recorder.add(activation=torch.randn(2, 4, tiny.build_model().config.hidden_size))
    return tmp_path / "capture"


def write_user_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(USER_TEXT)
    return path


def read_tree(directory):
    return {path: (path.stat().st_mode, path.is_file() and path.read_bytes()) for path in directory.rglob("*")}


@pytest.mark.parametrize("seeds", [1, 2])
def test_audit_rerun_preserves_added_files(audit_options, seeds):
    splitaudit.audit(**audit_options, seeds=seeds)
    directory = audit_options["out"] / ("seed-1" if seeds > 1 else "")
    names = ["notes.txt", "private/review.txt", "private/.gitignore", "private/mine/.hidden", "earlier/notes.txt"]
    paths = [write_user_file(directory / name) for name in names]
    for _ in range(2):
        splitaudit.audit(**audit_options, seeds=seeds)
    assert [path.read_text() for path in paths] == [USER_TEXT] * len(paths)
    assert not (directory / "earlier/1").exists()
    assert splitaudit.verify(audit_options["out"]).ok


@pytest.mark.parametrize(
    "name", ["report.html", "private/predictions/notes.txt", "private/held-out.capture/.notes", "private/a.capture/b"]
)
@pytest.mark.parametrize("is_finished", [True, False])
def test_audit_rerun_archives_edited_outputs(audit_options, finished_audit_directory, name, is_finished):
    # The copies keep their modification times, so they still count as unmodified outputs.
    shutil.copytree(finished_audit_directory, audit_options["out"])
    write_user_file(audit_options["out"] / name)
    if not is_finished:
        (audit_options["out"] / "report.json").unlink()
    splitaudit.audit(**audit_options)
    assert (audit_options["out"] / "earlier/1" / name).read_text() == USER_TEXT


def test_audit_rerun_deletes_outputs_of_failed_run(audit_options, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(runner, "save_predictions", lambda *_: 1 / 0)
        splitaudit.audit(**audit_options)
    splitaudit.audit(**audit_options)
    assert not (audit_options["out"] / "earlier").exists()


@pytest.mark.parametrize("command", ["audit", "train"])
@pytest.mark.parametrize("name", ["run.json", "report.html", "model/config.json", "private/.gitignore", ".lock"])
def test_other_tool_directory_is_refused_unchanged(train_options, command, name):
    write_user_file(train_options["out"] / name).write_text(json.dumps({"command": command, "version": 1}))
    expected = read_tree(train_options["out"])
    with pytest.raises(InputError, match="another kind of run"):
        getattr(splitaudit, command)(**train_options)
    assert read_tree(train_options["out"]) == expected


def test_train_resume_keeps_added_and_edited_files(train_options):
    directory = train_options["out"]
    splitaudit.train(**train_options)
    added_names = [
        "model/NOTES.md",
        "private/checkpoint-000000001/notes.txt",
        "private/checkpoint-best/progress.json",
        "private/model.partial/notes.txt",
    ]
    for name in (*added_names, "model/config.json", "train.json"):
        write_user_file(directory / name)
    for steps in (2, 3):
        assert splitaudit.train(**train_options | {"steps": steps}).resumed_at == steps - 1
    for name in (*added_names, "earlier/1/train.json", "earlier/2/model/config.json"):
        assert (directory / name).read_text() == USER_TEXT
    assert [path.parent.name for path in directory.rglob("client.safetensors")] == ["checkpoint-000000003"]
    assert list(directory.rglob("model.safetensors")) == [directory / "model/model.safetensors"]
    assert not (directory / "earlier/3").exists()
    assert not (directory / "private/checkpoint-000000002").exists()


def test_private_directory_keeps_existing_mode_and_gitignore(tmp_path):
    ignore_file = write_user_file(tmp_path / "private/.gitignore")
    ignore_file.parent.chmod(0o750)
    create_private_directory(ignore_file.parent)
    assert (ignore_file.read_text(), stat.S_IMODE(ignore_file.parent.stat().st_mode)) == (USER_TEXT, 0o750)


def test_recover_replaces_only_its_unedited_output(capture, tmp_path):
    path = tmp_path / "results/recovered.jsonl"
    for _ in range(2):
        recovered = splitaudit.recover(capture, out=path)
    assert list(path.parent.iterdir()) == [path]
    output = path.read_text()
    assert len(output.splitlines()) == len(recovered) == 2
    for content in ('{"text": "data"}\n', output + USER_TEXT, output.replace('"text":"', '"text":"corrected ', 1)):
        path.write_text(content)
        with pytest.raises(InputError, match="already exists"):
            splitaudit.recover(capture, out=path)
        assert path.read_text() == content


def test_keys_refuses_existing_file(tmp_path):
    path = write_user_file(tmp_path / "server")
    for directory in (path, tmp_path):
        with pytest.raises(InputError):
            splitaudit.keys(directory)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], USER_TEXT)
