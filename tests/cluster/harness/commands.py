"""Commands as a user types them, several at a time if need be."""

import subprocess
import tempfile
from pathlib import Path


class Command:
    """Starts at once. Its output goes to files, so that nobody has to keep reading it."""

    def __init__(self, *arguments: object, folder: Path, stdin: str = "") -> None:
        self._files = Path(tempfile.mkdtemp(prefix="command-", dir=folder))
        (self._files / "in").write_text(stdin)
        with (
            (self._files / "in").open() as given,
            (self._files / "out").open("w") as out,
            (self._files / "err").open("w") as err,
        ):
            self.process = subprocess.Popen(list(map(str, arguments)), cwd=folder, stdin=given, stdout=out, stderr=err)

    @property
    def stdout(self) -> str:
        return (self._files / "out").read_text()

    @property
    def stderr(self) -> str:
        return (self._files / "err").read_text()

    def finish(self, code: int = 0, seconds: float = 400) -> "Command":
        """Waits for the end, and checks the exit code."""
        try:
            self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            self.stop()
        if self.process.returncode != code:
            raise AssertionError(f"{self.process.args} exited {self.process.returncode}, not {code}:\n{self.stderr}")
        return self

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
