"""The parts of a split model.

Each part shares the weights of the stock model and runs the unmodified forward pass of transformers, with
placeholders for the blocks that it does not hold. Masks, positions and rotary tables therefore come from
transformers, for every family.
"""

import copy
import inspect
from collections.abc import Callable, Container
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.cache_utils import CacheLayerMixin

from splitaudit.common.errors import InputError

MAX_LOGITS_PER_CALL = 2**26

# In the decoder of an encoder-decoder family, `num_hidden_layers` counts the blocks of the absent encoder. LongCat's
# counts attention layers, of which each block has two.
_BLOCK_COUNT_FIELDS = ("decoder_layers", "num_decoder_layers", "num_hidden_layers", "num_layers")

RoundTrip = Callable[[Tensor], Tensor]


class RowHistory:
    """Replaces the cache of a model that cannot use a `DynamicCache`: each step recomputes all rows so far.

    As with a cache, only the new rows cross the cut.
    """

    def __init__(self) -> None:
        self._tensors: dict[str, Tensor] = {}

    def append(self, name: str, rows: Tensor) -> Tensor:
        """Append `[batch, new_rows, ...]` `rows` to the tensor `name`, and return the result."""
        self._tensors[name] = torch.cat([self._tensors[name], rows], 1) if name in self._tensors else rows
        return self._tensors[name]

    def extend_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Return `inputs` with the token ids and the position ids of the earlier steps in front."""
        names = inputs.keys() & {"input_ids", "position_ids"}
        return inputs | {name: self.append(name, inputs[name]) for name in names}


class ClientPrefix(nn.Module):
    """The embeddings and the blocks before `cut_index`."""

    def __init__(self, model: PreTrainedModel, cut_index: int) -> None:
        super().__init__()
        self.body, blocks = _create_partial_model(model, range(cut_index), with_head=False)
        blocks[cut_index].transform = _exit_early

    def forward(self, cache: Cache | None = None, **inputs: Any) -> Tensor:
        """Compute the `[batch, rows, width]` activation. `inputs` are arguments of the stock model's `forward`."""
        activation = _run_until_exit(self.body, **inputs, **build_cache_arguments(self.body, cache))
        _extend_placeholder_caches(cache, self.body, activation)
        return activation


class ServerModel(nn.Module):
    """The server's blocks."""

    def __init__(self, model: PreTrainedModel, server_block_range: range) -> None:
        super().__init__()
        self.body, blocks = _create_partial_model(model, server_block_range, with_head=False)
        self.server_block_range = server_block_range
        self.config = model.config
        self.width = measure_hidden_width(model)
        # Llama 4's causal class names a submodule that it lacks, and so is its own base model.
        self._base_model_prefix = "" if model.base_model is model else model.base_model_prefix
        self._embedding_width = model.get_input_embeddings().weight.shape[1]
        self._input_hook = _BlockInputHook()
        _release_embeddings(self.body, model.get_input_embeddings())
        blocks[server_block_range[0]].register_forward_pre_hook(self._input_hook, with_kwargs=True)
        blocks[server_block_range[-1]].register_forward_hook(_exit_with_output)

    def forward(self, activation: Tensor, cache: Cache | RowHistory | None = None, **inputs: Any) -> Tensor:
        """Compute the response to `activation`, before any final norm. Both are `[batch, rows, width]`.

        Args:
            inputs: Arguments of the stock model's `forward`, such as `attention_mask` and `position_ids`.
        """
        if isinstance(cache, RowHistory):
            inputs = cache.extend_inputs(inputs)
            return self.forward(cache.append("activation", activation), **inputs)[:, -activation.shape[1] :]
        self._input_hook.activation = activation
        zero_embeddings = activation.new_zeros(*activation.shape[:2], self._embedding_width)
        cache_arguments = build_cache_arguments(self.body, cache)
        try:
            response = _run_until_exit(self.body, inputs_embeds=zero_embeddings, **inputs, **cache_arguments)
        finally:
            self._input_hook.activation = None
        _extend_placeholder_caches(cache, self.body, response)
        return response

    def get_weights(self) -> dict[str, nn.Parameter]:
        """Return the parameters of the blocks, by their names in the unsplit model."""
        block_parameters = set(find_blocks(self.body).parameters())
        named_parameters = self.body.named_parameters(self._base_model_prefix)
        return {name: parameter for name, parameter in named_parameters if parameter in block_parameters}


