"""Match permuted columns by how they correlate with each other. It needs no token, and so tolerates weight drift."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

# Is added to the eigenvalues of a correlation matrix before it is inverted.
REGULARIZATION = 0.5
# Rows count as repeats of each other by this power of their cosine.
REPEAT_EXPONENT = 4
# Nats for each standard deviation by which a pair's couplings agree.
AGREEMENT_WEIGHT = 4.0
MAX_ITERATIONS = 24
# The iterations end when the best match of a column has this probability on average.
MIN_SETTLED_PROBABILITY = 0.95
SINKHORN_ITERATIONS = 10


def compute_couplings(rows: Tensor) -> Tensor:
    """Return the `[width, width]` inverse root of the correlations of `[row_count, width]` rows, without its diagonal.

    In the correlations themselves, a few shared directions would hide the structure that identifies a column.
    """
    directions = normalize(rows - rows.mean(0))
    weights = 1 / (directions @ directions.T).relu().pow(REPEAT_EXPONENT).sum(1, keepdim=True).clamp_min(1)
    columns = normalize((rows - (weights * rows).sum(0) / weights.sum()) * weights.sqrt(), dim=0)
    eigenvalues, eigenvectors = torch.linalg.eigh(columns.T @ columns)
    couplings = (eigenvectors * (eigenvalues.relu() + REGULARIZATION).rsqrt()) @ eigenvectors.T
    return couplings.fill_diagonal_(0) / couplings.std().clamp_min(1e-12)


def match_couplings(public: Tensor, observed: Tensor, prior_costs: Tensor) -> Tensor:
    """Return the costs of each `[model_column, observed_column]` pair, by approximate message passing.

    Args:
        public: The model's `compute_couplings`.
        observed: The same of the permuted rows.
        prior_costs: Other evidence, in nats. The result includes it.
    """
    probabilities = balance_assignment(prior_costs)
    previous = slopes = torch.zeros_like(probabilities)
    for _ in range(MAX_ITERATIONS):
        # The second term removes each pair's own influence, by which an early error would confirm itself.
        agreement = public @ probabilities @ observed - public.square() @ slopes @ observed.square() * previous
        agreement = agreement - agreement.mean(0) - agreement.mean(1, keepdim=True) + agreement.mean()
        scales = AGREEMENT_WEIGHT / agreement.std(1, keepdim=True).clamp_min(1e-12)
        costs = prior_costs - scales * agreement
        previous, probabilities = probabilities, balance_assignment(costs)
        slopes = scales * probabilities * (1 - probabilities)
        if probabilities.amax(1).mean() > MIN_SETTLED_PROBABILITY:
            break
    return costs


def balance_assignment(costs: Tensor) -> Tensor:
    """Return the probability of each pair of columns, scaled by Sinkhorn's iteration to sum to 1 in both directions."""
    kernel = (-costs).clamp_min(-costs.amin(1, keepdim=True) - 30).softmax(1)
    row_scales = torch.ones_like(kernel[0])
    for _ in range(SINKHORN_ITERATIONS):
        column_scales = 1 / (row_scales @ kernel)
        row_scales = 1 / (kernel @ column_scales)
    return row_scales[:, None] * kernel * column_scales
