"""A namespace ends even if it is deleted under an active job."""

import re
import shlex

import pytest

from launcher import submit
from tests.cluster.harness.bench import Bench
from tests.cluster.harness.polling import eventually
from tests.cluster.harness.verbs import STAY, job_of
from tests.support.shared import CHECKOUT

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("webhooks")]


def test_the_manuals_steps_and_the_tests_own_cleanup_both_end_a_namespace(bench, tmp_path_factory):
    manual = (CHECKOUT / "docs/platform.md").read_text()
    [steps] = re.findall(r"```sh\n(kubectl delete namespace.*?)```", manual, re.DOTALL)
    by_manual, by_harness = benches = [Bench(bench.settings, tmp_path_factory.mktemp("doomed")) for _ in range(2)]
    jobs = [job_of(own, kind, STAY, kind=kind) for own in benches for kind in ("job", "trainjob")]
    for job in jobs:
        submit(job.file)
    for job in jobs:
        job.running_pod(0)

    for line in steps.replace("nlp", by_manual.namespace).splitlines():
        by_manual.kubectl(*shlex.split(line, comments=True)[1:]).finish()
    by_harness.close()

    def remaining() -> set[str]:
        namespaces = bench.cluster.request("GET", "/api/v1/namespaces")["items"]
        return {each["metadata"]["name"] for each in namespaces} & {own.namespace for own in benches}

    eventually(lambda: not remaining(), "the namespaces to end")
