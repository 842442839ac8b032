import json

import pytest

USER_DEFENSES = """
import os, pathlib, signal, time

class KillsProcess:
    call_count = 0

    def apply(self, rows, context):
        self.call_count += 1
        marker = pathlib.Path(__file__).with_name("killed")
        if self.call_count == 3 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return rows

class Blocks:
    call_count = 0

    def apply(self, rows, context):
        self.call_count += 1
        if self.call_count == 3:
            pathlib.Path(__file__).with_name("blocked").write_text(os.environ.get("RAY_USAGE_STATS_ENABLED", ""))
            time.sleep(600)
        return rows

class RaisesControlCharacters:
    def apply(self, rows, context):
        raise RuntimeError("\\x1b[2Jcleared")

class Raises:
    def apply(self, rows, context):
        raise RuntimeError("=private message")
"""


@pytest.fixture
def defense_file(tmp_path):
    path = tmp_path / "user_defenses.py"
    path.write_text(USER_DEFENSES)
    return path


@pytest.fixture
def write_study(tmp_path, run_options):
    """A function that writes a study of the forward channel, with `extra_toml` after its grid, and returns its path."""

    def format_table(table):
        return "".join(f"{key} = {json.dumps(value, default=str)}\n" for key, value in table.items())

    def write_file(grid, extra_toml="", **options):
        path = tmp_path / "study.toml"
        base_options = run_options | {"only": ["forward"]} | options
        path.write_text(f"{format_table(base_options)}[grid]\n{format_table(grid)}{extra_toml}")
        return path

    return write_file
