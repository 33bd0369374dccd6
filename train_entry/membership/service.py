"""Runs an `Agreement` in a thread, with a UDP socket for the heartbeats and the run folder for the groups."""

import contextlib
import queue
import select
import socket
import threading
import time

from train_entry.errors import InputError
from train_entry.membership.agreement import Agreement, Request
from train_entry.membership.folder_access import FolderAccess
from train_entry.membership.keys import KeyRing
from train_entry.membership.messages import AgreementState, FolderView, MemberState, ProposeGroup, ReadFolder, Send
from train_entry.membership.signing import BeatSigner
from train_entry.runs.groups import leader_and_members

_TICK_SECONDS = 0.1
_BEATS_IN_A_TICK = 4096


def open_socket(host: str) -> socket.socket:
    """Returns a UDP socket on a free port of this pod's address."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM)[0]
        endpoint = socket.socket(family, kind)
        endpoint.bind(address)
    except OSError as error:
        raise InputError(f"This pod cannot listen on its own address, {host}: {error.strerror}.") from None
    endpoint.setblocking(False)
    return endpoint


class AgreementService:
    """Runs one member's `Agreement`. Each request to the store has its own thread, so that none delays a heartbeat."""

    def __init__(self, agreement: Agreement, endpoint: socket.socket, folder: FolderAccess, keys: KeyRing) -> None:
        self._agreement = agreement
        self._endpoint = endpoint
        self._folder = folder
        self._keys, self._signer = keys, BeatSigner(keys)
        self._lock = threading.Lock()
        self._views: queue.SimpleQueue[FolderView | Exception] = queue.SimpleQueue()
        self._failure: Exception | None = None
        self._is_closed = False
        self._waker, self._alarm = socket.socketpair()
        self._thread = threading.Thread(target=self._run, name="podtrain-membership", daemon=True)
        self._thread.start()

    def report(self, state: MemberState) -> None:
        """Tells the other members what this one's workers are doing."""
        with self._lock:
            has_changed, self._agreement.state = state != self._agreement.state, state
        if has_changed:
            self._wake()

    def snapshot(self) -> AgreementState:
        """Returns what the agreement knows now. Raises the error of a store that has failed for good."""
        if self._failure:
            raise self._failure
        with self._lock:
            agreement, view = self._agreement, self._agreement.view
            newest = view.group if view and not view.is_stale else None
            return AgreementState(
                group=agreement.group,
                is_foreign=bool(newest and not agreement.group and newest.job.instance == agreement.job.instance),
                last_group_broken=agreement.last_group_broken,
                last_group_paused=agreement.last_group_paused,
                may_exit=agreement.may_exit,
                is_replaced=agreement.is_replaced,
                verdict=view.verdict if view else None,
                heard=agreement.heard_lately(time.monotonic()),
            )

    def announce_end(self) -> None:
        with self._lock:
            self._agreement.announce_end()
        self._wake()

    def close(self) -> None:
        """Sends a last heartbeat, and stops the thread."""
        self._is_closed = True
        self._wake()
        self._thread.join()
        self._waker.close()
        self._alarm.close()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):  # a store's answer may come after `close`
            self._waker.send(b".")

    def _run(self) -> None:
        try:
            is_last = False
            while not is_last:
                if self._alarm in select.select([self._endpoint, self._alarm], [], [], _TICK_SECONDS)[0]:
                    self._alarm.recv(4096)
                is_last = self._is_closed
                with self._lock:
                    requests = self._process_input(time.monotonic())
                for request in requests:
                    if isinstance(request, Send):
                        self._send(request)
                    elif not is_last:
                        threading.Thread(target=self._ask_folder, args=[request], daemon=True).start()
        except Exception as error:
            self._failure = error

    def _process_input(self, now: float) -> list[Request]:
        requests = []
        with contextlib.suppress(BlockingIOError):
            for _ in range(_BEATS_IN_A_TICK):
                if beat := self._signer.verify(self._endpoint.recv(65_536)):
                    requests += self._agreement.receive(beat, now)
        while not self._views.empty():
            view = self._views.get()
            if isinstance(view, Exception):
                self._failure = view
            else:
                self._keys.trust(member.public_key for member in (*leader_and_members(view.group), *view.nodes))
            self._agreement.on_folder(None if isinstance(view, Exception) else view, now)
        return requests + self._agreement.tick(now)

    def _send(self, request: Send) -> None:
        self._keys.trust([request.to.public_key])  # the agreement knows it from the run folder or a signed heartbeat
        with contextlib.suppress(OSError, ValueError):  # a heartbeat that cannot be signed or sent is one that is lost
            self._endpoint.sendto(self._signer.sign(request.beat, request.to), (request.to.host, request.to.port))

    def _ask_folder(self, request: ReadFolder | ProposeGroup) -> None:
        try:
            folder = self._folder
            self._views.put(folder.read(request) if isinstance(request, ReadFolder) else folder.propose(request.group))
        except Exception as error:
            self._views.put(error)
        self._wake()
