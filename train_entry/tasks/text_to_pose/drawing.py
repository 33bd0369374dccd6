"""A pose sequence as an animated GIF: each joint is a dot, with y pointing down as in images."""

import io
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from train_entry.errors import InputError

_SIDE, _MARGIN, _TRAIL, _MILLISECONDS = 240, 24, 8, 40


def animation(poses: Mapping[str, np.ndarray], joint_dim: int | None) -> bytes:
    """A panel for each named pose, on one scale. A shorter one holds its last frame."""
    dim = next(iter(poses.values())).shape[1]
    # Where both would divide, few values are points in an image, and many a skeleton in space.
    joint_dim = joint_dim or (3 if dim % 3 == 0 and (dim % 2 or dim >= 48) else 2)
    if dim % joint_dim:
        raise InputError(
            f"data.joint_dim: frames of {dim} values are not joints of {joint_dim}, so they cannot be drawn."
        )
    joints = {name: pose.reshape(len(pose), -1, joint_dim)[..., :2] for name, pose in poses.items()}
    everything = np.concatenate(list(joints.values())).reshape(-1, 2)
    centre = (everything.min(0) + everything.max(0)) / 2
    scale = (_SIDE - 2 * _MARGIN) / max(float(np.ptp(everything, axis=0).max()), 1e-9)

    images = []
    for step in range(max(map(len, joints.values()))):
        images.append(Image.new("RGB", (_SIDE * len(joints), _SIDE), "white"))
        pen = ImageDraw.Draw(images[-1])
        for panel, (name, frames) in enumerate(joints.items()):
            now = min(step, len(frames) - 1)
            pen.text((panel * _SIDE + 8, 4), f"{name}  {now + 1}/{len(frames)}", "black")
            pen.line([(panel * _SIDE - 1, 0), (panel * _SIDE - 1, _SIDE)], "lightgrey")
            trails = (frames[max(0, now - _TRAIL) : now + 1] - centre) * scale + ((panel + 0.5) * _SIDE, _SIDE / 2)
            for joint, trail in enumerate(trails.swapaxes(0, 1).tolist()):
                colour = ImageColor.getrgb(f"hsl({360 * joint // frames.shape[1]}, 70%, 40%)")
                pen.line([tuple(point) for point in trail], colour)
                pen.circle(trail[-1], 4, colour)
    file = io.BytesIO()
    images[0].save(file, "GIF", save_all=True, append_images=images[1:], duration=_MILLISECONDS, loop=0)
    return file.getvalue()
