"""What a server on loopback refuses, and that it then goes on serving."""

import ssl
from contextlib import closing

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from loopback import start_server
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

import splitaudit
from splitaudit import InputError
from splitaudit.common.errors import PeerError
from splitaudit.defenses.quantize import Quantize
from splitaudit.runtime.keys import create_tls_context
from splitaudit.runtime.protocol import (
    Backward,
    Envelope,
    Forward,
    Open,
    Reply,
    State,
    TrainingConfig,
    decode_frame,
    encode_frame,
)
from splitaudit.runtime.server import Session
from splitaudit.runtime.transport import RemoteLink

OPEN = Open(mode="training", plan=TrainingConfig(learning_rate=0.1))
EVALUATE = Forward(purpose="evaluate")
BATCH = {"rows": torch.randn(2, 5, tiny.WIDTH), "attention_mask": torch.ones(2, 5, dtype=torch.bool)}
SESSION = "0" * 32


class Peer:
    """A client that sends whatever it is told to."""

    def __init__(self, address, context, timeout=20):
        self.link = RemoteLink(address, context, timeout, 2**20)
        self.session, self.number = decode_frame(self.link.receive()).session, 0

    def frame(self, body, **tensors):
        self.number += 1
        return encode_frame(Envelope(self.session, self.number, body, tensors))

    def send(self, frame):
        self.link.send(frame)
        return decode_frame(self.link.receive())

    def ask(self, body, **tensors):
        return self.send(self.frame(body, **tensors))

    def close(self):
        self.link.close()


@pytest.fixture(scope="module")
def address(model, keys):
    with start_server(model, keys, change=lambda server: setattr(server, "max_frame_bytes", 2**20)) as remote:
        yield remote["server"]


@pytest.fixture
def peer(address, keys):
    """A client to misbehave with. Another is in session all along, and must notice nothing."""
    context = create_tls_context(keys / "client", "client")
    with closing(Peer(address, context)) as bystander, closing(Peer(address, context)) as peer:
        bystander.ask(OPEN)
        before = bystander.ask(EVALUATE, **BATCH).tensors["rows"]
        yield peer
        assert torch.equal(bystander.ask(EVALUATE, **BATCH).tensors["rows"], before)


def test_the_server_listens_on_loopback(address):
    assert address.startswith("127.0.0.1:")


def test_each_client_trains_its_own_blocks(peer):
    peer.ask(OPEN)
    before = peer.ask(Forward(purpose="train"), **BATCH).tensors["rows"]
    peer.ask(Backward(), rows=before)
    assert (peer.ask(EVALUATE, **BATCH).tensors["rows"] - before).abs().max() > 1


def test_a_server_from_another_authority_is_refused(peer, address, tmp_path):
    splitaudit.keys(tmp_path)
    with pytest.raises(PeerError, match="did not prove who it is"):
        Peer(address, create_tls_context(tmp_path / "client", "client"))


@pytest.mark.parametrize("certificate", ["none", "stranger", "the server's own"])
def test_a_client_without_its_certificate_is_refused(peer, address, keys, tmp_path, certificate):
    splitaudit.keys(tmp_path)
    context = ssl.create_default_context(cafile=keys / "client/ca.pem")
    if stem := {"stranger": tmp_path / "client/client", "the server's own": keys / "server/server"}.get(certificate):
        context.load_cert_chain(f"{stem}.pem", f"{stem}.key")
    with pytest.raises(PeerError, match="Cannot connect"):
        Peer(address, context)


def test_plaintext_and_old_tls_are_refused(peer, address, keys):
    with pytest.raises((WebSocketException, OSError)), connect(f"ws://{address}", proxy=None):
        pass
    context = create_tls_context(keys / "client", "client")
    context.minimum_version = context.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises(PeerError, match="Cannot connect"):
        Peer(address, context)


def test_a_replay_is_refused_in_its_own_session_and_in_another(peer, address, keys):
    frame = peer.frame(OPEN)
    assert peer.send(frame).body == Reply()
    assert "replayed" in peer.send(frame).body.reason
    with closing(Peer(address, create_tls_context(keys / "client", "client"))) as later:
        assert "replayed" in later.send(frame).body.reason


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda peer: peer.frame(EVALUATE, **BATCH)[:-9], "truncated"),
        (lambda peer: "text", "not safetensors"),
        (lambda peer: peer.frame(EVALUATE, **BATCH | {"rows": BATCH["rows"] / 0}), "NaN"),
        (lambda peer: peer.frame(EVALUATE, **BATCH | {"rows": BATCH["rows"][..., :9]}), "shape"),
        (lambda peer: peer.frame(Backward(), rows=BATCH["rows"]), "not expected"),
        (lambda peer: peer.frame(State(name="transformer.wte.weight", field="weights")), "not expected"),
        (
            lambda peer: peer.frame(EVALUATE, rows=torch.ones(1, 129, 64), attention_mask=torch.ones(1, 129) > 0),
            "limits",
        ),
    ],
)
def test_a_bad_frame_ends_its_session(peer, make, reason):
    peer.ask(OPEN)
    assert reason in peer.send(make(peer)).body.reason
    with pytest.raises(PeerError, match="Lost the connection"):
        peer.ask(EVALUATE, **BATCH)


