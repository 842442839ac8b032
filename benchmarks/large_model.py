"""Time default audits of a Llama shape with random bfloat16 weights, by default that of 8B. See docs/limits.md."""

import argparse
import gc
import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event
from unittest.mock import patch

import corpora
import psutil
import torch
from markdown_table import print_header, print_row
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import splitaudit
from splitaudit.models.devices import choose_device

HEAD_WIDTH = 128
SAMPLING_SECONDS = 0.02


def save_random_model(directory, options):
    """Return the number of weights."""
    head_count = max(4, options.width // HEAD_WIDTH)
    config = LlamaConfig(
        vocab_size=options.vocabulary_size,
        hidden_size=options.width,
        intermediate_size=options.width * 7 // 2,
        num_hidden_layers=options.blocks,
        num_attention_heads=head_count,
        num_key_value_heads=head_count // 4,
        max_position_embeddings=8192,
    )
    torch.manual_seed(0)
    with choose_device():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # In a trained model a row depends mostly on its own token. With the initial scale it would depend on the context.
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    model.save_pretrained(directory, max_shard_size="5GB")
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer)
    if len(tokenizer) > options.vocabulary_size:
        tokenizer = tokenizer.train_new_from_iterator(corpora.sample_python_source(4), options.vocabulary_size)
    tokenizer.save_pretrained(directory)
    return model.num_parameters()


def sample_peak_memory(stop_event):
    """Return this process's largest resident bytes until `stop_event`, without mapped files, which can be evicted."""
    peak_bytes = 0
    while not stop_event.wait(SAMPLING_SECONDS):
        memory = psutil.Process().memory_info()
        peak_bytes = max(peak_bytes, memory.rss - memory.shared)
    return peak_bytes


def measure_audit(weight_count, **audit_options):
    """Return the cells of one row of the table."""
    gc.collect()
    if has_gpu := torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    start_time, stop_event = time.perf_counter(), Event()
    with ThreadPoolExecutor() as executor:
        host_peak = executor.submit(sample_peak_memory, stop_event)
        try:
            report = splitaudit.audit(**audit_options)
        finally:
            stop_event.set()
    seconds = time.perf_counter() - start_time
    tokens = report.channels["forward"].readings[0].recovered["tokens"]
    peak_bytes = torch.cuda.max_memory_allocated() if has_gpu else host_peak.result()
    memory = f"{peak_bytes / 2**30:.1f}", f"{peak_bytes / weight_count:.1f}"
    failure_count = sum(finding.code == "attack-failed" for finding in report.findings)
    return report.verdict, f"{tokens.hits:,} of {tokens.total:,}", failure_count, f"{seconds:.0f}", *memory


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--vocabulary-size", type=int, default=128_256)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--blocks", type=int, default=32)
    parser.add_argument("--cut", default="4:28")
    parser.add_argument("--modes", nargs="+", default=["inference", "training"], choices=["inference", "training"])
    parser.add_argument("--documents", type=int, help="by default, the audit's own sample")
    parser.add_argument("--length", type=int, help="by default, whole documents")
    parser.add_argument("--only", help="the channels that audits measure; by default, all")
    options = parser.parse_args(arguments)
    with TemporaryDirectory() as directory:
        model, data = Path(directory, "model"), Path(directory, "code.jsonl")
        weight_count = save_random_model(model, options)
        corpora.write_json_lines(corpora.sample_python_source(3), data)
        audit_options = {"model": model, "data": data, "cut": options.cut, "only": options.only}
        audit_options |= {"documents": options.documents, "steps": options.documents, "length": options.length}
        print(f"{weight_count:,} weights")
        print_header("mode", "run", "verdict", "tokens", "failed attacks", "s", "peak GiB", "bytes a weight")
        # A first run precomputes what no earlier one has cached.
        with patch.dict(os.environ, SPLITAUDIT_CACHE=str(Path(directory, "cache"))):
            for mode, run in product(options.modes, ("first", "second")):
                out = Path(directory, mode, run)
                print_row(mode, run, *measure_audit(weight_count, **audit_options, mode=mode, out=out))


if __name__ == "__main__":
    main()
