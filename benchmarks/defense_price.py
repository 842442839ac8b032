"""Held-out perplexity under mixup and under the replica median, on the reference cell. See docs/results.md."""

import argparse
import math

import corpora
import torch
from transformers import AutoTokenizer

from splitaudit.config.objects import SystemConfig
from splitaudit.config.options import RunOptions
from splitaudit.corpus.documents import Document
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.runtime.deployment import connect_client
from splitaudit.runtime.training import compute_held_out_loss, run_training_steps

# The first entry is the baseline of the others.
CELLS = {
    "no defense": {},
    "mixup": {"defense": "mixup"},
    "mixup with the published correction": {"defense": "mixup:correct=true"},
    "median of 3 perturbed replicas": {"replicas": 3},
}
# The beam study's noise on each replica's tensors, relative to their norm.
REPLICA_NOISE_SCALE = 1e-3


@torch.no_grad()
def perturb_replica_weights(client, seed):
    torch.manual_seed(seed)
    for connection in client.servers.connections:
        for weights in connection.link.session.model.get_weights().values():
            noise = torch.randn_like(weights)
            weights += noise * (REPLICA_NOISE_SCALE * weights.norm() / noise.norm())


def measure_perplexities(run_options, training_documents, evaluation_documents):
    """Train one system.

    Returns:
        The held-out perplexities with the defenses on and then, if there are any, off; and the client's replicas.
    """
    system = SystemConfig.from_options(run_options)
    with connect_client(system, SecureGenerator(bytes([run_options.seed]))) as client:
        if run_options.replicas > 1:
            perturb_replica_weights(client, run_options.seed)
        list(run_training_steps(client, training_documents, system))
        losses = [compute_held_out_loss(client, evaluation_documents)]
        if run_options.defense:
            client.defenses = DefensePipeline()
            losses.append(compute_held_out_loss(client, evaluation_documents))
        return [math.exp(loss) for loss in losses], client.servers


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the raw test split of WikiText-2")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--cut", default="6")
    parser.add_argument("--seed", type=int, default=0)
    corpora.add_sample_options(parser)
    options = parser.parse_args(arguments)
    texts = corpora.read_wikitext(options.data)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    _, training_ids, evaluation_ids = corpora.sample_documents(texts, tokenizer, options.seed, options)
    training_documents = [Document(tuple(ids)) for ids in training_ids.tolist()]
    evaluation_documents = [Document(tuple(ids)) for ids in evaluation_ids.tolist()]
    common_options = {name: getattr(options, name) for name in ("model", "cut", "data", "seed", "length")}
    common_options |= {"documents": options.evaluation_documents, "steps": options.training_documents}
    baseline = None
    for label, cell_options in CELLS.items():
        run_options = RunOptions(**common_options, **cell_options)
        perplexities, replicas = measure_perplexities(run_options, training_documents, evaluation_documents)
        baseline = baseline or perplexities[0]
        changes = [f"{perplexity:.2f} ({perplexity / baseline - 1:+.1%})" for perplexity in perplexities]
        summary = "; with the defense off at evaluation ".join(changes)
        if run_options.replicas > 1:
            summary += f"; largest deviation {replicas.largest_deviation:.4f}, {len(replicas.flags)} flagged"
        print(f"{label}: {summary}", flush=True)


if __name__ == "__main__":
    main()
