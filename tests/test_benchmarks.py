"""Every benchmark runs at a tiny size. Its output is checked, but not its timings."""

import importlib
import os
import re
import shlex
import signal
from pathlib import Path
from unittest.mock import patch

import pytest

from splitaudit.corpus.synthetic import generate_synthetic_records

BENCHMARK_DIRECTORY = Path(__file__).parents[1] / "benchmarks"
SOURCE_DIRECTORY = shlex.quote(str(BENCHMARK_DIRECTORY.with_name("src")))
# The scripts import these modules, which have no `main`.
LIBRARY_MODULES = {"corpora", "gguf_writer", "markdown_table", "processes", "timing", "victims"}

MODEL = "--model {model} --cut 2"
SAMPLE = "--public-documents 8 --training-documents 8 --evaluation-documents 8"
NUMBER = r"\d+\.\d+"
ABOVE_80 = r"(8(?!0\.00)\d|9\d|100)\.\d\d"
TINY_SPEED = f"{MODEL} --length 8 --documents 2 --steps 1 --capture-documents 5 --growth 2 --repeats 1"

# Each script's arguments, and for each regular expression the number of matches in its output.
CASES = {
    "adaptive": (
        f"{MODEL} {SAMPLE} --data {{data}} --cells reference mixup activation-grad --attacks standard=4 ridge-beam=1",
        {r"reference \| standard \| 4 \| 100\.00": 1, r"\| standard \| 4 \|": 3, r"\| ridge-beam \| 1 \|": 3},
    ),
    "api_calls": ("""'[["keys", {{"folder": "keys"}}]]'""", {f"^{NUMBER}": 1}),
    "baseline": (
        f"{MODEL} --data {{data}} --baseline {SOURCE_DIRECTORY} --cases training --documents 2 --steps 1 --warm "
        "--only forward",
        {rf"\| training \| \d+ \| \d+ \| {NUMBER} \| fail, 100\.00% \| fail, 100\.00% \|": 1},
    ),
    "chats": (
        "--model {chat_model} --cut 2 --data {data} --chats 4 --words-per-turn 2 --only forward",
        {r"\| default \| fail \| [\d,]+ of [\d,]+ \| \d of 4 \|": 1},
    ),
    "decoys": (
        "--model {model} --cut 1:3 --data {data} --seeds 0 --systems leaky-decoys no-defense --nine-arms no-defense "
        "--length 8 --blocks 32 --documents 8 --steps 2",
        {r"\| zero-support: exact frames, % \| 100\.000": 1, r"\| joint: published gate, next token \|  \| -?\d": 1},
    ),
    "defense_price": (
        f"{MODEL} {SAMPLE} --data {{data}}",
        {rf"^no defense: {NUMBER} \(\+0\.0%\)": 1, "with the defense off": 2, "0 flagged": 1},
    ),
    "families": ("gpt2 xlnet", {r"\| gpt2 \| read \| 100": 1, r"\| xlnet \| refused \|": 1}),
    "oversized": (
        "--tokenizer {model} --vocabulary-size 300 --documents 4 --length 8 --width 16",
        {r"a capture of 0\.0 GiB": 1},
    ),
    "keyed": (
        f"{MODEL} {SAMPLE} --data {{data}} --wires signs mixed-added entries entries-plain shard-1 noise",
        {rf"\| (signs|mixed-added|entries|entries-plain) \| 8 \| {ABOVE_80} \|": 4, r"\| noise \| 8 \| \d\.": 1},
    ),
    "large_model": (
        "--tokenizer {model} --vocabulary-size 300 --width 64 --blocks 3 --cut 1:2 --documents 2 --only forward",
        {r"\| (first|second) \| (fail|inconclusive) \| ([\d,]+) of \3 \| 0 \|": 4},
    ),
    "probes": (f"{MODEL} --frames 5 --length 8 --repeats 1", {rf"\| {NUMBER} \| {NUMBER} \|": 2}),
    "reading": ("{data} --megabytes 0.01 --words 3 --in-process", {r"\| \.\w+ \| \d+ \| 10,000 \|": 5}),
    "recording": (f"{MODEL} --steps 2 2", {f"{NUMBER} in total, {NUMBER} for the median step": 2}),
    "recovery": (
        f"{MODEL} {SAMPLE} --kinds records --seeds 0 --beam-documents 2 --compare",
        {
            r"^\| records \|": 8,
            r"\| standard, exact weights \| 8 \| 100\.00 \|": 1,
            rf"\| ridge-beam in float32, no shared prefix \| 2 \| {ABOVE_80} \|": 1,
        },
    ),
    "runtimes": (
        "--model {chat_model} --cut 2 --data {data} --documents 4 --words-per-turn 2 --only forward "
        "--quantizations Q8_0",
        {r"\| Q8_0 \| llama\.cpp \| (\d+) of \1 \| 4 of 4 \|": 1},
    ),
    "secret_policy": (
        "--model {chat_model} --parts names errors --names 4 --locales en_US --audits 10",
        {r"\| en_US \| [01] \| 4 \|": 1, r" \| 0 \| 1 \| 0 \| 0 \|": 2, r" \| 2 \| 0 \| 0 \| 10 \|": 2},
    ),
    "sampling": (
        "--audits 1 --documents 300",
        {r"\| independent \| \d \| \d \| 0 \|": 1, r"\| 2 points, in rows \| 0 \| 0 \| 1 \|": 1},
    ),
    "speed": (
        f"{TINY_SPEED} --large-documents 4 --large-width 64 --large-vocabulary 300 --only forward --in-process",
        {r"^\| `\w+` \|": 20, r"\| 2 attacks x 2 sizes \|": 1, r"\| in a plain loop \|": 1},
    ),
    "speed_inputs": (f"{MODEL} 2x8 4x8", {r"Recorded \dx8": 2}),
    "step_time": ("--model {model} --cut 1:3 --batch 2 --length 8 --steps 1", {f"median ratio {NUMBER}": 1}),
    "tuning_memory": (
        "--width 64 --cut 2 --vocabulary-size 300 --documents 6 --length 8 --steps 2",
        {rf"\| (drift covariance|fine-tuning) \| {NUMBER} \|": 2},
    ),
    "verdicts": (
        "--audits 1 --documents 30 --large-documents 60",
        {r"\| independent[\w-]* \| 0 \| 1 \| 0 \|": 3, r"\| two-points \| 0 \|": 1},
    ),
}


