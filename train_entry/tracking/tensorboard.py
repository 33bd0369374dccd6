"""Writes TensorBoard event files, on any store."""

import io
import time
from collections.abc import Sequence

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from train_entry.storage import Location
from train_entry.tracking.tracker import Point

_FILE_BYTES = 1 << 20


class TensorBoard:
    """The tracker back end that writes one attempt's event files to `folder`."""

    def __init__(self, folder: Location, attempt_id: str, after_step: int) -> None:
        self._prefix = folder / f"events.out.tfevents.{attempt_id}"
        self._index = 0
        self._content = b""
        # Tells TensorBoard to forget what a crashed attempt logged past the checkpoint.
        restart = Event(wall_time=time.time(), step=after_step + 1, session_log=SessionLog(status=SessionLog.START))
        self._store([Event(wall_time=time.time(), file_version="brain.Event:2"), restart])

    def log(self, points: Sequence[Point]) -> None:
        def event(point: Point) -> Event:
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in point.values.items()]
            return Event(wall_time=point.time, step=point.step, summary=Summary(value=values))

        self._store(list(map(event, points)))

    def close(self) -> None:
        pass

    def _store(self, events: Sequence[Event]) -> None:
        records = io.BytesIO()
        for event in events:
            RecordWriter(records).write(event.SerializeToString())
        file = self._prefix.suffixed(f".{self._index:06d}")
        if file.is_local:  # a running TensorBoard holds the file open, and would miss a replacement
            file.path.parent.mkdir(parents=True, exist_ok=True)
            with file.path.open("ab") as stream:
                stream.write(records.getvalue())
            return
        # An object store cannot append, so the newest file is written again whole until it is full.
        self._content += records.getvalue()
        file.write(self._content)
        if len(self._content) > _FILE_BYTES:
            self._index, self._content = self._index + 1, b""
