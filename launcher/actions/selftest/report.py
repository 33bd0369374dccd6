"""The report of a self-test, which is written again whenever it changes."""

import platform
import time
from collections.abc import Sequence
from typing import Any

from train_entry.console import log, printable
from train_entry.pod_contract import VERSION
from train_entry.redaction import without_secrets
from train_entry.selftest.results import Result
from train_entry.storage import Location

_LOG_LINES = 300


class Report:
    """Each check's result, what was not tried, and after a failure the end of the log."""

    def __init__(self, file: Location, checks: Sequence[str], facts: dict[str, Any]) -> None:
        self.file = file
        self.results = dict.fromkeys(checks, Result(result="not run"))
        self.log_lines: list[str] = []
        self._facts = {"podtrain": VERSION, "launcher": f"Python {platform.python_version()}, {platform.platform()}"}
        self._facts |= facts
        self._seconds: dict[str, float] = {}
        self._check_began = time.monotonic()
        self.write()

    @property
    def passed(self) -> bool:
        return not self.pending and all(each.result != "failed" for each in self.results.values())

    @property
    def pending(self) -> list[str]:
        """The checks that have no result yet, in their order."""
        return [check for check in self.results if check not in self._seconds]

    @property
    def facts(self) -> dict[str, Any]:
        return self._facts | self.results["start"].figures | self.results["one process"].figures

    def add(self, check: str, result: Result) -> None:
        now = time.monotonic()
        self.results[check], self._seconds[check], self._check_began = result, now - self._check_began, now
        log.info("%s: %s", check, result.result)
        self.write()

    def not_tried(self) -> list[str]:
        """Returns what a pass does not show, given the devices and the flags."""
        facts, is_job = self.facts, "job" in self.facts
        gpus = facts.get("gpus")
        gaps = {
            "a GPU, since torch sees none": gpus == 0,
            "NCCL, which needs two GPUs": gpus in (0, 1),
            "collectives and sharding, since the job has one process": facts.get("processes") == 1,
            "a job, a deleted pod and the network between nodes (--cluster)": not is_job,
            "the network between nodes, since the job has one pod": facts.get("pods") == 1,
            "a store other than this machine's temporary folder (--store)": "store" not in facts,
        }
        return [gap for gap, applies in gaps.items() if applies]

    def as_json(self) -> dict[str, Any]:
        checks = [
            {"check": check, "result": each.result, "detail": without_secrets(each.detail)}
            | {"seconds": self._seconds.get(check), "figures": each.figures}
            for check, each in self.results.items()
        ]
        summary = {"passed": self.passed, "report": self.file.url, "not_tried": self.not_tried()}
        return summary | {"facts": self.facts, "checks": checks}

    def write(self) -> None:
        checks = [
            (check, each.result, f"{self._seconds[check]:.1f}" if check in self._seconds else "", each.detail)
            for check, each in self.results.items()
        ]
        sections = [
            f"# podtrain selftest: {'passed' if self.passed else 'NOT PASSED'}",
            _table(("Check", "Result", "Seconds", "Detail"), checks),
            *(["## Not tried", "\n".join(f"- {gap}" for gap in self.not_tried())] if self.not_tried() else []),
            "## Machine",
            _table(("What", "Value"), list(self.facts.items())),
        ]
        if self.log_lines and not self.passed:
            sections += ["## The end of the log", "\n".join(["````", *self.log_lines[-_LOG_LINES:], "````"])]
        self.file.write(printable(without_secrets("\n\n".join(sections))) + "\n")


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell).replace("|", "\\|").replace("\n", " ") for cell in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *cells])
