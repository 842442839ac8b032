"""Audit whole chats through llama.cpp for several quantizations, and time it against PyTorch. See docs/results.md."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from chats import time_audit, write_chats
from gguf_writer import quantize_gguf, write_gguf
from markdown_table import print_header, print_row
from transformers import AutoModelForCausalLM, AutoTokenizer


def print_result(quantization, runtime, seconds, report):
    readings = report["channels"]["forward"]["readings"]
    tokens = [reading["recovered"]["tokens"] for reading in readings]
    # Prompts and answers are scored separately. A document counts as wrong once for each part that has an error.
    documents = [reading["recovered"]["documents"] for reading in readings]
    document_count = max(rate["total"] for rate in documents)
    exact_count = max(0, document_count - sum(rate["total"] - rate["hits"] for rate in documents))
    token_cell = f"{sum(rate['hits'] for rate in tokens):,} of {sum(rate['total'] for rate in tokens):,}"
    print_row(quantization, runtime, token_cell, f"{exact_count} of {document_count}", f"{seconds:.0f}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="WikiText-2, one paragraph on each line.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A Llama chat model.")
    parser.add_argument("--cut", default="15")
    parser.add_argument("--quantizations", nargs="+", default=["Q4_0", "Q4_K_M", "Q8_0"])
    parser.add_argument("--runtimes", nargs="+", default=["llama.cpp"], help="In turn. The first fills the cache.")
    parser.add_argument("--words-per-turn", type=int, default=55, help="The default gives chats of about 400 tokens.")
    parser.add_argument("--documents", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="Seeds the generation of the chats.")
    parser.add_argument("--only", help="The channels to measure. By default, all.")
    parser.add_argument("--files", type=Path, help="Keeps the GGUF files, and so their cached statistics.")
    options = parser.parse_args(arguments)
    print_header("file", "runtime", "tokens", "whole documents", "seconds")
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        source = (options.files or directory) / "F32.gguf"
        if not source.exists():
            model = AutoModelForCausalLM.from_pretrained(options.model)
            write_gguf(model, AutoTokenizer.from_pretrained(options.model), source)
        write_chats(options.data, directory / "chats.jsonl", options.documents, options.words_per_turn, options.seed)
        for quantization in options.quantizations:
            if not (path := source.with_stem(quantization)).exists():
                quantize_gguf(source, path, quantization)
            for index, runtime in enumerate(options.runtimes):
                flags = ["--model", path, "--data", directory / "chats.jsonl", "--cut", options.cut]
                flags += ["--mode", "inference", "--runtime", runtime, "--documents", options.documents]
                flags += ["--only", options.only] if options.only else []
                print_result(quantization, runtime, *time_audit(flags, directory / f"{quantization}-{index}"))


if __name__ == "__main__":
    main()
