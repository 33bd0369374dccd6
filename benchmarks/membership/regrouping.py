"""The time from the leader's death until the others have a new gloo group. Each member is a process with no model."""

import multiprocessing
import os
import threading
import time
from multiprocessing.queues import Queue
from pathlib import Path

import torch

from train_entry.distributed import process_group
from train_entry.distributed.ranks import Ranks
from train_entry.errors import PeerLost
from train_entry.membership.agreement import Agreement
from train_entry.membership.folder_access import FolderAccess
from train_entry.membership.keys import KeyRing
from train_entry.membership.messages import MemberState, Rules
from train_entry.membership.service import AgreementService, open_socket
from train_entry.membership.tunnel import RendezvousTunnel
from train_entry.runs.folder import RunFolder
from train_entry.runs.groups import JobKey, Member
from train_entry.storage import Location

JOB, HOST = JobKey("benchmark", ""), "127.0.0.1"


def member(node: int, nodes: int, folder: Path, events: "Queue[tuple[str, int, int, float]]") -> None:
    """Joins each group, and then waits in a collective for as long as the group lasts."""
    run, endpoint, store = RunFolder(Location(str(folder))), open_socket(HOST), process_group.host_store()
    keys = KeyRing(run.groups.public_keys)
    run.groups.add_public_key(keys.public_key)
    me, tunnel = Member(node, 1, HOST, endpoint.getsockname()[1], keys.public_key), RendezvousTunnel(keys, HOST)
    tunnel.store_port = store.port
    access = FolderAccess(run, JOB, node, is_exclusive=True, has_uid=True)
    membership = AgreementService(Agreement(me, JOB, Rules(nodes, nodes - 1, 1000)), endpoint, access, keys)
    left, broken, ranks = 0, 0, None

    def abort_if_broken() -> None:
        """As a worker's own thread does, when its supervisor calls the group off."""
        while True:
            time.sleep(0.1)
            if (connected := ranks) and membership.snapshot().last_group_broken >= left and connected is ranks:
                connected.abort()

    threading.Thread(target=abort_if_broken, daemon=True).start()
    while True:
        membership.report(
            MemberState("warm", last_group_left=left, last_group_broken=broken, store_port=tunnel.gate_port)
        )
        group = membership.snapshot().group
        if not (group and group.number > left and me in group.members):
            time.sleep(0.05)
            continue
        events.put(("agreed", len(group.members), group.leader.node, time.time()))
        earlier, ranks, left = ranks, None, group.number
        try:
            if earlier:
                process_group.disconnect(earlier)
            place = Ranks(group.members.index(me), len(group.members))
            tunnel.leader_gate = group.leader, group.store_port
            ranks = process_group.connect(tunnel.entrance_port, left, place, torch.device("cpu"), 600, lambda: False)
            ranks.barrier()
            events.put(("connected", len(group.members), group.leader.node, time.time()))
            while not ranks.all_reduce_numbers([_is_paused(membership, ranks, left)])[0]:
                pass
        except PeerLost:
            broken = left
            membership.report(
                MemberState("warm", last_group_left=left - 1, last_group_broken=broken, store_port=tunnel.gate_port)
            )
            if ranks:
                ranks.abort()


def _is_paused(membership: AgreementService, ranks: Ranks, number: int) -> bool:
    if ranks.is_main:  # it stands for a step, which the others wait for
        time.sleep(0.5)
    return membership.snapshot().last_group_paused >= number


def measure(nodes: int, folder: Path) -> None:
    forks = multiprocessing.get_context("fork")
    events = forks.Queue()
    processes = [forks.Process(target=member, args=(node, nodes, folder, events), daemon=True) for node in range(nodes)]
    for process in processes:
        process.start()

    def all_connected(size: int) -> tuple[dict[str, float], int]:
        times, count = {}, 0
        while count < size:
            kind, members, leader, at = events.get(timeout=300)
            if members == size:
                times[kind], count = max(at, times.get(kind, 0)), count + (kind == "connected")
        return times, leader

    try:
        _, leader = all_connected(nodes)
        time.sleep(2)
        while not events.empty():
            events.get()
        processes[leader].kill()
        killed_at = time.time()
        times, _ = all_connected(nodes - 1)
    finally:
        for process in processes:
            process.kill()
    agreed, connected = times["agreed"] - killed_at, times["connected"] - killed_at
    print(f"{nodes} members: agreed after {agreed:.1f} s, connected after {connected:.1f} s", flush=True)


def main(folder: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for nodes in (4, 16, 64):
        measure(nodes, folder / str(nodes))
