"""A TCP relay on loopback, through which a test can make a server fall silent or hang up."""

import contextlib
import select
import socket
import socketserver
import threading
from collections.abc import Iterator
from typing import Literal


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, target: tuple[str, int]) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.target = target
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.state: Literal["open", "silent", "cut", "headers alone"] = "open"


class _Connection(socketserver.BaseRequestHandler):
    server: Relay

    def handle(self) -> None:
        with contextlib.suppress(OSError), socket.create_connection(self.server.target) as upstream:
            other = {self.request: upstream, upstream: self.request}
            while self.server.state != "cut":
                for source in select.select(list(other), [], [], 0.2)[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    if self.server.state == "open":
                        other[source].sendall(data)
                    elif self.server.state == "headers alone":  # as of a client that is killed before the body
                        upstream.sendall(b"".join(data.partition(b"\r\n\r\n")[:2]))
                        upstream.shutdown(socket.SHUT_WR)
                        while upstream.recv(1 << 16):
                            pass
                        return


@contextlib.contextmanager
def relay_to(host: str, port: int) -> Iterator[Relay]:
    with Relay((host, port)) as relay:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield relay
        finally:
            relay.state = "cut"
            relay.shutdown()
