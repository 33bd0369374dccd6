"""The Hugging Face hub: resolves a model or data set to a commit, and fetches that commit's files once a node."""

import contextlib
import json
import random
import re
import ssl
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from train_entry.console import log
from train_entry.errors import InputError, StorageError, first_line
from train_entry.storage import Location, retry_policy
from train_entry.storage.cache import cache_root

T = TypeVar("T")

_COMMIT = re.compile(r"[0-9a-f]{40}")
_CONFIG_AND_TOKENIZER = re.compile(
    r"((generation_|(video_)?(pre)?processor_)?config(\.[\d.]+)?|podtrain|tekken|emoji|normalizer|byte_maps|word_\w+)\.json"
    r"|[\w.-]*(token|vocab|merges|dict|chat_template)[\w.-]*\.(json|txt|jinja)"
    r"|[\w.-]+\.(model|spm|codes|tokenizer|tiktoken|py)"
)
# In the order in which transformers looks for them.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_LONGEST_DELAY_SECONDS = 60
_IS_GATED = "is gated. Accept its terms on the hub, and set HF_TOKEN (in pods: cluster.secrets)."


def hub_commit(name: str, revision: str | None, key: str) -> str:
    """Returns the commit that `revision` names now or, without a network, named when it was last downloaded."""
    if revision and _COMMIT.fullmatch(revision):
        return revision
    from huggingface_hub import errors, hf_hub_download

    def resolve() -> str:
        for file in ("config.json", "tokenizer_config.json"):
            try:
                return Path(hf_hub_download(name, file, revision=revision)).parent.name
            except errors.RemoteEntryNotFoundError:
                continue
        return Path(hf_hub_download(name, "tokenizer.json", revision=revision)).parent.name

    return _with_retries(resolve, name, revision, key)


def hub_folder(name: str, commit: str, key: str, weights: bool, subfolder: str) -> Path:
    """Returns a commit's folder in the hub's cache, with its config and tokenizer, and its weights if they are wanted.

    The first process of a node lists and fetches the files. The others, and later runs, make no request.
    """
    from filelock import FileLock
    from huggingface_hub import constants, hf_hub_download, list_repo_files

    folder, listing = _snapshot(name, commit, "model"), _listing_file(name, commit, "model")

    def fetch() -> Path:
        if not listing.exists():
            try:
                Location(str(listing)).write(json.dumps(list_repo_files(name, revision=commit)))
            except Exception:
                # Another program filled the cache, and the hub is not there to say whether that is all.
                if constants.is_offline_mode() and folder.is_dir():
                    return folder
                if any((folder / file).exists() for file in _WEIGHTS):
                    return folder
                raise
        for file in _needed_files(json.loads(listing.read_text()), folder, weights, subfolder):
            hf_hub_download(name, file, revision=commit)  # for a commit, a cached file costs no request
        return folder

    with FileLock(listing.with_suffix(".lock")):
        return _with_retries(fetch, name, commit, key)


def data_set_commit(name: str, revision: str | None) -> str:
    """Returns the commit of a data set that `revision` names now or, without a network, named when last asked."""
    if revision and _COMMIT.fullmatch(revision):
        return revision
    from huggingface_hub import dataset_info, errors, hf_hub_download

    def resolve() -> str:
        # A download, unlike a question to the API, leaves the answer in the cache.
        for file in ("README.md", ".gitattributes"):
            try:
                return Path(hf_hub_download(name, file, repo_type="dataset", revision=revision)).parent.name
            except errors.RemoteEntryNotFoundError:
                continue
        return str(dataset_info(name, revision=revision).sha)

    return _with_retries(resolve, name, revision, None)


def data_set_listing(name: str, commit: str) -> list[str]:
    """Returns the sorted names of the files in a data set's commit. Only the first process of a node asks the hub."""
    from filelock import FileLock
    from huggingface_hub import list_repo_files

    def list_files() -> list[str]:
        return sorted(list_repo_files(name, repo_type="dataset", revision=commit))

    listing = _listing_file(name, commit, "dataset")
    with FileLock(listing.with_suffix(".lock")):
        with contextlib.suppress(FileNotFoundError, ValueError):
            return list(json.loads(listing.read_text()))
        names = _with_retries(list_files, name, commit, None)
        Location(str(listing)).write(json.dumps(names))
        return names


def data_set_folder(name: str, commit: str, files: Sequence[str]) -> Path:
    """Returns a data set's commit as a folder in the hub's cache, into which the `files` that it lacks are fetched."""
    from filelock import FileLock
    from huggingface_hub import hf_hub_download

    folder = _snapshot(name, commit, "dataset")

    def fetch() -> Path:
        for file in files:
            if not (folder / file).exists():
                hf_hub_download(name, file, repo_type="dataset", revision=commit)
        return folder

    with FileLock(_listing_file(name, commit, "dataset").with_suffix(".lock")):
        return _with_retries(fetch, name, commit, None)


