"""Run the public model on public text, for the statistics that `precompute` fits to."""

import torch
from torch import Tensor

from splitaudit.attacks.backprop import Backprop
from splitaudit.attacks.base import Knowledge
from splitaudit.attacks.cache import Tensors
from splitaudit.attacks.linear import compute_second_moment, normalize_rows
from splitaudit.attacks.public_text import get_auxiliary_tokens
from splitaudit.attacks.standard.settings import STATISTICS_SETTINGS
from splitaudit.attacks.standard.surrogate import copy_with_shared_matrices, perturb_matrices
from splitaudit.common.wire import Message
from splitaudit.models.candidate_forward import CandidateForward, RaggedLayout


def collect_context_statistics(knowledge: Knowledge) -> Tensors:
    """Short sequences, and a third of the rows joined into long ones to cover far positions."""
    text = _sample_corrupted_tokens(knowledge)
    short_length, parts = (
        text.shape[1],
        min(STATISTICS_SETTINGS.long_sequence_length, knowledge.position_limit) // text.shape[1],
    )
    long_count = len(text) // 3 // parts
    lengths = [short_length * parts] * long_count + [short_length] * (len(text) - long_count * parts)
    positions = torch.cat([torch.arange(length) for length in lengths])
    layout = RaggedLayout(torch.tensor(lengths).to(text), positions.to(text))
    return {
        "tokens": text,
        "later": (layout.index_in_sequence > 0).view(text.shape),
        "rows": knowledge.scorer.forward(layout, text.flatten()).unflatten(0, text.shape),
        "drift": estimate_drift_covariance(knowledge.scorer, get_auxiliary_tokens(knowledge)),
    }


def collect_first_token_statistics(knowledge: Knowledge) -> Tensors:
    scorer = knowledge.scorer
    token_ids = torch.arange(scorer.vocabulary_size, device=scorer.device)
    table = scorer.forward(RaggedLayout.from_tokens(token_ids[:, None]), token_ids)
    sample = torch.randint(scorer.vocabulary_size, (6 * table.shape[1], 1)).to(scorer.device)
    return {"table": table, "drift": estimate_drift_covariance(scorer, sample)}


def collect_second_row_statistics(knowledge: Knowledge) -> Tensors:
    """Groups of pairs that share their second token."""
    text = _sample_corrupted_tokens(knowledge).flatten()
    first_ids = torch.randint(
        knowledge.scorer.vocabulary_size,
        (len(text) // STATISTICS_SETTINGS.pair_group_size * 2, STATISTICS_SETTINGS.pair_group_size),
    ).to(text)
    pairs = torch.stack(
        [first_ids, text[torch.randint(len(text), (len(first_ids), 1))].expand_as(first_ids)], -1
    ).flatten(0, 1)
    rows = knowledge.scorer.forward(RaggedLayout.from_tokens(pairs), pairs.flatten())[1::2]
    return {"tokens": first_ids, "rows": rows.unflatten(0, first_ids.shape)}


def collect_gradient_statistics(knowledge: Knowledge, message: Message) -> Tensors:
    """Each row with its error: the expected output embedding less the label's. First rows are a case of their own."""
    backprop, text = Backprop(knowledge, message), _sample_corrupted_tokens(knowledge)
    statistics: Tensors = {}
    for prefix, token_ids in (
        ("later", text),
        ("first", text.flatten()[: text.numel() // 2 * 2].view(-1, 2)[: text.numel() // 3]),
    ):
        layout, tokens = RaggedLayout.from_tokens(token_ids), token_ids.flatten()
        results = []
        for graph in backprop(layout, tokens, torch.ones_like(token_ids[:, 0], dtype=torch.bool)):
            errors = graph.expected_output_embeddings - graph.embed_labels(tokens[graph.rows])
            results.append((graph.compute_gradient(errors), errors))
        rows, errors = (torch.cat(part).unflatten(0, (len(token_ids), -1)) for part in zip(*results, strict=True))
        if prefix == "later":
            rows, errors = rows[:, 1:], errors[:, 1:]
        # As in training with a batch of one, so that a defense meets rows of their real size.
        statistics |= {f"{prefix} rows": rows / (text.shape[1] - 1), f"{prefix} errors": errors / (text.shape[1] - 1)}
    return statistics


def _sample_corrupted_tokens(knowledge: Knowledge) -> Tensor:
    """Return auxiliary text with random tokens mixed in, so that a fit depends on no one kind of text."""
    text = get_auxiliary_tokens(knowledge)
    rows = STATISTICS_SETTINGS.rows_per_dimension * max(512, knowledge.scorer.config.hidden_size)
    text = text.repeat(-(-rows // text.numel()), 1)
    replace_mask = (torch.rand(text.shape) < STATISTICS_SETTINGS.random_token_fraction).to(text.device)
    return torch.where(replace_mask, torch.randint(knowledge.scorer.vocabulary_size, text.shape).to(text), text)


def estimate_drift_covariance(scorer: CandidateForward, text: Tensor) -> Tensor:
    """Return the covariance of the rows' change under dropout and perturbed weights, as in a client that trains."""
    perturbed, changes = copy_with_shared_matrices(scorer), []
    matrices = [weights for weights in list_tunable_weights(scorer) if weights.ndim > 1]
    for index, part in enumerate(text.chunk(STATISTICS_SETTINGS.perturbation_count)):
        perturbed.prefix.train(index % 2 == 1)
        layout = RaggedLayout.from_tokens(part)
        before = normalize_rows(scorer.forward(layout, part.flatten()))
        with perturb_matrices(perturbed, matrices, STATISTICS_SETTINGS.weight_noise_scale):
            after = normalize_rows(perturbed.forward(layout, part.flatten()))
        # First rows are a case of their own, unless they are all there is.
        change = (after - before)[layout.index_in_sequence >= min(1, text.shape[1] - 1)]
        changes.append(change - change.mean(0))
    return compute_second_moment(torch.cat(changes))


def list_tunable_weights(scorer: CandidateForward) -> list[Tensor]:
    """Token embeddings stay fixed, or a wrong token could be moved onto the right one."""
    return [weights for weights in scorer.prefix.parameters() if len(weights) != scorer.vocabulary_size]
