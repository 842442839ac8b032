"""Checking that the parts of a split model compute the same logits as the unsplit model."""

import inspect
from contextlib import ExitStack, suppress
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from splitaudit.common.errors import InputError, get_first_line
from splitaudit.models.parts import ClientModel, ClientPrefix, ServerModel, find_blocks

# What a stock forward pass raises for inputs that it does not support.
FORWARD_ERRORS = (TypeError, ValueError, RuntimeError, AttributeError, LookupError, AssertionError)
# The two sequences of the check start with this many equal tokens.
_SHARED_PREFIX_LENGTH = 4


def are_rows_close(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Return whether the relative L2 error of every `[..., width]` row is within the rounding error of `dtype`."""
    errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp_min(1e-12)
    return bool(errors.max() <= max(1e-3, 8 * torch.finfo(dtype).eps))


@torch.no_grad()
def check_parity(model: PreTrainedModel, server_block_range: range) -> None:
    """Compare the logits of the split and the unsplit `model` on a padded batch of random tokens.

    Raises:
        InputError: If the model is not causal, if the split model fails to run, or if its logits differ.
    """
    vocabulary_size = model.get_input_embeddings().weight.shape[0]
    input_ids = torch.randint(vocabulary_size, (2, 12), generator=torch.Generator().manual_seed(0)).to(model.device)
    input_ids[1, :_SHARED_PREFIX_LENGTH] = input_ids[0, :_SHARED_PREFIX_LENGTH]
    mask = torch.ones_like(input_ids)
    mask[1, 9:] = 0
    inputs = {"input_ids": input_ids, "attention_mask": mask}
    try:
        expected_logits = model(**inputs, use_cache=False).logits[mask.bool()]
        activation = ClientPrefix(model, server_block_range.start)(**inputs)
        response = ServerModel(model, server_block_range)(activation, attention_mask=mask)
        client_model = ClientModel(model, server_block_range)
        logits = client_model.head(client_model(lambda _: response, **inputs)[mask.bool()])
    except torch.OutOfMemoryError:
        raise
    except FORWARD_ERRORS as error:
        symptom = get_first_line(error)
        if "_PlaceholderBlock" in symptom:
            symptom = f"its forward pass reads a submodule of a block that the other side holds ({symptom})"
        raise _make_cut_error(model, server_block_range, inputs, symptom) from error
    if not are_rows_close(logits, expected_logits, model.dtype):
        reason = "the split and the unsplit model give different outputs"
        raise _make_cut_error(model, server_block_range, inputs, reason)
    # Rounding can change an expert's selection for a row, but not for all of them.
    prefix_pairs = response[:, :_SHARED_PREFIX_LENGTH].unbind(1)
    if not any(are_rows_close(first, second, model.dtype) for first, second in prefix_pairs):
        raise InputError(
            f"{type(model).__name__} is not causal: its hidden states depend on later tokens or on right padding. "
            "Give a causal language model, or set is_decoder in the config.json of a BERT-style model."
        )


def _make_cut_error(
    model: PreTrainedModel, server_block_range: range, inputs: dict[str, Tensor], symptom: str
) -> InputError:
    prefix = f"{type(model).__name__} cannot be cut at {server_block_range.start}:{server_block_range.stop}"
    with suppress(*FORWARD_ERRORS):
        if cause := _find_cut_obstacle(model, server_block_range, inputs):
            return InputError(f"{prefix}: {cause}. Try another cut, or another model.")
    return InputError(
        f"{prefix}: {symptom}. Its blocks may share more than the hidden state. Try another cut, dtype float32, or "
        "another transformers release."
    )


def _find_cut_obstacle(model: PreTrainedModel, server_block_range: range, inputs: dict[str, Tensor]) -> str | None:
    """Describe why the hidden state is not all that crosses the cut, from the block calls for two different texts."""
    input_ids = inputs["input_ids"]
    calls = _record_block_calls(model, server_block_range, inputs)
    other_calls = _record_block_calls(model, server_block_range, inputs | {"input_ids": input_ids.roll(1, 1)})
    for index in server_block_range:
        if len(calls[index]) != 1:
            return f"block {index} runs {len(calls[index])} times in one forward pass"
        (_, hidden), *arguments = calls[index][0].items()
        if hidden.shape[:2] != input_ids.shape:
            return f"the input of block {index} has the shape {[*hidden.shape]} for {[*input_ids.shape]} tokens"
        for name, value in arguments:
            if not torch.equal(value, other_calls[index][0][name]):
                return f"block {index} also receives `{name}`, which depends on the text"
    return None


def _record_block_calls(
    model: PreTrainedModel, block_indices: range, inputs: dict[str, Tensor]
) -> dict[int, list[dict[str, Tensor]]]:
    """Run `model`, and return the tensor arguments of each call of each block, with the hidden state first."""
    calls: dict[int, list[dict[str, Tensor]]] = {index: [] for index in block_indices}

    def record_call(index: int, block: nn.Module, args: tuple, kwargs: dict) -> None:
        arguments = dict(zip(inspect.signature(block.forward).parameters, args, strict=False)) | kwargs
        calls[index].append({name: value.clone() for name, value in arguments.items() if isinstance(value, Tensor)})

    with ExitStack() as hooks:
        for index in block_indices:
            block = find_blocks(model)[index]
            hooks.enter_context(block.register_forward_pre_hook(partial(record_call, index), with_kwargs=True))
        model(**inputs, use_cache=False)
    return calls
