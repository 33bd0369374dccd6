"""Members reach the leader's TCPStore, and nobody else does."""

import contextlib
import random
import socket
import threading
from datetime import timedelta

import pytest
import torch.distributed as dist

from train_entry.distributed.process_group import host_store
from train_entry.membership import tunnel
from train_entry.membership.keys import KeyRing
from train_entry.membership.tunnel import RendezvousTunnel
from train_entry.runs.groups import Member

HOST = "127.0.0.1"


class Pod:
    def __init__(self, resources):
        self.keys = resources.enter_context(contextlib.closing(KeyRing(list)))
        self.tunnel = resources.enter_context(contextlib.closing(RendezvousTunnel(self.keys, HOST)))

    def follow(self, leader, port=None):
        self.tunnel.leader_gate = Member(0, 1, HOST, 0, leader.keys.public_key), port or leader.tunnel.gate_port

    def connect(self):
        return socket.create_connection((HOST, self.tunnel.entrance_port), timeout=30)


@pytest.fixture
def pods():
    """Returns a leader, a member whom it trusts, and a stranger."""
    with contextlib.ExitStack() as resources:
        leader, member, stranger = (Pod(resources) for _ in range(3))
        leader.keys.trust([member.keys.public_key])
        member.follow(leader)
        stranger.follow(leader)
        yield leader, member, stranger


@pytest.fixture
def stand_in_store(pods):
    """A plain listener in the place of the leader's TCPStore, which shows what gets through the gate."""
    with socket.create_server((HOST, 0)) as listener:
        listener.settimeout(30)
        pods[0].tunnel.store_port = listener.getsockname()[1]
        yield listener


def assert_is_turned_away(connection, store):
    with contextlib.suppress(ConnectionResetError):
        while connection.recv(4096):
            pass
    store.setblocking(False)
    with pytest.raises(BlockingIOError):
        store.accept()


def test_a_members_rank_uses_the_leaders_store(pods):
    leader, member, _ = pods
    store, large = host_store(), random.Random(0).randbytes(300_000)
    leader.tunnel.store_port = store.port
    client = dist.TCPStore(HOST, member.tunnel.entrance_port, timeout=timedelta(seconds=30))
    client.set("address", large)
    assert client.get("address") == store.get("address") == large


@pytest.mark.parametrize("claim", ["its own key", "a member's public key", "no tunnel"])
def test_a_stranger_never_reaches_the_store(pods, stand_in_store, monkeypatch, claim):
    monkeypatch.setattr(tunnel, "_HANDSHAKE_SECONDS", 0.5)
    leader, member, stranger = pods
    if claim == "a member's public key":
        stranger.keys.public_key = member.keys.public_key
    port = leader.tunnel.gate_port if claim == "no tunnel" else stranger.tunnel.entrance_port
    with socket.create_connection((HOST, port), timeout=30) as connection:
        connection.sendall(b"set the address of rank 0 " * 10)
        assert_is_turned_away(connection, stand_in_store)


def test_a_gate_waits_for_the_key_of_a_member_that_is_ahead_of_it(pods, stand_in_store):
    leader, _, newcomer = pods
    threading.Timer(0.2, leader.keys.trust, [[newcomer.keys.public_key]]).start()
    with newcomer.connect() as rank:
        rank.sendall(b"hello")
        with stand_in_store.accept()[0] as arrived:
            assert arrived.recv(100) == b"hello"


def test_what_a_member_sent_can_be_neither_read_nor_replayed(pods, stand_in_store):
    leader, member, _ = pods
    gate_address = HOST, leader.tunnel.gate_port
    with socket.create_server((HOST, 0)) as recorder:
        member.follow(leader, recorder.getsockname()[1])
        with member.connect() as rank, recorder.accept()[0] as tapped, socket.create_connection(gate_address) as gate:
            rank.sendall(b"the address of rank 1")
            gate.sendall(greeting := tapped.recv(4096))
            tapped.sendall(gate.recv(4096))
            gate.sendall(chunk := tapped.recv(4096))
            with stand_in_store.accept()[0] as arrived:
                assert arrived.recv(100) == b"the address of rank 1" and b"address" not in chunk
                gate.sendall(chunk)
                assert arrived.recv(100) == b""
    with socket.create_connection(gate_address, timeout=30) as replaying:
        replaying.sendall(greeting + chunk)
        assert_is_turned_away(replaying, stand_in_store)
