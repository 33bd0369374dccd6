"""`cluster.pip`: packages that a pod installs before it loads the experiment.

The first pod resolves them and keeps their wheels in the run folder. Every pod installs those wheels, with no index.
"""

import importlib
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import sysconfig
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from train_entry.console import log
from train_entry.errors import InputError, listed
from train_entry.storage import Location
from train_entry.storage.cache import cache_root
from train_entry.storage.records import Record, StoredFile, digest, file_digest
from train_entry.storage.scratch import scratch_folder

_RESOLVING_SECONDS = 600
_PIP_SECONDS = 1800
_POLL_SECONDS = 3


class WheelSet(Record):
    """The record of what a list of requirements resolved to, on one image."""

    format: int = 1
    requirements: list[str]
    wheels: dict[str, StoredFile]
    """The stored files, by the wheels' own names."""


def install_packages(requirements: Sequence[str], folder: Location) -> None:
    """Makes the packages importable, here and in the workers. `folder` is the run's `pip/`."""
    constraints = _installed_versions()
    key = digest(json.dumps([requirements, constraints, sys.version_info[:2], sysconfig.get_platform()]).encode())[:16]
    record = folder / f"{key}.json"
    marker = record.suffixed(".resolving")
    _wait_for_other_pod(record, marker)
    if not record.exists():
        marker.write("")
        try:
            _store_first(record, _resolve(requirements, constraints, folder))
        finally:
            marker.remove()
    wheels, target = WheelSet.required(record).wheels, cache_root() / "pip" / key
    if wheels:
        with scratch_folder() as scratch:
            files = [_fetch(stored, folder, scratch / Path(name).name) for name, stored in wheels.items()]
            _pip("install", "--no-index", "--no-deps", "--upgrade", f"--target={target}", *files)
    log.info("cluster.pip: installed %s.", listed(wheels, 50) or "nothing, since the image has it all")
    sys.path.append(str(target))
    importlib.invalidate_caches()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(target)]))


def _installed_versions() -> list[str]:
    names = {each.name for each in importlib.metadata.distributions() if each.name}
    return sorted(f"{name}=={importlib.metadata.version(name)}" for name in names)


def _wait_for_other_pod(record: Location, marker: Location) -> None:
    """Waits while another pod resolves, to spare the package index. It is no lock: `_store_first` settles a race."""
    waited_since = time.monotonic()
    while not record.exists() and marker.exists() and time.monotonic() - waited_since < _RESOLVING_SECONDS:
        time.sleep(_POLL_SECONDS)


def _resolve(requirements: Sequence[str], constraints: Sequence[str], folder: Location) -> WheelSet:
    """Stores a wheel of each package that the image lacks. Those that it has keep their versions."""
    log.info("cluster.pip: resolving %s.", listed(requirements, 50))
    with scratch_folder() as scratch:
        pins, report, built = scratch / "constraints.txt", scratch / "report.json", scratch / "wheels"
        pins.write_text("\n".join(constraints), encoding="utf-8")
        _pip("install", "--dry-run", f"--constraint={pins}", f"--report={report}", "--", *requirements)
        if missing := [_pinned(each) for each in json.loads(report.read_bytes())["install"]]:
            _pip("wheel", "--no-deps", f"--wheel-dir={built}", "--", *missing)
        wheels = {}
        for path in sorted(built.glob("*.whl")):
            sha256 = file_digest(source := Location(str(path)))
            wheels[path.name] = StoredFile(name=f"{sha256[:32]}.whl", size=source.size(), sha256=sha256)
            (folder / wheels[path.name].name).copy_from(source)
    return WheelSet(requirements=list(requirements), wheels=wheels)


def _pinned(entry: dict[str, Any]) -> str:
    """Returns a requirement that only this entry of pip's report meets."""
    name, source = entry["metadata"]["name"], entry["download_info"]
    if not entry["is_direct"]:
        return f"{name}=={entry['metadata']['version']}"
    vcs, inner = source.get("vcs_info"), source.get("subdirectory")
    url = f"{vcs['vcs']}+{source['url']}@{vcs['commit_id']}" if vcs else source["url"]
    return f"{name} @ {url}" + (f"#subdirectory={inner}" if inner else "")


def _store_first(file: Location, wheels: WheelSet) -> None:
    try:
        file.create(wheels.model_dump_json(indent=1).encode())
    except InputError:  # a store with no exclusive create
        if not file.exists():
            wheels.write(file)


def _fetch(stored: StoredFile, folder: Location, target: Path) -> str:
    source, copy = folder / stored.name, Location(str(target))
    if source.exists():
        copy.copy_from(source)
    if not stored.matches(copy):
        raise InputError(f"cluster.pip: {source} is missing or damaged. Remove {folder} to resolve the packages again.")
    return copy.url


def _pip(verb: str, *arguments: str) -> None:
    command = [sys.executable, "-P", "-m", "pip", verb, "--no-input", "--disable-pip-version-check", *arguments]
    try:
        done = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=_PIP_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        raise InputError(
            f"cluster.pip: pip {verb} took over {_PIP_SECONDS} s. Build the package into the image."
        ) from None
    if done.returncode:
        raise InputError(f"cluster.pip: pip failed. {_reason_in(done.stdout.decode(errors='replace'))}")


def _reason_in(output: str) -> str:
    """Returns pip's errors on one line, with the causes that it prints apart from them."""
    causes = r"error:|    \S.* (depends on|requested) |\s*\w+(Error|Exception): |WARNING: Retrying \(Retry\(total=0"
    lines = [line.strip() for line in output.splitlines() if re.match(causes, line, re.IGNORECASE)]
    told = [re.sub(r"(?i)^error: ", "", line)[:400].rstrip(".") for line in lines if "ResolutionImpossible" not in line]
    return ". ".join(list(dict.fromkeys(told))[:6] or output.splitlines()[-1:]) + "."
