"""Measure the time and peak memory of each command and its Python call, and their scaling. See docs/results.md."""

# Only child processes import torch. A child's peak memory would otherwise include this process's.
import argparse
import json
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from markdown_table import print_header, print_row
from processes import VERDICT_EXIT_CODES, run_module

POSITIONAL_OPTIONS = {"recover": "capture", "verify": "folder", "keys": "folder", "sweep": "study"}
# An option with this value gets an unused path in each run, so that no run resumes another.
NEW_PATH = object()


def resolve_options(options, command, command_options):
    """Replace each `NEW_PATH` by a path, and give an audit the benchmark's `--only`."""
    if command == "audit" and options.only:
        command_options = {"only": options.only} | command_options
    return {
        name: str(Path(mkdtemp(dir="."), "out")) if value is NEW_PATH else value
        for name, value in command_options.items()
    }


def format_flags(command_options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in command_options.items()]


def measure_command(options, command, command_options, source_directory=None):
    """Run `splitaudit command`, and return its `Measurement`."""
    values = resolve_options(options, command, command_options)
    arguments = [values.pop(POSITIONAL_OPTIONS[command])] if command in POSITIONAL_OPTIONS else []
    arguments += format_flags(values)
    exit_codes = VERDICT_EXIT_CODES if command == "audit" else (0,)
    process_options = {"in_process": options.in_process, "source_directory": source_directory}
    return run_module("splitaudit", command, *arguments, exit_codes=exit_codes, **process_options)


def time_api_calls(options, function_name, *call_options, source_directory=None):
    """Return the seconds of one call for each of `call_options`, all in one process."""
    calls = [(function_name, resolve_options(options, function_name, values)) for values in call_options]
    run = run_module("api_calls", json.dumps(calls), in_process=options.in_process, source_directory=source_directory)
    return float(run.output.split()[-1])


def list_capture_shapes(options):
    """Return the captures' names: the base size, then with more documents, then with longer documents."""
    count = options.capture_documents
    length = options.length
    return [f"{count}x{length}", f"{count * options.growth}x{length}", f"{count}x{length * options.growth}"]


def get_system_options(options):
    return {"model": options.model, "cut": options.cut, "data": "code.jsonl", "length": options.length}


def list_command_cases(options, audit_directory):
    """Return the command, label and options of each row."""
    system = get_system_options(options) | {"out": NEW_PATH}
    prompt = {"model": options.model, "cut": options.cut, "prompt": "Once upon"}
    capture = list_capture_shapes(options)[0]
    sizes = [(options.documents * factor, options.steps * factor) for factor in (1, options.growth)]
    cases = [("keys", "", {"folder": NEW_PATH})]
    for documents, steps in sizes:
        cases.append(
            ("audit", f"{documents} documents, {steps} steps", system | {"documents": documents, "steps": steps})
        )
    cases.append(("verify", f"{options.documents} documents", {"folder": audit_directory}))
    cases.append(("recover", f"{options.capture_documents} documents", {"capture": capture, "out": NEW_PATH}))
    for documents, steps in sizes:
        cases.append(("train", f"{steps} steps", system | {"documents": documents, "steps": steps}))
    for _, token_count in sizes:
        cases.append(("generate", f"{token_count} tokens", prompt | {"answer_tokens": token_count}))
    return cases


def measure_commands(options):
    print_header("command", "input", "checkout", "command line, s", "peak GiB", "Python call, s")
    checkouts = {"this": None} | ({"baseline": options.baseline} if options.baseline else {})
    for name, source in checkouts.items():
        # This audit warms the disk cache, and is the input of `verify`.
        first_audit = get_system_options(options) | {"steps": 2, "documents": options.documents, "out": name}
        measure_command(options, "audit", first_audit, source)
        for label, flags, code in (("`--help`", ["--help"], 0), ("a misspelled option", ["--defense", "nois"], 2)):
            process_options = {"exit_codes": (code,), "in_process": options.in_process, "source_directory": source}
            fastest = min(run_module("splitaudit", "audit", *flags, **process_options) for _ in range(options.repeats))
            print_row("`audit`", label, name, f"{fastest.seconds:.2f}", f"{fastest.peak_gib:.2f}", "")
    # The checkouts alternate, so that both see the same load of the host.
    for cases in zip(*(list_command_cases(options, name) for name in checkouts), strict=True):
        for (name, source), (command, label, command_options) in zip(checkouts.items(), cases, strict=True):
            result = measure_command(options, command, command_options, source)
            call_seconds = time_api_calls(options, command, command_options, source_directory=source)
            cells = f"{result.seconds:.1f}", f"{result.peak_gib:.2f}", f"{call_seconds:.1f}"
            print_row(f"`{command}`", label, name, *cells)


def measure_growth(options):
    shapes = list_capture_shapes(options)
    # This warms the disk cache.
    measure_command(options, "recover", {"capture": shapes[0], "out": NEW_PATH})
    print_header("command", "documents x tokens", "s", "peak GiB", "time ratio", "memory ratio")
    for command in ("recover", "audit"):
        baseline = None
        for shape in shapes:
            result = measure_command(options, command, {"capture": shape, "out": NEW_PATH})
            baseline = baseline or result
            ratios = (f"{result.seconds / baseline.seconds:.1f}", f"{result.peak_gib / baseline.peak_gib:.2f}")
            print_row(f"`{command}`", shape, f"{result.seconds:.1f}", f"{result.peak_gib:.2f}", *ratios)


