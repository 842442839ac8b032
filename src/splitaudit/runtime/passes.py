"""Recorded forward passes, and the capture steps that a tree of cached passes forms.

A pass that uses a key-value cache continues an earlier one. Beam search, draft tokens and a reused prefix make several
passes continue the same rows. Each branch becomes a sequence with its whole context, so that an attack can read it.
"""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from splitaudit.capture.format import Step
from splitaudit.common.wire import GRADIENTS, IGNORED_LABEL


@dataclass(eq=False)
class CacheContent:
    """Which recorded rows a key-value cache holds. The cache keeps this object alive."""

    last_pass: "ForwardPass"
    # `[cache_batch_size]`: for each sequence in the cache, its batch index in `last_pass`.
    batch_indices: Tensor

    def __post_init__(self) -> None:
        self.last_pass.tree.cache_contents.add(self)

    def __deepcopy__(self, memo: dict) -> "CacheContent":
        return self

    def __reduce__(self) -> tuple:
        # A cache that is saved must not contain the recorded tensors.
        return type(None), ()


@dataclass(eq=False)
class PassTree:
    """The passes that are written together, in the order in which they ran."""

    passes: list["ForwardPass"] = field(default_factory=list)
    cache_contents: "weakref.WeakSet[CacheContent]" = field(default_factory=weakref.WeakSet)

    @property
    def is_finished(self) -> bool:
        return not self.cache_contents and not any(forward_pass.pending_gradients for forward_pass in self.passes)

    def pop_steps(self) -> list[Step]:
        """Return steps that cover every row. A row that an earlier sequence has is repeated as a template row."""
        passes, self.passes = self.passes, []
        steps = []
        for forward_pass in reversed(passes):
            forward_pass.is_written = True
            batch_indices = (~forward_pass.covered_mask).any(1).nonzero()[:, 0]
            if len(batch_indices):
                steps.append(_join_branch(forward_pass, batch_indices))
        return steps


@dataclass(eq=False)
class ForwardPass:
    # Each is `[batch_size, row_count, ...]`, under its key in a capture.
    tensors: Step
    tree: PassTree
    # The number of rows in the cache before this pass, and the pass that produced the last of them.
    cached_length: int = 0
    parent: "ForwardPass | None" = None
    # `[batch_size]`: each sequence's batch index in `parent`.
    parent_indices: Tensor | None = None
    is_answer: bool = False
    # Whether the documents that are packed into one row attend to each other.
    has_shared_context: bool = False
    pending_gradients: set[str] = field(default_factory=set)
    # Tensors that were not part of the autograd graph when the server's block returned.
    unhooked_tensors: dict[str, Tensor] = field(default_factory=dict)
    is_written: bool = False

    def __post_init__(self) -> None:
        self.batch_size, self.row_count = self.tensors["activation"].shape[:2]
        # `[batch_size, row_count]`: the rows that a step already scores.
        self.covered_mask = torch.zeros(self.batch_size, self.row_count, dtype=torch.bool)
        self.tree.passes.append(self)


def _walk_branch(last_pass: ForwardPass, batch_indices: Tensor) -> Iterator[tuple[ForwardPass, Tensor, int]]:
    """Yield each pass from `last_pass` to the root, its batch indices, and how many of its rows the cache kept."""
    forward_pass, end = last_pass, last_pass.cached_length + last_pass.row_count
    while True:
        if end > forward_pass.cached_length:
            yield forward_pass, batch_indices, end - forward_pass.cached_length
            end = forward_pass.cached_length
        if forward_pass.parent is None or forward_pass.parent_indices is None:
            return
        batch_indices = forward_pass.parent_indices[batch_indices]
        forward_pass = forward_pass.parent


def _join_branch(last_pass: ForwardPass, batch_indices: Tensor) -> Step:
    branch = list(_walk_branch(last_pass, batch_indices))[::-1]
    has_answer = any(forward_pass.is_answer for forward_pass, _, _ in branch)
    parts = []
    for forward_pass, indices, row_count in branch:
        part = {key: value[indices, :row_count] for key, value in forward_pass.tensors.items()}
        is_repeat = (indices[:, None] == indices).tril(-1).any(1)
        covered_mask = forward_pass.covered_mask[indices, :row_count] | is_repeat[:, None]
        forward_pass.covered_mask[indices, :row_count] = True
        part["template_rows"] = covered_mask | part.get("template_rows", False)
        if has_answer and "input_ids" in part:
            token_ids = part["input_ids"]
            part["labels"] = token_ids if forward_pass.is_answer else torch.full_like(token_ids, IGNORED_LABEL)
        parts.append(part)
    step = {}
    for key in dict.fromkeys(key for part in parts for key in part):
        values = [part[key] if key in part else _make_default(key, part) for part in parts]
        if all(value is not None for value in values):
            step[key] = torch.cat(values, 1)  # type: ignore[arg-type]
    if not step["template_rows"].any():
        del step["template_rows"]
    if last_pass.has_shared_context:
        step["shared_context"] = torch.tensor(True)
    return step


def _make_default(key: str, part: Step) -> Tensor | None:
    """Return the value of `key` for a pass that lacks it, or None if there is none."""
    if key == "attention_mask":
        return torch.ones_like(part["template_rows"])
    return torch.zeros_like(part["activation"]) if key in GRADIENTS else None
