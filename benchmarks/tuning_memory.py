"""Measure the peak memory of the fit to weight drift, on a random Llama: by default, half of an 8B model."""

import argparse
import time
from dataclasses import replace

import torch
from markdown_table import print_header, print_row
from transformers import AutoModelForCausalLM, LlamaConfig

from splitaudit.attacks.standard.public_statistics import estimate_drift_covariance
from splitaudit.attacks.standard.settings import DEFAULT_SETTINGS
from splitaudit.attacks.standard.state import ReconstructionState
from splitaudit.attacks.standard.token_index import WhitenedTokenIndex
from splitaudit.attacks.standard.tuning import fine_tune_surrogate
from splitaudit.models.candidate_forward import CandidateForward, RaggedLayout


def build_scorer(options, device):
    head_sizes = {"num_attention_heads": 32, "num_key_value_heads": 8}
    sizes = {"hidden_size": options.width, "intermediate_size": options.width * 7 // 2, **head_sizes}
    config = LlamaConfig(vocab_size=options.vocabulary_size, num_hidden_layers=options.cut + 1, **sizes)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return CandidateForward(model.eval().requires_grad_(False), options.cut)


def measure_stage(name, device, function, *arguments):
    """Print the seconds that `function` takes and, on a GPU, the peak memory above what was allocated before it."""
    is_gpu = device.type == "cuda"
    if is_gpu:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
    initial_bytes, start_time = torch.cuda.memory_allocated() if is_gpu else 0, time.perf_counter()
    function(*arguments)
    peak_gib = ""
    if is_gpu:
        torch.cuda.synchronize()
        peak_gib = f"{(torch.cuda.max_memory_allocated() - initial_bytes) / 2**30:.2f}"
    print_row(name, f"{time.perf_counter() - start_time:.1f}", peak_gib)


@torch.no_grad()
def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=4096, help="a multiple of 64")
    parser.add_argument("--cut", type=int, default=16)
    parser.add_argument("--vocabulary-size", type=int, default=128_256)
    parser.add_argument("--documents", type=int, default=32)
    parser.add_argument("--length", type=int, default=256, help="tokens per document")
    parser.add_argument("--steps", type=int, default=DEFAULT_SETTINGS.tuning.step_count)
    options = parser.parse_args(arguments)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    scorer = build_scorer(options, device)
    token_ids = torch.randint(options.vocabulary_size, (options.documents, options.length), device=device)
    layout = RaggedLayout.from_tokens(token_ids)
    keys = torch.randn(options.vocabulary_size, options.width, dtype=scorer.dtype, device=device)
    index = WhitenedTokenIndex(torch.eye(options.width, device=device), keys)
    settings = replace(DEFAULT_SETTINGS, tuning=replace(DEFAULT_SETTINGS.tuning, step_count=options.steps))
    state = ReconstructionState(layout, scorer.forward(layout, token_ids.flatten()), scorer, index, settings)
    state.update_all_rows()

    def compute_loss(rows, activations):
        return -(state.observed[rows] * index.project_rows(activations)).sum(-1)

    print(f"The client's weights take {sum(weights.nbytes for weights in scorer.prefix.parameters()) / 2**30:.2f} GiB.")
    print_header("stage", "seconds", "additional GPU memory, GiB")
    measure_stage("drift covariance", device, estimate_drift_covariance, scorer, token_ids)
    measure_stage("fine-tuning", device, fine_tune_surrogate, state, torch.ones_like(state.error), compute_loss, 0)


if __name__ == "__main__":
    main()
