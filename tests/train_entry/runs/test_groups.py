"""The seats of a job's nodes."""

from train_entry.runs.groups import Groups, Member, Seat
from train_entry.storage import Location


def test_a_replaced_member_cannot_write_over_the_seat_of_its_successor(tmp_path):
    groups = Groups(Location(str(tmp_path)))
    old, new = (Seat(instance="a", member=Member(0, serial, "", 0)) for serial in (1, 2))
    groups.take_seat(new)
    groups.update_seat(new.replace(is_proven=True))
    groups.update_seat(old.replace(reason="it crashed"))
    assert groups.seat(0) == new.replace(is_proven=True)
