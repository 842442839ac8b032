import dataclasses
import errno
import json
import logging
import re
import signal
import subprocess
import sys
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from loopback import format_flags

import splitaudit
from splitaudit import api
from splitaudit.cli import main
from splitaudit.common.wire import Cut
from splitaudit.config.registry import list_plugins, load_plugin


@pytest.fixture
def run_cli(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def call_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["splitaudit", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        captured = capsys.readouterr()
        return exit_info.value.code or 0, captured.out + captured.err

    return call_main


def test_recover_reads_the_capture_of_a_failed_audit(run_cli, run_options, tmp_path):
    exit_code, output = run_cli("audit", *format_flags(run_options))
    assert exit_code == 1
    assert output.startswith("FAIL: The server can read 100%")
    lines = [line.strip() for line in run_options["data"].read_text().splitlines()]
    assert not any(line in output for line in lines)
    (capture,) = tmp_path.glob("runs/*/private/held-out.capture")
    assert run_cli("recover", capture, "--out", "read.jsonl")[0] == 0
    texts = [json.loads(line)["text"] for line in (tmp_path / "read.jsonl").read_text().splitlines()]
    assert len(texts) == 16
    assert set(texts) <= set(lines)


def test_options_override_the_config_file(run_cli, run_options, tmp_path):
    (tmp_path / "a.toml").write_text(
        f'model = "{run_options["model"]}"\ndata = "{run_options["data"]}"\ncut = 2\n'
        'mode = "inference"\nanswer-tokens = 0\n'
        'documents = 9\nout = "here"\n[waive]\nactive = "the server is audited"\n'
    )
    assert run_cli("audit", "a.toml", "--documents", 12)[0] == 1
    report = json.loads((tmp_path / "here/report.json").read_text())
    assert report["setup"]["documents"]["held_out"] == 12
    assert report["channels"]["active"]["status"] == "waived"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "./nowhere"}, "There is no model"),
        ({"model": "."}, "Cannot load the model"),
        ({"cut": 4}, "the model has 4 blocks"),
        ({"cut": "3:2"}, "names no blocks"),
        ({"data": "missing.txt"}, "no data file"),
        ({"steps": -1, "length": 0}, "--steps: input should be greater than or equal to 0"),
        ({"steps": "many"}, "--steps"),
        ({"device": "abacus"}, "cannot be used"),
        ({"waive": "forwards=why"}, "Did you mean 'forward'"),
        ({"waive": "forward"}, "needs a reason"),
        ({"attack": "standart"}, "Did you mean 'standard'"),
        ({"capture": "c"}, "leave out"),
        ({"modle": "x"}, "--model"),
    ],
)
def test_bad_input_gets_one_message_and_code_2(run_cli, run_options, tmp_path, change, message):
    exit_code, output = run_cli("audit", *format_flags(run_options | change), "--out", "out")
    assert (exit_code, message in output, "Traceback" in output) == (2, True, False), output
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("error", "expected"), [(ZeroDivisionError, 4), (SystemExit, 4), (EOFError, 130), (KeyboardInterrupt, 130)]
)
def test_crash_exit_code_is_not_a_verdict(run_cli, run_options, monkeypatch, error, expected):
    def raise_error(**options):
        raise error

    monkeypatch.setattr(api, "audit", raise_error)
    exit_code, output = run_cli("audit", *format_flags(run_options))
    assert (exit_code, "Interrupted" in output) == (expected, expected == 130)


def test_running_out_of_memory_names_a_remedy(run_cli, run_options, monkeypatch):
    monkeypatch.setattr(api, "audit", lambda **options: torch.empty(2**60))
    exit_code, output = run_cli("audit", *format_flags(run_options))
    assert (exit_code, "Out of memory" in output, "Traceback" in output) == (2, True, False)


def test_closed_pipe_exits_141_without_output(run_cli, run_options, monkeypatch):
    def raise_broken_pipe(**options):
        raise BrokenPipeError(errno.EPIPE, "Broken pipe")

    monkeypatch.setattr(api, "audit", raise_broken_pipe)
    # Typer swaps both streams on a closed pipe. This puts them back.
    for stream in ("stdout", "stderr"):
        monkeypatch.setattr(sys, stream, getattr(sys, stream))
    assert run_cli("audit", *format_flags(run_options)) == (141, "")


def test_show_text_escapes_html_and_control_characters(run_cli, run_options, tmp_path):
    (tmp_path / "tricky.txt").write_text("<script>x</script>\x1b[2J[red]a\n")
    _, output = run_cli("audit", *format_flags(run_options | {"data": "tricky.txt"}), "--show-text", "--out", "out")
    assert "<script>x</script>\\x1b[2J[red]a" in output
    assert "\x1b" not in output
    assert "&lt;script&gt;x" in (tmp_path / "out/report.html").read_text()


def test_help_does_not_import_torch():
    script = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); import splitaudit.__main__"
    result = subprocess.run(
        [sys.executable, "-c", script, "audit", "--help"], capture_output=True, text=True, check=True
    )
    assert "--defense" in result.stdout
    assert result.stdout.endswith("False\n")


