"""Choosing what a part of a split model keeps between the steps of a generation."""

from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache

from splitaudit.models.loading import suppress_library_logging
from splitaudit.models.parity import FORWARD_ERRORS, are_rows_close
from splitaudit.models.parts import ClientModel, RowHistory, ServerModel

GenerationCache: TypeAlias = Cache | RowHistory

_supports_cache: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def create_generation_cache(part: nn.Module) -> GenerationCache:
    """Return an empty `DynamicCache` if `part` computes the same rows with one as without, or else a `RowHistory`.

    Some families need a cache class of their own, keep their state elsewhere, or ignore the cache.
    """
    assert isinstance(part, ClientModel | ServerModel), "the latent system does not generate"
    if part not in _supports_cache:
        _supports_cache[part] = _matches_uncached_forward(part)
    return DynamicCache(config=part.body.config) if _supports_cache[part] else RowHistory()


@torch.no_grad()
def _matches_uncached_forward(part: ClientModel | ServerModel) -> bool:
    """Compare a left-padded prompt and two cached steps with one uncached forward pass, with dropout off."""
    body, generator = part.eval().body, torch.Generator().manual_seed(0)
    mask = torch.tensor([[1, 1, 1, 1, 1], [0, 1, 1, 1, 1]], device=body.device)
    position_ids = (mask.cumsum(1) - 1).clamp_min(0)
    if isinstance(part, ServerModel):
        rows = torch.randn(*mask.shape, part.width, generator=generator).to(body.device, body.dtype)
    else:
        rows = torch.randint(len(body.get_input_embeddings().weight), mask.shape, generator=generator).to(body.device)

    def run_rows(cache: Cache | None, start: int, stop: int) -> Tensor:
        inputs: dict[str, Any] = {"attention_mask": mask[:, :stop], "position_ids": position_ids[:, start:stop]}
        if isinstance(part, ServerModel):
            return part(rows[:, start:stop], cache, **inputs)
        return part(lambda activation: activation, cache, input_ids=rows[:, start:stop], **inputs)

    with suppress_library_logging():
        expected = run_rows(None, 0, 5)
        try:
            cache = DynamicCache(config=body.config)
            actual = torch.cat([run_rows(cache, *bounds) for bounds in ((0, 3), (3, 4), (4, 5))], 1)
            return are_rows_close(actual[:, 2:], expected[:, 2:], body.dtype)
        except torch.OutOfMemoryError:
            raise
        except FORWARD_ERRORS:
            return False
