"""One thread that stores things in the order in which they were given to it."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait

from train_entry.distributed.threads import background_pool
from train_entry.errors import InputError, Superseded
from train_entry.storage import retry_policy, watching_failures
from train_entry.supervision.reporting.stats import Heartbeat


class BackgroundQueue:
    """Runs jobs in order, beside the loop. A job's error is raised by whichever method next looks at that job."""

    def __init__(self, heartbeat: Heartbeat, check_current: Callable[[], None], defers_takeover: bool) -> None:
        """With `defers_takeover`, only `wait_for_all` raises `Superseded`, so that it never cuts a step in two.

        `check_current` raises `Superseded` if another attempt has the run.
        """
        self._check_current = check_current
        self._defers_takeover = defers_takeover
        self._takeover: Superseded | None = None
        self._heartbeat = heartbeat
        self._thread = background_pool(1, "podtrain-writer")
        self._pending: deque[Future[None]] = deque()
        self._last_of_kind: dict[str, Future[None]] = {}
        self._has_failed = False

    def submit(self, kind: str, job: Callable[[], None]) -> None:
        """Queues a job. It is skipped if an earlier one failed, since it may count on what that one stores."""

        def run() -> None:
            if not self._has_failed:
                self._has_failed = True
                try:
                    with retry_policy.unattended(), watching_failures(self._count_failed_request):
                        self._run_as_current(job)
                except Superseded as error:
                    if not self._defers_takeover:
                        raise
                    self._takeover = error
                else:
                    self._has_failed = False

        self._last_of_kind[kind] = self._thread.submit(run)
        self._pending.append(self._last_of_kind[kind])

    def is_idle(self) -> bool:
        """Returns whether all jobs are done, without waiting."""
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()
        return not self._pending

    def wait_for(self, kind: str) -> None:
        """Waits for the last job of a kind."""
        if kind in self._last_of_kind:
            self._wait(self._last_of_kind[kind])

    def wait_for_all(self) -> None:
        while self._pending:
            self._wait(self._pending.popleft())
        if self._takeover:
            raise self._takeover

    def close(self, wait: bool = True) -> None:
        """Ends the thread. Without `wait`, the jobs that have not begun are dropped."""
        self._thread.shutdown(wait=wait, cancel_futures=not wait)

    def _run_as_current(self, job: Callable[[], None]) -> None:
        """A newer attempt prunes this one's unfinished files, which must not be taken for a fault of the store."""
        try:
            job()
        except InputError:
            self._check_current()
            raise

    def _wait(self, job: Future[None]) -> None:
        if not job.done():
            self._heartbeat.stats.storing = True
            self._heartbeat.publish()
            wait([job])
            self._heartbeat.stats.storing = False
            self._heartbeat.publish()
        job.result()

    def _count_failed_request(self) -> None:
        self._heartbeat.stats.checkpoint_failures += 1
        self._heartbeat.publish()
