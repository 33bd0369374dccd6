"""The names and values that a pod's manifest and its supervisor agree on, besides torchrun's own `PET_*` variables."""

EXPERIMENT_VARIABLE = "PODTRAIN_EXPERIMENT"
"""The environment variable that holds the resolved experiment, as JSON."""
PREDICTION_VARIABLE = "PODTRAIN_PREDICTION"
"""The environment variable that tells the pods of `predict --cluster` their model, data and output, as JSON."""
JOB_KIND_VARIABLE = "PODTRAIN_JOB_KIND"
JOB_NAME_VARIABLE = "PODTRAIN_JOB_NAME"
NAMESPACE_VARIABLE = "PODTRAIN_NAMESPACE"
JOB_UID_VARIABLE = "PODTRAIN_JOB_UID"
"""The environment variable that tells a job from a deleted namesake. A PyTorchJob's pods cannot be given it."""
POD_IP_VARIABLE = "PODTRAIN_POD_IP"
OWNER_VARIABLE = "PODTRAIN_OWNER"
"""The environment variable that names who submitted the job."""
LIMITS_VARIABLE = "PODTRAIN_POD_LIMITS"
"""The environment variable that holds the pod's limits on time and disk, as JSON, if it has any."""
OUTPUT_PROBLEM_VARIABLE = "PODTRAIN_OUTPUT_PROBLEM"
"""The environment variable that says why the output would end with the pod, which the pod itself cannot see."""
VERSION_VARIABLE = "PODTRAIN_VERSION"
"""The environment variable that holds the version of the podtrain that rendered the manifest."""

SCRATCH = {"tmp": "/tmp", "cache": "/cache", "shm": "/dev/shm"}
"""The volumes that every pod has, and their paths."""
METRICS_PORT = 9464
LIVENESS_PATH = "/favicon.ico"
"""The one path that prometheus_client answers without collecting, so that a probe is not taken for a scrape."""
TERMINATION_LOG = "/dev/termination-log"

VERSION = "0.3.0"
