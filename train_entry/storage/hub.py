"""The Hugging Face hub: resolves a model or data set to a commit, and fetches that commit's files once a node."""

import contextlib
import json
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from train_entry.console import log
from train_entry.errors import InputError, PodtrainError, StorageError, first_line
from train_entry.storage import Location, retry_policy
from train_entry.storage.cache import cache_root
from train_entry.storage.model_files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BASE_RECORD,
    MODEL_CONFIG,
    PICKLED_ADAPTER,
    TOKENIZER_FILES,
    WEIGHTS,
    holds_adapter,
)

T = TypeVar("T")

_COMMIT = re.compile(r"[0-9a-f]{40}")
_CONFIGS = re.compile(r"((generation_|(video_)?(pre)?processor_)?config(\.[\d.]+)?|podtrain)\.json|[\w.-]+\.py")
_LONGEST_DELAY_SECONDS = 60


def hub_commit(name: str, revision: str | None, key: str) -> str:
    """Returns the commit that a model's `revision` names. `key` is the experiment's key for the model."""
    return HubRepo(name, key).commit(revision)


def hub_folder(name: str, commit: str, key: str, weights: bool, subfolder: str) -> Path:
    """Returns a model's folder in the hub's cache, with its config and tokenizer, and its weights if they are wanted.

    The first process of a node lists and fetches the files. The others, and later runs, make no request.
    """
    from huggingface_hub import constants

    repo = HubRepo(name, key)
    folder = repo.snapshot(commit)

    def fetch() -> Path:
        try:
            files = repo.listing(commit)
        except Exception:
            # Another program filled the cache, and the hub is not there to say whether that is all.
            has_weights = any((folder / file).exists() for file in (*WEIGHTS, ADAPTER_WEIGHTS, PICKLED_ADAPTER))
            if has_weights or (constants.is_offline_mode() and folder.is_dir()):
                return folder
            raise
        return repo.download(commit, _needed_files(files, folder, weights, subfolder))

    return repo.once_a_node(commit, fetch)


@dataclass(frozen=True)
class HubRepo:
    """A repository on the hub. `key` is the experiment's key that names a model, and None for a data set."""

    name: str
    key: str | None = None

    @property
    def kind(self) -> str:
        return "model" if self.key else "dataset"

    def commit(self, revision: str | None) -> str:
        """Returns the commit that `revision` names now or, without a network, named when it was last asked for."""
        if revision and _COMMIT.fullmatch(revision):
            return revision
        from huggingface_hub import dataset_info, errors, hf_hub_download

        def commit_of(file: str) -> str:
            # A download, unlike a question to the API, leaves the answer in the cache.
            return Path(hf_hub_download(self.name, file, repo_type=self.kind, revision=revision)).parent.name

        def resolve() -> str:
            of_a_model = ("config.json", "tokenizer_config.json", ADAPTER_CONFIG)
            for file in of_a_model if self.key else ("README.md", ".gitattributes"):
                with contextlib.suppress(errors.RemoteEntryNotFoundError):
                    return commit_of(file)
            return commit_of("tokenizer.json") if self.key else str(dataset_info(self.name, revision=revision).sha)

        return _with_retries(resolve, self, revision)

    def once_a_node(self, commit: str, request: Callable[[], T]) -> T:
        """Runs `request` with retries, in one process of this machine at a time, so that the others find it cached."""
        from filelock import FileLock

        def count_files() -> int:
            return sum(file.is_file() for file in self.snapshot(commit).rglob("*"))

        with FileLock(self._listing_file(commit).with_suffix(".lock")):
            return _with_retries(request, self, commit, count_files)

    def listing(self, commit: str) -> list[str]:
        """Returns the sorted names of a commit's files, which this machine's cache then keeps."""
        from huggingface_hub import list_repo_files

        file = self._listing_file(commit)
        with contextlib.suppress(FileNotFoundError, ValueError):
            return list(json.loads(file.read_text()))
        names = sorted(list_repo_files(self.name, repo_type=self.kind, revision=commit))
        Location(str(file)).write(json.dumps(names))
        return names

    def download(self, commit: str, files: Iterable[str]) -> Path:
        """Fetches those of the files that the commit's folder in the hub's cache lacks, and returns that folder."""
        from huggingface_hub import hf_hub_download

        folder = self.snapshot(commit)
        for file in files:
            if not (folder / file).exists():
                hf_hub_download(self.name, file, repo_type=self.kind, revision=commit)
        return folder

    def snapshot(self, commit: str) -> Path:
        """Returns the commit's folder in the hub's cache."""
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE, self._cache_name(), "snapshots", commit)

    def _listing_file(self, commit: str) -> Path:
        file = cache_root() / "hub" / f"{self._cache_name()}--{commit}.json"
        file.parent.mkdir(parents=True, exist_ok=True)
        return file

    def _cache_name(self) -> str:
        from huggingface_hub.file_download import repo_folder_name

        try:
            return repo_folder_name(repo_id=self.name, repo_type=self.kind)
        except ValueError as error:
            raise InputError(f"{self.name} is no name on the Hugging Face hub: {first_line(error)}") from None


