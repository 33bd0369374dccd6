"""The Hugging Face hub: resolves a model's name to a commit, and fetches that commit's files once for each node."""

import json
import random
import re
import ssl
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from train_entry.console import log
from train_entry.errors import InputError, StorageError, first_line
from train_entry.storage import Location, retry_policy
from train_entry.storage.cache import cache_root

T = TypeVar("T")

_COMMIT = re.compile(r"[0-9a-f]{40}")
_CONFIG_AND_TOKENIZER = re.compile(
    r"((generation_)?config(\.[\d.]+)?|podtrain|tekken|emoji|normalizer|byte_maps|word_\w+)\.json"
    r"|[\w.-]*(token|vocab|merges|dict|chat_template)[\w.-]*\.(json|txt|jinja)"
    r"|[\w.-]+\.(model|spm|codes|tokenizer|tiktoken|py)"
)
# In the order in which transformers looks for them.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_LONGEST_DELAY_SECONDS = 60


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


def hub_folder(name: str, commit: str, key: str, weights: bool, subfolder: str = "") -> Path:
    """Returns a commit's folder in the hub's cache, with its config and tokenizer, and its weights if they are wanted.

    The first process of a node lists and fetches the files. The others, and later runs, make no request.
    """
    from filelock import FileLock
    from huggingface_hub import constants, hf_hub_download, list_repo_files
    from huggingface_hub.file_download import repo_folder_name

    repository = repo_folder_name(repo_id=name, repo_type="model")
    folder = Path(constants.HF_HUB_CACHE, repository, "snapshots", commit)
    listing = cache_root() / "hub" / f"{repository}--{commit}.json"
    listing.parent.mkdir(parents=True, exist_ok=True)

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


def _needed_files(files: list[str], folder: Path, weights: bool, subfolder: str) -> Iterator[str]:
    """Yields the files to fetch. An index of shards is read from `folder` after it was yielded."""
    yield from (file for file in files if _CONFIG_AND_TOKENIZER.fullmatch(file.removeprefix(f"{subfolder}/")))
    if weights and (first := next((file for file in _WEIGHTS if file in files), None)):
        yield first
        if first.endswith(".json"):
            yield from sorted(set(json.loads((folder / first).read_text())["weight_map"].values()))


def _with_retries(request: Callable[[], T], name: str, revision: str | None, key: str) -> T:
    """Retries through an outage for as long as this process waits for a store. Any other failure is final."""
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
                raise _lasting_failure(error, name, revision, key) from error
            if time.monotonic() - started + delay > retry_policy.seconds:
                raise StorageError(
                    f"{key}: {name} is no folder, and the Hugging Face hub is not available ({first_line(outage)}). "
                    "Try again later, or download the model and name its folder."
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
        return InputError(
            f"{key}: {name} is gated. Accept its terms on the hub, and set HF_TOKEN (in pods: cluster.secrets)."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"{key}: {name} has no revision {revision!r}. Check model.revision.")
    if isinstance(error, errors.HfHubHTTPError | errors.EntryNotFoundError | errors.OfflineModeIsEnabled | ValueError):
        return InputError(
            f"{key}: {name} is no folder, and the hub does not give a model of that name. Check the spelling, "
            f"HF_HUB_OFFLINE, and HF_TOKEN if it is private. ({first_line(error.__cause__ or error)})"
        )
    return StorageError(f"{key}: cannot fetch {name} from the hub: {first_line(error)}")
