"""Audit the decoy system as published, with its fix, with safe decoys and with no defense. See docs/results.md."""

import argparse
import statistics
from collections import defaultdict
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import corpora
from markdown_table import print_header, print_row
from transformers import AutoTokenizer

from splitaudit.audit.plan import plan_audit
from splitaudit.audit.runner import run_audit
from splitaudit.common.wire import CHANNELS
from splitaudit.config.options import AuditOptions
from splitaudit.config.presets import PRESETS
from splitaudit.simulation.cache import AuditCache

SYSTEMS = {
    "leaky-decoys": {"preset": "leaky-decoys"},
    "leaky-decoys-with-fix": {"preset": "leaky-decoys-with-fix"},
    "safe-decoys": {"preset": "safe-decoys"},
    "no-defense": PRESETS["safe-decoys"].options | {"defense": ["latent"]},
}
WAIVERS = dict.fromkeys(CHANNELS[3:], "The study measures three channels.")


def run_cached_audit(cache, audit_options):
    """Return the report, and the path of the held-out capture."""
    output_directory = cache.create_directory()
    plan = plan_audit(AuditOptions.parse(audit_options), cache)
    return run_audit(plan, cache, output_directory), output_directory / "private" / "held-out.capture"


def compute_max_excess(rates):
    """Return the largest excess of a rate over its floor, in percentage points."""
    return max(100 * (rate.rate - rate.floor) for rate in rates)


def extract_metrics(report):
    """Yield `(label, value)` pairs."""
    yield "fails", report.verdict == "fail"
    yield "nats over the frozen model", report.price.added_loss
    yield "the server's contribution, nats", report.price.server_contribution
    for channel, result in report.channels.items():
        for separation in result.separations:
            yield f"{separation.attack}: AUC", separation.auc.value
            yield f"{separation.attack}: rows correct, %", 100 * separation.agreement
            yield f"{separation.attack}: exact frames, %", 100 * separation.exact / separation.count
        if rates := [reading.recovered["tokens"] for reading in result.readings if reading.traffic == "held-out"]:
            yield f"{channel}: best probe over its floor", compute_max_excess(rates)
    controls = [control for result in report.channels.values() for control in result.controls]
    shuffled_rates = [control.tokens for control in controls if control.kind == "negative" and control.tokens]
    yield "shuffled labels: best probe over its floor", compute_max_excess(shuffled_rates)
    yield "failed controls", sum(not control.behaved for control in controls)


def extract_published_gates(report):
    for channel, result in report.channels.items():
        for reading in result.readings:
            yield f"{channel}: published gate, {reading.target} token", reading.published_gate


def measure_systems(options, cache):
    """Return `values[label][system]`, a list with one value per seed."""
    texts = corpora.read_wikitext(options.data) if options.data else corpora.sample_python_source(0, 2000)
    data_path = cache.scratch_directory / "blocks.jsonl"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    corpora.write_blocks(texts, tokenizer, options.blocks, options.length, data_path)
    common_options = {name: getattr(options, name) for name in ("model", "cut", "length", "steps", "documents")}
    common_options |= {"data": data_path, "waive": WAIVERS}
    values = defaultdict(lambda: defaultdict(list))
    for seed, system in product(options.seeds, options.systems):
        report, capture_path = run_cached_audit(cache, SYSTEMS[system] | common_options | {"seed": seed})
        metrics = dict(extract_metrics(report))
        if system in options.nine_arms:
            probe_options = {"capture": capture_path, "only": "forward,joint", "probes": "published"}
            probe_report, _ = run_cached_audit(cache, probe_options)
            metrics.update(extract_published_gates(probe_report))
        print(f"# {system}, seed {seed}:", {label: round(value, 4) for label, value in metrics.items()}, flush=True)
        for label, value in metrics.items():
            values[label][system].append(value)
    return values


def format_mean_and_range(values):
    return f"{statistics.mean(values):.3f} ({min(values):.3f} to {max(values):.3f})" if values else ""


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="the raw test split of WikiText-2; without it, Python source")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--cut", default="9:11")
    parser.add_argument("--systems", nargs="+", default=[*SYSTEMS], choices=[*SYSTEMS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--nine-arms", nargs="*", default=[], choices=[*SYSTEMS], help="also run the study's probes")
    parser.add_argument("--length", type=int, default=32, help="tokens per block")
    parser.add_argument("--blocks", type=int, default=3100, help="blocks in the data file")
    parser.add_argument("--documents", type=int, default=1024, help="held-out blocks")
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args(arguments)
    with TemporaryDirectory() as scratch_directory:
        values = measure_systems(options, AuditCache(Path(scratch_directory)))
    print_header("metric", *options.systems)
    for label, values_by_system in values.items():
        print_row(label, *(format_mean_and_range(values_by_system[system]) for system in options.systems))


if __name__ == "__main__":
    main()