def _snapshot(name: str, commit: str, kind: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, _cache_name(name, kind), "snapshots", commit)


def _listing_file(name: str, commit: str, kind: str) -> Path:
    file = cache_root() / "hub" / f"{_cache_name(name, kind)}--{commit}.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def _cache_name(name: str, kind: str) -> str:
    from huggingface_hub.file_download import repo_folder_name

    try:
        return repo_folder_name(repo_id=name, repo_type=kind)
    except ValueError as error:
        raise InputError(f"{name} is no name on the Hugging Face hub: {first_line(error)}") from None


def _needed_files(files: list[str], folder: Path, weights: bool, subfolder: str) -> Iterator[str]:
    """Yields the files to fetch. An index of shards is read from `folder` after it was yielded."""
    yield from (file for file in files if _CONFIG_AND_TOKENIZER.fullmatch(file.removeprefix(f"{subfolder}/")))
    if weights and (first := next((file for file in _WEIGHTS if file in files), None)):
        yield first
        if first.endswith(".json"):
            yield from sorted(set(json.loads((folder / first).read_text())["weight_map"].values()))


def _with_retries(request: Callable[[], T], name: str, revision: str | None, key: str | None) -> T:
    """Retries through an outage for as long as this process waits for a store. Any other failure is final.

    `key` is the key that names a model, and None for a data set.
    """
    from huggingface_hub.utils import disable_progress_bars, logging

    disable_progress_bars()
    logging.set_verbosity_error()  # the client logs each of its own retries
    started, delay = time.monotonic(), 1.0
    while True:
        try:
            return request()
        except Exception as error:
            outage = _outage_behind(error)
            if outage is None:
                if key is None:
                    raise _lasting_failure_of_data(error, name, revision) from error
                raise _lasting_failure(error, name, revision, key) from error
            if not retry_policy.allows(time.monotonic() - started + delay):
                subject = f"{key}: {name} is no folder, and" if key else f"hf://datasets/{name}:"
                raise StorageError(
                    f"{subject} the Hugging Face hub is not available ({first_line(outage)}). "
                    f"Try again later, or download the {'model' if key else 'data set'} and name its folder."
                ) from error
            log.warning("Cannot fetch %s from the hub (%s); retrying.", name, first_line(outage))
        # Nodes that met a rate limit together must not all come back together. Training's generators stay untouched.
        time.sleep(delay * random.SystemRandom().uniform(0.5, 1))
        delay = min(2 * delay, _LONGEST_DELAY_SECONDS)


def _outage_behind(error: BaseException) -> BaseException | None:
    """Returns the cause of `error` that may pass, if there is one. The client wraps those in errors of its own."""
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


def _lasting_failure(error: Exception, name: str, revision: str | None, key: str) -> InputError | StorageError:
    """Returns the error to report for a failure that no retry can mend."""
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return InputError(f"{key}: {name} {_IS_GATED}")
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"{key}: {name} has no revision {revision!r}. Check model.revision.")
    if isinstance(error, errors.HfHubHTTPError | errors.EntryNotFoundError | errors.OfflineModeIsEnabled | ValueError):
        return InputError(
            f"{key}: {name} is no folder, and the hub does not give a model of that name. Check the spelling, "
            f"HF_HUB_OFFLINE, and HF_TOKEN if it is private. ({first_line(error.__cause__ or error)})"
        )
    return StorageError(f"{key}: cannot fetch {name} from the hub: {first_line(error)}")


def _lasting_failure_of_data(error: Exception, name: str, revision: str | None) -> InputError | StorageError:
    """Returns the error to report when a data set cannot be had, and no retry can mend that."""
    from huggingface_hub import errors

    url = f"hf://datasets/{name}"
    if isinstance(error, errors.GatedRepoError):
        return InputError(f"{url} {_IS_GATED}")
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"{url} has no revision {revision!r}. After the @, name a branch, tag or commit that exists.")
    if isinstance(error, errors.HfHubHTTPError | errors.EntryNotFoundError | errors.OfflineModeIsEnabled | ValueError):
        return InputError(
            f"{url}: the hub does not give a data set of that name. Check the spelling, "
            f"HF_HUB_OFFLINE, and HF_TOKEN if it is private. ({first_line(error.__cause__ or error)})"
        )
    return StorageError(f"Cannot fetch {url}: {first_line(error)}")
