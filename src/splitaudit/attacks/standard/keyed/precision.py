"""Candidates in float32. In some models, bfloat16 arithmetic changes a few rows by as much as a wrong token does."""

import torch

from splitaudit.attacks.base import Knowledge
from splitaudit.common.wire import Cut
from splitaudit.models.candidate_forward import CandidateForward
from splitaudit.models.lazy_model import LazyModel


def has_float32_alternative(knowledge: Knowledge) -> bool:
    """Return whether `knowledge.scorer` has less precision than float32, and its weights can be loaded again."""
    return knowledge.scorer.dtype != torch.float32 and bool(knowledge.weights.files)


def load_float32_scorer(knowledge: Knowledge) -> CandidateForward:
    """Load a second copy of the weights before the cut. It requires `has_float32_alternative`."""
    directory, cut_index = str(knowledge.weights.files[0].parent), knowledge.server_block_range.start
    weights = LazyModel.load(directory, knowledge.device, torch.float32, Cut.parse(str(cut_index)))
    return CandidateForward(weights.partial_model, cut_index)
