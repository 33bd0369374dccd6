"""The only image of the sandbox, which can pull none. Pods mount the machine's /usr and Python into it."""

import hashlib
import io
import json
import platform
import shutil
import sys
import tarfile
from pathlib import Path

IMAGE = "sandbox.test/host-python:1"

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def write_image(archive: Path) -> Path:
    """In the format of `docker save`. Its entry point sleeps, so that it also serves as the pause container."""
    busybox = Path(shutil.which("busybox")).read_bytes()
    layer = _tar({"busybox": busybox}, links={folder: f"usr/{folder}" for folder in ("bin", "lib", "lib64")})
    config = {
        "os": "linux",
        "architecture": _ARCHITECTURES[platform.machine()],
        "config": {"Entrypoint": ["/busybox", "sleep", "365d"], "Env": [f"PATH={sys.prefix}/bin:/usr/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    index = [{"RepoTags": [IMAGE], "Config": "config.json", "Layers": ["layer.tar"]}]
    files = {"manifest.json": json.dumps(index).encode(), "config.json": json.dumps(config).encode()}
    archive.write_bytes(_tar(files | {"layer.tar": layer}, links={}))
    return archive


def _tar(files: dict[str, bytes], links: dict[str, str]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            archive.addfile(entry, io.BytesIO(content))
        for name, target in links.items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            archive.addfile(entry)
    return buffer.getvalue()
