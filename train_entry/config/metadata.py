"""Checks the labels and annotations that a user gives a job. The API server does not, inside a PyTorchJob."""

import re
from collections.abc import Mapping

_NAME = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_KEY = re.compile(rf"([a-z0-9]([-a-z0-9.]{{0,251}}[a-z0-9])?/)?{_NAME}", re.ASCII)
_RESERVED = re.compile(
    r"podtrain/.*|app\.kubernetes\.io/name|kueue\.x-k8s\.io/(queue-name|priority-class)"
    r"|(batch\.kubernetes\.io|training\.kubeflow\.org|trainer\.kubeflow\.org|jobset\.sigs\.k8s\.io)/.*"
)


def is_qualified_name(text: str) -> bool:
    """Returns whether Kubernetes takes the text as the key of a label, or as the name of a resource."""
    return bool(_KEY.fullmatch(text))


def check_keys(values: Mapping[str, str]) -> None:
    for key in values:
        if not is_qualified_name(key):
            raise ValueError(f"{key!r} is not a Kubernetes key, such as team or example.org/team.")
        if _RESERVED.fullmatch(key):
            raise ValueError(f"{key} is set by podtrain or by the job's controller. Remove it.")


def check_label_values(labels: Mapping[str, str]) -> None:
    for key, value in labels.items():
        if value and not re.fullmatch(_NAME, value, re.ASCII):
            raise ValueError(f"{key}: a label has up to 63 letters, digits and - _ . Put other text in an annotation.")
