"""The agreement under seeded histories of faults. `python -m benchmarks.membership simulation` runs many more."""

import pytest

from tests.support.jobs.simulation import Violation, World
from train_entry.membership.agreement import Agreement
from train_entry.membership.messages import Beat, FolderView, MemberState, Rules, Send
from train_entry.runs.groups import Group, JobKey, Member


def test_2000_histories_keep_every_promise():
    worlds = [World(seed).run() for seed in range(2000)]
    two_against_two = [world for world in worlds if (world.rules.nodes, sum(world.side)) == (4, 2)]
    assert len(two_against_two) > 30 and all(world.splits_that_trained for world in two_against_two)
    assert sum(len(world.groups) > 2 for world in worlds) > 1000  # so most histories regroup


def test_without_the_fence_the_history_is_spoiled():
    def spoils_the_history(seed):
        try:
            World(seed, is_exclusive=False).run()
        except Violation as violation:
            return "each step once" in str(violation)
        return False

    assert any(map(spoils_the_history, range(2000)))


@pytest.mark.parametrize(
    ("job", "is_answered"),
    [(JobKey("a", "b"), True), (JobKey("namesake", "b"), False), (JobKey("a", "another version"), False)],
)
def test_only_a_member_of_the_same_job_and_settings_gets_an_answer(job, is_answered):
    me = Member(0, 1, "", 0)
    agreement = Agreement(me, JobKey("a", "b"), Rules(2, 1, 3))
    agreement.tick(0)
    assert (
        bool(agreement.receive(Beat(Member(1, 1, "", 0), job, MemberState("warm"), 0, 0, -1, me, False), 0))
        == is_answered
    )


def looks_of(me, group, state):
    """Returns what a member that hears from nobody asks of the run folder in its first 8 s."""
    agreement, looks = Agreement(me, group.job, Rules(2, 1, 3)), []
    agreement.state = state
    for now in range(9):
        for request in agreement.tick(now):
            if not isinstance(request, Send):
                looks.append(request)
                agreement.on_folder(FolderView(group, 2, lease=now), now)
    return looks


def test_a_leader_that_trains_alone_keeps_looking_for_a_group_that_has_replaced_its_own():
    me = Member(0, 1, "", 0)
    group = Group(number=1, job=JobKey("a", "b"), attempt="00001-aaaaaa", leader=me, members=(me,), trains=True)
    assert len(looks_of(me, group, MemberState("warm"))) > 1


def test_an_evicted_member_looks_for_a_checkpoint_from_the_other_side_of_a_split():
    me, leader = Member(0, 1, "", 0), Member(1, 1, "", 0)
    group = Group(number=1, job=JobKey("a", "b"), attempt="00001-aaaaaa", leader=leader, members=(leader,))
    assert looks_of(me, group, MemberState("warm", position=9, is_leaving=True))[0].with_checkpoint


def test_the_first_to_see_a_collective_fail_tells_every_member_once():
    leader, me, *others = (Member(node, 1, "", 0) for node in range(5))
    group = Group(number=1, job=JobKey("a", "b"), attempt="00001-aaaaaa", leader=leader, members=(leader, me, *others))
    agreement = Agreement(me, group.job, Rules(5, 4, 3))
    agreement.tick(0)
    agreement.on_folder(FolderView(group, 2), 0)
    agreement.state = MemberState("warm", last_group_broken=1)
    told = [
        {each.to for each in agreement.tick(now) if isinstance(each, Send) and each.beat.last_group_broken}
        for now in (0, 1)
    ]
    assert told == [{leader, *others}, {leader}]
