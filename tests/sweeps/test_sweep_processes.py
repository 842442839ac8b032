"""Sweeps in subprocesses and on Ray, including processes that are killed."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from tempfile import TemporaryDirectory

import pytest
from sweep_files import read_csv_rows

import splitaudit
from splitaudit import InputError
from splitaudit.sweeps.cluster import USAGE_REPORTER

LOOPBACK_GUARD = """
import pathlib, socket, sys

def refuse_external_lookup(event, args):
    if event == "socket.getaddrinfo" and args[0] not in ("127.0.0.1", "::1", "localhost", socket.gethostname(), None):
        print(args[0], file=log, flush=True)
        raise OSError("refused by the test")

log = pathlib.Path(__file__).with_name("refused").open("a")
sys.addaudithook(refuse_external_lookup)
"""


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_killed_sweep_resumes_without_repeating_a_cell(write_study, tmp_path):
    output_directory = tmp_path / "out"
    sample = {"steps": 0, "documents": 4}
    path = write_study({"seed": [*range(8)]}, **sample)
    command = [sys.executable, "-m", "splitaudit", "sweep", path, "--out", output_directory]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as child:
        while len(list(output_directory.glob("cells/*/cell.json"))) < 2 and child.poll() is None:
            time.sleep(0.01)
        child.send_signal(signal.SIGKILL)
        assert "8 cells" in child.stdout.readline() and "roughly" in child.stdout.readline()
    modification_times = {path: path.stat().st_mtime_ns for path in output_directory.glob("cells/*/cell.json")}
    assert 2 <= len(modification_times) < 8
    assert len(splitaudit.sweep(path, out=output_directory).cells) == 8
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
    assert [path.name for path in (output_directory / "private").iterdir()] == [".gitignore"]
    assert len(splitaudit.sweep(write_study({"seed": [*range(9)]}, **sample), out=output_directory).cells) == 9
    with pytest.raises(InputError, match="9 cells that this one lacks"):
        splitaudit.sweep(write_study({"seed": [0]}, steps=2), out=output_directory)


def test_ray_results_equal_local_results_when_a_worker_is_killed(write_study, defense_file, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0123456789abcdef" * 4)
    from ray.cluster_utils import Cluster

    monkeypatch.setattr(USAGE_REPORTER, lambda *_, **__: (None, None))
    grid = {"defense": ["none", f"{defense_file}:KillsProcess"], "attack": ["standard", "ridge-beam:candidates=2"]}
    path = write_study(grid, steps=3, documents=6)
    node = {"num_cpus": 1, "object_store_memory": 2**27}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"num_cpus": 0, "include_dashboard": False})
    try:
        for _ in range(2):
            cluster.add_node(**node)
        assert cluster.address.startswith("127.0.0.1:")
        splitaudit.sweep(path, out=tmp_path / "ray", ray=cluster.address)
    finally:
        cluster.shutdown()
    assert (tmp_path / "killed").exists()
    with pytest.raises(InputError, match="already imported"):
        splitaudit.sweep(path, out=tmp_path / "late", ray="local")
    splitaudit.sweep(path, out=tmp_path / "local")
    assert read_csv_rows(tmp_path / "ray") == read_csv_rows(tmp_path / "local")
    assert {row["status"] for row in read_csv_rows(tmp_path / "ray")} == {"done"}


@pytest.mark.parametrize("ray_arguments", [[], ["--ray", "local"]])
def test_killed_sweep_leaves_no_captures(write_study, defense_file, tmp_path, monkeypatch, ray_arguments):
    for variable in ("SPLITAUDIT_CACHE", "TMPDIR"):
        (tmp_path / variable).mkdir()
        monkeypatch.setenv(variable, str(tmp_path / variable))
    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED", raising=False)
    path = write_study({}, defense=f"{defense_file}:Blocks")
    command = [sys.executable, "-m", "splitaudit", "sweep", path, "--out", tmp_path / "out", *ray_arguments]
    # The paths of Ray's sockets must be short.
    with (
        TemporaryDirectory() as ray_directory,
        subprocess.Popen(command, env=os.environ | {"RAY_TMPDIR": ray_directory}, start_new_session=True) as child,
    ):
        try:
            wait_until(lambda: (tmp_path / "blocked").exists() or child.poll() is not None)
            captures = [*tmp_path.rglob("*.capture")]
            assert captures and not any(path.is_relative_to(tmp_path / "TMPDIR") for path in captures)
            assert (tmp_path / "blocked").read_text() == ("0" if ray_arguments else "")
            child.kill()
            wait_until(lambda: not any(path.exists() for path in captures))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def test_local_ray_cluster_resolves_no_external_address(write_study, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LOOPBACK_GUARD)
    python_path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    study_path = write_study({}, steps=0)
    command = [sys.executable, "-m", "splitaudit", "sweep", study_path, "--ray", "local", "--out", tmp_path / "out"]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": python_path})
    assert (process.returncode, process.stderr) == (0, "")
    assert read_csv_rows(tmp_path / "out")[0]["verdict"] == "fail"
    assert (tmp_path / "refused").read_text() == ""
