"""A pod of the same namespace, with no NetworkPolicy between it and a job, and with none of the job's secrets."""

import json
import re
from pathlib import Path

import pytest

from launcher import submit
from tests.cluster.harness.drill import Drill, numbers
from tests.cluster.harness.polling import eventually

pytestmark = pytest.mark.cluster

STRANGER = Path(__file__).parents[2] / "support/jobs/stranger.py"


def test_a_pod_without_the_secret_cannot_join_a_group_change_its_rendezvous_or_end_it(bench):
    drill = Drill(bench, "guarded", kind="job", nodes=2)
    group = drill.training(0, 1)
    pods = drill.job.pods()

    keys = {"kind": "job", "secrets": [], "env": {"GROUP": group.model_dump_json()}}
    stranger = bench.job("stranger", numbers(bench.store / "numbers.csv"), script=STRANGER.read_text(), **keys)
    submit(stranger.file)
    ending, log = stranger.ending(), stranger.log(stranger.pods()[0])
    assert ending["type"] == "Complete", log
    assert json.loads(re.search("RESULT (.*)", log)[1]) == {"answers": 0, "writes": ["refused"] * 3}

    step = drill.live_step(group)
    eventually(lambda: drill.live_step(group) > step + 1, "further steps of the same group")
    assert drill.run.groups.newest() == group and drill.job.pods() == pods
    assert sorted(drill.run.groups.public_keys()) == sorted(member.public_key for member in group.members)
