"""Runs `podtrain preprocess`, which turns text into token files."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from train_entry.config.section import DataPath, ModelPath
from train_entry.console import ProgressLog, log
from train_entry.data.cards import check_loader_options
from train_entry.data.files import data_files
from train_entry.data.language.documents import CorpusData, read_documents
from train_entry.data.token_files.pairs import TokenNotes, TokenWriter
from train_entry.errors import InputError, StorageError
from train_entry.runs.starting.identity import model_identity
from train_entry.runs.starting.inputs import canonical_url
from train_entry.storage import Location
from train_entry.storage.hub import hub_commit
from train_entry.storage.records import Value
from train_entry.storage.scratch import scratch_folder


class Request(Value):
    """The arguments of `preprocess`."""

    inputs: list[str]
    output: str
    tokenizer: str | None = None
    vocabulary_size: int | None = None
    """The size of the tokenizer to train, when `tokenizer` names none."""
    max_length: int = 512
    field: str = "text"
    encoding: str | None = None
    workers: int | None = None
    overwrite: bool = False


def preprocess(request: Request) -> TokenNotes:
    """Tokenises the input files into one pair of token files, and returns their counts."""
    prefix = Location.parse(request.output)
    files = [file for pattern in request.inputs for file in data_files(Location.parse(pattern))]
    for pattern in request.inputs:
        check_loader_options(Location.parse(pattern), ["encoding"] if request.encoding else [])
    _check_output(prefix, files, request)
    if request.workers:
        os.environ["RAYON_NUM_THREADS"] = str(request.workers)

    config = CorpusData.model_construct(train=DataPath(files[0].url), text=request.field, encoding=request.encoding)

    def documents() -> Iterator[str]:
        return (document for file in files for document in read_documents(file, config))

    tokenizer = _load_tokenizer(request.tokenizer) if request.tokenizer else _train_tokenizer(documents(), request)
    try:
        if prefix.is_local:
            prefix.path.parent.mkdir(parents=True, exist_ok=True)
        with scratch_folder(prefix.path.parent if prefix.is_local else None) as scratch:
            return _write_token_files(documents(), tokenizer, request, prefix, scratch)
    except OSError as error:
        raise StorageError(f"Cannot write {prefix}.bin: {error.strerror or error}.") from error


def _check_output(prefix: Location, inputs: list[Location], request: Request) -> None:
    """Refuses to replace any file without --overwrite, and an input even with it."""
    targets = [prefix.suffixed(suffix) for suffix in (".idx", ".bin", ".meta.json")]
    if request.tokenizer is None:
        targets += prefix.suffixed("-tokenizer").files()
    existing = {canonical_url(target): target for target in targets if target.exists()}
    for file in inputs:
        if canonical_url(file) in existing:
            raise InputError(f"{file} is an input, and lies where the output goes. Choose another --output.")
    if existing and not request.overwrite:
        raise InputError(f"{next(iter(existing.values()))} exists. Choose another --output, or add --overwrite.")


def _write_token_files(
    documents: Iterator[str], tokenizer: Any, request: Request, prefix: Location, scratch: Path
) -> TokenNotes:
    from train_entry.models.text.splitting import tokenize_documents, vocabulary_digest

    writer, count, progress = TokenWriter(scratch, len(tokenizer)), 0, ProgressLog()
    for chunk_size, sequences in tokenize_documents(tokenizer, documents, request.max_length):
        writer.add(sequences.ids, sequences.lengths)
        count += chunk_size
        progress.update("%s documents, %s tokens", f"{count:,}", f"{writer.tokens:,}")
    if not writer.sequences:
        raise InputError(f"There is no text in {', '.join(request.inputs)}.")
    if request.tokenizer is None:
        prefix.suffixed(".idx").remove()  # an earlier pair would not fit the new tokenizer
        for file in tokenizer.save_pretrained(scratch / "tokenizer"):
            (prefix.suffixed("-tokenizer") / Path(file).name).copy_from(Location(str(file)))
    notes = TokenNotes(
        vocabulary=vocabulary_digest(tokenizer), documents=count, sequences=writer.sequences, tokens=writer.tokens
    )
    writer.commit(prefix, notes)
    return notes


def _load_tokenizer(name: str) -> Any:
    path = ModelPath(name).resolved(None, None)
    revisions = {path.url: hub_commit(path.url, None, "--tokenizer")} if path.on_hub else {}
    model_identity(path, revisions, "--tokenizer")  # refuses a folder with nothing in it

    from train_entry.models.building import load_tokenizer
    from train_entry.models.sources import source_of

    return load_tokenizer(source_of(path, revisions), "--tokenizer")


def _train_tokenizer(documents: Iterator[str], request: Request) -> Any:
    """Trains a byte-level BPE tokenizer with RoBERTa's special tokens."""
    import tokenizers
    import transformers

    log.info("Training a tokenizer of %s tokens.", f"{request.vocabulary_size:,}")
    bpe = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    bpe.train_from_iterator(documents, request.vocabulary_size, special_tokens=special, show_progress=False)
    model = json.loads(bpe.to_str())["model"]
    mask = tokenizers.AddedToken("<mask>", lstrip=True, special=True)
    merges = [tuple(pair) for pair in model["merges"]]
    return transformers.RobertaTokenizer(model["vocab"], merges, mask_token=mask, model_max_length=request.max_length)
