"""Auxiliary data that any attacker has: text sampled from the public model."""

import torch
from torch import Tensor

from splitaudit.attacks.base import Knowledge
from splitaudit.attacks.cache import load_or_compute
from splitaudit.models.generation_cache import create_generation_cache
from splitaudit.models.loading import get_position_limit
from splitaudit.models.parts import ClientModel

SEQUENCE_COUNT = 128
SEQUENCE_LENGTH = 32


def get_auxiliary_tokens(knowledge: Knowledge) -> Tensor:
    """Return `[sequence_count, length]` token ids: `knowledge.public_text`, or else a cached sample from the model."""
    if knowledge.public_text is not None:
        return knowledge.public_text.to(knowledge.device)
    return load_or_compute(knowledge, "public text", lambda: {"tokens": _sample_sequences(knowledge)})["tokens"]


def find_most_frequent_token(knowledge: Knowledge) -> Tensor:
    """Return the id of the most frequent auxiliary token, as a scalar tensor."""
    return get_auxiliary_tokens(knowledge).flatten().bincount().argmax()


@torch.no_grad()
def _sample_sequences(knowledge: Knowledge) -> Tensor:
    """Sample from the model with a fixed seed, starting each sequence with a uniformly random token."""
    model = knowledge.model
    vocabulary_size = knowledge.scorer.vocabulary_size
    generator = torch.Generator().manual_seed(0)
    columns = [torch.randint(vocabulary_size, (SEQUENCE_COUNT, 1), generator=generator).to(model.device)]
    unsplit_model = ClientModel(model, range(0))
    cache = create_generation_cache(unsplit_model)
    for _ in range(min(SEQUENCE_LENGTH, get_position_limit(model)) - 1):
        logits = unsplit_model.head(unsplit_model(lambda rows: rows, cache, input_ids=columns[-1])[:, -1])
        # Inverse transform sampling is many times faster on a CPU than torch.multinomial.
        uniform_samples = torch.rand(SEQUENCE_COUNT, 1, generator=generator).to(model.device)
        next_ids = torch.searchsorted(logits.float().softmax(-1).cumsum(-1), uniform_samples)
        columns.append(next_ids.clamp_max(vocabulary_size - 1))
    return torch.cat(columns, 1)
