"""Renders the Helm chart, without a cluster."""

import json
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from launcher.manifests.resources import Manifest

CHECKOUT = Path(__file__).resolve().parents[1]
CHART = CHECKOUT / "helm/podtrain"


class ChartError(Exception):
    """Helm refused the values."""


def rendered(values: Mapping[str, Any], namespace: str = "default") -> dict[str, Manifest]:
    """Returns the objects that the chart renders with these values, each under `Kind/name`."""
    command = ["helm", "template", "podtrain", str(CHART), f"--namespace={namespace}", "--values=-"]
    done = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, check=False)
    if done.returncode:
        raise ChartError(done.stderr.strip())
    return {f"{found['kind']}/{found['metadata']['name']}": found for found in yaml.safe_load_all(done.stdout) if found}
