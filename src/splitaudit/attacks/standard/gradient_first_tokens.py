"""Infer a first token from a gradient. It is no row's label, but it changes the next rows' expectation and Jacobian."""

import math

import torch
from torch import Tensor

from splitaudit.attacks.backprop import Backprop
from splitaudit.attacks.standard.first_token_prior import SEQUENCES_PER_BATCH, FirstTokenPrior
from splitaudit.attacks.standard.gradient_maps import GradientMaps
from splitaudit.attacks.standard.likelihood import compute_angular_error, compute_log_likelihood_ratio
from splitaudit.attacks.standard.settings import GradientSettings
from splitaudit.models.candidate_forward import RaggedLayout


def select_first_candidates(prior: FirstTokenPrior, sequences: Tensor, current_ids: Tensor, count: int) -> Tensor:
    """Return `[len(sequences), count + 1]` token ids: `current_ids`, and the likeliest other tokens."""
    batches = []
    for batch, ids in zip(sequences.split(SEQUENCES_PER_BATCH), current_ids.split(SEQUENCES_PER_BATCH), strict=True):
        scores = prior.compute_log_prior(batch) + prior.compute_bigram_scores(batch)
        batches.append(scores.scatter_(1, ids[:, None], -math.inf).topk(min(count, scores.shape[1] - 1)).indices)
    return torch.cat([current_ids[:, None], torch.cat(batches)], 1)


def predict_gradient(
    backprop: Backprop, maps: GradientMaps, layout: RaggedLayout, token_ids: Tensor, logit_bias: Tensor
) -> Tensor:
    """Return the whitened `[row_count, width]` gradient of `token_ids`, each row at the index of its label."""
    predicted = logit_bias.new_zeros(len(token_ids), maps.whitening.shape[-1])
    for graph in backprop(layout, token_ids, layout.lengths > 1, logit_bias):
        gradient = graph.compute_gradient(graph.expected_output_embeddings - graph.embed_labels(token_ids[graph.rows]))
        predicted[graph.rows] = maps.whiten_rows(gradient, layout.index_in_sequence[graph.rows])
    return predicted


def score_first_candidates(observed: Tensor, predicted: Tensor, prefixes: Tensor, settings: GradientSettings) -> Tensor:
    """Return the `[sequence_count, candidate_count]` log-likelihoods of first tokens.

    Args:
        observed: `[sequence_count, label_count, width]`, each sequence's first whitened rows.
        predicted: Their prediction from the whole sequence, with candidate 0.
        prefixes: `[sequence_count, candidate_count, label_count, width]`, their prediction from these labels alone.
    """
    # The gradient from later labels is taken to be the same for every candidate.
    predictions = prefixes + (predicted - prefixes[:, 0])[:, None]
    errors = compute_angular_error(torch.cosine_similarity(observed[:, None], predictions, -1, 1e-30))
    return compute_log_likelihood_ratio(errors, settings.first_inverse_temperature).sum(-1)
