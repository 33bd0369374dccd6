"""Which of an experiment's paths its pods can reach."""

from dataclasses import dataclass
from pathlib import PurePosixPath

from launcher.manifests.pod import SCRATCH, pod_template, training_container
from train_entry.config.experiment import Experiment
from train_entry.config.section import ModelPath, NamedPath
from train_entry.storage import Location

_GONE_WITH_THE_POD = {"emptyDir", "ephemeral", "configMap", "secret", "downwardAPI", "projected", "image"}
_NO_STORES = ("memory://", "local://", "http://", "https://")


@dataclass(frozen=True)
class Mount:
    path: PurePosixPath
    is_scratch: bool
    keeps_files: bool


class Mounts:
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
            keeps_files = bool(sources) and not read_only and _GONE_WITH_THE_POD.isdisjoint(volume)
            self._mounts.append(Mount(PurePosixPath(mount["mountPath"]), is_scratch, keeps_files))

    def hold(self, path: Location) -> bool:
        """Whether the path lies on a volume that the experiment mounts."""
        mount = self._mount_of(path)
        return mount is not None and not mount.is_scratch

    def unseen_inputs(self) -> list[NamedPath]:
        """Those that exist only on this machine."""
        return [
            named
            for named in self._experiment.inputs()
            if named.path.is_local and not _is_on_hub(named.path) and not self.hold(named.path)
        ]

    def unseen_code(self) -> Location | None:
        """`cluster.code`, if it exists only on this machine."""
        code = self._experiment.cluster_config.code
        return code if code and code.is_local and not self.hold(code) else None

    def output_problem(self) -> str | None:
        output = self._experiment.output
        mount = self._mount_of(output)
        if mount.keeps_files if mount else not (output.is_local or output.url.startswith(_NO_STORES)):
            return None
        cause = "its volume is read-only or ends with the pod" if self.hold(output) else "it is on no mounted volume"
        return (
            f"output: pods cannot keep {output}: {cause if output.is_local else 'it is not a store'}. "
            "Use a URL such as s3://bucket/run, or a folder on a persistent volume that cluster.pod mounts."
        )

    def _mount_of(self, path: Location) -> Mount | None:
        above = [mount for mount in self._mounts if PurePosixPath(path.url).is_relative_to(mount.path)]
        return max(above, key=lambda mount: len(mount.path.parts), default=None)


def _is_on_hub(path: Location) -> bool:
    return isinstance(path, ModelPath) and path.on_hub
