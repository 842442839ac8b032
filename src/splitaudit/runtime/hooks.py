"""Record a model that someone else runs, from hooks on its modules."""

import inspect
import re
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

import torch
from torch import Tensor, nn

from splitaudit.capture.format import Manifest, Step, is_finite
from splitaudit.capture.recorder import Recorder
from splitaudit.common.errors import InputError
from splitaudit.common.wire import GRADIENTS, MESSAGES, Cut
from splitaudit.runtime.interception import CONTENTS_ATTRIBUTE, intercept_libraries
from splitaudit.runtime.passes import CacheContent, ForwardPass, PassTree

INPUT_NAMES = ("input_ids", "attention_mask", "position_ids", "labels")
# A pass waits for its backward pass, or for its cache to be used again, through this many unrelated passes.
MAX_PENDING_TREES = 16
# Block arguments that depend on the sequence lengths and not on the text.
_PUBLIC_ARGUMENT = re.compile("mask|pos|alibi|rotary|rope|freqs|cache|past|sin|cos")

_active_hooks: "weakref.WeakValueDictionary[str, _Hook]" = weakref.WeakValueDictionary()


class _Hook:
    """A copy of the model shares its hooks until the capture is closed. In another process they do nothing."""

    def __init__(self, callback: Callable | None = None) -> None:
        self.callback, self.hook_id = callback, uuid4().hex
        _active_hooks[self.hook_id] = self

    def __call__(self, *args: Any) -> Any:
        return self.callback(*args) if self.callback else None

    def __reduce__(self) -> tuple:
        return _find_hook, (self.hook_id,)


def _find_hook(hook_id: str) -> _Hook:
    return _active_hooks.get(hook_id) or _Hook()


