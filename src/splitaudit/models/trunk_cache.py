"""The attention keys and values of a search's current tokens, so that a candidate costs one token's forward pass."""

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer


def create_cache_layer(keys: Tensor, values: Tensor) -> DynamicLayer:
    """Wrap `[batch_size, head_count, length, head_width]` tensors. Updating the layer leaves them unchanged."""
    layer = DynamicLayer()
    layer.lazy_initialization(keys, values)
    layer.keys, layer.values = keys, values
    return layer


class TrunkCache:
    """Holds an entry for each row of one layout, in the first `cut_index` of `block_count` blocks.

    Attributes:
        token_ids: `[row_count]`, the token of each entry, or -1 if it has none or an earlier token has changed.
    """

    def __init__(self, row_count: int, cut_index: int, block_count: int, device: torch.device) -> None:
        self.token_ids = torch.full((row_count,), -1, device=device)
        self._cut_index = cut_index
        self._block_count = block_count
        # For each block: its keys and its values, as `[row_count, head_count, head_width]`.
        self._states: list[list[Tensor]] = []

    def gather_rows(self, rows: Tensor) -> Cache:
        """Return a cache of the `[batch_size, length]` `rows`."""
        layers = [
            create_cache_layer(*(states[rows.to(states.device)].transpose(1, 2) for states in pair))
            for pair in (self._states if rows.numel() else ())
        ]
        return Cache(layers + [DynamicLayer() for _ in range(self._block_count - len(layers))])

    def store_rows(self, cache: Cache, rows: Tensor, token_ids: Tensor, mask: Tensor) -> None:
        """Store the last `length` entries of `cache` where `mask` is true. The tensors are `[batch_size, length]`."""
        pairs = [(layer.keys, layer.values) for layer in cache.layers[: self._cut_index]]
        if not self._states:
            # Padding reads entries that were never written, and a NaN would pass its mask.
            self._states = [[new.new_zeros(len(self.token_ids), *new.shape[1::2]) for new in pair] for pair in pairs]
        batch_indices, slots = mask.nonzero(as_tuple=True)
        rows = rows[batch_indices, slots]
        self.token_ids[rows] = token_ids[batch_indices, slots]
        for stored_pair, pair in zip(self._states, pairs, strict=True):
            for stored, new in zip(stored_pair, pair, strict=True):
                device = stored.device
                stored[rows.to(device)] = new[batch_indices.to(device), :, slots.to(device) - mask.shape[1]]
