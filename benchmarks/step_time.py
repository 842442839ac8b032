"""Compare the time of a training step over loopback TLS with the unsplit step. See docs/results.md."""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from timing import time_call
from transformers import AutoModelForCausalLM

import splitaudit
from splitaudit.config.objects import SystemConfig
from splitaudit.config.options import TrainOptions
from splitaudit.corpus.documents import Document
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.runtime.batch import Batch
from splitaudit.runtime.deployment import connect_client


def compare_step_times(options, train_options):
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)

    def run_unsplit_step(token_ids):
        model(token_ids, labels=token_ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    time_pairs = []
    with connect_client(SystemConfig.from_options(train_options), SecureGenerator()) as client:
        # The two steps alternate, so that the machine's load affects both equally.
        for step in range(options.steps + 1):
            token_ids = torch.randint(model.config.vocab_size, (options.batch, options.length))
            batch = Batch.from_documents([Document(tuple(ids)) for ids in token_ids.tolist()], client.device)
            time_pairs.append((time_call(run_unsplit_step, token_ids), time_call(client.train, batch, step, 0)))
    # The first step is a warm-up.
    del time_pairs[0]
    unsplit_seconds, split_seconds = map(statistics.median, zip(*time_pairs, strict=True))
    median_ratio = statistics.median(split / unsplit for unsplit, split in time_pairs)
    print(f"unsplit {unsplit_seconds:.2f} s, over TLS {split_seconds:.2f} s, median ratio {median_ratio:.3f}")


def main(arguments=None):
    # `splitaudit serve` enables huge pages, so the unsplit step must have them too.
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--cut", default="6:10")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--steps", type=int, default=7)
    options = parser.parse_args(arguments)
    split_options = {"model": options.model, "cut": options.cut, "device": "cpu"}
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        splitaudit.keys(directory)
        server_options = split_options | {"keys": directory / "server", "port": 0}
        flags = [f"--{name}={value}" for name, value in server_options.items()]
        with subprocess.Popen([sys.executable, "-m", "splitaudit", "serve", *flags], stdout=subprocess.PIPE) as server:
            try:
                address = server.stdout.readline().split()[2].decode().rstrip(".")
                paths = {"keys": directory / "client", "data": directory, "out": directory}
                compare_step_times(options, TrainOptions(**split_options, **paths, server=address))
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
