"""The sandbox's servers: their files, their logs and their start."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

PATIENCE_SECONDS = 120


class Daemons:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._running: dict[str, subprocess.Popen] = {}

    def write(self, name: str, content: str | dict) -> Path:
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content if isinstance(content, str) else json.dumps(content))
        return file

    def start(self, program: str, *arguments: object, wrapper: Sequence[str] = ()) -> None:
        with (self.folder / f"{program}.log").open("wb") as log:
            # In a session of its own, so that the tests can still clean up after Ctrl-C.
            self._running[program] = subprocess.Popen(
                [*wrapper, program, *map(str, arguments)],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def run(self, *command: object) -> bool:
        with (self.folder / "commands.log").open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return not subprocess.run(list(map(str, command)), cwd=self.folder, **streams).returncode

    def until(self, what: str, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not is_ready():
            dead = [program for program, process in self._running.items() if process.poll() is not None]
            if dead or time.monotonic() > deadline:
                for name in dead or [*self._running, "commands"]:
                    lines = (self.folder / f"{name}.log").read_text(errors="replace").splitlines()
                    print(f"--- {name}", *lines[-10:], sep="\n", file=sys.stderr)
                sys.exit(f"The sandbox gave up waiting for {what}.")
            time.sleep(0.3)
