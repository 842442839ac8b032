"""Learn the client's weight drift from mixed rows. Under drift, a span reveals its tokens better than their order."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from splitaudit.attacks.base import Knowledge
from splitaudit.attacks.standard.keyed.rows import get_table_index
from splitaudit.attacks.standard.likelihood import compute_angular_error
from splitaudit.attacks.standard.settings import DEFAULT_SETTINGS
from splitaudit.attacks.standard.tuning import can_fine_tune, fine_tune_scorer
from splitaudit.common.randomness import fork_seeded_rng
from splitaudit.models.candidate_forward import CandidateForward, RaggedLayout

# The candidates for each position, in the search with a surrogate.
DRIFT_CANDIDATES = 128
MIN_DRIFT_ROWS = 256
# The median error of a search that drift limits. Below it the weights are exact, and above it the tokens are wrong.
MIN_DRIFT_ERROR = 0.02
MAX_DRIFT_ERROR = 0.4
# A row with more than this multiple of the median error probably has a wrong token or context, and is not learned.
MAX_ERROR_RATIO = 2.0


def has_drift(layout: RaggedLayout, median_error: float) -> bool:
    """Return whether a search with this `median_error` met drift, and has enough sequences to learn it from."""
    has_enough_rows = len(layout.lengths) > 1 and len(layout.rows) >= MIN_DRIFT_ROWS
    return has_enough_rows and MIN_DRIFT_ERROR < median_error < MAX_DRIFT_ERROR


def fit_span_drift(
    layout: RaggedLayout, activation: Tensor, token_ids: Tensor, knowledge: Knowledge
) -> CandidateForward:
    """Fine-tune a copy of the client, so that the row of each token moves to its projection on its sequence's span.

    Args:
        activation: `[row_count, hidden_size]`, the mixed rows.
        token_ids: `[row_count]`, the current guess in the order of the text.
    """
    settings, index = DEFAULT_SETTINGS.tuning, get_table_index(knowledge, ignores_signs=False)
    scorer = knowledge.scorer
    if not can_fine_tune(scorer, settings):
        return scorer
    lengths, predicted = layout.lengths.tolist(), index.project_rows(scorer.forward(layout, token_ids))
    bases = (torch.linalg.qr(rows.T).Q for rows in index.project_rows(activation).split(lengths))
    pairs = zip(predicted.split(lengths), bases, strict=True)
    targets = normalize(torch.cat([rows @ basis @ basis.T for rows, basis in pairs]))
    errors = compute_angular_error((predicted * targets).sum(-1))
    is_accepted = (errors < MAX_ERROR_RATIO * errors.median()) | (layout.index_in_sequence == 0)
    sample_weights = is_accepted / token_ids.bincount()[token_ids].sqrt()

    def compute_loss(rows: Tensor, activations: Tensor) -> Tensor:
        return (settings.angle_offset - (index.project_rows(activations) * targets[rows]).sum(-1)).sqrt()

    with fork_seeded_rng("span drift"):
        return fine_tune_scorer(scorer, layout, token_ids, errors, sample_weights, compute_loss, settings, attempt=0)
