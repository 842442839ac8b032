"""Fine-tune the model under attack with plain transformers code, and record its traffic with hooks."""

from contextlib import ExitStack, nullcontext

import torch
from timing import time_call
from transformers import AutoModelForCausalLM

import splitaudit
from splitaudit.capture.view import View
from splitaudit.defenses.base import DefenseContext
from splitaudit.defenses.pipeline import DefensePipeline
from splitaudit.defenses.secure_generator import SecureGenerator
from splitaudit.models.parts import ClientPrefix, find_blocks

RECORDED_ROWS_PER_STEP = 256
TIMED_ROW_COUNT = 4096
TIMED_ROWS_PER_BATCH = (512, 1024, 2048)


def register_defense_hook(model, cut, defenses, seed, activations):
    """Apply `defenses` to the input of block `cut`, and append each result to `activations`. Return the handle."""
    pipeline = DefensePipeline(defenses)
    generator = SecureGenerator(f"benchmark {seed}".encode())

    def apply_defenses(_, inputs):
        context = DefenseContext.from_mask(torch.ones(inputs[0].shape[:2]), generator)
        activations.append(pipeline.compute_server_view("activation", inputs[0], context))
        return (activations[-1], *inputs[1:])

    return find_blocks(model)[cut].register_forward_pre_hook(apply_defenses)


def fine_tune_model(model_name, documents, seed, step_count, cut, defenses=()):
    """Train all weights on one row of `documents` (`[document_count, length]`) per step, with `defenses` at `cut`."""
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    activations = []
    with register_defense_hook(model, cut, defenses, seed, activations) if defenses else nullcontext():
        for step in range(step_count):
            token_ids = documents[step % len(documents), None]
            model(token_ids, labels=token_ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            activations.clear()
    return model.eval()


def record_traffic(model, cut, documents, path, messages, defenses=(), stop=None):
    """Record `messages` in a capture at `path`, and return its view.

    Args:
        documents: `[document_count, length]` token ids.
        stop: The server has blocks `cut` to `stop - 1`, or to the last block if this is None.
    """
    activations = []
    responses = []
    gradient_names = [name for name in messages if name.endswith("_grad")]
    last_block = find_blocks(model)[stop - 1 if stop else -1]
    with ExitStack() as stack, splitaudit.record(path) as recorder, torch.set_grad_enabled(bool(gradient_names)):
        stack.enter_context(register_defense_hook(model, cut, defenses, "capture", activations))
        stack.enter_context(last_block.register_forward_hook(lambda _, inputs, output: responses.append(output)))
        for token_ids in documents.split(max(1, RECORDED_ROWS_PER_STEP // documents.shape[1])):
            output = model(token_ids, labels=token_ids) if gradient_names else model.base_model(token_ids)
            tensors = {"activation": activations.pop(), "response": responses.pop()}
            if gradient_names:
                inputs = [tensors[name.removesuffix("_grad")] for name in gradient_names]
                tensors.update(zip(gradient_names, torch.autograd.grad(output.loss, inputs), strict=True))
            recorder.add(**{name: tensors[name] for name in messages})
    return View(path)


@torch.no_grad()
def time_client_forward(model, cut, documents):
    """Return the seconds per document of a float32 forward pass up to `cut`, at the fastest of three batch sizes."""
    client_prefix = ClientPrefix(model, cut).eval()
    length = documents.shape[1]
    documents = documents[: TIMED_ROW_COUNT // length]

    def run_batches(row_count):
        for token_ids in documents.split(row_count // length):
            client_prefix(input_ids=token_ids)

    return min(time_call(run_batches, row_count) for row_count in TIMED_ROWS_PER_BATCH) / len(documents)
