"""Finds the files of a model or tokenizer: on the hub, in a folder, at a URL or in an earlier run."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from train_entry.config.experiment import Experiment
from train_entry.config.section import ModelPath
from train_entry.errors import InputError, PodtrainError, first_line
from train_entry.models.quantized.methods import quantization_of, without_quantization
from train_entry.runs.build_settings import BuildSettings
from train_entry.runs.folder import RunFolder
from train_entry.runs.weights.base_model import BaseRecord, base_in_folder
from train_entry.runs.weights.model_card import CARD, ModelCard
from train_entry.storage import Location
from train_entry.storage.cache import cache_root, local_folder
from train_entry.storage.hub import hub_commit, hub_folder
from train_entry.storage.model_files import ADAPTER_CONFIG, BASE_RECORD, MODEL_CONFIG, WEIGHTS, holds_adapter
from train_entry.storage.records import digest

_NO_SUCH_HEAD = re.compile(r"Unrecognized configuration class <class '.*\.(\w+)Config'> for this kind of \w+: (\w+)")


@dataclass(frozen=True)
class ModelSource:
    """The files of a model: a local folder, or a hub model at a commit.

    transformers is only ever given a folder, so it asks no server.
    """

    name: str
    commit: str | None = None
    key: str = "model"
    """The experiment key that an error names when the hub does not give the model."""
    path: Location | None = None
    """The folder, URL or run that a local folder's files came from."""
    is_streamed: bool = False
    """Whether the model's matrices are deferred, and read from their files for each use. So are its base's."""

    @property
    def place(self) -> Location:
        """The path by which the user named a model that is not on the hub."""
        return self.path or Location(self.name)

    @property
    def is_adapter(self) -> bool:
        """Whether the files are those of a LoRA adapter, and so no whole model."""
        names = (BASE_RECORD, ADAPTER_CONFIG, *WEIGHTS)
        return holds_adapter([name for name in names if (self._config_folder / name).exists()])

    @property
    def is_foreign_adapter(self) -> bool:
        """Whether they are those of an adapter that podtrain did not save. `lora.foreign.imported` takes one in."""
        return self.is_adapter and not (self._config_folder / BASE_RECORD).exists()

    def reject_adapter(self) -> None:
        """Refuses an adapter where a whole model is needed."""
        if self.is_adapter:
            merging = "run `podtrain download --merge` on its run" if self.card() else "use peft's merge_and_unload"
            raise InputError(
                f"{self.key}: {self.place} is a LoRA adapter. For a whole model, {merging}. To go on training it, "
                "name it in train.init_from, with the same task and `lora: {}` in model."
            )

    def base_record(self) -> BaseRecord:
        """Returns the record of the base of an adapter that is not foreign."""
        return BaseRecord.required(Location(str(self._config_folder / BASE_RECORD)))

    def folder(self, weights: bool = False, subfolder: str = "") -> Path:
        """Returns the local folder, after fetching a hub model's files. Weights are fetched only on request."""
        return hub_folder(self.name, self.commit, self.key, weights, subfolder) if self.commit else Path(self.name)

    def load(self, cls: Any, **options: Any) -> Any:
        """Loads a config or a tokenizer, for which no weights are fetched."""
        folder = self.folder(subfolder=options.get("subfolder", ""))
        return cls.from_pretrained(str(folder), **without_remote_code(cls) | options)

    def load_model(self, cls: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
        """Returns the model with its weights, and the report of `cls.from_pretrained` on those that did not fit.

        Quantised weights are expanded to the option `dtype`.
        """
        from train_entry.distributed.autocasting import prepare_for_autocast
        from train_entry.distributed.deferred import deferring_weights
        from train_entry.models.export.stored import mapped_tensors, stored_tensors, weight_files

        self.reject_adapter()
        # On a GPU, transformers would swap layers for unpinned code from the hub, and fail where that is out of reach.
        options = {"use_kernels": False, "output_loading_info": True, **without_remote_code(cls), **options}
        quantization = self.quantization()  # which may refuse the model before its weights are fetched
        folder = self.folder(weights=True)
        with deferring_weights() if self.is_streamed else contextlib.nullcontext():
            if quantization or (self.is_streamed and weight_files(folder)):
                tensors = stored_tensors(folder) if self.is_streamed else mapped_tensors(folder)
                model, loading_info = self._load_tensors(cls, tensors, options)
            else:
                model, loading_info = cls.from_pretrained(str(folder), **options)
        prepare_for_autocast(model)
        return model, loading_info

    def quantization(self) -> Mapping[str, Any] | None:
        """Returns how the weights are quantised, if they are. Refuses a method that podtrain cannot expand."""
        return quantization_of(self.read_json(), self.key, self.place)

    def read_json(self, file: str = "config.json") -> dict[str, Any]:
        """Returns one of the model's JSON files, read without transformers.

        It is empty if the file is absent or damaged, which transformers reports later.
        """
        if file == "config.json" and (self._config_folder / BASE_RECORD).exists():
            file = MODEL_CONFIG
        try:
            return dict(json.loads((self._config_folder / file).read_bytes()))
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            return {}

    def card(self) -> ModelCard | None:
        """Returns the model card, if podtrain trained this model."""
        return ModelCard.read(Location(str(self._config_folder / CARD)))

    def build_settings(self) -> BuildSettings:
        """Returns the settings of the run that trained this model, or the defaults if podtrain did not."""
        card = self.card()
        return card.build if card else BuildSettings()

    def _load_tensors(self, cls: Any, tensors: dict[str, Any], options: dict[str, Any]) -> Any:
        """Hands transformers the weights in place of their folder, and so also all else that it would read there."""
        import torch
        import transformers

        from train_entry.models.quantized.expanding import expanded_weights

        config = without_quantization(options.get("config") or self.load(config_class_of(cls)))
        with torch.device("meta"):  # an Auto class needs a folder, so this finds the class that it stands for
            empty = model_from_config(cls, config)
        options |= {"config": empty.config}
        transposed = [name for name, module in empty.named_modules() if isinstance(module, transformers.Conv1D)]
        if quantization := self.quantization():
            tensors = expanded_weights(tensors, quantization, options["dtype"], transposed)
        if self.read_json("generation_config.json"):
            options["generation_config"] = self.load(transformers.GenerationConfig)
        return type(empty).from_pretrained(None, state_dict=tensors, **options)

    @functools.cached_property
    def _config_folder(self) -> Path:
        return self.folder()


@dataclass(frozen=True)
class Base:
    """The frozen model under an adapter."""

    source: ModelSource
    record: BaseRecord


def as_base(source: ModelSource) -> Base:
    """Returns a whole model as the base of a new adapter."""
    if source.commit:
        return Base(source, BaseRecord(name=source.name, commit=source.commit))
    return Base(source, base_in_folder(source.place, Location(source.name)))


def base_of(adapter: ModelSource, near: Sequence[Location]) -> Base:
    """Returns exactly the model that an adapter was trained on. `near` has further folders in which it may lie."""
    record = adapter.base_record()
    if record.commit:
        return Base(ModelSource(record.name, record.commit, adapter.key, is_streamed=adapter.is_streamed), record)
    found = record.find([adapter.place, *near])
    return Base(ModelSource(str(local_folder(found)), None, adapter.key, found, adapter.is_streamed), record)


def source_of(path: ModelPath, revisions: Mapping[str, str], key: str = "model") -> ModelSource:
    """Returns the source that `path` names. `revisions` has the commit of each hub model that the run has pinned."""
    if path.on_hub:
        return ModelSource(path.url, hub_commit(path.url, revisions.get(path.url), key), key)
    return ModelSource(str(model_folder(path)), key=key, path=path)


def hub_commits(experiment: Experiment) -> dict[str, str]:
    """Returns the commit that `model.revision` names. Any other hub model is taken at its newest."""
    keys = dict(experiment.model)
    path, revision = keys.get("pretrained") or keys.get("language_model"), keys.get("revision")
    return {path.url: hub_commit(path.url, revision, "model.revision")} if revision and path and path.on_hub else {}


def without_remote_code(cls: Any) -> dict[str, bool]:
    """Returns the option that keeps an Auto class from asking on the terminal whether to run a model's own code."""
    return {"trust_remote_code": False} if cls.__name__.startswith("Auto") else {}


def config_class_of(model_class: Any) -> Any:
    """Returns the class that reads the config of a model class, which may be an Auto class."""
    import transformers

    return getattr(model_class, "config_class", None) or transformers.AutoConfig


def model_from_config(cls: Any, hf_config: Any) -> Any:
    """Returns a model with new weights."""
    return cls.from_config(hf_config, **without_remote_code(cls)) if hasattr(cls, "from_config") else cls(hf_config)


def model_folder(path: Location) -> Path:
    """Returns a local folder with the model's files. If `path` is a run, they are those of its best model."""
    from filelock import FileLock

    run = RunFolder(path)
    if not run.exists():
        return local_folder(path)
    model = run.models.current()
    files = model.files
    checksums = sorted((name, file.sha256) for name, file in files.items())
    target = cache_root() / "models" / digest(repr(checksums).encode())[:32]
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not files or not all((target / name).exists() for name in files):
            run.models.fetch(Location(str(target)), model)
    return target


@contextlib.contextmanager
def loading(key: str, what: object) -> Iterator[None]:
    """Quiets transformers, and turns its errors, which here are about files or keys, into errors that name `key`."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except (PodtrainError, MemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{key}: {what} needs code that comes with the model, and podtrain does not run such code. Choose a "
                "version of the model that transformers itself supports. To fine-tune this one, copy its code into "
                "a module of your own, and name the classes in model.class and model.tokenizer_class."
            ) from error
        if found := _NO_SUCH_HEAD.match(str(error)):
            raise InputError(
                f"{key}: {what} is a {found[1]} model, for which transformers has no {found[2]}, as this task needs. "
                "Choose another model, or name a class in model.class."
            ) from error
        raise InputError(
            f"{key}: cannot load {what}: {' '.join(str(error).split())[:300] or first_line(error)}"
        ) from error
