"""Runs a self-test from its first check to its clean-up, and leaves a report however it ends."""

import contextlib
import secrets
import signal
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from launcher.actions.runs.locating import Locator
from launcher.actions.selftest import here
from launcher.actions.selftest.report import Report
from train_entry.config.document import text_at
from train_entry.config.reading import read_document
from train_entry.console import log
from train_entry.errors import InputError, PodtrainError, whole_text
from train_entry.loading import load_experiment
from train_entry.selftest.results import Result
from train_entry.selftest.store import measure_store, store_result
from train_entry.selftest.workspace import Workspace
from train_entry.storage import Location
from train_entry.storage.scratch import scratch_folder

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_selftest(locator: Locator, store: str | None, report_file: str | None, check_seconds: float) -> Report:
    """Tests this machine or, if the `locator` needs a cluster, a job's pods. Bad input raises before any check."""
    name, on_cluster = f"selftest-{secrets.token_hex(4)}", locator.needs_cluster
    _check_keys(locator.overrides, on_cluster)
    file = Location.parse(report_file or f"{name}.md")
    with scratch_folder() as scratch:
        folder = _store_folder(locator, store, scratch)
        workspace = Workspace(folder / name, check_seconds, locator.overrides.get("train.precision"))
        load_experiment(workspace.experiment("any", "decoder", 1))  # which checks the values of --set
        facts = {"store": folder.url} if store or on_cluster else {}
        if on_cluster:
            from launcher.actions.selftest import job  # the Kubernetes client is slow to import

            own = job.SelftestJob(
                locator.cluster(_given(locator, "cluster", "namespace")), workspace, locator.overrides
            )
            report = Report(file, ("store", *job.CHECKS, "clean-up"), facts | own.facts)
            _run(workspace, report, lambda: own.check(report), own.remove)
        else:
            report = Report(file, ("store", *here.CHECKS, "clean-up"), facts)
            _run(workspace, report, lambda: here.check_here(workspace, report, scratch), lambda: None)
    return report


def _run(workspace: Workspace, report: Report, check: Callable[[], None], remove_job: Callable[[], None]) -> None:
    try:
        report.add("store", store_result([measure_store(workspace.root / "probe")]))
        check()
    except Exception as error:
        if not isinstance(error, PodtrainError):
            report.log_lines += traceback.format_exc().splitlines()
        report.add(report.pending[0], Result.of_error(whole_text(error)))
    except (KeyboardInterrupt, SystemExit):
        report.add(report.pending[0], Result.of_error("interrupted"))
        log.info("Cleaning up. The report is %s.", report.file)
        raise
    finally:
        with _ignoring_signals():
            try:
                remove_job()  # first, so that no pod writes any more
                workspace.remove()
                result = Result(detail="nothing is left")
            except PodtrainError as error:
                result = Result.of_error(f"{error} Remove what is left under the name {workspace.root.name}.")
                log.error("%s", result.detail)
            report.add("clean-up", result)


@contextlib.contextmanager
def _ignoring_signals() -> Iterator[None]:
    """Keeps a second Ctrl-C from leaving a job that holds GPUs. The block's own waits all have limits."""
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _check_keys(overrides: Mapping[str, Any], on_cluster: bool) -> None:
    for key in overrides:
        is_of_job = key.partition(".")[0] == "cluster"
        if is_of_job and not on_cluster:
            raise InputError(f"--set {key}: this key is for a job. Add --cluster.")
        if not is_of_job and key not in ("train.precision", "storage.endpoint_url"):
            raise InputError(f"--set {key}: selftest takes only train.precision, storage.endpoint_url and cluster.*.")


def _given(locator: Locator, *key: str) -> str | None:
    return text_at(read_document({}, locator.overrides)[0].values, *key)


def _store_folder(locator: Locator, store: str | None, scratch: Path) -> Location:
    """Returns the folder in which the self-test makes its own."""
    endpoint = _given(locator, "storage", "endpoint_url")
    if not locator.needs_cluster:
        folder = Location.parse(store or scratch, endpoint)
        if folder.is_local and folder.kind() != "directory":
            raise InputError(f"--store: {folder} is not a folder.")
        return folder
    site = locator.cluster(_given(locator, "cluster", "namespace")).site()
    if "://" not in (url := store or site.output_root or ""):
        raise InputError("--store: both this machine and the pods must reach it. Give a URL, as s3://bucket/folder.")
    return Location.parse(url, endpoint or site.endpoint)