class ClientModel(nn.Module):
    """All modules that the client holds, with a round trip replacing the server's blocks."""

    def __init__(self, model: PreTrainedModel, server_block_range: range) -> None:
        super().__init__()
        block_indices = [index for index in range(len(find_blocks(model))) if index not in server_block_range]
        self.body, blocks = _create_partial_model(model, block_indices, with_head=True)
        self.body.get_output_embeddings().register_forward_pre_hook(_exit_with_input)
        self._cut_block = blocks[server_block_range[0]] if server_block_range else _PlaceholderBlock(nn.Module(), None)
        self.head = LMHead(model)

    def forward(self, round_trip: RoundTrip, cache: Cache | RowHistory | None = None, **inputs: Any) -> Tensor:
        """Compute the `[batch, rows, width]` input of `head`.

        Args:
            round_trip: Maps the activation to the response. It is not called if the server has no blocks.
            inputs: Arguments of the stock model's `forward`, including `input_ids`.
        """
        if isinstance(cache, RowHistory):
            new_rows = slice(-inputs["input_ids"].shape[1], None)
            return self.forward(
                lambda activation: cache.append("response", round_trip(activation[:, new_rows])),
                **cache.extend_inputs(inputs),
            )[:, new_rows]
        self._cut_block.transform = round_trip
        try:
            final_hidden = _run_until_exit(self.body, **inputs, **build_cache_arguments(self.body, cache))
        finally:
            self._cut_block.transform = _return_unchanged
        _extend_placeholder_caches(cache, self.body, inputs["input_ids"])
        return final_hidden

    def get_weights(self) -> dict[str, nn.Parameter]:
        return dict(self.body.named_parameters())


