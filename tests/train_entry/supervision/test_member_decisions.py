from train_entry.config.cluster import Cluster
from train_entry.membership.messages import MemberState
from train_entry.runs.groups import Group, JobKey, Member
from train_entry.supervision.member_decisions import explain_absences


def test_nodes_that_are_absent_for_one_cause_are_named_together():
    waiting = Group(number=1, job=JobKey("a", "b"), attempt="00001-abcdef", leader=Member(0, 1, "127.0.0.1", 1))
    states = {0: MemberState("warm"), 1: MemberState("loading"), 3: MemberState("loading")}
    assert explain_absences(waiting, states, Cluster(nodes=5)) == (
        "waiting for 5 of 5 nodes: node 0 is ready; nodes 1, 3 are loading; nodes 2, 4 give no sign of life"
    )
