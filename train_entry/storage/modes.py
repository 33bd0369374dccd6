"""The permissions of the files that libraries write for podtrain."""

import shutil
from pathlib import Path


def give_usual_mode(folder: Path, like: Path) -> None:
    """Gives every file in `folder` the mode of `like`, a new file. safetensors makes its own for their owner alone."""
    for file in folder.rglob("*"):
        if file.is_file() and not file.is_symlink():
            shutil.copymode(like, file)
