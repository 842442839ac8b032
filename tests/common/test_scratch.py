import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from splitaudit.common.run_directory import list_visible_files
from splitaudit.common.scratch import create_scratch_directory

WRITE_AND_BLOCK = """
import sys
from pathlib import Path
from splitaudit.common.scratch import create_scratch_directory
with create_scratch_directory(Path(sys.argv[1]) if sys.argv[1] else None) as directory:
    (directory / "token_ids").write_text("1 2 3")
    print(directory, flush=True)
    sys.stdin.read()
"""


def wait_until(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def start_script(script, *arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", script, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env=os.environ | environment,
    )


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
@pytest.mark.parametrize("has_output_directory", [False, True])
def test_scratch_directory_is_removed_after_sigkill(tmp_path, kill, has_output_directory):
    output_directory = tmp_path if has_output_directory else ""
    with start_script(WRITE_AND_BLOCK, output_directory, SPLITAUDIT_CACHE=str(tmp_path)) as process:
        directory = Path(process.stdout.readline().strip())
        assert directory.parent == tmp_path / ("private" if has_output_directory else "scratch")
        assert (directory / "token_ids").exists()
        kill(process.pid, signal.SIGKILL)
    assert wait_until(lambda: list_names(directory.parent) == [".gitignore"])


def test_next_run_removes_stale_scratch_directory_and_keeps_active_one(tmp_path):
    with create_scratch_directory(tmp_path) as active_directory:
        (active_directory / "token_ids").write_text("1 2 3")
        stale_directory = active_directory.with_name(active_directory.name[:-16] + "0" * 16)
        stale_directory.mkdir()
        (stale_directory / "token_ids").write_text("1 2 3")
        with create_scratch_directory(tmp_path):
            assert not stale_directory.exists()
            assert (active_directory / "token_ids").exists()
            assert list_visible_files(tmp_path / "private") == []
    assert list_names(tmp_path / "private") == [".gitignore"]


AUDIT_AND_BLOCK = """
import sys
import splitaudit
from splitaudit.audit import runner
runner.save_predictions = lambda *_: (print("recorded", flush=True), sys.stdin.read())
splitaudit.audit(model=sys.argv[1], data=sys.argv[2], cut=1, steps=0, documents=4, length=8, only="forward")
"""


def test_killed_audit_leaves_no_capture(model, data, tmp_path):
    temporary_directory = tmp_path / "tmp"
    temporary_directory.mkdir()
    scratch_parent = tmp_path / "scratch"
    environment = {"SPLITAUDIT_CACHE": str(tmp_path), "TMPDIR": str(temporary_directory)}
    with start_script(AUDIT_AND_BLOCK, model, data, **environment) as process:
        assert process.stdout.readline() == "recorded\n"
        assert any(scratch_parent.rglob("truth/*.safetensors"))
        assert not any(path.is_file() for path in temporary_directory.rglob("*"))
        os.killpg(process.pid, signal.SIGKILL)
    assert wait_until(lambda: list_names(scratch_parent) == [".gitignore"])


WRITE_FILE_AND_BLOCK = """
import sys
from pathlib import Path
from splitaudit.common.files import write_file
Path.replace = lambda *_: (print("written", flush=True), sys.stdin.read())
write_file(Path(sys.argv[1]) / "recovered.jsonl", "1 2 3")
"""


def test_killed_write_leaves_no_partial_file(tmp_path):
    with start_script(WRITE_FILE_AND_BLOCK, tmp_path) as process:
        assert process.stdout.readline() == "written\n"
        assert [path.read_text() for path in tmp_path.iterdir()] == ["1 2 3"]
        os.killpg(process.pid, signal.SIGKILL)
    assert wait_until(lambda: list_names(tmp_path) == [])
