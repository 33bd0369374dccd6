"""Turns a pose that was written as text or as lists into an array of frames, and checks it."""

from typing import Any

import numpy as np

from train_entry.errors import InputError, quoted

MAX_LENGTH = 10_000
"""The most words, glosses or frames in one example. Attention's cost grows with the square of that number."""


def parse_skeletons(line: str, dim: int | None, location: str) -> np.ndarray:
    """Returns the pose, (frames, dim), on a line of a .skels file, where a counter follows each frame."""
    if dim is None:
        raise InputError(f"{location}: set data.pose_dim to the number of values in a frame, without its counter.")
    try:
        values = np.array(line.split(), dtype=np.float64)
    except ValueError as error:
        raise InputError(f"{location}: expected numbers with spaces between them ({str(error)[:100]}).") from None
    if len(values) % (dim + 1):
        raise InputError(
            f"{location}: {len(values)} numbers are not whole frames of {dim} (data.pose_dim) and a counter."
        )
    frames = values.reshape(-1, dim + 1)
    pose, counter = checked_frames(frames[:, :-1], location), frames[:, -1]
    if not (counter.min() >= 0 and counter.max() <= 1 and (np.diff(counter) >= 0).all()):
        raise InputError(f"{location}: the number after each frame is no counter from 0 to 1. Check data.pose_dim.")
    return pose


def parse_frames(value: Any, location: str) -> np.ndarray:
    """Returns the pose, (frames, dim), in a cell that holds a list of frames."""
    if isinstance(value, str) and value.strip().lower().endswith(".pose"):
        raise InputError(
            f"{location}: the pose is a file's name. Name those files too, as in "
            "{text: <this file>, pose: poses/*.pose}."
        )
    if not (isinstance(value, list) and value and all(isinstance(frame, list) and frame for frame in value)):
        raise InputError(f"{location}: the pose must be a list of frames, each a list of numbers, not {quoted(value)}.")
    for number, frame in enumerate(value, start=1):
        if len(frame) != len(value[0]):
            raise InputError(f"{location}: frame {number} has {len(frame)} values, and frame 1 has {len(value[0])}.")
        if not all(type(each) in (int, float) and abs(each) < 1e300 for each in frame):
            raise InputError(f"{location}: frame {number} has a value that is not a finite number.")
    return checked_frames(np.array(value, dtype=np.float64), location)


def checked_frames(frames: np.ndarray, location: str) -> np.ndarray:
    """Returns the frames as float32. Refuses too few or too many, and values that are not finite."""
    check_frame_count(len(frames), location)
    if len(bad := np.flatnonzero(~(np.abs(frames) < np.finfo(np.float32).max).all(1))):
        raise InputError(f"{location}: frame {bad[0] + 1} has a value that is not a finite number.")
    return frames.astype(np.float32)


def check_frame_count(count: int, location: str) -> None:
    """Refuses a pose that has no frame, or more than `MAX_LENGTH`."""
    if not 0 < count <= MAX_LENGTH:
        raise InputError(f"{location}: the pose has {count:,} frames, and must have 1 to {MAX_LENGTH:,}.")
