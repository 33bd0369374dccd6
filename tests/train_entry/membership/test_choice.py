"""Which group follows, for each thing that its coordinator can know."""

from dataclasses import replace

import pytest

from train_entry.membership.choice import GroupInputs, choose_group, choose_source
from train_entry.membership.messages import MemberState, Rules
from train_entry.runs.groups import Group, JobKey, Member

JOB, RULES = JobKey("a", "b"), Rules(nodes=3, min_nodes=2, max_failures=2)
A, B, C = (Member(node, 1, "", 0) for node in range(3))
LAST = Group(
    number=1, job=JOB, attempt="00001-aaaaaa", leader=B, members=(B, A), trains=True, position=5, furthest=5, failures=1
)


def warm(position=-1, is_leaving=False):
    return MemberState("warm", position=position, is_leaving=is_leaving)


def chosen(present, saved=-1, failure=None):
    return choose_group(GroupInputs(LAST, present, saved, failure), RULES, JOB, 2)


@pytest.mark.parametrize(
    ("present", "saved", "members", "trains", "keeps_attempt"),
    [
        ({A: warm(9), B: warm(9), C: warm()}, -1, (B, A, C), True, True),
        ({A: warm(11), B: warm(9)}, -1, (B, A), True, True),
        ({A: warm(9), B: warm(9), C: warm(11)}, -1, (B, A, C), True, False),
        ({A: warm(9), B: warm(9, is_leaving=True), C: warm()}, -1, (A, C), True, False),
        ({A: warm(9), C: MemberState("loading")}, -1, (A,), False, False),
        ({A: warm(9, is_leaving=True), B: warm(9, is_leaving=True)}, -1, (B,), False, True),
        ({A: warm(), B: warm(9, is_leaving=True), C: warm()}, -1, (B,), False, True),
        ({A: warm(), B: warm(9, is_leaving=True), C: warm()}, 9, (A, C), True, False),
        ({B: warm(9)}, 9, (), False, True),
    ],
    ids=[
        "a newcomer joins under the same leader",
        "a member that is one step further is only the source",
        "a further state from another branch needs a new attempt",
        "an evicted leader hands on",
        "below the minimum the furthest stores a checkpoint",
        "so does the leader when all are evicted",
        "newcomers wait for the checkpoint of the last holder",
        "and then train from it",
        "with all stored the leader only waits",
    ],
)
def test_the_next_group(present, saved, members, trains, keeps_attempt):
    group = chosen(present, saved)
    assert (group.members, group.trains, group.attempt == LAST.attempt) == (members, trains, keeps_attempt)


def test_members_that_hold_pieces_of_one_copy_train_under_a_new_attempt_since_they_go_back_to_a_checkpoint():
    known = GroupInputs(LAST, {A: warm(), B: warm()}, -1, None)
    assert choose_group(known, RULES, JOB, 2).attempt == LAST.attempt
    assert choose_group(known, replace(RULES, starts_from_checkpoint=True), JOB, 2).attempt != LAST.attempt


@pytest.mark.parametrize(("position", "failure", "failures"), [(5, "a crash", 2), (5, None, 1), (7, "a crash", 0)])
def test_failures_count_until_the_run_gets_further_and_the_last_one_only_stores(position, failure, failures):
    group = chosen({A: warm(position), B: warm(position)}, failure=failure)
    assert (group.failures, group.trains, bool(group.members)) == (failures, failures < 2, True)


def test_steps_that_are_made_again_after_a_return_to_the_checkpoint_do_not_reset_the_failures():
    """As when every leader is killed for memory in the first checkpoint."""
    from_the_start = chosen({A: warm(), B: warm()})
    again = choose_group(GroupInputs(from_the_start, {A: warm(5)}, -1, "a kill"), RULES, JOB, 3)
    assert (from_the_start.position, from_the_start.failures, again.failures) == (-1, 1, 2)


def test_a_leader_that_writes_on_passes_over_a_further_state_of_another_branch():
    holdings = [(5, 3), (7, 4), (9, 2)]
    assert (choose_source(holdings), choose_source(holdings, oldest_group=3)) == ((2, [0, 1]), (1, [0, 2]))
