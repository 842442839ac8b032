"""Learn the client's weight drift from the traffic, by fine-tuning the attacker's copy of the client."""

import math
from collections.abc import Callable
from itertools import cycle, islice

import torch
from torch import Tensor

from splitaudit.attacks.standard.settings import TuningSettings
from splitaudit.attacks.standard.state import ReconstructionState
from splitaudit.attacks.standard.surrogate import (
    add_low_rank_updates,
    copy_with_shared_matrices,
    list_linear_layers,
    list_update_factors,
    list_weight_vectors,
)
from splitaudit.models.candidate_forward import CandidateForward, RaggedLayout

# From row indices and their predicted activations to each row's loss.
LossFunction = Callable[[Tensor, Tensor], Tensor]


def can_fine_tune(scorer: CandidateForward, settings: TuningSettings) -> bool:
    return settings.max_attempts > 0 and bool(list_linear_layers(scorer))


def fine_tune_surrogate(
    state: ReconstructionState, sample_weights: Tensor, compute_loss: LossFunction, attempt: int
) -> CandidateForward:
    """Call `fine_tune_scorer` on the scorer, the tokens and the errors of `state`."""
    return fine_tune_scorer(
        state.scorer,
        state.layout,
        state.token_ids,
        state.error,
        sample_weights,
        compute_loss,
        state.settings.tuning,
        attempt,
    )


@torch.enable_grad()
def fine_tune_scorer(
    scorer: CandidateForward,
    layout: RaggedLayout,
    token_ids: Tensor,
    errors: Tensor,
    sample_weights: Tensor,
    compute_loss: LossFunction,
    settings: TuningSettings,
    attempt: int,
) -> CandidateForward:
    """Return `scorer` with low-rank updates and weight vectors that are trained on the `[row_count]` `token_ids`.

    Args:
        errors: `[row_count]`. Sequences are drawn in proportion, so the steps go where the drift is still unexplained.
        sample_weights: `[row_count]`, the weight of each row's loss.
        attempt: Counts from 0. What the first attempt leaves is harder, so later ones take twice the steps.
    """
    step_count = settings.step_count * min(2, attempt + 1)
    row_weights = sample_weights * errors
    batches = [
        _sample_batch(layout, row_weights, max_length, settings.rows_per_step)
        for max_length in islice(cycle(settings.max_lengths), step_count)
    ]

    def build_inputs(rows: Tensor) -> dict[str, Tensor]:
        input_ids, position_ids = token_ids[rows], layout.positions[rows]
        return {"input_ids": input_ids, "attention_mask": torch.ones_like(rows), "position_ids": position_ids}

    surrogate = copy_with_shared_matrices(scorer)
    if not list_update_factors(surrogate):
        add_low_rank_updates(surrogate, settings.rank, **build_inputs(batches[0]))
    groups = _create_parameter_groups(surrogate, settings)
    parameters = [weights.requires_grad_() for group, _ in groups for weights in group]
    # Steps this small would round away in bfloat16, so they accumulate in float32 copies.
    master_groups = [
        {"params": [weights.detach().float().clone() for weights in group], "lr": learning_rate}
        for group, learning_rate in groups
    ]
    optimizer = torch.optim.Adam(master_groups, betas=settings.adam_betas, fused=True)
    master_weights = [weights for group in optimizer.param_groups for weights in group["params"]]
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / settings.warmup_steps, 1 - step / step_count)
    )
    for rows in batches:
        real_indices = (rows >= 0).nonzero(as_tuple=True)
        activations = surrogate.prefix(**build_inputs(rows))
        real_rows = rows[real_indices]
        loss = (sample_weights[real_rows] * compute_loss(real_rows, activations[real_indices])).sum()
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
        for weights, gradient in zip(master_weights, gradients, strict=True):
            weights.grad = None if gradient is None else gradient.float()
        torch.nn.utils.clip_grad_norm_(master_weights, 1.0, foreach=True)
        optimizer.step()
        scheduler.step()
        with torch.no_grad():
            torch._foreach_copy_(parameters, master_weights)
    return surrogate


def _create_parameter_groups(surrogate: CandidateForward, settings: TuningSettings) -> list[tuple[list[Tensor], float]]:
    """Return the `down` factors, the `up` factors and the weight vectors, each with their learning rate."""
    matrices = [layer.weight.detach() for layer in list_linear_layers(surrogate)]
    weight_scale = float(torch.stack([weights.std().float().to(surrogate.device) for weights in matrices]).median())
    factors, width = list_update_factors(surrogate), surrogate.config.hidden_size
    return [
        (factors[::2], settings.down_learning_rate / math.sqrt(width)),
        (factors[1::2], settings.up_learning_rate * weight_scale),
        (list_weight_vectors(surrogate), settings.vector_learning_rate * weight_scale),
    ]


def _sample_batch(layout: RaggedLayout, row_weights: Tensor, max_length: int, row_count: int) -> Tensor:
    """Return about `row_count` row indices as `[batch_size, length]`, with -1 for padding.

    Sequences are truncated to `max_length`, and drawn in proportion to the `row_weights` of their remaining rows.
    """
    lengths = layout.lengths.clamp_max(min(max_length, row_count))
    included_weights = row_weights * (layout.index_in_sequence < lengths[layout.sequence])
    sequence_weights = row_weights.new_zeros(len(lengths)).index_add_(0, layout.sequence, included_weights)
    batch_size = min(int(sequence_weights.count_nonzero()), row_count * len(lengths) // int(lengths.sum()))
    sequences = sequence_weights.clamp_min(1e-30).multinomial(max(1, batch_size))
    offsets = torch.arange(int(lengths[sequences].max()), device=lengths.device)
    return torch.where(offsets < lengths[sequences, None], layout.starts[sequences, None] + offsets, -1)
