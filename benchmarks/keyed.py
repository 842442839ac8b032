"""Attack wires that a secret key hides, in bfloat16 and with no defense declared. See docs/results.md."""

import argparse
import time
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import corpora
import torch
import victims
from adaptive import MIN_CONFIDENCE, Cell, format_percent, load_victim
from markdown_table import print_header, print_row
from transformers import AutoModelForCausalLM, AutoTokenizer

from splitaudit.attacks.base import find_attack, run_attack
from splitaudit.attacks.recovery import load_attacker
from splitaudit.attacks.standard.keyed import decoding
from splitaudit.attacks.standard.keyed.gram import RowProducts
from splitaudit.attacks.standard.keyed.predictor import Predictor
from splitaudit.attacks.standard.keyed.sorted_rows import SortedRows
from splitaudit.capture.view import SequenceTensors
from splitaudit.defenses.base import DefenseContext
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.models.parts import ClientPrefix

WARM_UP_LENGTH = 3


@dataclass(frozen=True)
class Wire:
    """`row_count` is the number of rows to attack, which is lower where the attack is slower."""

    defenses: tuple[str, ...]
    row_count: int
    uses_plain_matching: bool = False


SHUFFLED_ROWS = ("permute-features:scope=row", "permute", "noise:std=0.01")
WIRES = {
    "columns-run": Wire(("permute-features:scope=run",), 4096),
    "columns-sequence": Wire(("permute-features:scope=sequence",), 4096),
    "signs": Wire(("flip-signs",), 2048),
    "mixed": Wire(("mix-rows",), 1024),
    "mixed-added": Wire(("mix-rows:added=8",), 1024),
    "entries": Wire(SHUFFLED_ROWS[:1], 256),
    "entries-plain": Wire(SHUFFLED_ROWS[:1], 256, uses_plain_matching=True),
    "entries-shuffled": Wire(SHUFFLED_ROWS, 256),
    "entries-shuffled-plain": Wire(SHUFFLED_ROWS, 256, uses_plain_matching=True),
    "rotated": Wire(("rotate",), 384),
    **{f"shard-{gap}": Wire((f"shard:gap={gap}",), 96) for gap in range(1, 5)},
    "noise": Wire(("flip-signs", "noise:std=100000"), 2048),
}


class PlainPredictor(Predictor):
    """The public model's own prediction, with no preamble and no token frequencies."""

    def reset(self, prefix_count):
        self._prior.preamble_ids = []
        super().reset(prefix_count)

    def count_tokens(self, token_ids):
        pass


def use_plain_matching():
    """Return a context in which the same search tries the vocabulary in the prior's order alone."""
    stack = ExitStack()
    stack.enter_context(patch.object(decoding, "Predictor", PlainPredictor))
    stack.enter_context(patch.object(SortedRows, "rank_tokens", lambda *_: 0))
    return stack


@torch.no_grad()
def record_wire(victim, cut, documents, defenses):
    """Return what the server observes of `[document_count, length]` token ids."""
    rows = ClientPrefix(victim, cut)(input_ids=documents)
    context = DefenseContext.from_mask(torch.ones_like(documents), SecureGenerator(b"benchmark"))
    frames = DefensePipeline(defenses).compute_server_view("activation", rows, context).bfloat16()
    return [SequenceTensors({"activation": frame}, torch.arange(len(frame))) for frame in frames]


def attack_sequences(sequences, knowledge):
    """Return the guesses in the order of the text, and the seconds that they took."""
    start_time = time.perf_counter()
    guesses = [guess.sort_rows() for guess in run_attack(find_attack("standard"), sequences, "forward", knowledge)]
    return guesses, time.perf_counter() - start_time


def measure_wire(wire, victim, documents, knowledge, forward_seconds, options):
    """Return the cells of one row of the table."""
    length = documents.shape[1]
    documents = documents[: max(1, int(options.scale * wire.row_count) // length)]
    sequences = record_wire(victim, options.cut, documents, wire.defenses)
    with use_plain_matching() if wire.uses_plain_matching else nullcontext():
        guesses, seconds = attack_sequences(sequences, replace(knowledge, cache={}))
    is_correct = torch.stack([guess.tokens[:length] for guess in guesses]) == documents
    is_confident = torch.stack([guess.confidence[:length] for guess in guesses]) >= MIN_CONFIDENCE
    return (
        len(documents),
        *map(format_percent, (is_correct, is_correct.all(1))),
        f"{seconds / len(documents) / forward_seconds:.1f}",
        format_percent(is_confident),
        format_percent(is_correct[is_confident]) if is_confident.any() else "",
    )


def warm_disk_cache(names, victim, public_ids, knowledge, options):
    """Compute the statistics of the public model that these wires need, on a few short public sequences."""
    for defenses in dict.fromkeys(WIRES[name].defenses for name in names):
        attack_sequences(record_wire(victim, options.cut, public_ids[:2, :WARM_UP_LENGTH], defenses), knowledge)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="the raw test split of WikiText-2")
    parser.add_argument("--kind", default="wikitext", choices=corpora.TEXT_KINDS)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--cut", type=int, default=6)
    parser.add_argument("--wires", nargs="+", default=[*WIRES], choices=[*WIRES])
    parser.add_argument("--fine-tuned", action="store_true", help="otherwise the attacker's weights are exact")
    parser.add_argument("--long", type=int, help="attack documents of this many tokens instead")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of documents")
    parser.add_argument("--victims", type=Path, default=Path("runs/victims"), help="caches the fine-tuned models")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--skip-warm-up", action="store_true", help="the attacker's disk cache is already filled")
    parser.add_argument("--opening-attempts", type=int, help="limits the attempts at a rotated opening, to save time")
    corpora.add_sample_options(parser)
    options = parser.parse_args(arguments)
    if options.kind == "wikitext" and not options.data:
        parser.error("--kind wikitext requires --data")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    texts = corpora.load_texts(options.kind, options.seed, options.data)
    public_ids, training_ids, documents = corpora.sample_documents(texts, tokenizer, options.seed, options)
    if options.long:
        documents = corpora.sample_long_documents(texts, tokenizer, options.seed, options.long, documents.numel())
    victim = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    knowledge = load_attacker(options.model, tokenizer, str(options.cut), "cpu")
    knowledge.weights.load_full_model()
    if not options.skip_warm_up:
        warm_disk_cache(options.wires, victim, public_ids, knowledge, options)
    if options.fine_tuned:
        victim = load_victim(Cell(), training_ids, options)
    forward_seconds = victims.time_client_forward(victim.eval(), options.cut, documents)
    headings = ("documents", "tokens %", "whole documents %", "passes", "confident %", "correct if confident %")
    print_header("wire", *headings)
    opening_candidates = RowProducts.limits.opening_candidates[: options.opening_attempts]
    with patch.object(RowProducts, "limits", replace(RowProducts.limits, opening_candidates=opening_candidates)):
        for name in options.wires:
            print_row(name, *measure_wire(WIRES[name], victim, documents, knowledge, forward_seconds, options))


if __name__ == "__main__":
    main()
