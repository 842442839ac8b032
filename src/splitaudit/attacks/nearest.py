"""Exact top-k search by inner product, without a full rows-by-vocabulary matrix."""

import torch
from torch import Tensor

from splitaudit.models.devices import scale_batch_size

SCORES_PER_BATCH = 2**23
GROUP_SIZE = 64


def find_nearest_tokens(queries: Tensor, keys: Tensor, count: int) -> Tensor:
    """Find the `count` keys with the largest inner product with each query.

    Args:
        queries: `[query_count, width]`.
        keys: `[vocabulary_size, width]`.

    Returns:
        `[query_count, min(count, vocabulary_size)]` key indices, best first.
    """
    batch_size = max(128, scale_batch_size(SCORES_PER_BATCH, keys.device) // len(keys))
    batches = queries.split(batch_size)
    count = min(count, len(keys))
    return torch.cat([compute_topk_indices(batch.to(keys.dtype) @ keys.T, count) for batch in batches])


def compute_topk_indices(scores: Tensor, count: int) -> Tensor:
    """Compute `scores.topk(count).indices` for `[row_count, column_count]` scores.

    Groups of columns are first ranked by their maxima, because on a CPU `amax` is vectorized and `topk` is not.
    """
    row_count, column_count = scores.shape
    group_count = column_count // GROUP_SIZE
    if group_count <= count:
        return scores.topk(count).indices
    grouped_count = group_count * GROUP_SIZE
    best_groups = scores[:, :grouped_count].unflatten(1, (GROUP_SIZE, group_count)).amax(1).topk(count).indices
    group_columns = best_groups[:, :, None] + group_count * torch.arange(GROUP_SIZE, device=scores.device)
    ungrouped_columns = torch.arange(grouped_count, column_count, device=scores.device).expand(row_count, -1)
    columns = torch.cat([group_columns.flatten(1), ungrouped_columns], 1)
    return columns.gather(1, scores.gather(1, columns).topk(count).indices)
