"""Advice that several verbs put in their messages."""

import shlex

from launcher.cluster.jobs import ClusterJob
from launcher.manifests.kinds.registry import JobKind
from train_entry.storage import Location


def command_for(job: ClusterJob, verb: str, output: Location | None = None) -> str:
    """Returns the command line that applies a verb to a job. Once the job is deleted, it needs the `output`."""
    words = ["podtrain", verb, output.url if output else job.reference.name, "-n", job.reference.namespace]
    if job.cluster.context:
        words += ["--context", job.cluster.context]
    if output and output.endpoint:
        words += ["--set", f"storage.endpoint_url={output.endpoint}"]
    return shlex.join(words)


def kueue_setting_advice(kind: JobKind) -> str:
    """Returns a sentence that names the setting by which Kueue manages a kind of job."""
    setting = f"lists {kind.kueue_framework} in its setting integrations.frameworks"
    if kind.is_kueue_default:
        return f"Ask whether Kueue runs, covers this namespace, and {setting}."
    return (
        f"Kueue manages a {kind.resource.kind} only if it {setting}, and by default it does not. "
        "Have that changed, or set cluster.kind to job or trainjob."
    )
