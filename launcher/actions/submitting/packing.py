"""Packs `cluster.code`, without credentials. Equal content gives an equal archive, so its hash names the code."""

import gzip
import io
import os
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from launcher.manifests.mounts import Mounts
from train_entry.config.experiment import Experiment
from train_entry.config.section import CodePath
from train_entry.console import log
from train_entry.errors import InputError, listed
from train_entry.storage.code_archive import MAX_BYTES, SUFFIX, archive_name

MAX_FILES = 10_000

_NEVER_PACKED = GitIgnoreSpec.from_lines([".git", "__pycache__/"])
_SEARCHED_BYTES = 1 << 20
_SECRET_NAMES = GitIgnoreSpec.from_lines(
    [
        *(".env", ".env.*", "*.env", ".envrc", ".*_history"),
        *(".netrc", "_netrc", ".git-credentials", ".pypirc", ".npmrc", ".pgpass", ".my.cnf", ".htpasswd"),
        *(".aws/", ".azure/", "**/.config/gcloud/", ".boto", ".s3cfg", "rclone.conf", "*.tfstate", "*.tfstate.backup"),
        *(".kube/", "kubeconfig", "*.kubeconfig", "**/.docker/config.json", ".dockercfg", ".vault-token"),
        *("**/*huggingface/token", "stored_tokens", "kaggle.json", "**/.config/gh/", "client_secret*.json"),
        *(f"{stem}.{suffix}" for stem in ("secrets", "credentials") for suffix in ("json", "toml", "yaml", "yml")),
        *(".ssh/", ".gnupg/", "id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "*.ppk", "*.p12", "*.pfx", "*.jks"),
    ]
)
_SECRET_CONTENT = re.compile(
    # A private key, as in a PEM file or in the JSON of a service account. Code that only names the header is none.
    rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY( BLOCK)?-----[^\"']{0,200}?[A-Za-z0-9+/]{40}"
    rb"|client-key-data\W{1,5}[A-Za-z0-9+/]{40}"
    rb"|aws_secret_access_key *= *[A-Za-z0-9+/]{40}"
)

Rules = list[tuple[Path, GitIgnoreSpec]]


def with_packed_code(experiment: Experiment) -> tuple[Experiment, bytes | None]:
    """Returns the experiment with `cluster.code` naming an archive, and that archive if the pods need one."""
    code = Mounts(experiment).local_only_code()
    if code is None or code.name.endswith(SUFFIX):
        return experiment, None
    content = pack(code.path)
    stored = CodePath((experiment.output / "code" / archive_name(content)).url, code.endpoint)
    cluster_config = experiment.cluster_config.model_copy(update={"code": stored})
    return experiment.model_copy(update={"cluster": cluster_config}), content


def pack(folder: Path) -> bytes:
    """Returns a .tar.gz of the folder's files, less secrets and what .gitignore lists."""
    if not folder.is_dir():
        raise InputError(f"cluster.code: {folder} is not a folder.")
    folder, sizes = folder.resolve(), {}
    secrets: list[str] = []
    for file in _files(folder, folder, _rules_above(folder), secrets):
        sizes[file] = file.stat().st_size
        if len(sizes) > MAX_FILES or (len(sizes) % 100 == 0 and sum(sizes.values()) > MAX_BYTES):
            break
    if len(sizes) > MAX_FILES or sum(sizes.values()) > MAX_BYTES:
        raise InputError(
            f"cluster.code: {folder} is over the limit of {MAX_BYTES // 10**6} MB and {MAX_FILES:,} files; the largest "
            f"is {max(sizes, key=lambda file: sizes[file])}. List what pods do not need in .gitignore."
        )
    if secrets:
        log.info("cluster.code: left out %s, as credentials. Give pods theirs in cluster.secrets.", listed(secrets, 20))
    if not sizes:
        raise InputError(f"cluster.code: {folder} has no files, or a .gitignore lists them all.")
    content = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=content, mode="wb", mtime=0) as stream,
        tarfile.open(fileobj=stream, mode="w") as archive,
    ):
        for file in sizes:
            data, member = file.read_bytes(), tarfile.TarInfo(file.relative_to(folder).as_posix())
            member.size, member.mode = len(data), 0o755 if os.access(file, os.X_OK) else 0o644
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def _rules_above(folder: Path) -> Rules:
    """Returns the .gitignore rules of the repository that the folder lies in, outermost first."""
    inner = [folder, *folder.parents]
    top = next((index for index, each in enumerate(inner) if (each / ".git").exists()), 0)
    return [rule for parent in reversed(inner[1 : top + 1]) for rule in _own_rules(parent)]


def _own_rules(folder: Path) -> Rules:
    file = folder / ".gitignore"
    lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines() if file.is_file() else []
    return [(folder, GitIgnoreSpec.from_lines(lines))] if lines else []


def _files(root: Path, folder: Path, rules: Rules, secrets: list[str]) -> Iterator[Path]:
    """Yields the files to pack, and adds to `secrets` the paths that are left out for holding credentials."""
    rules = rules + _own_rules(folder)
    for entry in sorted(folder.iterdir()):
        if _is_ignored(entry, rules):
            continue
        target = entry.resolve()
        is_inside = target.is_relative_to(root)
        is_code = is_inside and target.is_file() and not _NEVER_PACKED.match_file(target.relative_to(root))
        if _holds_secrets(entry, root) or (entry.is_symlink() and is_inside and _holds_secrets(target, root)):
            secrets.append(entry.relative_to(root).as_posix())
        elif entry.is_symlink() and not is_code:
            raise InputError(f"cluster.code: {entry} is a link, and not to a file of the code. Copy or ignore it.")
        elif entry.is_dir():
            yield from _files(root, entry, rules, secrets)
        elif entry.is_file():
            yield entry


def _is_ignored(entry: Path, rules: Rules) -> bool:
    slash = "/" if entry.is_dir() else ""
    # A virtual environment or a run that lies beside the code is never part of it.
    if _NEVER_PACKED.match_file(entry.name + slash) or (entry / "pyvenv.cfg").exists() or (entry / "run.json").exists():
        return True
    verdicts = (spec.check_file(entry.relative_to(base).as_posix() + slash).include for base, spec in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _holds_secrets(path: Path, root: Path) -> bool:
    """Returns whether the file or folder at `path`, which lies in `root`, is one in which credentials are kept."""
    if _SECRET_NAMES.match_file(path.relative_to(root).as_posix().lower() + ("/" if path.is_dir() else "")):
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _SECRET_CONTENT.search(file.read(_SEARCHED_BYTES)) is not None
