"""The forward pass under every search attack: the activation of a row if its token is replaced by a candidate."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from transformers import PreTrainedModel

from splitaudit.models.devices import scale_batch_size
from splitaudit.models.parity import FORWARD_ERRORS, are_rows_close
from splitaudit.models.parts import ClientPrefix
from splitaudit.models.trunk_cache import TrunkCache

ROWS_PER_BATCH = 1024
# Attention is quadratic in a tree's size, so past this many branches, or the trunk's length, a second tree is cheaper.
MAX_BRANCHES = 256
# A batch reads at most this many cached rows for each row that it may compute.
CACHED_ROWS_PER_ROW = 4


@dataclass(frozen=True)
class RaggedLayout:
    """Concatenated sequences of any lengths, so that one index identifies a row.

    Attributes:
        lengths: `[sequence_count]`, the row count of each sequence.
        positions: `[row_count]`, the position id of each row.
    """

    lengths: Tensor
    positions: Tensor

    @classmethod
    def from_tokens(cls, token_ids: Tensor) -> "RaggedLayout":
        """Return the layout of `[sequence_count, length]` `token_ids`, with each sequence starting at position 0."""
        sequence_count, length = token_ids.shape
        positions = torch.arange(length, device=token_ids.device).repeat(sequence_count)
        return cls(torch.full((sequence_count,), length, device=token_ids.device), positions)

    @cached_property
    def starts(self) -> Tensor:
        """`[sequence_count]`, the index of each sequence's first row."""
        return self.lengths.cumsum(0) - self.lengths

    @cached_property
    def sequence(self) -> Tensor:
        """`[row_count]`, the index of each row's sequence."""
        return torch.repeat_interleave(self.lengths)

    @cached_property
    def rows(self) -> Tensor:
        """`[row_count]`, the row indices in ascending order."""
        return torch.arange(len(self.positions), device=self.positions.device)

    @cached_property
    def index_in_sequence(self) -> Tensor:
        """`[row_count]`, the index of each row within its sequence."""
        return self.rows - self.starts[self.sequence]

    def select_sequences(self, sequence_mask: Tensor) -> tuple["RaggedLayout", Tensor]:
        """Return the layout of the sequences in the `[sequence_count]` mask, and the indices of their rows."""
        rows = self.rows[sequence_mask[self.sequence]]
        return RaggedLayout(self.lengths[sequence_mask], self.positions[rows]), rows

    def mask_from_first_true(self, mask: Tensor) -> Tensor:
        """Return the `[row_count]` mask of the rows at or after the first true entry of `mask` in their sequence."""
        true_counts = mask.cumsum(0)
        return true_counts > (true_counts - mask.long())[self.starts][self.sequence]


