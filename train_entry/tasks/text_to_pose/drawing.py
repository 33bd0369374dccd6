"""Draws pose sequences as an animated GIF: each joint is a dot, with y pointing down as in images."""

import io
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from train_entry.errors import InputError

_PANEL_PIXELS = 240
_MARGIN_PIXELS = 24
_TRAIL_FRAMES = 8
_FRAME_MILLISECONDS = 40


def animation(poses: Mapping[str, np.ndarray], joint_dim: int | None) -> bytes:
    """Returns a GIF with a panel for each named pose, (frames, dim), on one scale. A short pose holds its end."""
    dim = next(iter(poses.values())).shape[1]
    joint_dim = joint_dim or _guess_joint_dim(dim)
    if dim % joint_dim:
        raise InputError(
            f"data.joint_dim: frames of {dim} values are not joints of {joint_dim}, so they cannot be drawn."
        )
    joints = {name: pose.reshape(len(pose), -1, joint_dim)[..., :2] for name, pose in poses.items()}
    points = np.concatenate(list(joints.values())).reshape(-1, 2)
    centre = (points.min(0) + points.max(0)) / 2
    scale = (_PANEL_PIXELS - 2 * _MARGIN_PIXELS) / max(float(np.ptp(points, axis=0).max()), 1e-9)

    images = []
    for step in range(max(map(len, joints.values()))):
        images.append(Image.new("RGB", (_PANEL_PIXELS * len(joints), _PANEL_PIXELS), "white"))
        pen = ImageDraw.Draw(images[-1])
        for panel, (name, frames) in enumerate(joints.items()):
            frame = min(step, len(frames) - 1)
            pen.text((panel * _PANEL_PIXELS + 8, 4), f"{name}  {frame + 1}/{len(frames)}", "black")
            pen.line([(panel * _PANEL_PIXELS - 1, 0), (panel * _PANEL_PIXELS - 1, _PANEL_PIXELS)], "lightgrey")
            recent = frames[max(0, frame - _TRAIL_FRAMES) : frame + 1]
            trails = (recent - centre) * scale + ((panel + 0.5) * _PANEL_PIXELS, _PANEL_PIXELS / 2)
            for joint, trail in enumerate(trails.swapaxes(0, 1).tolist()):
                colour = ImageColor.getrgb(f"hsl({360 * joint // frames.shape[1]}, 70%, 40%)")
                pen.line([tuple(point) for point in trail], colour)
                pen.circle(trail[-1], 4, colour)
    file = io.BytesIO()
    images[0].save(file, "GIF", save_all=True, append_images=images[1:], duration=_FRAME_MILLISECONDS, loop=0)
    return file.getvalue()


def _guess_joint_dim(dim: int) -> int:
    """Returns 2 or 3. Where both divide `dim`, few values are taken for image points, and many for a 3D skeleton."""
    if dim % 6 == 0:
        return 3 if dim >= 48 else 2
    return 3 if dim % 3 == 0 else 2
