"""A link with added delay between two network namespaces. It needs root.

Each namespace has a TUN device, and a thread passes their packets on after the delay. So the kernel needs no netem.
"""

import contextlib
import fcntl
import os
import select
import shlex
import struct
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_PACKET_BYTES = 65_000
_IDLE_SECONDS = 0.1
_ADDRESSES = ("192.0.2.1", "192.0.2.2")
_ENDS = [f"delay{os.getpid()}-{end}" for end in range(2)]
"""The name of each end's namespace and device."""


@contextlib.contextmanager
def delayed_link(seconds: float) -> Iterator[None]:
    """Makes the link, on which each packet takes that much longer in either direction."""
    with contextlib.ExitStack() as stack:
        devices = [stack.enter_context(_namespace(*end)) for end in zip(_ENDS, _ADDRESSES, strict=True)]
        is_closed = threading.Event()
        relay = threading.Thread(target=_relay, args=(devices, seconds, is_closed))
        relay.start()
        stack.callback(relay.join)
        stack.callback(is_closed.set)
        yield


def at_both_ends(command: Sequence[object], port: int) -> list[str]:
    """Returns a command that runs `command` as one rank at each end of the link. They meet at `port`."""
    shared = [
        "WORLD_SIZE=2",
        "LOCAL_RANK=0",
        "LOCAL_WORLD_SIZE=1",
        f"MASTER_ADDR={_ADDRESSES[0]}",
        f"MASTER_PORT={port}",
    ]
    first, second = (
        shlex.join(["ip", "netns", "exec", end, "env", *shared, f"RANK={rank}", f"GLOO_SOCKET_IFNAME={end}"])
        + f" {shlex.join(map(str, command))}"
        for rank, end in enumerate(_ENDS)
    )
    return ["sh", "-c", f"{second} & {first} && wait $!"]


@contextlib.contextmanager
def _namespace(name: str, address: str) -> Iterator[int]:
    """Makes one end, and yields the file descriptor of its device."""
    _ip(f"netns add {name}")
    try:
        with Path("/dev/net/tun").open("r+b", buffering=0) as device:
            fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADER))
            _ip(f"link set {name} netns {name}")
            _ip(f"-netns {name} address add {address}/24 dev {name}")
            _ip(f"-netns {name} link set {name} mtu {_PACKET_BYTES} up")
            _ip(f"-netns {name} link set lo up")
            yield device.fileno()
    finally:
        _ip(f"netns delete {name}")


def _ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


def _relay(devices: list[int], delay: float, is_closed: threading.Event) -> None:
    other = dict(zip(devices, reversed(devices), strict=True))
    on_the_way: deque[tuple[float, int, bytes]] = deque()
    while not is_closed.is_set():
        pause = max(0, on_the_way[0][0] - time.perf_counter()) if on_the_way else _IDLE_SECONDS
        for device in select.select(devices, [], [], pause)[0]:
            on_the_way.append((time.perf_counter() + delay, other[device], os.read(device, _PACKET_BYTES)))
        while on_the_way and on_the_way[0][0] <= time.perf_counter():
            _, device, packet = on_the_way.popleft()
            os.write(device, packet)
