"""Only a member's own, fresh heartbeats count."""

import contextlib
import time

import pytest
from pydantic import TypeAdapter

from tests.support.processes import eventually
from tests.support.training import folder_of
from train_entry.membership.keys import KeyRing
from train_entry.membership.messages import Beat, MemberState
from train_entry.membership.signing import BeatSigner
from train_entry.runs.groups import JobKey, Member


class Party:
    def __init__(self, keys, node):
        self.keys, self.signer = keys, BeatSigner(keys)
        self.member = Member(node, 1, "127.0.0.1", 1, keys.public_key)

    def beat(self, group=1):
        return Beat(self.member, JobKey("job", "settings"), MemberState("warm"), group, 0, -1, None, False)

    def datagram(self, to, group=1):
        return self.signer.sign(self.beat(group), to.member)


@pytest.fixture
def groups(tmp_path):
    return folder_of(tmp_path / "run").groups


@pytest.fixture
def party(groups):
    with contextlib.ExitStack() as rings:
        yield lambda node, listing=groups.public_keys: Party(
            rings.enter_context(contextlib.closing(KeyRing(listing))), node
        )


@pytest.fixture
def members(party):
    members = [party(node) for node in range(3)]
    for each in members:
        each.keys.trust(other.keys.public_key for other in members)
    return members


def test_a_heartbeat_counts_once_at_its_receiver_and_nowhere_else(members):
    sender, receiver, third = members
    datagram = sender.datagram(receiver)
    assert third.signer.verify(datagram) is None and sender.signer.verify(datagram) is None
    assert receiver.signer.verify(datagram) == sender.beat()
    assert receiver.signer.verify(datagram) is None


def test_a_heartbeat_of_an_earlier_group_counts_for_nothing(members):
    sender, receiver, _ = members
    held_back, later = sender.datagram(receiver, group=1), sender.datagram(receiver, group=2)
    assert receiver.signer.verify(later).group == 2
    assert receiver.signer.verify(held_back) is None


def test_a_heartbeat_to_the_same_node_in_another_run_counts_for_nothing(members, party):
    sender, receiver, _ = members
    successor = party(receiver.member.node)
    successor.keys.trust([sender.keys.public_key])
    assert successor.signer.verify(sender.datagram(receiver)) is None


def test_no_byte_of_a_heartbeat_can_be_changed_or_left_out(members):
    sender, receiver, _ = members
    datagram = sender.datagram(receiver)
    for place, byte in enumerate(datagram):
        assert receiver.signer.verify(datagram[:place] + bytes([byte ^ 1]) + datagram[place + 1 :]) is None
        assert receiver.signer.verify(datagram[:place]) is None
    assert receiver.signer.verify(TypeAdapter(Beat).dump_json(sender.beat())) is None
    assert receiver.signer.verify(datagram) == sender.beat()


def test_a_public_key_is_not_enough_to_speak_for_its_owner(members, party):
    owner, receiver, third = members
    assert receiver.signer.verify(third.signer.sign(owner.beat(), receiver.member)) is None
    stranger = party(owner.member.node)
    stranger.keys.public_key = owner.keys.public_key
    assert receiver.signer.verify(stranger.signer.sign(owner.beat(), receiver.member)) is None


def test_a_newcomer_counts_once_the_run_folder_has_its_key_and_a_flood_costs_few_listings(party, groups):
    listings = []
    receiver, newcomer = party(0, lambda: listings.append(time.monotonic()) or groups.public_keys()), party(1)
    while len(listings) < 2:
        time.sleep(0.005)
        assert receiver.signer.verify(newcomer.datagram(receiver)) is None
    assert listings[1] - listings[0] >= 0.5
    groups.add_public_key(newcomer.keys.public_key)
    assert eventually(lambda: receiver.signer.verify(newcomer.datagram(receiver)), 30) == newcomer.beat()