class LMHead:
    """The output head. It runs the stock forward pass, as some families scale or cap the logits there."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._body = _create_partial_model(model, [], with_head=True)[0].eval()
        self.weight: Tensor = model.get_output_embeddings().weight
        # Callers pass at most this many rows per call, so that the logits of all tokens are never in memory together.
        self.max_rows_per_call = max(1, MAX_LOGITS_PER_CALL // len(self.weight))

    def __call__(self, rows: Tensor) -> Tensor:
        """Compute the `[row_count, vocabulary_size]` logits of `[row_count, width]` `rows`."""
        with self._body.get_output_embeddings().register_forward_pre_hook(lambda *_: rows[None]):
            return self._body(input_ids=_create_dummy_input(rows.device), use_cache=False).logits.squeeze(0)

    def project(self, rows: Tensor, token_ids: Tensor | None = None) -> Tensor:
        """Compute the output of the linear layer for `[row_count, width]` rows, before any scale or softcap.

        Returns:
            `[row_count, vocabulary_size]`, or `[row_count, 1]` for one of `[row_count]` `token_ids` in each row.
        """
        layer = self._body.get_output_embeddings()
        if token_ids is None:
            return layer(rows)
        projections = (rows.float() * self.weight[token_ids].float()).sum(-1, keepdim=True)
        return projections if layer.bias is None else projections + layer.bias[token_ids, None]

    @torch.enable_grad()
    def compute_slopes(self, projections: Tensor) -> Tensor:
        """Compute the derivative of each logit with respect to its entry of `projections`, from `project`."""
        projections = projections.detach().float().requires_grad_()
        with self._body.get_output_embeddings().register_forward_hook(lambda *_: projections[None].clone()):
            logits = self._body(input_ids=_create_dummy_input(projections.device), use_cache=False).logits
        return torch.autograd.grad(logits.sum(), projections)[0]

    @cached_property
    def constant_slope(self) -> float | None:
        """The factor by which the model scales its logits, or None if it applies a softcap."""
        slopes = self.compute_slopes(torch.linspace(-100, 100, len(self.weight), device=self.weight.device)[None])
        return float(slopes.max()) if slopes.min() == slopes.max() else None


def build_cache_arguments(model: PreTrainedModel, cache: Cache | None) -> dict[str, Any]:
    """Build the arguments that pass `cache` to `model`. The supported releases of transformers differ in the name."""
    if cache is None:
        return {"use_cache": False}
    parameters = inspect.signature(model.forward).parameters
    name = next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")
    return {"use_cache": True, name: cache}


def _extend_placeholder_caches(cache: Cache | None, model: PreTrainedModel, batch: Tensor) -> None:
    """Append one dummy entry for each row of the `[batch, rows, ...]` `batch` to the cache of every placeholder.

    transformers derives the mask size and the positions from the cache of one layer, which may be a placeholder.
    """
    if cache is None:
        return
    dummy_states = torch.zeros(len(batch), 1, batch.shape[1], 1, device=batch.device)
    for index, (block, layer) in enumerate(zip(find_blocks(model), cache.layers, strict=False)):
        if not isinstance(block, _PlaceholderBlock):
            continue
        # A block has a cache of keys and values, a recurrent state, both, or neither.
        if isinstance(layer, CacheLayerMixin):
            cache.update(dummy_states, dummy_states, index)
        if hasattr(layer, "update_conv_state"):
            layer.update_conv_state(dummy_states[..., 0])


@torch.no_grad()
def measure_hidden_width(model: PreTrainedModel) -> int:
    """Return the width of the rows at a cut. With several residual streams it is a multiple of `hidden_size`."""

    def exit_with_width(block: nn.Module, args: tuple, kwargs: dict) -> None:
        raise _EarlyExit((args[0] if args else kwargs["hidden_states"]).flatten(2).shape[-1])

    with find_blocks(model)[0].register_forward_pre_hook(exit_with_width, with_kwargs=True):
        return _run_until_exit(model, input_ids=_create_dummy_input(model.device), use_cache=False)


def find_blocks(model: PreTrainedModel) -> nn.ModuleList:
    """Return the blocks of the text decoder. Raises InputError if no list has the configured number of blocks."""
    config = model.config.get_text_config()
    paths = {module: tuple(name.split(".")) for name, module in model.named_modules()}
    module_lists = [module for module in paths if isinstance(module, nn.ModuleList)]
    for name in _BLOCK_COUNT_FIELDS:
        if candidates := [blocks for blocks in module_lists if len(blocks) == getattr(config, name, None)]:
            break
    else:
        raise InputError(f"{type(model).__name__} does not run one list of blocks in order, so it cannot be cut.")
    if len(candidates) == 1:
        return candidates[0]
    # A vision tower or a block's list of experts may have the same length. The decoder's list is the outermost
    # of those that share the longest path with the token embeddings.
    embedding_path = paths[model.get_input_embeddings()]

    def count_shared_components(path: tuple[str, ...]) -> int:
        return sum(path[:length] == embedding_path[:length] for length in range(1, len(path) + 1))

    blocks = min(candidates, key=lambda blocks: (-count_shared_components(paths[blocks]), len(paths[blocks])))
    # XLM keeps its attention layers, its norms and its MLPs in separate lists.
    if any(isinstance(other[0], nn.LayerNorm) and paths[other][:-1] == paths[blocks][:-1] for other in candidates):
        raise InputError(f"{type(model).__name__} spreads each block over several lists, so it cannot be cut.")
    return blocks


class _BlockInputHook:
    """A forward pre-hook that replaces a block's input with `activation`.

    A method of `ServerModel` as the hook would create a reference cycle, which delays freeing its weights.
    """

    activation: Tensor | None = None

    def __call__(self, block: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        assert self.activation is not None
        hidden = _unflatten_streams(self.activation, args[0] if args else kwargs["hidden_states"])
        return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})


def _unflatten_streams(rows: Tensor, hidden: Tensor) -> Tensor:
    """Give `[batch, rows, width]` `rows` the layout of `hidden`, which may be `[batch, rows, streams, hidden_size]`."""
    return rows if hidden.ndim == 3 else rows.unflatten(2, hidden.shape[2:])


class _EarlyExit(Exception):
    """Ends the stock forward pass. Its argument is the result."""


def _exit_early(hidden: Tensor) -> Tensor:
    raise _EarlyExit(hidden)


def _exit_with_input(module: nn.Module, args: tuple) -> None:
    raise _EarlyExit(args[0])


def _exit_with_output(block: nn.Module, args: tuple, output: Any) -> None:
    raise _EarlyExit((output if isinstance(output, Tensor) else output[0]).flatten(2))


def _return_unchanged(hidden: Tensor) -> Tensor:
    return hidden


def _run_until_exit(model: nn.Module, **inputs: Any) -> Any:
    """Run `model`, and return the result of the `_EarlyExit` that one of its hooks or placeholders raises."""
    try:
        model(**inputs)
    except _EarlyExit as early_exit:
        return early_exit.args[0]
    raise RuntimeError("the forward pass never reached the cut")


class _PlaceholderBlock(nn.Module):
    """Replaces `block`. It has the same scalar attributes and return type but no weights, and applies `transform`."""

    def __init__(self, block: nn.Module, tuple_length: int | None) -> None:
        super().__init__()
        for name, value in (vars(type(block)) | vars(block)).items():
            if isinstance(value, str | int | float) and not name.startswith("__"):
                setattr(self, name, value)
        self.tuple_length = tuple_length
        self.transform: RoundTrip = _return_unchanged

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        output = _unflatten_streams(self.transform(hidden_states.flatten(2)), hidden_states)
        if self.tuple_length is None:
            return output
        return (output,) + (None,) * (self.tuple_length - 1)


def _create_partial_model(
    model: PreTrainedModel, block_indices: Container[int], with_head: bool
) -> tuple[PreTrainedModel, Any]:
    """Return a copy of `model` with placeholders for the blocks outside `block_indices`, and its list of blocks."""
    tuple_length = _detect_block_tuple_length(model)
    partial_model = _copy_with_shared_weights(model)
    blocks = find_blocks(partial_model)
    for index, block in enumerate(blocks):
        if index not in block_indices:
            blocks[index] = _PlaceholderBlock(block, tuple_length)
    return (partial_model if with_head else partial_model.base_model), blocks


def _copy_with_shared_weights(model: PreTrainedModel) -> PreTrainedModel:
    """Copy the modules but not the tensors, so that hooks and replaced blocks do not affect `model`."""
    memo = {id(shared): shared for shared in (*model.parameters(), *model.buffers(), model.config)}
    return copy.deepcopy(model, memo)


@torch.no_grad()
def _detect_block_tuple_length(model: PreTrainedModel) -> int | None:
    """Return the length of the tuple that the blocks of `model` return, or None if they return a tensor."""

    def exit_with_length(block: nn.Module, args: tuple, output: Any) -> None:
        raise _EarlyExit(None if isinstance(output, Tensor) else len(output))

    with find_blocks(model)[0].register_forward_hook(exit_with_length):
        return _run_until_exit(model, input_ids=_create_dummy_input(model.device), use_cache=False)


def _create_dummy_input(device: torch.device) -> Tensor:
    return torch.ones(1, 1, dtype=torch.long, device=device)


def _release_embeddings(model: nn.Module, embeddings: nn.Module) -> None:
    """Replace the weight of `embeddings` in `model` by its first row, so that the server does not hold it in memory."""
    for module in model.modules():
        if getattr(module, "weight", None) is embeddings.weight:
            module.weight = nn.Parameter(module.weight.data[:1].clone(), requires_grad=False)  # type: ignore[index]
            if isinstance(module, nn.Embedding):
                # Multimodal models look up their special tokens even if they are given embeddings.
                module.padding_idx = None
                module.register_forward_pre_hook(_select_first_token)


def _select_first_token(embeddings: nn.Module, args: tuple) -> Tensor:
    return torch.zeros_like(args[0])
