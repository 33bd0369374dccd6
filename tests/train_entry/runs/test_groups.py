"""The records of a job's nodes."""

from train_entry.runs.groups import Groups, Member, NodeRecord
from train_entry.storage import Location


def test_a_replaced_member_cannot_write_over_the_seat_of_its_successor(tmp_path):
    groups = Groups(Location(str(tmp_path)))
    old, new = (NodeRecord(instance="a", member=Member(0, serial, "", 0)) for serial in (1, 2))
    groups.write_node_record(new)
    groups.update_node_record(new.replace(passed_probation=True))
    groups.update_node_record(old.replace(reason="it crashed"))
    assert groups.node_record(0) == new.replace(passed_probation=True)