@pytest.fixture
def import_benchmark(tmp_path, monkeypatch):
    """Import a benchmark by name, and afterwards restore the process state that scripts change."""
    monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)
    monkeypatch.chdir(tmp_path)
    termination_handler = signal.getsignal(signal.SIGTERM)
    with patch.dict(os.environ, OMP_NUM_THREADS="1"):
        yield importlib.import_module
    signal.signal(signal.SIGTERM, termination_handler)


def test_cases_cover_every_script():
    assert {path.stem for path in BENCHMARK_DIRECTORY.glob("*.py")} - LIBRARY_MODULES == set(CASES)


@pytest.mark.parametrize("script", CASES)
def test_script_prints_expected_results_at_tiny_size(script, import_benchmark, model, chat_model, tmp_path, capfd):
    if script == "runtimes":
        pytest.importorskip("llama_cpp")
    command_line, expected_counts = CASES[script]
    data_path = tmp_path / "records.txt"
    data_path.write_text("\n".join(generate_synthetic_records(60)), encoding="utf-8")
    paths = {"model": model, "chat_model": chat_model, "data": data_path}
    arguments = [argument.format(**paths) for argument in shlex.split(command_line)]
    import_benchmark(script).main(arguments)
    output = capfd.readouterr().out
    match_counts = {pattern: len(re.findall(pattern, output, re.MULTILINE)) for pattern in expected_counts}
    assert match_counts == expected_counts, output


def test_run_module_measures_a_subprocess_and_rejects_an_unexpected_exit_code(import_benchmark):
    run_module = import_benchmark("processes").run_module
    measurement = run_module("speed", "--help")
    assert "--parts" in measurement.output
    assert measurement.peak_gib > 0
    with pytest.raises(RuntimeError, match="exited with code 2"):
        run_module("speed", "--parts", "unknown")