def _needed_files(files: list[str], folder: Path, weights: bool, subfolder: str) -> Iterator[str]:
    """Yields the files to fetch. An index of shards is read from `folder` after it was yielded."""
    for file in files:
        if any(kind.fullmatch(file.removeprefix(f"{subfolder}/")) for kind in (_CONFIGS, TOKENIZER_FILES)):
            yield file
    if is_adapter := holds_adapter(files):
        yield from (file for file in (ADAPTER_CONFIG, MODEL_CONFIG, BASE_RECORD) if file in files)
    choices = (ADAPTER_WEIGHTS, PICKLED_ADAPTER) if is_adapter else WEIGHTS
    if weights and (first := next((file for file in choices if file in files), None)):
        yield first
        if first.endswith(".json"):
            yield from sorted(set(json.loads((folder / first).read_text())["weight_map"].values()))


def _with_retries(
    request: Callable[[], T], repo: HubRepo, revision: str | None, count_files: Callable[[], int] = lambda: 0
) -> T:
    """Retries through an outage for as long as this process waits for a store. Any other failure is final.

    An outage begins with a failure, and is over once `count_files` shows that a further file has arrived.
    """
    from huggingface_hub.utils import disable_progress_bars, logging

    disable_progress_bars()
    logging.set_verbosity_error()  # the client logs each of its own retries
    files_before = -1
    while True:
        try:
            return request()
        except Exception as error:
            if (files := count_files()) > files_before:
                files_before, first_failure, delay = files, time.monotonic(), 1.0
            outage = _outage_behind(error)
            if outage is None or not retry_policy.allows(time.monotonic() - first_failure + delay):
                raise _failure(error, outage, repo, revision) from error
            log.warning("Cannot fetch %s from the hub (%s); retrying.", repo.name, first_line(outage))
        # Nodes that met a rate limit together must not all come back together. Training's generators stay untouched.
        time.sleep(delay * random.SystemRandom().uniform(0.5, 1))
        delay = min(2 * delay, _LONGEST_DELAY_SECONDS)


def _outage_behind(error: BaseException) -> BaseException | None:
    """Returns the cause of `error` that may pass, if there is one. The client wraps those in errors of its own."""
    import ssl

    from huggingface_hub import errors

    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    if any(isinstance(cause, errors.OfflineModeIsEnabled | ssl.SSLCertVerificationError) for cause in causes):
        return None
    for cause in causes:
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            return cause if status in (408, 429) or status >= 500 else None
        # By name, because the client's HTTP library differs between its versions.
        kinds = {kind.__name__ for kind in type(cause).__mro__}
        if kinds & {"NetworkError", "TimeoutException", "RemoteProtocolError", "ProxyError", "ConnectionError"}:
            return cause
    return None


def _failure(error: Exception, outage: BaseException | None, repo: HubRepo, revision: str | None) -> PodtrainError:
    """Returns the error to report for an `outage` that has lasted too long, or for a failure that no retry can mend."""
    from huggingface_hub import errors

    subject = f"{repo.key}: {repo.name}" if repo.key else f"hf://datasets/{repo.name}"
    opening, noun = (f"{subject} is no folder, and", "model") if repo.key else (f"{subject}:", "data set")
    if outage:
        return StorageError(
            f"{opening} the Hugging Face hub is not available ({first_line(outage)}). "
            f"Try again later, or download the {noun} and name its folder."
        )
    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f"{subject} is gated. Accept its terms on the hub, and set HF_TOKEN (in pods: cluster.secrets)."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        advice = "Check model.revision." if repo.key else "After the @, name a branch, tag or commit that exists."
        return InputError(f"{subject} has no revision {revision!r}. {advice}")
    if isinstance(error, errors.HfHubHTTPError | errors.EntryNotFoundError | errors.OfflineModeIsEnabled | ValueError):
        return InputError(
            f"{opening} the hub does not give a {noun} of that name. Check the spelling, "
            f"HF_HUB_OFFLINE, and HF_TOKEN if it is private. ({first_line(error.__cause__ or error)})"
        )
    return StorageError(f"{subject} cannot be fetched from the hub: {first_line(error)}")
