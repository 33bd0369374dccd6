"""Groups and records of format 2, whose members have public keys, and those of format 1, whose members have none."""

from pathlib import Path

from tests.support.training import folder_of

STORED = Path(__file__).parent


def test_members_are_read_with_their_public_keys():
    groups = folder_of(STORED / "format-3/members").groups
    group, (record,), (key,) = groups.newest(), groups.node_records(), groups.public_keys()
    assert (group.format, record.format) == (2, 2)
    assert group.leader == record.member and record.member.public_key == key


def test_members_of_an_earlier_release_have_no_key_that_could_be_trusted():
    groups = folder_of(STORED / "format-2/members").groups
    assert groups.newest().leader.public_key == "" and groups.public_keys() == []
