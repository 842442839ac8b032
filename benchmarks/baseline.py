"""Time whole commands beside another checkout, on the same options. See docs/results.md."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import corpora
import torch
from chats import time_audit, write_chats
from markdown_table import print_header, print_row
from processes import run_module
from transformers import AutoModel, AutoTokenizer

import splitaudit

NOISE_DEVIATION = 1000
CAPTURE_LENGTH = 16


@torch.no_grad()
def write_noisy_capture(path, options, document_count):
    tokenizer, model = AutoTokenizer.from_pretrained(options.model), AutoModel.from_pretrained(options.model)
    sequences = tokenizer(corpora.read_wikitext(options.data), verbose=False).input_ids
    token_ids = torch.tensor([token for ids in sequences for token in ids][: document_count * CAPTURE_LENGTH])
    torch.manual_seed(0)
    defenses = [f"noise:std={NOISE_DEVIATION}"]
    with splitaudit.record(path, model=options.model, cut=options.cut, mode="inference", defenses=defenses) as capture:
        for batch in token_ids.view(-1, CAPTURE_LENGTH).split(64):
            rows = model(batch, output_hidden_states=True).hidden_states[options.cut]
            capture.add(activation=rows + NOISE_DEVIATION * torch.randn_like(rows), input_ids=batch)
    return path


def build_flags(case, options, directory, is_warm_up):
    """A warm-up has the same system and few documents. It fills each checkout's cache."""
    documents, steps = (4, 2) if is_warm_up else (options.documents, options.steps)
    if case == "chats":
        write_chats(options.data, directory / "chats.jsonl", 300, 8 if is_warm_up else 55, seed=0)
        flags = ["--model", options.chat_model, "--data", directory / "chats.jsonl", "--cut", options.chat_cut]
        return [*flags, "--mode", "inference", "--length", 400, "--documents", min(documents, 16)]
    if case == "noisy-capture":
        count = 16 if is_warm_up else options.capture_documents
        waivers = "response,history,active=not recorded"
        return ["--capture", write_noisy_capture(directory / f"{count}.capture", options, count), "--waive", waivers]
    flags = [
        "--model",
        options.model,
        "--data",
        options.data,
        "--length",
        32,
        "--documents",
        documents,
        "--steps",
        steps,
    ]
    if case == "leaky-decoys":
        return [*flags, "--cut", options.decoy_cut, "--preset", case, "--short", "pack"]
    return [*flags, "--cut", options.cut]


def describe_result(report):
    rates = (reading["recovered"]["tokens"]["rate"] for reading in report["channels"]["forward"]["readings"])
    return f"{report['verdict']}, {100 * max(rates):.2f}%"


def main(arguments=None):
    cases = ["training", "chats", "noisy-capture", "leaky-decoys", "demo"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="WikiText-2, one paragraph on each line.")
    parser.add_argument("--baseline", type=Path, required=True, help="The src directory of another checkout.")
    parser.add_argument("--cases", nargs="+", default=cases, choices=cases)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--cut", type=int, default=6)
    parser.add_argument("--decoy-cut", default="9:11")
    parser.add_argument("--chat-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chat-cut", default="4:26")
    parser.add_argument("--documents", type=int, default=256)
    parser.add_argument("--steps", type=int, default=128)
    parser.add_argument("--capture-documents", type=int, default=4000)
    parser.add_argument("--only", help="The channels to measure. By default, all.")
    parser.add_argument("--warm", action="store_true", help="Both caches are already filled.")
    options = parser.parse_args(arguments)
    sources, phases = (options.baseline, None), [False] if options.warm else [True, False]
    print_header("case", "baseline, s", "this checkout, s", "speedup", "baseline's result", "this checkout's")
    for case in options.cases:
        with TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            for is_warm_up in phases:
                if case == "demo":
                    seconds = [run_module("splitaudit", case, source_directory=source).seconds for source in sources]
                    results = ["", ""]
                    continue
                flags = build_flags(case, options, directory, is_warm_up) + ["--only", options.only] * bool(
                    options.only
                )
                runs = [time_audit(flags, directory / f"{is_warm_up}-{not source}", source) for source in sources]
                seconds, results = [duration for duration, _ in runs], [describe_result(report) for _, report in runs]
        print_row(case, *(f"{duration:.0f}" for duration in seconds), f"{seconds[0] / seconds[1]:.2f}", *results)


if __name__ == "__main__":
    main()
