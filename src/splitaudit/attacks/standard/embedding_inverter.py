"""Read rows whose embeddings a defense changed, by an inverter trained on public text that was sent through it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from splitaudit.attacks.base import Guess, Knowledge, create_attacker_generator
from splitaudit.attacks.linear import compute_second_moment, compute_whitening_matrix, fit_near_identity, fit_ridge
from splitaudit.attacks.standard.inverter import FIRST_ROWS_PER_DIMENSION
from splitaudit.attacks.standard.precompute import get_public_sequences
from splitaudit.attacks.standard.prior_beam import decode_with_language_prior
from splitaudit.common.randomness import fork_seeded_rng
from splitaudit.defenses.base import DefenseContext
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.models.candidate_forward import ROWS_PER_BATCH, RaggedLayout
from splitaudit.models.devices import scale_batch_size

MAX_POSITION_OFFSET = 1024
# Below 1, as the fitted covariance is smaller than that of other text.
LIKELIHOOD_WEIGHT = 0.75


@dataclass(frozen=True)
class GaussianInverter:
    """After whitening by `[hidden_size, hidden_size]`, a row is its token's key plus white noise of unknown size."""

    whitening: Tensor
    keys: Tensor

    def compute_log_likelihoods(self, rows: Tensor) -> Tensor:
        """Map `[row_count, hidden_size]` to `[row_count, vocabulary_size]`."""
        distances = torch.cdist(rows.float() @ self.whitening, self.keys)
        return distances.clamp_min_(1e-6).log_().mul_(-LIKELIHOOD_WEIGHT * self.keys.shape[1])


def invert_embeddings(layout: RaggedLayout, activation: Tensor, knowledge: Knowledge) -> Guess:
    """Recover the tokens of the `[row_count, hidden_size]` `activation`, under the declared defenses of `embedding`."""
    if "embedding inverters" not in knowledge.cache:
        with fork_seeded_rng("inverter"):
            knowledge.cache["embedding inverters"] = _train_inverters(knowledge)
    first, later = knowledge.cache["embedding inverters"]

    def compute_likelihoods(rows: Tensor) -> Tensor:
        scores = later.compute_log_likelihoods(activation[rows])
        is_first = layout.index_in_sequence[rows] == 0
        if is_first.any():
            scores[is_first] = first.compute_log_likelihoods(activation[rows[is_first]])
        return scores.softmax(1)

    return Guess(*decode_with_language_prior(layout, layout.rows, compute_likelihoods, layout.rows[:0], knowledge))


def _train_inverters(knowledge: Knowledge) -> tuple[GaussianInverter, GaussianInverter]:
    """Return one inverter for first rows, which are attention sinks, and one for all others."""
    pipeline, token_ids = knowledge.build_pipeline(), get_public_sequences(knowledge)[0]
    scorer, length = knowledge.scorer, token_ids.shape[1]
    # Half of the sequences skip ahead after their first token, to cover far positions.
    offsets = torch.randint(min(MAX_POSITION_OFFSET, knowledge.position_limit) - length + 1, (len(token_ids), 1))
    offsets[::2] = 0
    positions = (torch.arange(length) + offsets * (torch.arange(length) > 0)).to(token_ids)
    first_ids = torch.randint(scorer.vocabulary_size, (FIRST_ROWS_PER_DIMENSION * scorer.config.hidden_size, 1)).to(
        token_ids
    )
    first = _send_public_text(first_ids, torch.zeros_like(first_ids), pipeline, knowledge)
    later = _send_public_text(token_ids, positions, pipeline, knowledge)
    table = scorer.prefix.body.get_input_embeddings()(torch.arange(scorer.vocabulary_size).to(token_ids)).float()
    return (
        _fit_inverter(table, *(values[:, 0] for values in (first_ids, *first))),
        _fit_inverter(table, *(values[:, 1:].flatten(0, 1) for values in (token_ids, *later))),
    )


def _send_public_text(
    token_ids: Tensor, positions: Tensor, pipeline: DefensePipeline, knowledge: Knowledge
) -> tuple[Tensor, Tensor]:
    """Return the defended embeddings and activations of `[sequence_count, length]` tokens, with the width appended."""
    prefix, generator = knowledge.scorer.prefix, create_attacker_generator()
    batch_size = max(1, scale_batch_size(ROWS_PER_BATCH, knowledge.device) // token_ids.shape[1])
    embeddings, activations = [], []
    for batch, batch_positions in zip(token_ids.split(batch_size), positions.split(batch_size), strict=True):
        context = DefenseContext.from_mask(torch.ones_like(batch), generator, batch)
        with (
            pipeline.hook_embeddings(prefix.body, context),
            prefix.body.get_input_embeddings().register_forward_hook(
                lambda _, args, rows: embeddings.append(rows.float())
            ),
        ):
            rows = prefix(input_ids=batch, attention_mask=context.mask.long(), position_ids=batch_positions)
        activations.append(pipeline.compute_server_view("activation", rows.float(), context))
    return torch.cat(embeddings), torch.cat(activations)


def _fit_inverter(table: Tensor, token_ids: Tensor, embeddings: Tensor, activations: Tensor) -> GaussianInverter:
    """Regress the rows on the defended embeddings. The attacker knows its own noise, which so acts as signal here.

    Args:
        table: `[vocabulary_size, embedding_width]`, the undefended embeddings.
        token_ids: `[row_count]`, with a row for each in `embeddings` and `activations`.
    """
    clean = table[token_ids]
    embeddings = embeddings - embeddings.mean(0)
    response = fit_near_identity(clean - clean.mean(0), embeddings) @ fit_ridge(
        embeddings, activations - activations.mean(0)
    )
    residuals = activations - clean @ response
    whitening = compute_whitening_matrix(compute_second_moment((residuals - residuals.mean(0)).double())).float()
    return GaussianInverter(whitening, table @ (response @ whitening) + residuals.mean(0) @ whitening)
