"""Audits through the real llama.cpp, on a tiny model."""

import select
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import combinations
from pathlib import Path

import pytest
import tiny
import torch
from gguf_writer import quantize_gguf, write_gguf

import splitaudit
from splitaudit import InputError
from splitaudit.common.wire import Cut
from splitaudit.defenses.base import DefenseProperties
from splitaudit.importers.placement import place_blocks
from splitaudit.models.block_identification import compute_block_inputs
from splitaudit.models.loading import load_model

llama_cpp = pytest.importorskip("splitaudit.importers.llama_cpp", exc_type=ImportError)
PEER_COMMAND = [sys.executable, Path(__file__).with_name("rpc_peers.py")]


def record_messages(path, cut, token_ids):
    runner = llama_cpp.LlamaRunner(str(path), Cut.parse(cut), len(token_ids), uses_gpu=False)
    list(runner.decode_tokens(token_ids))
    messages = runner.end_sequence()
    runner.close()
    return messages


def relay_connections(listener, worker_port):
    """Forward connections to the worker until `listener` is shut down, and return all that the worker was sent."""
    received = bytearray()
    while True:
        try:
            client = listener.accept()[0]
        except OSError:
            return bytes(received)
        with client, connect_when_listening(worker_port) as worker:
            while chunk := (source := select.select([client, worker], [], [])[0][0]).recv(2**20):
                (worker if source is client else client).sendall(chunk)
                received += chunk * (source is client)


def connect_when_listening(port, timeout=60):
    deadline = time.monotonic() + timeout
    while True:
        try:
            return socket.create_connection(("127.0.0.1", port))
        except ConnectionRefusedError:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def iter_payload_rows(stream, like):
    """A request is a command byte, a 64-bit length and a payload. One that sets a tensor ends with its values."""
    end = 0
    while end < len(stream):
        size = int.from_bytes(stream[end + 1 : end + 9], "little")
        end += 9 + size
        if size >= like.nbytes:
            yield torch.frombuffer(bytearray(stream[end - like.nbytes : end]), dtype=like.dtype).view_as(like)


@contextmanager
def start_observed_worker():
    """Yield the port of a relay to a new RPC worker, and the future of the bytes that the worker receives."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        worker_port = reserved.getsockname()[1]
    with (
        subprocess.Popen([*PEER_COMMAND, "worker", str(worker_port)], stdout=subprocess.DEVNULL) as worker,
        socket.create_server(("127.0.0.1", 0)) as listener,
        ThreadPoolExecutor() as executor,
    ):
        try:
            yield listener.getsockname()[1], executor.submit(relay_connections, listener, worker_port)
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            worker.kill()


@pytest.mark.skipif(not hasattr(llama_cpp.libggml, "ggml_backend_rpc_add_server"), reason="built without GGML_RPC")
@pytest.mark.parametrize(("offloaded_count", "tensor_split"), [(3, [1]), (99, [2, 3])])
def test_recorded_activation_is_what_each_rpc_worker_receives(gguf_path, offloaded_count, tensor_split):
    token_ids = tiny.draw_token_ids(24).tolist()
    with ExitStack() as stack:
        ports, futures = zip(*(stack.enter_context(start_observed_worker()) for _ in tensor_split), strict=True)
        arguments = [*ports], gguf_path, offloaded_count, tensor_split, token_ids
        subprocess.run([*PEER_COMMAND, "client", *map(str, arguments)], check=True, timeout=120)
    activations = [record_messages(gguf_path, cut, token_ids)["activation"] for cut in range(tiny.DEPTH)]
    for worker, future in zip(place_blocks(tiny.DEPTH, offloaded_count, tensor_split), futures, strict=True):
        payloads = [*iter_payload_rows(future.result(), activations[0])]
        # llama.cpp leaves the last addition of the client's blocks to the worker, and sends it both terms.
        received = [*payloads, *(first + second for first, second in combinations(payloads, 2))]
        sent_cuts = [cut for cut, rows in enumerate(activations) if any(map(rows.equal, received))]
        assert sent_cuts == [worker.blocks.start]


@pytest.mark.parametrize("cut", ["0", "1:3", "3"])
def test_llama_cpp_and_the_attacker_compute_the_same_rows_with_rotary_factors(
    llama, tokenizer, tmp_path, monkeypatch, cut
):
    monkeypatch.setattr(llama_cpp, "ROWS_PER_BATCH", 32)
    path = write_gguf(llama, tokenizer, tmp_path / "scaled.gguf", rotary_factors=torch.linspace(8, 1, 8))
    token_ids = tiny.draw_token_ids(80)
    expected = compute_block_inputs(load_model(str(path), torch.device("cpu"), torch.float32), [token_ids])
    messages, blocks = record_messages(path, cut, token_ids.tolist()), Cut.parse(cut).get_block_range(tiny.DEPTH)
    for message, index in (("activation", blocks.start), ("response", blocks.stop)):
        assert torch.cosine_similarity(messages[message][1:], expected[index]).min() > 0.9995


def test_quantized_file_with_all_layers_offloaded_is_read_on_every_channel(gguf_path, data, tmp_path):
    path = quantize_gguf(gguf_path, tmp_path / "q4.gguf", "Q4_0")
    options = {"model": path, "data": data, "documents": 16, "answer_tokens": 6, "ngl": 99, "tensor_split": "1,1"}
    report = splitaudit.audit(**options, runtime="llama.cpp", out=tmp_path / "audit")
    assert (report.verdict, report.setup.cut, report.flags) == ("fail", "0", [])
    assert report.setup.workers == [
        "Worker 1 receives the raw embeddings of every token, and runs blocks 0 to 2.",
        "Worker 2 receives the output of block 2, and runs blocks 3 to 3 and the output head, so it computes each "
        "answer token.",
    ]
    assert {result.status for result in report.channels.values()} == {"measured", "absent"}
    assert [reading.recovered["tokens"].rate for reading in report.channels["forward"].readings] == [1, 1]
    assert report.channels["response"].readings[1].recovered["tokens"].rate > 0.9
    assert not {"attack-failed", "positive-control-failed"} & {finding.code for finding in report.findings}
    assert splitaudit.verify(tmp_path / "audit").ok


def test_both_runtimes_give_the_same_loss_and_recovery_under_a_text_defense(gguf_path, data):
    class UpperCase:
        properties = DefenseProperties(acts_on="text")

        def apply(self, text, context):
            return text.upper()

    options = {"model": gguf_path, "data": data, "documents": 8, "cut": "2:3", "only": "forward"}
    first, second = (
        splitaudit.audit(**options, defense=UpperCase(), mode="inference", runtime=runtime)
        for runtime in ("torch", "llama.cpp")
    )
    assert first.price.added_loss == pytest.approx(second.price.added_loss, abs=0.005)
    assert first.cost.held_out_loss == pytest.approx(second.cost.held_out_loss, abs=0.005)
    rates = [report.channels["forward"].readings[0].recovered["tokens"].rate for report in (first, second)]
    assert 0 < rates[0] == rates[1] < 1


def test_defense_of_tensors_is_refused(gguf_path, data):
    with pytest.raises(InputError, match="cannot run noise"):
        splitaudit.audit(model=gguf_path, data=data, cut=2, runtime="llama.cpp", defense="noise")
