"""Find each row's nearest keys. A quarter of the features suffice for a row that clearly matches one."""

import torch
from torch import Tensor

from splitaudit.attacks.nearest import find_nearest_tokens
from splitaudit.attacks.standard.likelihood import compute_chance_cosine
from splitaudit.attacks.standard.token_index import compute_key_cosines

FEATURE_FRACTION = 1 / 4
# The keys that are rescored with all features, for each entry of the shortlist.
POOL_FACTOR = 4
# A key with this multiple of the chance cosine stands out from chance in the selected features too.
MIN_CHANCE_RATIO = 2.25
TRIAL_ROW_COUNT = 64
KEY_SAMPLE_STRIDE = 16


def find_shortlist(projections: Tensor, keys: Tensor, count: int) -> Tensor:
    """Return `[row_count, count]` token ids, best first, for `[row_count, feature_count]` projections of norm 1.

    The first rows are compared with all features. If most have no clear match, as under noise, so are the others.
    """
    min_cosine = MIN_CHANCE_RATIO * compute_chance_cosine(keys)
    trial, others = projections.tensor_split([TRIAL_ROW_COUNT])
    trial_ids = find_nearest_tokens(trial, keys, count)
    if len(others) < TRIAL_ROW_COUNT or compute_key_cosines(keys, trial, trial_ids[:, :1]).median() < min_cosine:
        return torch.cat([trial_ids, find_nearest_tokens(others, keys, count)])
    energies = keys[::KEY_SAMPLE_STRIDE].float().square().sum(0)
    features = energies.topk(int(FEATURE_FRACTION * len(energies))).indices.sort().values
    pool_ids = find_nearest_tokens(others[:, features], keys[:, features], POOL_FACTOR * count)
    cosines, indices = compute_key_cosines(keys, others, pool_ids).topk(trial_ids.shape[1])
    token_ids, is_unclear = pool_ids.gather(1, indices), cosines[:, 0] < min_cosine
    token_ids[is_unclear] = find_nearest_tokens(others[is_unclear], keys, count)
    return torch.cat([trial_ids, token_ids])
