"""Prefixes that grow by one token at a time, for a search that decodes from left to right."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer

from splitaudit.models.candidate_forward import CandidateForward, RaggedLayout
from splitaudit.models.parity import FORWARD_ERRORS, are_rows_close
from splitaudit.models.trunk_cache import create_cache_layer

# From a KV cache or None, and the keyword arguments of a stock model's `forward`, to `[batch, rows, width]` states.
ModelCall = Callable[..., Tensor]


class Prefixes:
    """A batch of prefixes of one length, which starts as one empty prefix. Every call recomputes them.

    Args:
        scorer: Computes the activations at the cut.
        run_model: Computes the states that `extend` returns. By default these are the activations too.
    """

    def __init__(self, scorer: CandidateForward, run_model: ModelCall | None = None) -> None:
        self._scorer = scorer
        self._run_model = run_model or scorer.prefix
        # Both are `[prefix_count, length]`.
        self._token_ids = self._positions = torch.empty(1, 0, dtype=torch.long, device=scorer.device)

    def extend(self, parent_indices: Tensor, token_ids: Tensor, positions: Tensor) -> Tensor:
        """Replace the prefixes by those at `parent_indices`, each with one more token. Arguments are `[new_count]`.

        Returns:
            The `[new_count, width]` states of the new tokens.
        """
        self._token_ids = torch.cat([self._token_ids[parent_indices], token_ids[:, None]], 1)
        self._positions = torch.cat([self._positions[parent_indices], positions[:, None]], 1)
        return self._run_last_tokens(parent_indices)[:, -1]

    def compute_candidate_activations(self, indices: Tensor, candidate_ids: Tensor, positions: Tensor) -> Tensor:
        """Compute the activation of each candidate as the next token of a prefix. `run_model` must be the default.

        Args:
            indices: `[query_count]`, the prefixes.
            candidate_ids: `[query_count, candidate_count]`.
            positions: `[query_count]`, the position id of the next token.

        Returns:
            `[query_count, candidate_count, hidden_size]`.
        """
        token_ids = torch.cat([self._token_ids[indices], candidate_ids[:, :1]], 1)
        all_positions = torch.cat([self._positions[indices], positions[:, None]], 1)
        layout = RaggedLayout(torch.full_like(indices, token_ids.shape[1]), all_positions.flatten())
        rows = (layout.starts + layout.lengths - 1).repeat_interleave(candidate_ids.shape[1])
        activations = self._scorer.compute_candidate_activations(
            layout, token_ids.flatten(), rows, candidate_ids.flatten()
        )
        return activations.unflatten(0, candidate_ids.shape)

    def _run_last_tokens(self, parent_indices: Tensor) -> Tensor:
        mask = torch.ones_like(self._token_ids)
        return self._run_model(None, input_ids=self._token_ids, attention_mask=mask, position_ids=self._positions)


class CachedPrefixes(Prefixes):
    """Keeps the keys and values of the prefixes, so that a candidate costs the forward pass of one token."""

    def __init__(self, scorer: CandidateForward, run_model: ModelCall | None = None) -> None:
        super().__init__(scorer, run_model)
        self._layers = [DynamicLayer() for _ in range(scorer.config.num_hidden_layers)]

    def compute_candidate_activations(self, indices: Tensor, candidate_ids: Tensor, positions: Tensor) -> Tensor:
        return self._run_branches(self._select_cache(indices), self._token_ids.shape[1], candidate_ids, positions)

    def _run_last_tokens(self, parent_indices: Tensor) -> Tensor:
        cache, length = self._select_cache(parent_indices), self._token_ids.shape[1] - 1
        self._layers = cache.layers
        return self._run_branches(cache, length, self._token_ids[:, -1:], self._positions[:, -1])

    def _run_branches(self, cache: Cache, length: int, token_ids: Tensor, positions: Tensor) -> Tensor:
        """Run each of `[prefix_count, branch_count]` `token_ids` after the `length` tokens in `cache`."""
        depths = torch.arange(length + token_ids.shape[1], device=token_ids.device).clamp_max(length)
        depths = depths.expand(len(token_ids), -1)
        mask = self._scorer.build_tree_mask(depths, depths < length, length)
        position_ids = positions[:, None].expand_as(token_ids)
        return self._run_model(cache, input_ids=token_ids, attention_mask=mask, position_ids=position_ids)

    def _select_cache(self, indices: Tensor) -> Cache:
        """Return a new cache of the prefixes at `indices`. Updating it leaves the stored one unchanged."""
        if not self._layers[0].is_initialized:
            return Cache([DynamicLayer() for _ in self._layers])
        keeps_all = torch.equal(indices, torch.arange(len(self._layers[0].keys), device=indices.device))

        def select_rows(states: Tensor) -> Tensor:
            return states if keeps_all else states[indices.to(states.device)]

        return Cache([create_cache_layer(select_rows(layer.keys), select_rows(layer.values)) for layer in self._layers])


def choose_prefixes_class(scorer: CandidateForward, run_model: ModelCall, max_length: int) -> type[Prefixes]:
    """Return `CachedPrefixes` if it matches ordinary forward passes of `scorer` and `run_model`, or else `Prefixes`."""
    scorer.check_tree_support(max_length)
    if not scorer.uses_trees:
        return Prefixes
    token_ids = torch.randint(scorer.vocabulary_size, (3, 2), generator=torch.Generator().manual_seed(0))
    token_ids, zero = token_ids.to(scorer.device), torch.zeros(1, dtype=torch.long, device=scorer.device)

    def run_example(prefixes_class: type[Prefixes]) -> list[Tensor]:
        prefixes, full_prefixes = prefixes_class(scorer), prefixes_class(scorer, run_model)
        for position in range(2):
            prefixes.extend(zero, token_ids[position, :1], zero + position)
            states = full_prefixes.extend(zero, token_ids[position, :1], zero + position)
        return [states, prefixes.compute_candidate_activations(zero, token_ids[2:], zero + 2)]

    expected = run_example(Prefixes)
    try:
        pairs = [*zip(run_example(CachedPrefixes), expected, strict=True)]
    except torch.OutOfMemoryError:
        raise
    except FORWARD_ERRORS:
        return Prefixes
    return CachedPrefixes if all(are_rows_close(*pair, scorer.dtype) for pair in pairs) else Prefixes
