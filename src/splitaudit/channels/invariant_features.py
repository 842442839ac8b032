"""Features of a frame that some secret key leaves unchanged. `dependence.py` tests them against the text.

Each function maps `[sequence_count, row_count, width]` rows to `[sequence_count, ...]` features that do not depend on
the rows' overall scale, apart from a shift. A feature of a zero row, which was not sent, may be NaN or infinite.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

# The features of single rows, and of pairs of rows, use this many of the positions at which the texts differ.
MAX_POSITION_COUNT = 128
# The number of evenly spaced columns, quantiles or singular values that a feature keeps.
MAX_COLUMN_COUNT = 64


def iter_feature_pairs(observed: Tensor, reference: Tensor, token_ids: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Yield each statistic's description, and its `[sequence_count, feature_count]` observed and expected features.

    Args:
        observed: `[sequence_count, row_count, width]`, the activations that the server saw.
        reference: The same shape: the public model's activations for `token_ids`.
        token_ids: `[sequence_count, row_count]`, the true text.
    """
    positions = (token_ids != token_ids[0]).any(0).nonzero()[:MAX_POSITION_COUNT, 0]
    if not len(positions):
        return
    for description, compute_features in _FRAME_FEATURES.items():
        yield description, compute_features(observed).flatten(1), compute_features(reference).flatten(1)
    observed = observed[:, positions]
    reference = reference[:, positions]
    for description, compute_features in _ROW_FEATURES.items():
        yield description, compute_features(observed).flatten(1), compute_features(reference).flatten(1)
    # This needs no model, so it survives any fixed map of the rows.
    is_equal = token_ids[:, positions, None] == token_ids[:, None, positions]
    yield "the similarity of the rows of equal tokens", _compute_row_cosines(observed), _select_pairs(is_equal.float())


def _normalize_rows(rows: Tensor) -> Tensor:
    return rows / rows.norm(dim=-1, keepdim=True)


def _select_columns(values: Tensor) -> Tensor:
    width = values.shape[-1]
    return values[..., torch.linspace(0, width - 1, min(width, MAX_COLUMN_COUNT)).round().long()]


def _select_pairs(matrices: Tensor) -> Tensor:
    """Return the entries above the diagonal of `[sequence_count, size, size]` matrices."""
    size = matrices.shape[1]
    first, second = torch.triu_indices(size, size, offset=1)
    return matrices[:, first, second]


def _compute_log_norms(rows: Tensor) -> Tensor:
    return rows.norm(dim=-1).log()


def _compute_quantiles(rows: Tensor) -> Tensor:
    return _select_columns(_normalize_rows(rows).sort().values)


def _compute_row_cosines(rows: Tensor) -> Tensor:
    """The mean direction is removed, as an offset that all rows share would dominate the cosines."""
    directions = _normalize_rows(rows)
    directions = _normalize_rows(directions - directions.nanmean(1, keepdim=True))
    return _select_pairs(directions @ directions.mT)


def _compute_column_cosines(rows: Tensor) -> Tensor:
    columns = _normalize_rows(_select_columns(rows).mT)
    return _select_pairs(columns @ columns.mT)


def _compute_span_projector(rows: Tensor) -> Tensor:
    """The projector is constant if there are at least as many rows as columns."""
    basis = _select_columns(torch.linalg.qr(rows.mT).Q.mT)
    return _select_pairs(basis.mT @ basis)


def _compute_spectrum(rows: Tensor) -> Tensor:
    return _select_columns(torch.linalg.svdvals(_normalize_rows(rows).nan_to_num(0, 0, 0))) / rows.shape[1] ** 0.5


# These compare the rows at equal positions.
_ROW_FEATURES: dict[str, Callable[[Tensor], Tensor]] = {
    "each row's norm": _compute_log_norms,
    "each row's sorted values": _compute_quantiles,
    "each row's absolute values": lambda rows: _select_columns(_normalize_rows(rows)).abs(),
    "the angles between a sequence's rows": _compute_row_cosines,
}
# These do not depend on the order of the rows.
_FRAME_FEATURES: dict[str, Callable[[Tensor], Tensor]] = {
    "the set of a sequence's row norms": lambda rows: _select_columns(_compute_log_norms(rows).sort().values),
    "the mean of a sequence's sorted rows": lambda rows: _compute_quantiles(rows).nanmean(1),
    "the angles between a sequence's columns": _compute_column_cosines,
    "the span of each sequence's rows": _compute_span_projector,
    "the singular values of each sequence's rows": _compute_spectrum,
}
