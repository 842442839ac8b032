"""Normalization, second moments, whitening and regression, for rows of any scale."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

# The penalties that validation chooses from, relative to the median variance of the inputs.
RIDGE_PENALTIES = (1e-3, 0.03, 0.3, 3.0, 1e6)
VALIDATION_STRIDE = 8


def normalize_rows(rows: Tensor) -> Tensor:
    """Scale `[..., width]` rows to unit L2 norm, in float32. Zero rows stay zero."""
    rows = rows.float()
    # Dividing by the largest entry first prevents overflow and underflow of the squares.
    return normalize(rows / rows.abs().amax(-1, keepdim=True).clamp_min(1e-37), dim=-1)


def compute_second_moment(rows: Tensor) -> Tensor:
    """Compute the uncentered `[width, width]` covariance of `[row_count, width]` rows."""
    return rows.T @ rows / len(rows)


def normalize_trace(covariance: Tensor) -> Tensor:
    """Scale `covariance` to a total variance of 1."""
    return covariance / covariance.trace().clamp_min(1e-30)


def compute_whitening_matrix(covariance: Tensor) -> Tensor:
    """Compute the regularized `[width, width]` matrix W for which `W.T @ covariance @ W` is near the identity."""
    eigenvalues, eigenvectors = torch.linalg.eigh(convert_to_float64(covariance))
    regularizer = 1e-3 * eigenvalues.median().clamp_min(0) + 1e-9 * eigenvalues.mean() + 1e-30
    return (eigenvectors / (eigenvalues.clamp_min(0) + regularizer).sqrt()).to(covariance)


def fit_ridge(inputs: Tensor, targets: Tensor) -> Tensor:
    """Return the `[input_width, target_width]` map between centered rows, with a penalty chosen on held-out rows."""
    x, y = convert_to_float64(inputs), convert_to_float64(targets)
    is_held_out = torch.arange(len(x), device=x.device) % VALIDATION_STRIDE == 0
    eigenvalues, eigenvectors = torch.linalg.eigh(x[~is_held_out].T @ x[~is_held_out])
    products = eigenvectors.T @ (x[~is_held_out].T @ y[~is_held_out])
    scale = eigenvalues.median().maximum(1e-6 * eigenvalues.mean()) + 1e-30
    maps = (eigenvectors @ (products / (eigenvalues[:, None] + penalty * scale)) for penalty in RIDGE_PENALTIES)
    # Each column counts alike, as a few are far larger than the others.
    weights = 1 / y.std(0).clamp_min(1e-30)
    return min(maps, key=lambda matrix: float(((x[is_held_out] @ matrix - y[is_held_out]) * weights).norm())).to(inputs)


def fit_near_identity(inputs: Tensor, targets: Tensor) -> Tensor:
    """Like `fit_ridge`, but shrunk toward the identity."""
    return torch.eye(inputs.shape[1]).to(inputs) + fit_ridge(inputs, targets - inputs)


def convert_to_float64(matrix: Tensor) -> Tensor:
    """Convert to float64, on the CPU unless `matrix` is on CUDA, because Apple's GPUs have no float64."""
    return (matrix if matrix.is_cuda else matrix.cpu()).double()
