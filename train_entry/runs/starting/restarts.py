"""Carries out `--overwrite` and `--from-step`, which remove nothing until the new start has made its first step.

Asking for a restart only stores a `Restart`. Readers go on seeing the earlier results, while the writer starts as if
they were gone. After its first step, one write to `reset.json` decides the restart, and the removals follow. Whatever
a kill cuts short before that write is dropped, and whatever it cuts short afterwards is finished by the next claim.
"""

import contextlib
from collections.abc import Iterator

from train_entry.console import log
from train_entry.errors import InputError, StorageError
from train_entry.runs.attempts import Owner, Restart, attempt_number
from train_entry.runs.folder import WHEEL_SET, RunFolder
from train_entry.runs.history import cut_history
from train_entry.runs.status import Status
from train_entry.storage import Location

_STAGED_FILES = ("experiment.yaml", "run.json")


def check_restart_flags(overwrite: bool, from_step: int | None) -> None:
    if overwrite and from_step is not None:
        raise InputError("--overwrite starts again and --from-step goes back. Give only one of them.")


def request_restart(folder: RunFolder, owner: Owner, overwrite: bool, from_step: int | None) -> Restart | None:
    """Cancels any pending restart, and stores a new one for `owner`'s next start if either flag is given."""
    if not folder.exists():
        return None
    attempts = folder.attempts
    attempts.check_free_for(owner)
    cancel_restart(folder)
    if not overwrite and from_step is None:
        return None
    with contextlib.suppress(InputError):  # an earlier restart that has lost its checkpoint gives way to this one
        finish_restart(folder)
    earlier = folder.status() or Status(state="stopped")
    if from_step is None:
        status = Status(state="pending", owner=earlier.owner)
    else:
        manifest = folder.checkpoints.newest_whole(folder.kept_step(from_step))
        assert manifest
        status = earlier.replace(state="pending", step=from_step, best=manifest.best, reason=None)

    # A checkpoint may have outlived the record of its attempt.
    newest = folder.checkpoints.newest()
    after = max(attempts.last_number(), attempt_number(newest.attempt) if newest else 0)
    _remove_staged_files(folder)
    if from_step is not None:
        (attempts.staging / "run.json").copy_from(folder.root / "run.json")
    names = filter(WHEEL_SET.fullmatch, folder.packages.names()) if overwrite else ()
    wheel_sets = {name: (folder.packages / name).read().decode() for name in names}
    restart = Restart(step=from_step, after=after, owner=owner, earlier=earlier, wheel_sets=wheel_sets)
    restart.write(attempts.restart_file)
    folder.mark(status, after=after, rewinding_to=None)
    for name in wheel_sets:
        (folder.packages / name).remove()
    return restart


@contextlib.contextmanager
def restarting(folder: RunFolder, owner: Owner, overwrite: bool, from_step: int | None = None) -> Iterator[None]:
    """Requests a restart for a start in this block, and cancels it at the end unless that start has made a step."""
    requested = request_restart(folder, owner, overwrite, from_step)
    try:
        yield
    finally:
        # If the store is away, the request is void all the same once this process has ended.
        with contextlib.suppress(StorageError):
            # Another start may have taken the run since, with a request of its own.
            if requested and (pending := folder.attempts.pending_restart()) and pending.after == requested.after:
                cancel_restart(folder)
                log.info("Nothing was removed from %s, since the new start made no step.", folder.root)


def cancel_restart(folder: RunFolder) -> None:
    """Drops a pending restart, if there is one, and gives the run its earlier status back."""
    if restart := folder.attempts.pending_restart():
        folder.mark(restart.earlier)
        drop_restart(folder, restart)


def drop_restart(folder: RunFolder, restart: Restart) -> None:
    """Removes a pending restart, and leaves the status as it is."""
    for name, content in restart.wheel_sets.items():
        (folder.packages / name).write(content)
    _remove_staged_files(folder)


def carry_out_restart(folder: RunFolder, attempt_id: str, base_model: Location | None = None) -> None:
    """Removes what a pending restart replaces. `base_model` is the folder of a copy that the new start uses too."""
    attempts = folder.attempts
    if restart := attempts.pending_restart():
        decision = {"floor": restart.after} if restart.step is None else {"rewinding_to": restart.step}
        reset = attempts.read_reset()
        attempts.check_current(attempt_id)
        attempts.write_reset(reset.replace(**decision))
        finish_restart(folder, attempt_id, base_model)


def finish_restart(folder: RunFolder, attempt_id: str | None = None, base_model: Location | None = None) -> None:
    """Removes what is left of the results that a decided restart has replaced. It is safe to repeat.

    `attempt_id` is the writer's, whose other ranks may be storing their pieces of a checkpoint already.
    """
    attempts = folder.attempts
    if attempts.restart_file.exists() and not attempts.pending_restart():
        for name in _STAGED_FILES:
            if (content := (attempts.staging / name).read_if_present()) is not None:
                (folder.root / name).write(content)
        _remove_staged_files(folder)
    folder.remove_overwritten(attempt_id, base_model)
    _finish_rewind(folder, attempt_id)


def _finish_rewind(folder: RunFolder, attempt_id: str | None) -> None:
    """Takes the best model, the checkpoints and the history back to the step of a decided `--from-step`."""
    attempts, checkpoints = folder.attempts, folder.checkpoints
    reset = attempts.read_reset()
    if (step := reset.rewinding_to) is None:
        return
    committed, last = checkpoints.committed(), attempts.last_number()
    if (target := committed.get(step)) is None:
        raise InputError(f"{checkpoints.at(step)} is missing or damaged. Go back to another with --from-step.")
    folder.models.restore(max([target.attempt, *attempts.ids()]), target.model)
    for at, manifest in committed.items():
        if at > step or (manifest and attempt_number(manifest.attempt) > attempt_number(target.attempt)):
            checkpoints.discard(at, attempt_id, last)
    cut_history(folder.metrics, step)
    attempts.write_reset(reset.replace(rewinding_to=None))


def _remove_staged_files(folder: RunFolder) -> None:
    attempts = folder.attempts
    attempts.restart_file.remove()  # first, since the others count only beside it
    for name in _STAGED_FILES:
        (attempts.staging / name).remove()
    attempts.staging.remove_if_empty()
