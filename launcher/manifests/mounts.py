"""Works out which of an experiment's paths its pods can reach."""

from dataclasses import dataclass
from pathlib import PurePosixPath

from launcher.manifests.pod import pod_template, training_container
from train_entry.config.experiment import Experiment
from train_entry.config.section import NamedPath, is_on_hub
from train_entry.pod_contract import SCRATCH
from train_entry.storage import Location
from train_entry.storage.data_sets.address import folder_and_choice

_EPHEMERAL_VOLUMES = {"emptyDir", "ephemeral", "configMap", "secret", "downwardAPI", "projected", "image"}
_UNUSABLE_SCHEMES = ("memory://", "local://", "http://", "https://")


@dataclass(frozen=True)
class Mount:
    """One volume mount of the container that trains."""

    path: PurePosixPath
    is_scratch: bool
    keeps_files: bool


class Mounts:
    """The volumes that an experiment's pods mount, which decide whether they can reach a local path."""

    def __init__(self, experiment: Experiment) -> None:
        self._experiment = experiment
        template = pod_template(experiment)
        volumes = {volume["name"]: volume for volume in template["spec"].get("volumes", [])}
        self._mounts = []
        for mount in training_container(template).get("volumeMounts", []):
            volume = volumes[mount["name"]]
            sources = [source for source in volume.values() if isinstance(source, dict)]
            read_only = any(part.get("readOnly") for part in (mount, *sources))
            is_scratch = mount["name"] in SCRATCH and "emptyDir" in volume
            keeps_files = bool(sources) and not read_only and _EPHEMERAL_VOLUMES.isdisjoint(volume)
            self._mounts.append(Mount(PurePosixPath(mount["mountPath"]), is_scratch, keeps_files))

    def contains(self, path: Location) -> bool:
        """Returns whether the path lies on a volume that the experiment mounts."""
        mount = self._mount_of(path) or self._mount_of(folder_and_choice(path)[0])
        return mount is not None and not mount.is_scratch

    def local_only_inputs(self) -> list[NamedPath]:
        """Returns the inputs that exist only on this machine."""
        return [
            named
            for named in self._experiment.inputs()
            if named.path.is_local and not is_on_hub(named.path) and not self.contains(named.path)
        ]

    def local_only_code(self) -> Location | None:
        """Returns `cluster.code`, if it exists only on this machine."""
        code = self._experiment.cluster_config.code
        return code if code and code.is_local and not self.contains(code) else None

    def output_problem(self) -> str | None:
        """Returns a message that says why pods cannot keep the output, or None if they can."""
        output = self._experiment.output
        mount = self._mount_of(output)
        is_store = not output.is_local and not output.url.startswith(_UNUSABLE_SCHEMES)
        is_kept = mount.keeps_files if mount else is_store
        if is_kept:
            return None
        if not output.is_local:
            cause = "it is not a store"
        elif self.contains(output):
            cause = "its volume is read-only or ends with the pod"
        else:
            cause = "it is on no mounted volume"
        return (
            f"output: pods cannot keep {output}: {cause}. "
            "Use a URL such as s3://bucket/run, or a folder on a persistent volume that cluster.pod mounts."
        )

    def would_lose_output(self) -> bool:
        """Returns whether the output lies on a volume of the pod, such as /tmp, that does not keep it."""
        mount = self._mount_of(self._experiment.output)
        return mount is not None and not mount.keeps_files

    def _mount_of(self, path: Location) -> Mount | None:
        above = [mount for mount in self._mounts if PurePosixPath(path.url).is_relative_to(mount.path)]
        return max(above, key=lambda mount: len(mount.path.parts), default=None)
