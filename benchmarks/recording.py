"""Measure the time that recording adds to a training step, including all writing. See docs/results.md."""

import argparse
import copy
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from timing import time_call
from transformers import AutoModelForCausalLM

import splitaudit

BATCH_SHAPES = ((1, 32), (4, 128))


def copy_with_shared_weights(model):
    """Return new modules around the same tensors, so that hooks on the copy do not affect `model`."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})


def run_training_step(model, optimizer, token_ids):
    model(token_ids, labels=token_ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def measure_overhead(model, optimizer, cut, batch_shape, step_count):
    """Return the ratios of recorded to unrecorded time: in total, and for the median step."""
    recorded_model = copy_with_shared_weights(model)
    token_ids = torch.randint(model.config.vocab_size, batch_shape)
    run_training_step(model, optimizer, token_ids)
    plain_times = []
    recorded_times = []
    variants = [(recorded_model, recorded_times), (model, plain_times)]
    with TemporaryDirectory() as directory:
        capture = splitaudit.record(Path(directory, "capture"), cut=cut)
        attach_seconds = time_call(capture.attach, recorded_model)
        for _ in range(step_count):
            # The variants alternate, so that the machine's load affects both equally.
            for variant, times in variants:
                times.append(time_call(run_training_step, variant, optimizer, token_ids))
            variants.reverse()
        close_seconds = time_call(capture.close)
    total_ratio = (attach_seconds + sum(recorded_times) + close_seconds) / sum(plain_times)
    step_ratios = [recorded / plain for recorded, plain in zip(recorded_times, plain_times, strict=True)]
    return total_ratio, statistics.median(step_ratios)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--cut", default="6")
    parser.add_argument("--steps", nargs=2, type=int, default=[64, 8], help="for the small batch and the large one")
    options = parser.parse_args(arguments)
    model = AutoModelForCausalLM.from_pretrained(options.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    for batch_shape, step_count in zip(BATCH_SHAPES, options.steps, strict=True):
        total_ratio, median_ratio = measure_overhead(model, optimizer, options.cut, batch_shape, step_count)
        print(f"{batch_shape}: {total_ratio:.3f} in total, {median_ratio:.3f} for the median step")


if __name__ == "__main__":
    main()
