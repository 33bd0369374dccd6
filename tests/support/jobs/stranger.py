"""A pod that knows a test job's group record, and cannot write its run folder. It tries the ports of that record alone.

It is run with `python -c`, with the record in the variable GROUP, and prints how each try at the rendezvous ended.
"""

import contextlib
import json
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import torch.distributed as dist
from pydantic import TypeAdapter

from train_entry.membership.keys import KeyRing
from train_entry.membership.messages import Beat, MemberState
from train_entry.membership.signing import BeatSigner
from train_entry.membership.tunnel import RendezvousTunnel
from train_entry.runs.groups import Group


def claims(group, me):
    """Returns heartbeats that would take this pod in, end the leader's pod, and break the group."""
    beat = Beat(me, group.job, MemberState("warm"), group.number, 0, -1, group.leader, is_over=False)
    newcomer, successor = replace(me, node=len(group.members)), replace(me, node=group.leader.node, serial=99)
    return [
        replace(beat, sender=newcomer),
        replace(beat, sender=successor),
        replace(beat, last_group_broken=group.number),
    ]


def count_answers(group, rings):
    """Sends each claim to each member for two seconds, unsigned and under each key."""
    signers, answers = [BeatSigner(keys) for keys in rings], 0
    with socket.socket(type=socket.SOCK_DGRAM) as endpoint:
        endpoint.connect((group.leader.host, group.leader.port))
        host = endpoint.getsockname()[0]
    with socket.socket(type=socket.SOCK_DGRAM) as endpoint:
        endpoint.bind((host, 0))
        endpoint.setblocking(False)
        for _ in range(10):
            for keys, signer in zip(rings, signers, strict=True):
                me = replace(group.members[-1], host=host, port=endpoint.getsockname()[1], public_key=keys.public_key)
                for beat in claims(group, me):
                    for member in group.members:
                        for datagram in (TypeAdapter(Beat).dump_json(beat), signer.sign(beat, member)):
                            endpoint.sendto(datagram, (member.host, member.port))
            time.sleep(0.2)
            with contextlib.suppress(BlockingIOError):
                while endpoint.recv(65_536):
                    answers += 1
    return answers


def overwrite_rendezvous(group, address):
    try:
        dist.TCPStore(*address, timeout=timedelta(seconds=2)).set(f"group-{group.number + 1}//0/0", "elsewhere")
    except dist.DistError:
        return "refused"
    return "written"


def main():
    group = Group.model_validate_json(os.environ["GROUP"])
    own, borrowed = KeyRing(list), KeyRing(list)
    borrowed.public_key = group.members[-1].public_key
    addresses = [(group.leader.host, group.store_port)]
    for keys in (own, borrowed):
        tunnel = RendezvousTunnel(keys, "127.0.0.1")
        tunnel.leader_gate = group.leader, group.store_port
        addresses.append(("127.0.0.1", tunnel.entrance_port))
    with ThreadPoolExecutor(len(addresses)) as pool:
        writes = pool.map(lambda address: overwrite_rendezvous(group, address), addresses)
        print("RESULT", json.dumps({"answers": count_answers(group, [own, borrowed]), "writes": list(writes)}))


if __name__ == "__main__":
    main()
