"""Time the nine probes as an audit trains them, and the same networks in a plain loop. See docs/results.md."""

import argparse
import copy
import statistics
import time

import corpora
import torch
from markdown_table import print_header, print_row
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from transformers import AutoModel, AutoTokenizer, logging

from splitaudit.attacks.model_free.features import extract_features
from splitaudit.attacks.model_free.networks import NETWORKS, BatchedLinear
from splitaudit.attacks.model_free.probes import DEFAULT_MAX_EPOCHS, ROWS_PER_STEP, VALIDATION_STRIDE, Scaler
from splitaudit.capture.view import SequenceTensors
from splitaudit.channels.probing import PROBE_FAMILIES, fit_nine_probe_variants

WIDTH = 64
RESTART_COUNT = 3


@torch.no_grad()
def simulate_traffic(options):
    """Project hidden states of Python source to `WIDTH` dimensions, and add noise.

    Returns:
        A training pair and a test pair, each of features and `[frames, length]` token ids.
    """
    sequences = AutoTokenizer.from_pretrained(options.model)(corpora.sample_python_source(3)).input_ids
    prefixes = [ids[: options.length] for ids in sequences if len(ids) >= options.length]
    token_ids = torch.tensor(prefixes[: 2 * options.frames])
    states = AutoModel.from_pretrained(options.model)(token_ids, output_hidden_states=True).hidden_states[options.cut]
    rows = normalize(states @ torch.randn(states.shape[2], WIDTH), dim=-1) + 0.1 * torch.randn(*token_ids.shape, WIDTH)
    frames = [SequenceTensors({"activation": sequence_rows}, torch.arange(options.length)) for sequence_rows in rows]
    halves = (slice(options.frames), slice(options.frames, None))
    return [(extract_features(frames[half], "forward"), token_ids[half]) for half in halves]


def predict_with_batched_probes(training_features, labels, test_features):
    probe = fit_nine_probe_variants(training_features, labels[None])
    return probe.classes[probe(test_features)[0, probe.chosen[0]].argmax(-1)]


def predict_with_plain_loop(training_features, labels, test_features):
    """Train each network in float32, on all classes and for all epochs. Select the best on a validation split."""
    classes, targets = labels.unique(return_inverse=True)
    scale_features = Scaler.from_rows(training_features)
    features = scale_features(training_features)
    frame_indices = torch.arange(len(features))
    validation_indices = frame_indices[::VALIDATION_STRIDE]
    training_indices = frame_indices[frame_indices % VALIDATION_STRIDE > 0]

    def compute_loss(network, indices):
        return cross_entropy(network(features[indices]).flatten(0, 2), targets[indices].flatten())

    best_loss = torch.inf
    best_network = None
    for family in PROBE_FAMILIES * RESTART_COUNT:
        backbone = NETWORKS[family](1, features)
        network = nn.Sequential(backbone, BatchedLinear(1, backbone.width, len(classes)))
        optimizer = torch.optim.AdamW(network.parameters(), 1e-3)
        for _ in range(DEFAULT_MAX_EPOCHS):
            for batch in training_indices[torch.randperm(len(training_indices))].split(
                ROWS_PER_STEP // labels.shape[1]
            ):
                compute_loss(network, batch).backward()
                optimizer.step()
                optimizer.zero_grad()
            with torch.no_grad():
                validation_loss = compute_loss(network, validation_indices)
            if validation_loss < best_loss:
                best_loss = validation_loss
                best_network = copy.deepcopy(network)
    return classes[best_network(scale_features(test_features)).argmax(-1).flatten()]


METHODS = {"in a plain loop": predict_with_plain_loop, "as an audit trains them": predict_with_batched_probes}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--cut", type=int, default=3)
    parser.add_argument("--frames", type=int, default=256, help="for training, and as many for testing")
    parser.add_argument("--length", type=int, default=32, help="tokens per frame")
    parser.add_argument("--repeats", type=int, default=3, help="the table shows the median of this many runs")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    logging.disable_progress_bar()
    (training_features, labels), (test_features, test_labels) = simulate_traffic(options)
    results = {label: [] for label in METHODS}
    for _ in range(options.repeats):
        for label, predict_tokens in METHODS.items():
            start_time = time.perf_counter()
            is_correct = predict_tokens(training_features, labels, test_features) == test_labels.flatten()
            results[label].append((time.perf_counter() - start_time, 100 * is_correct.float().mean().item()))
    print_header("nine probes", "s", "tokens %")
    for label, runs in results.items():
        seconds, accuracy = map(statistics.median, zip(*runs, strict=True))
        print_row(label, f"{seconds:.1f}", f"{accuracy:.1f}")


if __name__ == "__main__":
    main()