class LiveRecorder(Recorder):
    """A recorder that can also collect the messages by itself."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        super().__init__(path, manifest)
        self._recorder_id = uuid4().hex
        self._hooks = ExitStack()
        # In order of last use.
        self._pending_trees: list[PassTree] = []
        self._current_pass: ForwardPass | None = None
        # The arguments of the model call in progress, and the length of its cache when it began.
        self._model_arguments: dict[str, Any] = {}
        self._cached_length = 0

    def attach(self, model: nn.Module, server: nn.Module | Sequence[nn.Module] | None = None) -> Self:
        """Record every pass of `model`, and of its later copies, until the capture is closed.

        Args:
            server: The module that the server runs, or its modules in order. By default, the blocks of `cut`.

        Raises:
            InputError: The capture is already attached, or the server's modules cannot be found.
        """
        if self._manifest.attached:
            raise InputError(f"The capture {self.path} is already attached. Record each model in a capture of its own.")
        is_single = isinstance(server, nn.Module) and not isinstance(server, nn.ModuleList)
        blocks: list[Any] = self._find_blocks(model) if server is None else [server] if is_single else [*server]  # type: ignore[misc]
        self._model, self._manifest.attached = model, True
        self._hooks.enter_context(intercept_libraries())
        for module in model.modules():
            # Wrappers such as peft's bypass the hooks of the model inside them, so each level gets its own.
            if module is model or hasattr(type(module), "base_model_prefix"):
                self._register_hooks(module, partial(self._enter_model, _list_parameters(module)), self._exit_model)
        embedding = next((module for module in model.modules() if isinstance(module, nn.Embedding)), None)
        if embedding and not hasattr(model, "get_input_embeddings"):
            self._register_hooks(embedding, before=self._enter_embedding)
        self._register_hooks(blocks[0], before=partial(self._enter_server, _list_parameters(blocks[0])))
        self._register_hooks(blocks[-1], after=self._exit_server)
        return self

    def close(self) -> None:
        self._hooks.close()
        try:
            self._write_trees(0)
        finally:
            super().close()

    def _register_hooks(self, module: nn.Module, before: Callable | None = None, after: Callable | None = None) -> None:
        register_before = partial(module.register_forward_pre_hook, with_kwargs=True)
        for callback, register_hook in ((before, register_before), (after, module.register_forward_hook)):
            if callback:
                self._hooks.enter_context(register_hook(hook := _Hook(callback)))
                self._hooks.callback(setattr, hook, "callback", None)

    def _find_blocks(self, model: nn.Module) -> list[nn.Module]:
        from splitaudit.models.parts import find_blocks

        inner = next((module for module in model.modules() if hasattr(type(module), "base_model_prefix")), None)
        if inner is None or not self._manifest.cut:
            raise InputError("attach needs a transformers model and a cut, or else the server's modules as server=.")
        blocks = find_blocks(inner)
        return [blocks[index] for index in Cut.parse(self._manifest.cut).get_block_range(len(blocks))]

    def _enter_model(self, parameter_names: list[str], module: nn.Module, args: tuple, kwargs: dict) -> None:
        if not _is_recomputation():
            arguments = dict(zip(parameter_names, args, strict=False)) | kwargs
            names = (*INPUT_NAMES, "logits_to_keep")
            self._model_arguments |= {name: arguments[name] for name in names if arguments.get(name) is not None}
            if (cache := _find_cache(arguments)) is not None:
                self._cached_length, self._model_arguments["cache"] = int(cache.get_seq_length()), cache

    def _enter_embedding(self, module: nn.Module, args: tuple, kwargs: dict) -> None:
        if args and not _is_recomputation():
            self._model_arguments.setdefault("input_ids", args[0])

    def _enter_server(
        self, parameter_names: list[str], module: nn.Module, args: tuple, kwargs: dict
    ) -> tuple[tuple, dict]:
        activation = args[0] if args else kwargs["hidden_states"]
        if getattr(module, "_is_replica", False):
            raise InputError("DataParallel's threads cannot be recorded. Use one GPU, or one process for each.")
        if torch.is_grad_enabled():
            # A server can compute this gradient even where the client is frozen and has no use for it.
            is_needed = self._manifest.mode == "training" and not activation.requires_grad
            if is_needed and any(weights.requires_grad for weights in self._model.parameters()):
                activation = activation.detach().requires_grad_()
            # The view's gradient is the part that came through the server.
            activation = activation.view_as(activation)
        if not _is_recomputation():
            block_arguments = dict(zip(parameter_names, args, strict=False)) | kwargs
            for name in parameter_names[1:]:
                if not _PUBLIC_ARGUMENT.search(name) and _contains_rows(block_arguments.get(name)):
                    self._report_missing(f"the server's first block also receives `{name}`, which is not recorded")
            self._current_pass = self._start_pass(activation, block_arguments)
            self._watch_gradient("activation_grad", activation)
        return ((activation, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": activation})

    def _exit_server(self, module: nn.Module, args: tuple, output: Any) -> None:
        if self._current_pass and not _is_recomputation():
            response = output if isinstance(output, Tensor) else output[0]
            self._current_pass.tensors["response"] = _copy_to_cpu(response)
            self._watch_gradient("response_grad", response)

    def _exit_model(self, module: nn.Module, args: tuple, output: Any) -> None:
        """Under reentrant checkpointing, a block's output joins the graph only once the block has returned."""
        if self._current_pass:
            tensors, self._current_pass.unhooked_tensors = self._current_pass.unhooked_tensors, {}
            for name, tensor in tensors.items():
                if tensor.requires_grad:
                    self._watch_gradient(name, tensor)

    def _start_pass(self, activation: Tensor, block_arguments: dict[str, Any]) -> ForwardPass | None:
        arguments, self._model_arguments = self._model_arguments, {}
        cached_length, self._cached_length = self._cached_length, 0
        if activation.ndim != 3:
            self._report_missing("the server's input does not have the shape [batch, rows, width]")
            return None
        # The positions that the model really counted are those that it hands to its blocks.
        if block_arguments.get("position_ids") is not None:
            arguments["position_ids"] = block_arguments["position_ids"]
        tensors = _collect_inputs(activation, arguments, cached_length)
        cache = _find_cache(block_arguments | {"model_cache": arguments.get("cache")})
        contents = {} if cache is None else vars(cache).setdefault(CONTENTS_ATTRIBUTE, {})
        content = contents.get(self._recorder_id) if cached_length else None
        if content and _can_continue(content, len(activation), cached_length):
            forward_pass = ForwardPass(
                tensors, content.last_pass.tree, cached_length, content.last_pass, content.batch_indices
            )
            # A pass of draft tokens needs the logits of every row. A chunk of the prompt does not.
            logit_count = arguments.get("logits_to_keep")
            forward_pass.is_answer = forward_pass.row_count in (1, logit_count if isinstance(logit_count, int) else 1)
        else:
            if cached_length:
                self._report_missing("a cache holds rows that were not recorded. Attach before the cache is filled")
            forward_pass = ForwardPass(tensors, PassTree(), cached_length)
        forward_pass.has_shared_context = self._has_shared_context(tensors, block_arguments.get("attention_mask"))
        contents[self._recorder_id] = CacheContent(forward_pass, torch.arange(len(activation)))
        self._pending_trees = [tree for tree in self._pending_trees if tree is not forward_pass.tree]
        self._write_trees(MAX_PENDING_TREES)
        self._pending_trees.append(forward_pass.tree)
        return forward_pass

    def _has_shared_context(self, tensors: Step, block_mask: Any) -> bool:
        """Return whether a row at which the positions restart attends to the row before it."""
        positions = tensors.get("position_ids")
        if positions is None:
            return False
        restart_mask = positions.diff() < 0
        if "attention_mask" in tensors:
            restart_mask &= tensors["attention_mask"][:, :-1] & tensors["attention_mask"][:, 1:]
        if not restart_mask.any():
            return False
        if not isinstance(block_mask, Tensor) or block_mask.ndim != 4:
            # Flash and flex attention separate the documents without a mask tensor.
            implementation = getattr(getattr(self._model, "config", None), "_attn_implementation", None)
            return implementation in ("sdpa", "eager")
        previous_mask = _convert_to_allowed(block_mask[:, 0].diagonal(-1, 1, 2))
        return bool((previous_mask[:, : restart_mask.shape[1]] & restart_mask).any())

    def _watch_gradient(self, name: str, tensor: Tensor) -> None:
        if not (forward_pass := self._current_pass):
            return

        def record_gradient(gradient: Tensor) -> None:
            if self._manifest.mode == "inference":
                self._manifest.mode = "training"
                self._report_missing('a backward pass crossed a cut that was attached with mode="inference"')
            if forward_pass.is_written:
                self._report_missing(
                    f"{name} came after the capture was closed, or over {MAX_PENDING_TREES} passes late"
                )
                return
            # A second backward pass through one graph adds to the first.
            forward_pass.tensors[name] = _copy_to_cpu(gradient) + forward_pass.tensors.get(name, 0)
            forward_pass.pending_gradients.discard(name)

        if tensor.requires_grad:
            forward_pass.pending_gradients.add(name)
            tensor.register_hook(record_gradient)
        else:
            forward_pass.unhooked_tensors[name] = tensor

    def _write_trees(self, max_pending: int) -> None:
        trees = self._pending_trees
        while trees and (len(trees) > max_pending or trees[0].is_finished):
            for step in trees.pop(0).pop_steps():
                # Loss scaling overflows now and then by design, and must not stop the training.
                for name in [name for name in MESSAGES if name in step and not is_finite(step[name])]:
                    del step[name]
                    self._report_missing(f"{name} in step {self._steps} holds NaN or infinity")
                if len(step.keys() & GRADIENTS) == 1:
                    self._report_missing(f"one of the two gradients of step {self._steps} is missing")
                if "activation" in step:
                    self._validate_step(step)
                    self._append_step(step)

    def _report_missing(self, reason: str) -> None:
        self._manifest.left_out += 1
        if not self._manifest.left_out_reason:
            self._manifest.left_out_reason = reason
            self._manifest.write(self.path)
        warnings.warn(f"The capture cannot pass an audit: {reason}.", stacklevel=1)


