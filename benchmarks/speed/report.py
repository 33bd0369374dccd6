"""The results, as Markdown."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from benchmarks.speed.turns import Runner


@dataclass(frozen=True)
class Measured:
    values: Sequence[float]
    unit: str
    """tokens/s, or s."""
    runner: Runner | None = None
    quality: str = ""
    matmul_share: float | None = None

    def times_as_fast_as(self, other: "Measured") -> list[float]:
        pairs = zip(self.values, other.values, strict=True)
        return [theirs / ours if self.unit == "s" else ours / theirs for ours, theirs in pairs]

    def cells(self) -> list[str]:
        form = ",.0f" if self.unit != "s" else ".2f" if max(self.values) < 5 else ".1f"
        share = "" if self.matmul_share is None else f"{self.matmul_share:.0%}"
        memory = _peaks(self.runner) if self.runner and self.runner.joint_peak else ""
        return [f"{_spread(self.values, form)} {self.unit}", share, memory, self.quality]


@dataclass
class Report:
    rows: list[list[str]] = field(default_factory=list)
    comparisons: list[list[str]] = field(default_factory=list)
    matrix_rates: list[list[str]] = field(default_factory=list)
    suffix: str = ""
    """What follows the name of each workload that is added."""

    def add(self, workload: str, results: dict[str, Measured], *pairs: tuple[str, str]) -> None:
        """Adds a workload's results, and how many times as fast the first of each pair is as the second."""
        workload += self.suffix
        self.rows += [[workload, name, *result.cells()] for name, result in results.items()]
        for ours, theirs in pairs:
            ratios = results[ours].times_as_fast_as(results[theirs])
            self.comparisons.append([workload, f"{ours} / {theirs}", _spread(ratios, ".2f")])

    def add_matrix_rate(self, workload: str, rates: Sequence[float], product: str) -> None:
        self.matrix_rates.append([workload + self.suffix, _spread([rate / 1e9 for rate in rates], ",.0f"), product])

    def __str__(self) -> str:
        comparisons = _table(["Workload", "Comparison", "Times as fast"], self.comparisons)
        rows = _table(["Workload", "Contender", "Speed", "Matrix rate", "Peak MB", "Quality"], self.rows)
        rates = _table(["Workload", "Matrix rate, GFLOP/s", "Fastest product"], self.matrix_rates)
        return "\n\n".join([comparisons, rows, *[rates] * bool(self.matrix_rates)])


def _peaks(runner: Runner) -> str:
    """Returns the megabytes of the whole command and, if it has several processes, in brackets those of the largest."""
    joint, largest = runner.joint_peak / 1e6, max(runner.peaks.values()) / 1e6
    return f"{joint:,.0f}" + f" ({largest:,.0f})" * (joint > largest + 20)


def _spread(values: Sequence[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}}–{max(values):{form}})"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
