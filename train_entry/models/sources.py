"""Where a model or tokenizer comes from: the hub, a folder, a URL or an earlier run."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from train_entry.cache import cache_root, local_folder
from train_entry.config.section import ModelPath
from train_entry.errors import InputError, PodtrainError, first_line
from train_entry.runs.folder import RunFolder
from train_entry.runs.records import digest
from train_entry.storage import Location


@dataclass(frozen=True)
class Source:
    """The first arguments of `from_pretrained`."""

    name: str
    revision: str | None = None

    def load(self, kind: Any, **options: Any) -> Any:
        return kind.from_pretrained(self.name, **({"revision": self.revision} if self.revision else {}), **options)


def source_of(path: ModelPath, revisions: Mapping[str, str]) -> Source:
    return Source(path.url, revisions.get(path.url)) if path.on_hub else Source(str(model_folder(path)))


def model_folder(path: Location) -> Path:
    """A local folder with the model's files. Of a run, that is its best model."""
    from filelock import FileLock

    run = RunFolder(path)
    if not run.exists():
        return local_folder(path)
    files = run.models.current().files
    target = cache_root() / "models" / digest(repr(sorted((n, file.sha256) for n, file in files.items())).encode())[:32]
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not files or not all((target / name).exists() for name in files):
            run.models.fetch(Location(str(target)))
    return target


@contextlib.contextmanager
def loading(key: str, what: object) -> Iterator[None]:
    """Quiets transformers, and blames a key for what it raises: its errors here are about the files or the keys."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (PodtrainError, MemoryError):
        raise
    except Exception as error:
        if _is_a_network_fault(error):
            raise  # a crash, which is worth another attempt
        raise InputError(
            f"{key}: cannot load {what}: {' '.join(str(error).split())[:300] or first_line(error)}"
        ) from error


def _is_a_network_fault(error: BaseException | None) -> bool:
    """transformers wraps these in a plain OSError."""
    while error:
        status = getattr(getattr(error, "response", None), "status_code", 0)
        if status == 429 or status >= 500 or re.search("Connect|Timeout", type(error).__name__):
            return True
        error = error.__cause__
    return False
