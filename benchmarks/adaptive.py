"""Compare `standard` with the baselines, on the reference cell and its variants. See docs/results.md."""

import argparse
import hashlib
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import corpora
import torch
import victims
from markdown_table import print_header, print_row
from transformers import AutoModelForCausalLM, AutoTokenizer

from splitaudit.attacks.base import find_attack, run_attack
from splitaudit.attacks.recovery import load_attacker

MIN_CONFIDENCE = 0.99


@dataclass(frozen=True)
class Cell:
    """A variant of the reference cell. `model`, `cut`, `step_count` and `length` override the command's options."""

    defenses: tuple[str, ...] = ()
    message: str = "activation"
    model: str | None = None
    cut: int | None = None
    stop: int | None = None
    step_count: int | None = None
    length: int | None = None
    trains_with_defenses: bool = False
    records_with_dropout: bool = False


CELLS = {
    "reference": Cell(),
    "dropout": Cell(records_with_dropout=True),
    "4-bit": Cell(("quantize:bits=4",)),
    "noise": Cell(("noise:sigma=1.0",)),
    "cut-11": Cell(cut=11),
    "permuted": Cell(("permute",)),
    "activation-grad": Cell(message="activation_grad"),
    "response-grad": Cell(message="response_grad", stop=10),
    "512-tokens": Cell(length=512),
    "mixup": Cell(("mixup",), trains_with_defenses=True),
    "1000-steps": Cell(step_count=1000),
    "smollm2": Cell(model=corpora.CHAT_MODEL, cut=15),
}


def load_victim(cell, training_ids, options):
    """Load the fine-tuned model from `options.victims`. Train and save it first if it is not there."""
    defenses = cell.defenses if cell.trains_with_defenses else ()
    step_count = cell.step_count or len(training_ids)
    model_name = cell.model or options.model
    digest = hashlib.sha256(str(training_ids.tolist()).encode()).hexdigest()[:12]
    key = (Path(model_name).name, options.seed, options.cut, digest, step_count, *defenses)
    directory = options.victims / "-".join(map(str, key))
    if not directory.exists():
        model = victims.fine_tune_model(model_name, training_ids, options.seed, step_count, options.cut, defenses)
        model.save_pretrained(directory)
    return AutoModelForCausalLM.from_pretrained(directory)


def evaluate_attack(attack, view, documents, cell, knowledge):
    """Attack the first `len(documents)` sequences of `view`.

    Returns:
        Each token's correctness and confidence, both `[document_count, length]`, and the seconds per document.
    """
    channel = "forward" if cell.message == "activation" else "gradient"
    start_time = time.perf_counter()
    guesses = run_attack(find_attack(attack), islice(view, len(documents)), channel, knowledge)
    guesses = [guess.sort_rows() for guess in guesses]
    seconds = time.perf_counter() - start_time
    is_correct = torch.stack([guess.tokens for guess in guesses]) == documents
    return is_correct, torch.stack([guess.confidence for guess in guesses]), seconds / len(documents)


def select_attacks(specs, cell, knowledge, public_ids):
    """Yield the attack, document count and knowledge for each `NAME=DOCUMENTS` in `specs` that suits `cell`."""
    for spec in specs:
        attack, _, document_count = spec.rpartition("=")
        if attack == "standard":
            yield attack, int(document_count), knowledge
        # sipit and bisr need activations, and would take hours on a long document.
        elif attack == "ridge-beam" or (not cell.length and cell.message == "activation"):
            baseline_knowledge = replace(knowledge, cache={}, public_text=public_ids)
            yield attack, 1 if cell.length else int(document_count), baseline_knowledge


def format_percent(mask):
    return f"{100 * mask.double().mean():.2f}"


