"""Lets the ranks of a job's pods reach the leader's rendezvous store, and keeps everybody else from it.

torch's TCPStore lets whoever connects read and overwrite every key, so it listens on loopback alone. A rank connects to
its own pod's supervisor, which passes the bytes to the leader's supervisor under the secret that the two share:

    rank -> entrance (loopback) -> the leader's gate (its pod's address) -> the leader's TCPStore (loopback)
"""

import asyncio
import contextlib
import functools
import itertools
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from train_entry.membership.keys import PUBLIC_KEY_BYTES, KeyRing, derive_key
from train_entry.runs.groups import Member

_LOOPBACK = "127.0.0.1"
_HANDSHAKE_SECONDS = 10
_NONCE_BYTES = 16
_CHUNK_BYTES = 60_000
"""With its MAC, a chunk's length fits in two bytes. That also limits what a stranger can make a supervisor hold."""
_ENDS_OF_A_CONNECTION = (OSError, EOFError, InvalidTag, ValueError, asyncio.CancelledError)


class _Connection:
    """A TCP connection that carries bytes as they are."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    async def receive(self) -> bytes:
        if chunk := await self.reader.read(_CHUNK_BYTES):
            return chunk
        raise EOFError

    async def send(self, chunk: bytes) -> None:
        self.writer.write(chunk)
        await self.writer.drain()

    def close(self) -> None:
        self.writer.close()


class _SealedConnection:
    """A connection between two supervisors, on which each chunk is encrypted and has a MAC.

    Its keys come from a fresh random number of each end, and its chunks are counted. So none can be replayed, within
    this connection or in another.
    """

    def __init__(self, plain: _Connection, secret: bytes, nonces: bytes, is_gate: bool) -> None:
        to_gate, from_gate = (ChaCha20Poly1305(derive_key(secret, way + nonces)) for way in (b"to gate", b"from gate"))
        self._sending, self._receiving = (from_gate, to_gate) if is_gate else (to_gate, from_gate)
        self._sent, self._received = itertools.count(), itertools.count()
        self._plain = plain

    async def receive(self) -> bytes:
        reader = self._plain.reader
        sealed = await reader.readexactly(int.from_bytes(await reader.readexactly(2)))
        return self._receiving.decrypt(next(self._received).to_bytes(12), sealed, None)

    async def send(self, chunk: bytes) -> None:
        sealed = self._sending.encrypt(next(self._sent).to_bytes(12), chunk, None)
        await self._plain.send(len(sealed).to_bytes(2) + sealed)


class RendezvousTunnel:
    """One member's entrance and gate, which a thread of their own serves."""

    def __init__(self, keys: KeyRing, host: str) -> None:
        self.store_port = 0
        """The loopback port of this pod's TCPStore, which the gate leads to."""
        self.leader_gate: tuple[Member, int] | None = None
        """The leader and the port of its gate, which the entrance leads to."""
        self._keys = keys
        entrance = socket.create_server((_LOOPBACK, 0))
        gate = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.entrance_port, self.gate_port = entrance.getsockname()[1], gate.getsockname()[1]
        self._closed: Future[None] = Future()
        serving = self._serve(entrance, gate)
        self._thread = threading.Thread(target=asyncio.run, args=[serving], name="podtrain-tunnel", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set_result(None)
        self._thread.join()

    async def _serve(self, entrance: socket.socket, gate: socket.socket) -> None:
        with contextlib.ExitStack() as servers:
            for listener, handle in ((entrance, self._at_entrance), (gate, self._at_gate)):
                on_connection = functools.partial(_serve_connection, handle)
                server = await asyncio.start_server(on_connection, sock=listener, backlog=socket.SOMAXCONN)
                servers.callback(server.close)
            await asyncio.wrap_future(self._closed)

    async def _at_entrance(self, rank: _Connection) -> None:
        if self.leader_gate is None:
            return
        leader, port = self.leader_gate
        with contextlib.closing(_Connection(*await asyncio.open_connection(leader.host, port))) as gate:
            own_nonce = secrets.token_bytes(_NONCE_BYTES)
            await gate.send(bytes.fromhex(self._keys.public_key) + own_nonce)
            nonces = own_nonce + await gate.reader.readexactly(_NONCE_BYTES)
            sealed = _SealedConnection(gate, self._keys.secret_with(leader.public_key), nonces, is_gate=False)
            await _relay(rank, sealed)

    async def _at_gate(self, peer: _Connection) -> None:
        async with asyncio.timeout(_HANDSHAKE_SECONDS):
            public_key = (await peer.reader.readexactly(PUBLIC_KEY_BYTES)).hex()
            peer_nonce, own_nonce = await peer.reader.readexactly(_NONCE_BYTES), secrets.token_bytes(_NONCE_BYTES)
            while not self._keys.is_trusted(public_key):  # the peer may have read the group before this member has
                await asyncio.sleep(0.05)
            await peer.send(own_nonce)
            sealed = _SealedConnection(peer, self._keys.secret_with(public_key), peer_nonce + own_nonce, is_gate=True)
            first_chunk = await sealed.receive()  # only this proves that the peer has the private key
        with contextlib.closing(_Connection(*await asyncio.open_connection(_LOOPBACK, self.store_port))) as store:
            await store.send(first_chunk)
            await _relay(store, sealed)


async def _serve_connection(
    handle: Callable[[_Connection], Awaitable[None]], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    with contextlib.closing(_Connection(reader, writer)) as connection, contextlib.suppress(*_ENDS_OF_A_CONNECTION):
        await handle(connection)


async def _relay(plain: _Connection, sealed: _SealedConnection) -> None:
    """Passes chunks both ways, until either connection ends."""

    async def pass_on(receive: Callable[[], Awaitable[bytes]], send: Callable[[bytes], Awaitable[None]]) -> None:
        with contextlib.suppress(*_ENDS_OF_A_CONNECTION):
            while True:
                await send(await receive())

    ways = [asyncio.create_task(pass_on(*way)) for way in ((plain.receive, sealed.send), (sealed.receive, plain.send))]
    try:
        await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for way in ways:
            way.cancel()