class CandidateForward:
    """Runs a sequence and its candidates as one token tree: a trunk of tokens, and a one-token branch per candidate.

    Tree attention requires a model that applies a 4D mask. Each time the maximum length grows, its output is compared
    with that of ordinary forward passes. If they differ, `uses_trees` becomes false and each candidate runs as a
    separate sequence. The same check decides whether trunks can be cached.
    """

    def __init__(self, model: PreTrainedModel, cut_index: int, uses_trees: bool = True) -> None:
        self.prefix = ClientPrefix(model, cut_index).eval()
        self.config = model.config.get_text_config()
        self.device = model.device
        self.dtype = model.dtype
        self.vocabulary_size = model.get_input_embeddings().weight.shape[0]
        self.uses_trees = uses_trees
        self._cut_index = cut_index
        self._caches_trunks = cut_index > 0
        self._checked_length = 0

    def forward(self, layout: RaggedLayout, token_ids: Tensor) -> Tensor:
        """Compute the `[row_count, hidden_size]` activations of the `[row_count]` `token_ids`."""
        return self.compute_candidate_activations(layout, token_ids, layout.rows, token_ids)

    def create_trunk_cache(self, layout: RaggedLayout) -> TrunkCache:
        """Return an empty cache for the queries of one search of `layout`. It is valid only for these weights."""
        return TrunkCache(len(layout.positions), self._cut_index, self.config.num_hidden_layers, self.device)

    @torch.no_grad()
    def compute_candidate_activations(
        self,
        layout: RaggedLayout,
        token_ids: Tensor,
        row_indices: Tensor,
        candidate_ids: Tensor,
        trunks: TrunkCache | None = None,
    ) -> Tensor:
        """Compute the activation at the cut for each single-token substitution.

        Args:
            token_ids: `[row_count]`, the prefix tokens of all sequences, concatenated as in `layout`.
            row_indices: `[query_count]`, the index in `token_ids` that each query replaces. It must not be empty.
            candidate_ids: `[query_count]`, the replacement tokens.
            trunks: Saves running again the prefixes that earlier calls have run.

        Returns:
            A tensor of shape `[query_count, hidden_size]`.
        """
        self.check_tree_support(int(layout.lengths.max()))
        trunks = trunks if self.uses_trees and self._caches_trunks else None
        return self._run_queries(layout, token_ids, row_indices, candidate_ids, self.uses_trees, trunks)

    def _run_queries(
        self,
        layout: RaggedLayout,
        token_ids: Tensor,
        row_indices: Tensor,
        candidate_ids: Tensor,
        uses_trees: bool,
        trunks: TrunkCache | None = None,
    ) -> Tensor:
        """Pack the queries into trees, each with its uncached trunk and then its branches, and run them."""
        cached_lengths = torch.zeros_like(layout.lengths)
        if trunks:
            trunks.token_ids.masked_fill_(layout.mask_from_first_true(trunks.token_ids != token_ids), -1)
            cached_lengths.index_add_(0, layout.sequence, (trunks.token_ids >= 0).long())
        # For each query. One whose candidate is the current token is read from the trunk, unless that is cached.
        sequences, depths = layout.sequence[row_indices], layout.index_in_sequence[row_indices]
        is_branch = (candidate_ids != token_ids[row_indices]) | (depths < cached_lengths[sequences])
        max_length = int(layout.lengths.max())
        max_branches = max(MAX_BRANCHES, max_length) if uses_trees else 0
        tree_indices, branch_ranks = _assign_trees(sequences, row_indices, is_branch, max_branches)
        # For each tree.
        offsets = _compute_group_maxima(tree_indices, depths.minimum(cached_lengths[sequences]))
        trunk_lengths = _compute_group_maxima(tree_indices, depths + ~is_branch) - offsets
        tree_sizes = trunk_lengths + _compute_group_maxima(tree_indices, (branch_ranks + 1) * is_branch)
        first_rows = _compute_group_maxima(tree_indices, row_indices - depths) + offsets

        query_slots = torch.where(is_branch, trunk_lengths[tree_indices] + branch_ranks, depths - offsets[tree_indices])
        row_budget = scale_batch_size(ROWS_PER_BATCH, self.device)
        min_size = int(offsets.max()) // CACHED_ROWS_PER_ROW if trunks else 0
        activations = None
        for batch_trees, query_indices, batch_indices in _iterate_batches(
            tree_sizes, tree_indices, row_budget, min_size
        ):
            slots = torch.arange(int(tree_sizes[batch_trees[0]]), device=self.device)
            trunk_mask = slots < trunk_lengths[batch_trees, None]
            source_rows = first_rows[batch_trees, None] + slots * trunk_mask
            source_rows[batch_indices, query_slots[query_indices]] = row_indices[query_indices]
            input_ids = token_ids[source_rows]
            input_ids[batch_indices, query_slots[query_indices]] = candidate_ids[query_indices]
            inputs = {"input_ids": input_ids, "position_ids": layout.positions[source_rows]}
            if trunks:
                hidden = self._run_after_cache(layout, trunks, offsets[batch_trees], source_rows, trunk_mask, inputs)
            elif uses_trees:
                mask = self.build_tree_mask(layout.index_in_sequence[source_rows], trunk_mask)
                hidden = self.prefix(**inputs, attention_mask=mask)
            else:
                hidden = self.prefix(**inputs, attention_mask=torch.ones_like(input_ids))
            if activations is None:
                activations = hidden.new_empty(len(row_indices), hidden.shape[-1])
            activations[query_indices] = hidden[batch_indices, query_slots[query_indices]]
        assert activations is not None, "row_indices is empty"
        return activations

    def _run_after_cache(
        self,
        layout: RaggedLayout,
        trunks: TrunkCache,
        cached_lengths: Tensor,
        rows: Tensor,
        trunk_mask: Tensor,
        inputs: dict[str, Tensor],
    ) -> Tensor:
        """Run `[tree_count, slot_count]` `rows` after `[tree_count]` `cached_lengths` rows, and store their trunks."""
        cached_depths = torch.arange(int(cached_lengths.max()), device=self.device).expand(len(rows), -1)
        cached_mask = cached_depths < cached_lengths[:, None]
        cache = trunks.gather_rows(layout.starts[layout.sequence[rows[:, :1]]] + cached_depths * cached_mask)
        depths = torch.cat([cached_depths, layout.index_in_sequence[rows]], 1)
        mask = self.build_tree_mask(depths, torch.cat([cached_mask, trunk_mask], 1), cached_depths.shape[1])
        hidden = self.prefix(cache, **inputs, attention_mask=mask)
        trunks.store_rows(cache, rows, inputs["input_ids"], trunk_mask)
        return hidden

    def build_tree_mask(self, depths: Tensor, trunk_mask: Tensor, cached_count: int = 0) -> Tensor | dict[str, Tensor]:
        """Build the mask under which each slot attends to itself and to the trunk slots before its depth.

        Args:
            depths: `[tree_count, slot_count]`, the index of each slot's token in its sequence.
            trunk_mask: `[tree_count, slot_count]`, true for the slots of the trunk.
            cached_count: The number of leading slots that are in a KV cache, and so are not queries.

        Returns:
            An additive mask of shape `[tree_count, 1, slot_count - cached_count, slot_count]`, or one for each layer
            type if the model has several.
        """
        distances = depths[:, cached_count:, None] - depths[:, None, :]
        slots = torch.arange(depths.shape[1], device=self.device)
        diagonal = slots[cached_count:, None] == slots
        visible = (trunk_mask[:, None, :] & (distances > 0)) | diagonal
        window = getattr(self.config, "sliding_window", None)
        masks = {}
        for layer_type in set(getattr(self.config, "layer_types", None) or ["sliding_attention"]):
            allowed = visible & (distances < window) if window and layer_type == "sliding_attention" else visible
            additive_mask = torch.zeros_like(allowed, dtype=self.dtype)
            masks[layer_type] = additive_mask.masked_fill_(~allowed, torch.finfo(self.dtype).min)[:, None]
        return masks if len(masks) > 1 else next(iter(masks.values()))

    def check_tree_support(self, length: int) -> None:
        """Clear `uses_trees` unless tree attention matches ordinary forward passes on `length` random tokens."""
        if not self.uses_trees or length <= self._checked_length:
            return
        random_ids = torch.randint(self.vocabulary_size, (length + 3,), generator=torch.Generator().manual_seed(0))
        token_ids, candidate_ids = random_ids.to(self.device).split([length, 3])
        layout = RaggedLayout.from_tokens(token_ids[None])
        row_indices = layout.rows[[0, length // 2, -1]]
        expected = self._run_queries(layout, token_ids, row_indices, candidate_ids, uses_trees=False)

        def is_exact(trunks: TrunkCache | None) -> bool:
            try:
                if trunks:
                    self._run_queries(layout, token_ids, row_indices[1:2], candidate_ids[1:2], True, trunks)
                actual = self._run_queries(layout, token_ids, row_indices, candidate_ids, True, trunks)
                return are_rows_close(actual, expected, self.dtype)
            except torch.OutOfMemoryError:
                raise
            except FORWARD_ERRORS:
                return False

        # Exact trees after a cache imply exact trees.
        self._caches_trunks = self._caches_trunks and is_exact(self.create_trunk_cache(layout))
        self.uses_trees = self._caches_trunks or is_exact(None)
        self._checked_length = length


def _assign_trees(
    sequence_indices: Tensor, row_indices: Tensor, is_branch: Tensor, max_branches: int
) -> tuple[Tensor, Tensor]:
    """Group the queries of each sequence into trees. All tensors are `[query_count]`.

    Args:
        max_branches: The limit for one tree. With 0, each branch gets a separate tree, which is an ordinary sequence.

    Returns:
        The index of each query's tree, and the query's rank among the branches of that tree.
    """
    order = row_indices.argsort(stable=True)
    # The number of earlier branches in the same sequence.
    ranks = torch.empty_like(row_indices)
    ranks[order] = is_branch[order].cumsum(0) - is_branch[order].long()
    minimum_ranks = -_compute_group_maxima(sequence_indices, -ranks)
    ranks -= minimum_ranks[sequence_indices]
    if max_branches:
        tree_in_sequence = ranks // max_branches
        branch_ranks = ranks % max_branches
    else:
        tree_in_sequence = (ranks + 1) * is_branch
        branch_ranks = torch.zeros_like(ranks)
    tree_keys = sequence_indices * (int(tree_in_sequence.max()) + 1) + tree_in_sequence
    return tree_keys.unique(return_inverse=True)[1], branch_ranks


def _compute_group_maxima(group_indices: Tensor, values: Tensor) -> Tensor:
    maxima = values.new_zeros(int(group_indices.max()) + 1)
    return maxima.scatter_reduce_(0, group_indices, values, "amax", include_self=False)


def _iterate_batches(
    tree_sizes: Tensor, tree_indices: Tensor, row_budget: int, min_size: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Batch trees of similar size, largest first, into at most `row_budget` padded rows or a single tree.

    Args:
        tree_sizes: `[tree_count]`, the slot count of each tree.
        tree_indices: `[query_count]`, the tree of each query.
        min_size: A smaller tree takes this much of the budget.

    Yields:
        The indices of the batch's trees, the indices of their queries, and the batch index of each such query.
    """
    trees_by_size = tree_sizes.argsort(descending=True, stable=True)
    size_ranks, query_indices = trees_by_size.argsort()[tree_indices].sort()
    sorted_sizes = tree_sizes[trees_by_size].tolist()
    start = 0
    while start < len(sorted_sizes):
        stop = start + max(1, row_budget // max(sorted_sizes[start], min_size))
        # Padding may waste at most about half of a batch, unless it is small anyway.
        while sorted_sizes[start] * (stop - start) > row_budget // 8 and (
            2 * sum(sorted_sizes[start:stop]) < sorted_sizes[start] * len(sorted_sizes[start:stop])
        ):
            stop = start + (stop - start) // 2
        queries = slice(*torch.searchsorted(size_ranks, size_ranks.new_tensor([start, stop])).tolist())
        yield trees_by_size[start:stop], query_indices[queries], size_ranks[queries] - start
        start = stop