def measure_oversized_inputs(options):
    sizes = {"documents": options.large_documents, "length": 4 * options.length, "width": options.large_width}
    flags = format_flags(sizes | {"tokenizer": options.model, "vocabulary_size": options.large_vocabulary})
    capture_label = run_module("oversized", *flags, in_process=options.in_process).output.splitlines()[-1]
    sample = {"length": 8 * options.length, "documents": 4 * options.documents, "steps": 2 * options.steps}
    system = {"model": "large-vocabulary-model", "cut": 1, "data": "code.jsonl", "short": "pack"} | sample
    token_count = sample["length"] * sample["documents"]
    print_header("command", "input", "s", "peak GiB")
    for command, label, command_options in (
        ("recover", capture_label, {"capture": "large.capture"}),
        ("audit", "the same", {"capture": "large.capture"}),
        ("audit", f"{token_count:,} tokens and a vocabulary of {options.large_vocabulary:,}", system),
    ):
        result = measure_command(options, command, command_options | {"out": NEW_PATH})
        print_row(f"`{command}`", label, f"{result.seconds:.0f}", f"{result.peak_gib:.2f}")


def format_toml_lines(values):
    return [f"{key} = {json.dumps(value)}" for key, value in values.items()]


def measure_sweep_speedup(options):
    """Compare a sweep, whose cells share work, with the same cells as separate audits."""
    system = get_system_options(options) | {"steps": 8 * options.steps, "only": "forward"}
    attacks = ["standard", "ridge-beam:candidates=4"]
    document_counts = [options.documents, 2 * options.documents]
    grid = {"attack": attacks, "documents": document_counts}
    Path("study.toml").write_text("\n".join([*format_toml_lines(system), "[grid]", *format_toml_lines(grid)]))
    cells = [system | {"attack": attack, "documents": count} for attack in attacks for count in document_counts]
    # This warms the disk cache for both attacks.
    time_api_calls(options, "audit", *(cell | {"steps": 0} for cell in cells[::2]))
    audit_seconds = time_api_calls(options, "audit", *cells)
    sweep_options = {"study": "study.toml", "out": NEW_PATH}
    sweep_seconds = time_api_calls(options, "sweep", sweep_options)
    command_seconds = measure_command(options, "sweep", sweep_options).seconds
    print_header("grid", "audits in one process, s", "`sweep`, s", "speedup", "command line, s")
    values = (audit_seconds, sweep_seconds, audit_seconds / sweep_seconds, command_seconds)
    print_row("2 attacks x 2 sizes", *(f"{value:.1f}" for value in values))


def measure_probes(options):
    sizes = {"frames": options.capture_documents, "length": options.length, "repeats": options.repeats}
    flags = format_flags(sizes | {"model": options.model, "cut": options.cut})
    print(run_module("probes", *flags, in_process=options.in_process).output, end="", flush=True)


PARTS = {
    "commands": measure_commands,
    "growth": measure_growth,
    "oversized": measure_oversized_inputs,
    "sharing": measure_sweep_speedup,
    "probes": measure_probes,
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", default=[*PARTS], choices=[*PARTS])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name, or an absolute path")
    parser.add_argument("--baseline", type=Path, help="the absolute src directory of a checkout to compare with")
    parser.add_argument("--cut", type=int, default=3)
    parser.add_argument("--length", type=int, default=32, help="tokens per document")
    parser.add_argument("--documents", type=int, default=16, help="held-out documents of the smallest audit")
    parser.add_argument("--steps", type=int, default=8, help="training steps of the smallest audit")
    parser.add_argument("--capture-documents", type=int, default=256, help="documents of the smallest capture")
    parser.add_argument("--growth", type=int, default=10, help="the ratio of the larger inputs to the smallest")
    parser.add_argument("--large-documents", type=int, default=8192, help="documents of the oversized capture")
    parser.add_argument("--large-width", type=int, default=1024, help="hidden size of the oversized capture")
    parser.add_argument("--large-vocabulary", type=int, default=151_936, help="vocabulary of the oversized model")
    parser.add_argument("--repeats", type=int, default=3, help="runs of the start-up and probe measurements")
    parser.add_argument("--only", help="the channels that audits measure; by default, all")
    parser.add_argument("--in-process", action="store_true", help="a smoke test, whose measurements are not valid")
    options = parser.parse_args(arguments)
    shapes = list_capture_shapes(options)
    if "growth" not in options.parts:
        shapes = shapes[:1]
    with TemporaryDirectory() as directory, chdir(directory):
        flags = format_flags({"model": options.model, "cut": options.cut})
        run_module("speed_inputs", *shapes, *flags, in_process=options.in_process)
        for part in options.parts:
            PARTS[part](options)


if __name__ == "__main__":
    main()
