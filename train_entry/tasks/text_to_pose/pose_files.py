"""Reads binary `.pose` files, each of which holds one example, and decides which file belongs to which text."""

import posixpath
import re
import struct
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from train_entry.data.reading import inform, warn, watch_for_changes
from train_entry.errors import InputError, first_line, missing_extra, quoted
from train_entry.storage import Location
from train_entry.tasks.text_to_pose.frames import check_frame_count, checked_frames

MAX_BYTES = 256 << 20
"""The largest file, and the largest array that a file's header may describe."""

# Where each version of the format has its number of frames: after the frame rate, at the start of the body.
_FRAME_COUNTS = {0.0: struct.Struct("<2xH"), 0.1: struct.Struct("<2xH"), 0.2: struct.Struct("<4xI")}


def is_pose_file(file: Location) -> bool:
    """Returns whether the file's name is that of a binary pose."""
    return file.name.lower().endswith(".pose")


class PoseFileReader:
    """The reader of one split's `.pose` files. It checks that they have the same points, and says each thing once."""

    def __init__(self) -> None:
        self._first: tuple[Location, list[Any]] | None = None
        self._has_reported_people = self._has_reported_gaps = False

    def read(self, file: Location) -> np.ndarray:
        """Returns the pose, (frames, points * coordinates), of the person who is seen best."""
        pose = _parse(file)
        self._check_points(file, [(part.name, part.format, part.points) for part in pose.header.components])
        points, confidence = np.ma.getdata(pose.body.data), np.ma.getdata(pose.body.confidence)
        is_seen = (confidence > 0) & np.isfinite(points).all(-1)
        if not is_seen.any():
            raise InputError(f"{file}: no point was detected in any frame. Remove this example.")
        person = int(np.where(is_seen, confidence, 0).sum((0, 2), dtype=np.float64).argmax())
        if is_seen.any((0, 2)).sum() > 1 and not self._has_reported_people:
            self._has_reported_people = True
            warn(f"{file} has several people. In such files, only the one with the highest total confidence is read.")
        if not is_seen[:, person].all() and not self._has_reported_gaps:
            self._has_reported_gaps = True
            inform(f"{file} has missing points. In such files they are interpolated over time, or 0 if never seen.")
        filled = _interpolated(points[:, person], is_seen[:, person])
        return checked_frames(filled.reshape(len(filled), -1), str(file))

    def _check_points(self, file: Location, components: list[Any]) -> None:
        self._first = self._first or (file, components)
        if components != self._first[1]:
            raise InputError(f"{file} has other points than {self._first[0]}. Estimate all poses in the same way.")


class FilesByName:
    """The files that `pattern` matches, for a table whose rows name them."""

    def __init__(self, pattern: Location, files: Sequence[Location]) -> None:
        self._pattern = pattern
        self._files: dict[str, list[Location]] = defaultdict(list)
        for file in files:
            self._files[_parts_from_last(file.url)[0]].append(file)

    def find(self, name: Any, location: str) -> Location:
        """Returns the file of that name, with or without `.pose`. Folders count only among files of one name.

        So a table stays right when its files are moved or uploaded.
        """
        if type(name) not in (str, int):
            raise InputError(f"{location}: the pose must be the name of a .pose file, not {quoted(name)}.")
        parts = _parts_from_last(str(name).strip().replace("\\", "/"))
        found = self._files.get(parts[0], [])
        for depth in range(2, len(parts) + 1):
            if len(found) > 1:
                found = [file for file in found if _parts_from_last(file.url)[:depth] == parts[:depth]]
        if not found:
            raise InputError(f"{location}: {self._pattern} matches no file {quoted(name)}.")
        if len(found) > 1:
            raise InputError(f"{location}: {quoted(name)} could be {found[0]} or {found[1]}. Write its folder too.")
        return found[0]


def in_line_order(pattern: Location, files: list[Location], text_files: Sequence[Location]) -> list[Location]:
    """Returns the sorted `files` in the order of the lines of text. Raises `InputError` if two orders are likely."""
    if [_stem(file) for file in files] == [_stem(file) for file in text_files]:
        return files
    by_number = sorted(files, key=_with_numbers)
    if by_number == files or _are_counted(by_number):
        return by_number
    first, second = next((a, b) for a, b in zip(files, by_number, strict=True) if a != b)
    raise InputError(
        f"{pattern}: {first.name} comes before {second.name} as text and after it as a number, so it is unclear which "
        "line each belongs to. Pad the numbers with zeros, or make `text` a table that names each file under `pose`."
    )


def _parse(file: Location) -> Any:
    """Returns the file as a `pose_format.Pose`. The sizes that it claims are checked before its body is read."""
    try:
        from pose_format import Pose, PoseHeader
        from pose_format.numpy import NumPyPoseBody
        from pose_format.utils.reader import BufferReader
    except ImportError:
        raise missing_extra(f"Reading {file}", "pose") from None

    with watch_for_changes(file):
        if file.size() > MAX_BYTES:
            raise _too_large(file)
        content = file.read()
    try:
        frame_count = _FRAME_COUNTS.get(round(struct.unpack_from("<f", content)[0], 3))
        if frame_count is None:
            raise ValueError("it starts with no known version")
        reader = BufferReader(content)
        header = PoseHeader.read(reader)
        (frames,) = frame_count.unpack_from(content, reader.read_offset)
        check_frame_count(frames, str(file))
        if 4 * frames * header.total_points() * (header.num_dims() + 1) > MAX_BYTES:
            raise _too_large(file)
        body = NumPyPoseBody.read(header, reader)
        # For version 0.1 the library counts frames from the file's size, and would misread one that was cut short.
        if reader.bytes_left() or len(body.data) != frames:
            raise ValueError(f"its size does not fit its {frames:,} frames")
    except (struct.error, ValueError, TypeError, ZeroDivisionError) as error:
        raise InputError(f"{file} is not a whole .pose file ({first_line(error)}). Copy or make it again.") from None
    return Pose(header, body)


def _too_large(file: Location) -> InputError:
    return InputError(f"{file}: the pose is over the limit of {MAX_BYTES >> 20} MiB. Cut it, or keep fewer points.")


def _interpolated(points: np.ndarray, is_seen: np.ndarray) -> np.ndarray:
    """Returns `points`, (frames, points, coordinates), with each gap filled from the nearest frames that saw it.

    A missing point is stored as 0, which the model would learn as a jump to the corner of the image.
    """
    filled = np.where(is_seen[..., None], points, 0)
    for point in np.flatnonzero(is_seen.any(0) & ~is_seen.all(0)):
        known, missing = np.flatnonzero(is_seen[:, point]), np.flatnonzero(~is_seen[:, point])
        for track in filled[:, point].T:
            track[missing] = np.interp(missing, known, track[known])
    return filled


def _are_counted(files: list[Location]) -> bool:
    """Returns whether the paths differ in only one number, which counts up from 0 or 1 without a gap."""
    differing = [column for column in zip(*map(_with_numbers, files), strict=False) if len(set(column)) > 1]
    return differing in ([tuple(range(len(files)))], [tuple(range(1, len(files) + 1))])


def _with_numbers(file: Location) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", file.url))]


def _stem(file: Location) -> str:
    return posixpath.splitext(file.name)[0]


def _parts_from_last(path: str) -> list[str]:
    # macOS may store a name's accents apart from their letters.
    return re.sub(r"(?i)\.pose$", "", unicodedata.normalize("NFC", path)).split("/")[::-1]
