"""The match score: a space in which rows of one token are close, whatever their context."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import normalize

from splitaudit.attacks.linear import (
    compute_second_moment,
    compute_whitening_matrix,
    convert_to_float64,
    normalize_rows,
)
from splitaudit.attacks.standard.settings import STATISTICS_SETTINGS
from splitaudit.models.devices import scale_batch_size

ROWS_PER_BATCH = 4096
COSINE_ROWS_PER_BATCH = 64


class MatchScore(Protocol):
    """Two rows match by the cosine of their projections. A projection may discard what a defense changes."""

    @property
    def keys(self) -> Tensor:
        """`[vocabulary_size, feature_count]`: the typical projection of each token's rows."""

    def project_rows(self, rows: Tensor) -> Tensor:
        """Map `[..., hidden_size]` to `[..., feature_count]` of norm 1. Gradients must flow through it."""


@dataclass(frozen=True)
class WhitenedTokenIndex:
    """The default match score: rows are whitened by `[hidden_size, hidden_size]`, and normalized.

    Nothing is centered. What all rows share is whitened away instead, which works at any scale of the traffic.
    """

    whitening: Tensor
    keys: Tensor

    def project_rows(self, rows: Tensor) -> Tensor:
        return normalize(normalize_rows(rows) @ self.whitening, dim=-1)


def compute_key_cosines(keys: Tensor, projections: Tensor, token_ids: Tensor) -> Tensor:
    """Compare each row's projections with the keys of its candidates.

    Args:
        projections: `[row_count, ..., feature_count]`.
        token_ids: `[row_count, candidate_count]`.

    Returns:
        `[row_count, ..., candidate_count]`.
    """
    batch_size = scale_batch_size(COSINE_ROWS_PER_BATCH, projections.device)
    batches = zip(projections.split(batch_size), token_ids.split(batch_size), strict=True)
    return torch.cat([torch.einsum("r...w,rcw->r...c", batch, keys[ids].float()) for batch, ids in batches])


def fit_token_index(
    clean_rows: Tensor, defended_rows: Tensor, token_ids: Tensor, embeddings: Tensor, nuisance: Tensor | None = None
) -> WhitenedTokenIndex:
    """Regress rows on their tokens' embeddings, and whiten by the covariance of the residuals.

    The regression runs from token to row. A probe runs the other way, which shrinks the small directions that
    distinguish " the" from " The".

    Args:
        clean_rows: `[row_count, hidden_size]`.
        defended_rows: The same rows after the defenses.
        token_ids: `[row_count]`.
        embeddings: `[vocabulary_size, embedding_size]`.
        nuisance: A further covariance to ignore, in units of the clean rows' residual variance.
    """
    clean_rows = normalize_rows(clean_rows)
    defended_rows = normalize_rows(defended_rows)
    mean_row = defended_rows.mean(0)
    embedding_sample = _sample_rows(embeddings)
    mean_embedding = embedding_sample.mean(0)
    embedding_whitening = compute_whitening_matrix(compute_second_moment(embedding_sample - mean_embedding))

    def encode_embeddings(batch: Tensor) -> Tensor:
        return normalize((normalize_rows(batch) - mean_embedding) @ embedding_whitening, dim=-1)

    codes = encode_embeddings(embeddings[token_ids])
    mean_code = codes.mean(0)
    codes -= mean_code
    inverse_root = compute_whitening_matrix(compute_second_moment(codes))

    def regress_on_codes(target: Tensor) -> tuple[Tensor, Tensor]:
        target = target - target.mean(0)
        coefficients = inverse_root @ (inverse_root.T @ (codes.T @ target / len(target)))
        return coefficients, target - codes @ coefficients

    # Keys fitted to noisy rows would be mostly noise. They are fitted to the clean component, and to the defense's
    # distortion only as far as it depends on the token beyond chance.
    signal_scale = (clean_rows * defended_rows).sum(-1).mean().abs().clamp_min(1e-6)
    weights, clean_residuals = regress_on_codes(signal_scale * clean_rows)
    distortion_weights, noise_residuals = regress_on_codes(defended_rows - signal_scale * clean_rows)
    chance_variance = noise_residuals.square().sum() * codes.shape[1] / (len(codes) - codes.shape[1])
    explained_variance = (codes @ distortion_weights).square().sum().clamp_min(1e-30)
    weights += distortion_weights * (1 - 1.1 * chance_variance / explained_variance).clamp_min(0)
    covariance = compute_second_moment(clean_residuals + noise_residuals)
    if nuisance is not None:
        covariance += nuisance * clean_residuals.square().sum(-1).mean()
    whitening = compute_whitening_matrix(covariance + 10 * torch.outer(mean_row, mean_row))
    projection = weights @ whitening
    batches = embeddings.split(ROWS_PER_BATCH)
    keys = [normalize((encode_embeddings(batch) - mean_code) @ projection).to(batch.dtype) for batch in batches]
    return WhitenedTokenIndex(whitening, torch.cat(keys))


def build_table_index(table: Tensor, drift: Tensor, noise: Tensor) -> WhitenedTokenIndex:
    """Index rows that have no context.

    Args:
        table: `[vocabulary_size, hidden_size]`, each token's row.
        drift: The covariance of weight drift, known up to its scale.
        noise: The covariance of the declared defenses' noise.
    """
    moment = compute_second_moment(_sample_rows(table).double())
    identity = torch.eye(len(moment), device=moment.device)
    scale = STATISTICS_SETTINGS.covariance_regularization * _compute_median_variance(moment)
    regularization = scale * (identity + drift / _compute_median_variance(drift))
    whitening = compute_whitening_matrix(moment + noise + regularization).float()
    keys = [normalize(normalize_rows(batch) @ whitening).to(batch.dtype) for batch in table.split(ROWS_PER_BATCH)]
    return WhitenedTokenIndex(whitening, torch.cat(keys))


def _sample_rows(table: Tensor) -> Tensor:
    return normalize_rows(table[:: len(table) // (32 * table.shape[1]) + 1])


def _compute_median_variance(covariance: Tensor) -> Tensor:
    return torch.linalg.eigvalsh(convert_to_float64(covariance)).median().clamp_min(1e-30).to(covariance)
