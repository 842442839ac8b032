"""Compare `standard` with `ridge-beam`, on models that plain transformers code fine-tunes. See docs/results.md."""

import argparse
import statistics
import time
from collections import defaultdict
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import corpora
import torch
import victims
from markdown_table import print_header, print_row
from transformers import AutoTokenizer

from splitaudit.attacks.base import find_attack, run_attack
from splitaudit.attacks.recovery import load_attacker
from splitaudit.common.wire import Cut
from splitaudit.models.candidate_forward import CandidateForward
from splitaudit.models.lazy_model import LazyModel


def warm_disk_cache(knowledge, view):
    """Fill the disk cache, and return a copy of `knowledge` with an empty memory cache."""
    list(run_attack(find_attack("standard"), islice(view, 2), "joint", knowledge))
    return replace(knowledge, cache={})


def iter_trials(options, victim, view, public_ids, directory, seed):
    """Yield each table row's label, attack, channel, knowledge and document count."""
    document_count = options.evaluation_documents
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    knowledge = load_attacker(options.model, tokenizer, str(options.cut), "cpu")
    yield "standard", "standard", "forward", warm_disk_cache(knowledge, view), document_count

    victim.save_pretrained(directory / "victim")
    exact_knowledge = load_attacker(str(directory / "victim"), tokenizer, str(options.cut), "cpu")
    activations = [sequence.select_messages(["activation"]) for sequence in islice(view, 2)]
    exact_knowledge = warm_disk_cache(exact_knowledge, activations)
    yield "standard, exact weights", "standard", "forward", exact_knowledge, document_count
    if not options.compare:
        return

    yield "standard, with the gradient", "standard", "joint", warm_disk_cache(knowledge, view), document_count
    yield "standard, gradient alone", "standard", "gradient", warm_disk_cache(knowledge, view), document_count
    beam_knowledge = replace(knowledge, public_text=public_ids)
    yield "ridge-beam", "ridge-beam", "forward", beam_knowledge, options.beam_documents
    yield "ridge-beam, with the gradient", "ridge-beam", "joint", beam_knowledge, options.beam_documents
    yield "ridge-beam, gradient alone", "ridge-beam", "gradient", beam_knowledge, document_count
    if seed == options.seeds[0]:
        weights = LazyModel.load(options.model, torch.device("cpu"), torch.float32, Cut.parse(options.cut))
        float32_knowledge = replace(beam_knowledge, weights=weights, cache={})
        float32_knowledge.scorer = CandidateForward(weights.partial_model, options.cut, uses_trees=False)
        yield "ridge-beam in float32, no shared prefix", "ridge-beam", "forward", float32_knowledge, 2


def measure_victim(options, text_kind, seed):
    """Fine-tune one model and attack it.

    Yields:
        Each trial's label, its `[document_count, length]` mask of correct tokens, and its time in forward passes.
    """
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    texts = corpora.load_texts(text_kind, seed, options.data)
    public_ids, training_ids, evaluation_ids = corpora.sample_documents(texts, tokenizer, seed, options)
    victim = victims.fine_tune_model(options.model, training_ids, seed, len(training_ids), options.cut)
    messages = ["activation", "activation_grad"] if options.compare else ["activation"]
    with TemporaryDirectory() as directory:
        view = victims.record_traffic(victim, options.cut, evaluation_ids, Path(directory, "capture"), messages)
        forward_seconds = victims.time_client_forward(victim, options.cut, evaluation_ids)
        print(f"# {text_kind}, seed {seed}: one pass takes {forward_seconds * len(evaluation_ids):.1f} s", flush=True)
        trials = iter_trials(options, victim, view, public_ids, Path(directory), seed)
        for label, attack, channel, knowledge, document_count in trials:
            start_time = time.perf_counter()
            guesses = list(run_attack(find_attack(attack), islice(view, document_count), channel, knowledge))
            pass_count = (time.perf_counter() - start_time) / (forward_seconds * len(guesses))
            is_correct = torch.stack([guess.tokens for guess in guesses]) == evaluation_ids[:document_count]
            yield label, is_correct, pass_count


def format_cells(runs):
    """Pool `(is_correct, pass_count)` pairs into the table's last four cells."""
    masks, pass_counts = zip(*runs, strict=True)
    is_correct = torch.cat(masks).double()
    token_percent = 100 * is_correct.mean()
    document_percent = 100 * is_correct.amin(1).mean()
    mean_passes = statistics.mean(pass_counts)
    return str(len(is_correct)), f"{token_percent:.2f}", f"{document_percent:.2f}", f"{mean_passes:.1f}"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="the raw test split of WikiText-2")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--cut", type=int, default=6)
    parser.add_argument("--kinds", nargs="+", default=["wikitext"], choices=corpora.TEXT_KINDS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="one fine-tuned model each")
    parser.add_argument("--compare", action="store_true", help="add gradients and ridge-beam")
    parser.add_argument("--beam-documents", type=int, default=96, help="for each seed, as ridge-beam is slow")
    corpora.add_sample_options(parser)
    options = parser.parse_args(arguments)
    if "wikitext" in options.kinds and not options.data:
        parser.error("--kinds wikitext requires --data")
    results = defaultdict(list)
    for text_kind in options.kinds:
        for seed in options.seeds:
            for label, is_correct, pass_count in measure_victim(options, text_kind, seed):
                results[text_kind, label].append((is_correct, pass_count))
                print(f"# {label}: {' | '.join(format_cells([(is_correct, pass_count)]))}", flush=True)
    print_header("text", "attack", "documents", "tokens %", "whole documents %", "passes")
    for (text_kind, label), runs in results.items():
        print_row(text_kind, label, *format_cells(runs))


if __name__ == "__main__":
    main()
