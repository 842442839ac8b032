"""llama.cpp's RPC worker and client, each for a process of its own.

python rpc_peers.py worker PORT
python rpc_peers.py client PORTS FILE.gguf NGL TENSOR_SPLIT TOKEN_IDS
"""

import ctypes
import json
import sys

import llama_cpp

POINTER = ctypes.c_void_p


def bind_function(name, result_type, *argument_types):
    """The wheel has two copies of libggml, each with its own registry. This finds the one that libllama uses."""
    return ctypes.CFUNCTYPE(result_type, *argument_types)((name, llama_cpp.llama_cpp._lib))


def serve_cpu(port):
    """This is the call that llama.cpp's rpc-server program makes."""
    device = bind_function("ggml_backend_dev_by_name", POINTER, ctypes.c_char_p)(b"CPU")
    types = ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_size_t, POINTER
    start_server = bind_function("ggml_backend_rpc_start_server", None, *types)
    start_server(f"127.0.0.1:{port}".encode(), None, 1, 1, (POINTER * 1)(device))


def decode_on_workers(ports, path, offloaded_count, tensor_split, token_ids):
    add_server = bind_function("ggml_backend_rpc_add_server", POINTER, ctypes.c_char_p)
    for port in json.loads(ports):
        bind_function("ggml_backend_register", None, POINTER)(add_server(f"127.0.0.1:{port}".encode()))
    options = {"n_gpu_layers": int(offloaded_count), "tensor_split": json.loads(tensor_split), "n_threads_batch": 1}
    llama_cpp.Llama(path, **options, flash_attn=True, verbose=False).eval(json.loads(token_ids))


if __name__ == "__main__":
    llama_cpp.llama_backend_init()
    {"worker": serve_cpu, "client": decode_on_workers}[sys.argv[1]](*sys.argv[2:])
