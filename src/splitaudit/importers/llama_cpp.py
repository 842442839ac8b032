"""Running llama.cpp, and copying the tensors at a cut through its evaluation callback."""

import ctypes
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import llama_cpp
import numpy as np
import torch
from llama_cpp._ggml import libggml
from torch import Tensor

from splitaudit.common.errors import InputError
from splitaudit.common.wire import Cut, Message

ROWS_PER_BATCH = 512
# The nodes that compute the first block's input. Some architectures scale the embeddings or add positions, so the last
# one that runs counts.
_EMBEDDING_NODES = (b"embd", b"inp_embd", b"inp_scaled", b"inpL")

# llama-cpp-python binds none of these.
_COPY_ARGUMENTS = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
_get_node_name = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p)(("ggml_get_name", libggml))
_count_node_bytes = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)(("ggml_nbytes", libggml))
_read_node = ctypes.CFUNCTYPE(None, *_COPY_ARGUMENTS)(("ggml_backend_tensor_get", libggml))
_write_node = ctypes.CFUNCTYPE(None, *_COPY_ARGUMENTS)(("ggml_backend_tensor_set", libggml))


class LlamaRunner:
    """Decodes one sequence at a time in this process, and keeps the rows that a worker would receive and return.

    Args:
        max_length: The most tokens in one sequence.
        uses_gpu: Whether all layers go to a GPU, if llama.cpp was built for one.

    Attributes:
        transform_response: If set, it replaces each `[row_count, width]` response before the later blocks read it.

    Raises:
        InputError: llama.cpp cannot load the file, or `cut` is out of range.
    """

    def __init__(self, path: str, cut: Cut, max_length: int, uses_gpu: bool) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
        llama_cpp.llama_backend_init()
        self.transform_response: Callable[[Tensor], Tensor] | None = None
        self._path = path
        self._rows: dict[Message, list[Tensor]] = {"activation": [], "response": []}
        self._batch_rows: dict[Message, Tensor] = {}
        self._callback_error: BaseException | None = None
        # ctypes does not keep a callback alive.
        self._callback = llama_cpp.ggml_backend_sched_eval_callback(self._observe_node)
        with ExitStack() as resources:
            model_parameters = llama_cpp.llama_model_default_params()
            model_parameters.n_gpu_layers = -1 if uses_gpu else 0
            if not (model := llama_cpp.llama_model_load_from_file(path.encode(), model_parameters)):
                raise InputError(f"llama.cpp cannot load {path}. Upgrade llama-cpp-python, or leave out --runtime.")
            resources.callback(llama_cpp.llama_model_free, model)
            blocks = cut.get_block_range(llama_cpp.llama_model_n_layer(model))
            input_nodes = [f"l_out-{blocks.start - 1}".encode()] if blocks.start else _EMBEDDING_NODES
            self._messages_by_node: dict[bytes, Message] = dict.fromkeys(input_nodes, "activation")
            self._messages_by_node[f"l_out-{blocks[-1]}".encode()] = "response"
            self._width = llama_cpp.llama_model_n_embd(model)
            self._vocabulary = llama_cpp.llama_model_get_vocab(model)
            parameters = llama_cpp.llama_context_default_params()
            parameters.n_ctx = max_length
            parameters.n_batch = parameters.n_ubatch = self._batch_size = min(ROWS_PER_BATCH, max_length)
            parameters.n_threads = parameters.n_threads_batch = torch.get_num_threads()
            parameters.cb_eval = self._callback
            if not (context := llama_cpp.llama_init_from_model(model, parameters)):
                raise InputError(f"llama.cpp cannot allocate a context of {max_length:,} tokens. Give --length.")
            self._context = context
            resources.callback(llama_cpp.llama_free, context)
            self._batch = llama_cpp.llama_batch_init(self._batch_size, 0, 1)
            resources.callback(llama_cpp.llama_batch_free, self._batch)
            self.close = resources.pop_all().close

    def decode_tokens(self, token_ids: Sequence[int]) -> Iterator[Tensor]:
        """Append `token_ids` to the sequence. Yield `[row_count, vocabulary_size]` logits, valid until the next batch.

        Raises:
            InputError: llama.cpp fails, or its graph has no tensor of the expected name and shape at the cut.
        """
        batch, vocabulary_size = self._batch, llama_cpp.llama_vocab_n_tokens(self._vocabulary)
        for start in range(0, len(token_ids), self._batch_size):
            batch_ids = token_ids[start : start + self._batch_size]
            first_position = sum(map(len, self._rows["activation"]))
            batch.n_tokens = len(batch_ids)
            for index, token_id in enumerate(batch_ids):
                batch.token[index] = token_id
                batch.pos[index] = first_position + index
                batch.n_seq_id[index] = 1
                batch.seq_id[index][0] = 0
                # The last block drops the rows that need no logits.
                batch.logits[index] = True
            status = llama_cpp.llama_decode(self._context, batch)
            if self._callback_error:
                raise self._callback_error
            if status:
                raise InputError(f"llama.cpp failed to decode, with the code {status}. Give a smaller --length.")
            for message, parts in self._rows.items():
                if message not in self._batch_rows:
                    raise InputError(
                        f"llama.cpp's graph of {self._path} names no {message} of width {self._width} at this cut. "
                        "Leave out --runtime, to run the same weights in PyTorch."
                    )
                parts.append(self._batch_rows.pop(message))
            logits = llama_cpp.llama_get_logits(self._context)
            yield torch.from_numpy(np.ctypeslib.as_array(logits, (len(batch_ids), vocabulary_size)))

    def generate_tokens(self, prompt_ids: Sequence[int], max_count: int) -> list[int]:
        """Return up to `max_count` greedy tokens. The last one is not decoded."""
        answer_ids: list[int] = []
        while len(answer_ids) < max_count:
            predictions = [int(logits[-1].argmax()) for logits in self.decode_tokens(answer_ids[-1:] or prompt_ids)]
            answer_ids.append(predictions[-1])
            if llama_cpp.llama_vocab_is_eog(self._vocabulary, answer_ids[-1]):
                break
        return answer_ids

    def end_sequence(self) -> dict[Message, Tensor]:
        """Return `[token_count, width]` for each message, and clear the cache."""
        messages = {message: torch.cat(parts) for message, parts in self._rows.items()}
        self._rows = {message: [] for message in messages}
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), True)
        return messages

    def _observe_node(self, node: int, is_query: bool, user_data: int) -> bool:
        """llama.cpp first asks whether it should pause after `node`, and if so calls again with its value computed."""
        try:
            message = self._messages_by_node.get(_get_node_name(node))
            if is_query or message is None:
                return message is not None
            rows = torch.empty(self._batch.n_tokens, self._width, dtype=torch.float32)
            if _count_node_bytes(node) == rows.nbytes:
                _read_node(node, rows.data_ptr(), 0, rows.nbytes)
                if message == "response" and self.transform_response:
                    rows.copy_(self.transform_response(rows))
                    _write_node(node, rows.data_ptr(), 0, rows.nbytes)
                self._batch_rows[message] = rows
        except BaseException as error:
            # ctypes would print it and continue.
            self._callback_error = error
        return True
