"""Run a Python module as a program, and measure its time and peak memory."""

import io
import os
import resource
import runpy
import subprocess
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

# The exit codes of pass, fail and inconclusive.
VERDICT_EXIT_CODES = (0, 1, 3)
KIB_PER_GIB = 2**20


class Measurement(NamedTuple):
    seconds: float
    peak_gib: float
    output: str


def run_module(module, *arguments, exit_codes=(0,), in_process=False, source_directory=None):
    """Run `python -m module arguments`, where `module` is splitaudit or a benchmark.

    Args:
        in_process: Run it in this process. The time then excludes imports, and the peak memory is this process's.
        source_directory: The src directory of another checkout to run instead. It needs a subprocess.

    Raises:
        RuntimeError: The exit code is not in `exit_codes`.
    """
    command = [module, *map(str, arguments)]
    start_time = time.perf_counter()
    exit_code, usage, output = _run_in_process(command) if in_process else _run_in_subprocess(command, source_directory)
    if exit_code not in exit_codes:
        raise RuntimeError(f"{command} exited with code {exit_code}, expected one of {exit_codes}:\n{output}")
    return Measurement(time.perf_counter() - start_time, usage.ru_maxrss / KIB_PER_GIB, output)


def _run_in_subprocess(command, source_directory):
    environment = {"THP_MEM_ALLOC_ENABLE": "1"} | os.environ
    paths = source_directory, Path(__file__).parent, os.environ.get("PYTHONPATH")
    environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    with subprocess.Popen([sys.executable, "-m", *command], stdout=subprocess.PIPE, env=environment) as process:
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    return os.waitstatus_to_exitcode(status), usage, output


def _run_in_process(command):
    exit_code = 0
    with patch.object(sys, "argv", command), redirect_stdout(io.StringIO()) as output:
        try:
            runpy.run_module(command[0], run_name="__main__")
        except SystemExit as error:
            exit_code = error.code or 0
    return exit_code, resource.getrusage(resource.RUSAGE_SELF), output.getvalue()