def measure_cell(name, text_kind, texts, options):
    """Record the cell's traffic, and print one row for each attack.

    Yields:
        Each attack's name, and its `[document_count, length]` mask of correct tokens.
    """
    cell = CELLS[name]
    model_name = cell.model or options.model
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    public_ids, training_ids, documents = corpora.sample_documents(texts, tokenizer, options.seed, options)
    if cell.length:
        documents = corpora.sample_long_documents(texts, tokenizer, options.seed, cell.length, documents.numel())
    victim = load_victim(cell, training_ids, options).train(cell.records_with_dropout)
    cut = cell.cut or options.cut
    server_blocks = f"{cut}:{cell.stop}" if cell.stop else str(cut)
    public_knowledge = load_attacker(model_name, tokenizer, server_blocks, "cpu", cell.defenses)
    with TemporaryDirectory() as directory:
        path = Path(directory, "capture")
        view = victims.record_traffic(victim, cut, documents, path, [cell.message], cell.defenses, cell.stop)
        forward_seconds = victims.time_client_forward(victim, cut, documents)
        # Warm the disk cache. Statistics that depend on a defense are never stored, so they are still timed.
        evaluate_attack("standard", view, documents[:1], cell, replace(public_knowledge, cache={}))
        for attack, document_count, knowledge in select_attacks(options.attacks, cell, public_knowledge, public_ids):
            is_correct, confidence, seconds = evaluate_attack(attack, view, documents[:document_count], cell, knowledge)
            accuracies = map(format_percent, (is_correct, is_correct[:, 1:], is_correct.all(1)))
            is_confident = confidence >= MIN_CONFIDENCE
            calibration = ["", ""]
            if is_confident.any():
                calibration = [format_percent(is_confident), format_percent(is_correct[is_confident])]
            passes = f"{seconds / forward_seconds:.1f}"
            print_row(text_kind, name, attack, len(is_correct), *accuracies, passes, *calibration)
            yield attack, is_correct


def print_worst_texts(results):
    """Print each cell's lowest accuracies. `results` maps a cell and a text to the mask of correct tokens."""
    print_header("cell", "worst held-out text: tokens %", "whole documents %")
    for name, token_masks in results.items():
        document_masks = {text_kind: mask.all(1) for text_kind, mask in token_masks.items()}
        print_row(name, format_worst_text(token_masks), format_worst_text(document_masks))


def format_worst_text(masks):
    text_kind = min(masks, key=lambda kind: masks[kind].double().mean())
    return f"{format_percent(masks[text_kind])} ({text_kind})"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="the raw test split of WikiText-2")
    parser.add_argument("--kinds", nargs="+", default=["wikitext"], choices=corpora.TEXT_KINDS)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--cut", type=int, default=6)
    parser.add_argument(
        "--cells", nargs="+", default=[name for name in CELLS if not CELLS[name].model], choices=[*CELLS]
    )
    parser.add_argument("--victims", type=Path, default=Path("runs/victims"), help="caches the fine-tuned models")
    parser.add_argument("--seed", type=int, default=0)
    default_attacks = ["standard=256", "ridge-beam=32", "sipit:budget=32=4", "bisr=2"]
    parser.add_argument("--attacks", nargs="+", default=default_attacks, help="NAME=DOCUMENTS")
    corpora.add_sample_options(parser)
    options = parser.parse_args(arguments)
    if "wikitext" in options.kinds and not options.data:
        parser.error("--kinds wikitext requires --data")
    headings = ("text", "cell", "attack", "documents", "tokens %", "after the first %", "whole documents %", "passes")
    print_header(*headings, "confident %", "correct if confident %")
    held_out_results = defaultdict(dict)
    for text_kind in options.kinds:
        texts = corpora.load_texts(text_kind, options.seed, options.data)
        for name in options.cells:
            for attack, is_correct in measure_cell(name, text_kind, texts, options):
                if attack == "standard" and text_kind in corpora.HELD_OUT_TEXTS:
                    held_out_results[name][text_kind] = is_correct
    if held_out_results:
        print_worst_texts(held_out_results)


if __name__ == "__main__":
    main()