def _collect_inputs(activation: Tensor, arguments: dict[str, Any], cached_length: int) -> Step:
    """Return the activation, and those of the model's inputs that have one value for each of its rows."""
    batch_size, row_count = activation.shape[:2]
    arguments = arguments | {"attention_mask": _get_row_mask(arguments.get("attention_mask"), cached_length, row_count)}
    inputs = {
        name: _copy_to_cpu(value)
        for name in INPUT_NAMES
        if isinstance(value := arguments.get(name), Tensor) and value.ndim == 2
    }
    for name in inputs.keys() & {"position_ids", "attention_mask"}:
        inputs[name] = inputs[name].expand(batch_size, -1) if len(inputs[name]) == 1 else inputs[name]
    if "input_ids" in inputs and (virtual_count := row_count - inputs["input_ids"].shape[1]) > 0:
        # Prompt tuning puts rows of its own in front.
        inputs["input_ids"] = nn.functional.pad(inputs["input_ids"], (virtual_count, 0))
        inputs["template_rows"] = (torch.arange(row_count) < virtual_count).repeat(batch_size, 1)
    aligned = {name: value for name, value in inputs.items() if value.shape == (batch_size, row_count)}
    return aligned | {"activation": _copy_to_cpu(activation)}


def _get_row_mask(mask: Any, cached_length: int, row_count: int) -> Tensor | None:
    """Return `[batch_size, row_count]`, true for the new rows that are not padding.

    Args:
        mask: The model's `attention_mask`. For a static cache, `generate` passes `[batch_size, 1, row_count,
            key_count]`, or one of these for each layer type.
    """
    if isinstance(mask, Mapping):
        mask = mask.get("full_attention", next(iter(mask.values()), None))
    if not isinstance(mask, Tensor):
        return None
    if mask.ndim == 4:
        # A sliding cache that is full keeps only its last keys. Padding does not attend to itself.
        offset = min(cached_length, mask.shape[3] - row_count)
        return _convert_to_allowed(mask[:, 0].diagonal(offset, 1, 2))
    return mask[:, -row_count:].bool() if mask.ndim == 2 else None


def _convert_to_allowed(mask: Tensor) -> Tensor:
    """A mask of floats is added to the attention scores."""
    return (mask > -1 if mask.is_floating_point() else mask.bool()).cpu()


def _can_continue(content: CacheContent, batch_size: int, cached_length: int) -> bool:
    recorded_length = content.last_pass.cached_length + content.last_pass.row_count
    return len(content.batch_indices) == batch_size and cached_length <= recorded_length


def _find_cache(arguments: dict[str, Any]) -> Any:
    return next((value for value in arguments.values() if hasattr(value, "get_seq_length")), None)


def _contains_rows(value: Any) -> bool:
    if isinstance(value, Mapping | tuple | list):
        return any(map(_contains_rows, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Tensor) and value.ndim >= 2


def _copy_to_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _list_parameters(module: nn.Module) -> list[str]:
    """Return the names of the parameters of `module.forward`, with the positional ones first."""
    parameters = inspect.signature(module.forward).parameters.values()
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _is_recomputation() -> bool:
    """Checkpointing runs a forward pass again from inside the backward pass."""
    return torch._C._current_graph_task_id() != -1