def test_a_huge_frame_is_refused(peer):
    with pytest.raises(PeerError, match="Lost the connection"):
        peer.send(bytes(2**20 + 1))


def test_idle_client_is_dropped_and_its_slot_released(model, keys):
    context = create_tls_context(keys / "client", "client")
    with (
        start_server(model, keys, idle_timeout=2, max_clients=1) as remote,
        closing(Peer(remote["server"], context)) as idle,
    ):
        with closing(RemoteLink(remote["server"], context, 20, 2**20)) as extra:
            assert "--max-clients" in decode_frame(extra.receive()).body.reason
        assert "idle" in decode_frame(idle.link.receive()).body.reason
        with closing(Peer(remote["server"], context)) as later:
            assert later.ask(OPEN).body == Reply()


def test_a_silent_server_does_not_hang_the_client(address, keys):
    peer = Peer(address, create_tls_context(keys / "client", "client"), timeout=2)
    with closing(peer), pytest.raises(PeerError, match="silent for 2 seconds"):
        peer.link.receive()


def test_a_nan_response_is_refused_and_the_server_goes_on(run_options, keys, tmp_path):
    factors = [torch.nan]

    def poison_once(server):
        server.model.register_forward_hook(lambda _, args, response: response * (factors.pop() if factors else 1))

    with start_server(run_options["model"], keys, change=poison_once) as remote:
        with pytest.raises(PeerError, match="NaN"):
            splitaudit.train(**run_options, **remote, out=tmp_path)
        assert len(splitaudit.train(**run_options, **remote, out=tmp_path).losses) == 6


def test_mismatched_cut_or_weights_are_named_in_the_error(run_options, address, keys, tmp_path):
    remote = run_options | {"server": address, "keys": keys / "client", "out": tmp_path / "out"}
    with pytest.raises(PeerError, match="same --cut"):
        splitaudit.train(**remote | {"cut": 2})
    with pytest.raises(PeerError, match="same --model"):
        splitaudit.train(**remote | {"model": tiny.save_model(tmp_path / "other", seed=1)})
    with pytest.raises(InputError, match="client's keys"):
        splitaudit.train(**remote | {"keys": keys / "server"})


def test_only_rows_and_masks_cross(run_options, tmp_path, monkeypatch):
    frames, handle_frame = [], Session.handle_frame
    monkeypatch.setattr(Session, "handle_frame", lambda self, frame: frames.append(frame) or handle_frame(self, frame))
    splitaudit.train(**run_options, seed=918273645, out=tmp_path)
    frame_kinds = {(name, value.dtype) for frame in frames for name, value in decode_frame(frame).tensors.items()}
    assert frame_kinds == {("rows", torch.float32), ("attention_mask", torch.bool)}
    assert not any(b"918273645" in frame for frame in frames)


def test_keys_are_private_and_never_overwritten(keys):
    assert sorted(path.name for path in keys.rglob("*.key")) == ["client.key", "server.key"]
    assert all(path.stat().st_mode & 0o077 == 0 for path in keys.rglob("*"))
    with pytest.raises(InputError, match="already holds keys"):
        splitaudit.keys(keys)


@pytest.mark.parametrize("scale", ["row", "document"])
@pytest.mark.parametrize("bits", range(2, 9))
def test_quantized_rows_are_really_packed(bits, scale):
    rows, packing = torch.randn(3, 7, 333), Quantize(bits, scale)
    frame = encode_frame(Envelope(SESSION, 1, Reply(), {"rows": rows}), packing)
    assert len(frame) < rows.numel() * bits / 8 + 500
    assert torch.equal(decode_frame(frame).tensors["rows"], torch.mul(*packing.compute_codes(rows)))


SMALL = {"rows": torch.ones(1, 2, 3), "attention_mask": torch.ones(1, 2, dtype=torch.bool)}
SEEDS = [
    encode_frame(Envelope(SESSION, 1, Forward(purpose="train", reply_as=Quantize(4)), SMALL), p)
    for p in (None, Quantize(3))
]
EDITS = st.tuples(st.integers(0, 600), st.sampled_from(b'0189-"[]{},.eFIU\x00\x7f\xff'))


@settings(max_examples=1500)
@given(st.sampled_from(SEEDS) | st.binary(min_size=1), st.lists(EDITS, max_size=3), st.none() | st.integers(0, 600))
def test_decoder_raises_only_peer_error_for_arbitrary_bytes(seed, edits, length):
    frame = bytearray(seed)
    for index, value in edits:
        frame[index % len(frame)] = value
    try:
        envelope = decode_frame(bytes(frame[:length]))
    except PeerError as error:
        assert str(error).startswith("the frame")
    else:
        assert all(value.isfinite().all() for value in envelope.tensors.values())