@given(st.text("0123456789: -.", max_size=6))
def test_cut_parse_round_trips_or_raises(text):
    try:
        cut = Cut.parse(text)
    except splitaudit.InputError:
        assert not text.isdigit()
    else:
        assert Cut.parse(str(cut)) == cut
        assert cut.stop is None or cut.stop > cut.start >= 0


def test_help_lists_every_attack_defense_and_preset_with_its_settings(run_cli):
    _, output = run_cli("audit", "--help")
    for kind in ("attack", "defense"):
        for name in list_plugins(kind):
            plugin, _ = load_plugin(kind, name)
            settings = [field.name for field in dataclasses.fields(plugin)] if dataclasses.is_dataclass(plugin) else []
            assert f"\n  {name} " in output
            assert [*list_plugins(kind)[name].settings] == settings
    assert "weight=0.75" in output and "safe-decoys  " in output


def test_input_errors_are_reported_together(run_cli, run_options):
    _, names = run_cli(
        "audit",
        *format_flags(run_options | {"steps": -1, "attack": "sipt", "defense": "noise:sigm=1", "secret": "a=("}),
    )
    assert all(hint in names for hint in ("--steps", "'sipit'", "'sigma'", "no regular expression"))
    _, inputs = run_cli(
        "audit", *format_flags(run_options | {"data": "gone.txt", "cut": 9, "defense": "quantize:bits=1"})
    )
    assert all(hint in inputs for hint in ("no data file", "4 blocks", "bits"))


AUDIT = "audit --model m --cut 1 --data d --length 64"
TRAIN = "train --model m --cut 1 --data d --length 64 --out o"


@pytest.mark.parametrize(
    ("command", "error", "expected_flags"),
    [
        (AUDIT, MemoryError, "--tune --dtype --length"),
        (f"{AUDIT} --mode inference", MemoryError, "--dtype --length --answer-tokens"),
        (f"{AUDIT} --mode inference --answer-tokens 0", torch.OutOfMemoryError, "--length --device"),
        (f"{AUDIT} --preset safe-decoys", MemoryError, "--dtype --length"),
        (f"{TRAIN} --tune lora --dtype bfloat16 --batch 4", MemoryError, "--batch --length"),
        ("audit --capture c --probes all", MemoryError, "--probes"),
        ("recover c --out o --attack bisr", torch.OutOfMemoryError, "--attack --device"),
        ("generate --model m --cut 1 --prompt p", MemoryError, "--dtype --prompt --answer-tokens"),
        ("serve --model m --cut 1 --keys k --port 0", MemoryError, "--dtype"),
        ("sweep study.toml", MemoryError, ""),
        ("demo", MemoryError, ""),
    ],
)
def test_out_of_memory_remedy_fits_the_options(run_cli, monkeypatch, command, error, expected_flags):
    def raise_error(**options):
        raise error

    monkeypatch.setattr(api, command.split()[0], raise_error)
    monkeypatch.setattr(logging.getLogger("splitaudit"), "handlers", [])
    exit_code, output = run_cli(*command.split())
    assert (exit_code, re.findall(r"--[a-z-]+", output)) == (2, expected_flags.split())


FORGED_NAME = "a\x1b[2J\u202e\nError: forged"


@pytest.mark.parametrize("option", ["data", "model", "column", "defense", "attack", "device", FORGED_NAME])
def test_control_characters_in_an_error_are_escaped(run_cli, run_options, tmp_path, option):
    (tmp_path / "table.csv").write_text("text,other\nsome words,1\n")
    exit_code, output = run_cli("audit", *format_flags(run_options | {"data": "table.csv", option: f"./{FORGED_NAME}"}))
    assert exit_code == 2
    assert output.removesuffix("\n").isprintable(), output


@pytest.mark.parametrize("error", [KeyError, OSError])
@pytest.mark.parametrize("show_text", [False, True])
def test_exception_message_needs_show_text(run_cli, run_options, monkeypatch, error, show_text):
    def raise_error(**options):
        raise error("card 4111\x1b[2J") from ValueError("card 4111")

    monkeypatch.setattr(api, "audit", raise_error)
    _, output = run_cli("audit", *format_flags(run_options), *["--show-text"] * show_text)
    assert (error.__name__ in output, "card 4111" in output, "\x1b" in output) == (True, show_text, False)


@pytest.mark.filterwarnings("default")
def test_warnings_and_library_logs_are_escaped(run_cli, monkeypatch, caplog):
    def warn(**options):
        warnings.warn(FORGED_NAME, stacklevel=1)
        logging.getLogger("library").warning("%s", FORGED_NAME)

    monkeypatch.setattr(api, "keys", warn)
    _, output = run_cli("keys", "directory")
    expected = r"a\x1b[2J\u202e\nError: forged"
    assert f"Warning: {expected}\n" in output
    assert caplog.messages == [expected]
