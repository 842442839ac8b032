"""Frames over WebSockets and TLS: the client's link, and the server's listener."""

import errno
import logging
import re
import socket
import ssl
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from websockets.exceptions import ConnectionClosed, ConnectionClosedOK, WebSocketException
from websockets.sync import client, server

from splitaudit.common.errors import InputError, PeerError, describe_exception, get_first_line, is_out_of_memory
from splitaudit.config.options import ServeOptions
from splitaudit.runtime.keys import create_tls_context
from splitaudit.runtime.server import Server, Session

CONNECT_TIMEOUT_SECONDS = 10

log = logging.getLogger("splitaudit.serve")

# The library logs a traceback for each peer that goes away. We report those ourselves, in a line.
_null_logger = logging.Logger("websockets", logging.CRITICAL)


class RemoteLink:
    """A TLS link to `address`. A send or receive that exceeds `timeout` seconds raises PeerError."""

    def __init__(self, address: str, context: ssl.SSLContext, timeout: float, max_frame_bytes: int) -> None:
        self.name, self._timeout, self._exit_stack = address, timeout, ExitStack()
        parts = re.fullmatch(r"(\[[0-9A-Fa-f:]+\]|[A-Za-z0-9._-]+):([0-9]{1,5})", address)
        if not parts or not 0 < int(parts[2]) < 65536:
            raise InputError(f"{address!r} is not HOST:PORT. Write it as in localhost:8443.")
        try:
            # Given a socket, the library follows no redirect, so the server cannot send us to another host.
            tcp_socket = socket.create_connection((parts[1].strip("[]"), int(parts[2])), CONNECT_TIMEOUT_SECONDS)
            tcp_socket.settimeout(None)
            self._socket = self._exit_stack.enter_context(
                client.connect(
                    f"wss://{address}",
                    sock=tcp_socket,
                    ssl=context,
                    ping_timeout=None,
                    compression=None,
                    max_size=max_frame_bytes,
                    max_queue=2,
                    close_timeout=2,
                    logger=_null_logger,
                )
            )
        except ssl.SSLCertVerificationError as error:
            raise PeerError(
                f"The server {address} did not prove who it is ({error.verify_message.rstrip('.')}). Both sides "
                "need keys from one run of `splitaudit keys`, with this host's name as its --host."
            ) from error
        except (OSError, ValueError, WebSocketException) as error:
            raise PeerError(
                f"Cannot connect to the server {address} ({get_first_line(error)}). Check that `splitaudit serve` "
                "runs there, with keys from the same run of `splitaudit keys`."
            ) from error

    def send(self, frame: bytes) -> None:
        with self._translate_connection_errors():
            self._socket.send(frame)

    def receive(self) -> bytes | str:
        with self._translate_connection_errors():
            return self._socket.recv()

    def close(self) -> None:
        self._exit_stack.close()

    @contextmanager
    def _translate_connection_errors(self) -> Iterator[None]:
        try:
            with _enforce_timeout(self._socket.socket, self._timeout):
                yield
        except TimeoutError as error:
            raise PeerError(
                f"The server {self.name} was silent for {self._timeout:g} seconds. Check it, or raise --timeout, "
                "and run the same command again."
            ) from error
        except ConnectionClosed as error:
            raise PeerError(
                f"Lost the connection to the server {self.name} ({error}). Once it is back, run the same command again."
            ) from error


class _ResetTolerantSocket(ssl.SSLSocket):
    """The library stops serving at any error from `accept`, and a peer that resets early enough causes one."""

    def accept(self) -> tuple[Any, Any]:
        try:
            return super().accept()
        except OSError:
            if self.fileno() < 0:
                raise
            return self.context.wrap_socket(socket.socket(), server_side=True, do_handshake_on_connect=False), None


class Listener:
    """Serves each client in a separate thread and session, so that one client's failure affects no other."""

    def __init__(self, model_server: Server, options: ServeOptions) -> None:
        self._server, self._idle_timeout = model_server, options.idle_timeout
        self._client_slots = threading.Semaphore(options.max_clients)
        context = create_tls_context(options.keys, "server")
        context.sslsocket_class, self._stopping = _ResetTolerantSocket, False
        try:
            self._websocket_server = server.serve(
                self._handle_connection,
                options.listen,
                options.port,
                family=socket.AF_INET6 if ":" in options.listen else socket.AF_INET,
                ssl=context,
                ping_timeout=None,
                compression=None,
                max_size=model_server.max_frame_bytes,
                max_queue=2,
                close_timeout=2,
                server_header=None,
                logger=_null_logger,
            )
        except OSError as error:
            raise InputError(
                f"Cannot listen on {options.listen}:{options.port} ({error.strerror}). "
                "Choose another --port or --listen."
            ) from error
        host = f"[{options.listen}]" if ":" in options.listen else options.listen
        self.address = f"{host}:{self._websocket_server.socket.getsockname()[1]}"

    def serve_forever(self) -> None:
        log.info("Listening on %s. Press Ctrl-C to stop.", self.address)
        with self._websocket_server:
            self._websocket_server.serve_forever()
        if not self._stopping:
            raise OSError(errno.EIO, f"The server can accept no more connections on {self.address}")

    def shutdown(self) -> None:
        self._stopping = True
        self._websocket_server.shutdown()

    def _handle_connection(self, peer: server.ServerConnection) -> None:
        session = Session(self._server)
        try:
            with closing(session), self._acquire_client_slot():
                log.info("Session %s opened.", session.id)
                self._exchange_frames(peer, session)
            log.info("Session %s finished.", session.id)
        except ConnectionClosed as error:
            log.warning("Session %s lost its client (%s). The client can resume.", session.id, get_first_line(error))
        except Exception as error:
            reason = self._describe_failure(error)
            log.warning("Session %s was ended: %s.", session.id, reason)
            with suppress(ConnectionClosed, TimeoutError), _enforce_timeout(peer.socket, 2):
                peer.send(session.encode_error(reason))

    def _describe_failure(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"it was idle for {self._idle_timeout:g} seconds"
        if is_out_of_memory(error):
            return "it ran out of memory. Send shorter sequences or fewer at once, or give the server more memory"
        # A library's message may quote the tensors.
        return get_first_line(error) if isinstance(error, InputError | OSError) else describe_exception(error)

    def _exchange_frames(self, peer: server.ServerConnection, session: Session) -> None:
        reply = session.encode_hello()
        with suppress(ConnectionClosedOK):
            while True:
                with _enforce_timeout(peer.socket, self._idle_timeout):
                    peer.send(reply)
                reply = session.handle_frame(peer.recv(self._idle_timeout))

    @contextmanager
    def _acquire_client_slot(self) -> Iterator[None]:
        if not self._client_slots.acquire(timeout=1):
            raise PeerError("it has all the clients that its --max-clients allows. Try again later")
        try:
            yield
        finally:
            self._client_slots.release()


@contextmanager
def _enforce_timeout(connection: socket.socket, seconds: float) -> Iterator[None]:
    """Shut `connection` down after `seconds`, and raise TimeoutError.

    The library's `send` has no timeout, and a peer that is sending a large frame answers no ping.
    """
    expired = threading.Event()

    def shut_down_socket() -> None:
        expired.set()
        with suppress(OSError):
            # The plain socket's method, as the TLS one would turn encryption off under a sender.
            socket.socket.shutdown(connection, socket.SHUT_RDWR)

    timer = threading.Timer(seconds, shut_down_socket)
    timer.start()
    try:
        yield
    except ConnectionClosed:
        if expired.is_set():
            raise TimeoutError from None
        raise
    finally:
        timer.cancel()
