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
        peaks = [peak / 1e6 for peak in self.runner.peaks.values()] if self.runner else []
        memory = "" if not peaks else f"{max(peaks):,.0f}" + f" ({sum(peaks):,.0f})" * (sum(peaks) > max(peaks) + 50)
        return [f"{_spread(self.values, form)} {self.unit}", share, memory, self.quality]


@dataclass
class Report:
    rows: list[list[str]] = field(default_factory=list)
    comparisons: list[list[str]] = field(default_factory=list)

    def add(self, workload: str, results: dict[str, Measured], *pairs: tuple[str, str]) -> None:
        """Adds a workload's results, and how many times as fast the first of each pair is as the second."""
        self.rows += [[workload, name, *result.cells()] for name, result in results.items()]
        for ours, theirs in pairs:
            ratios = results[ours].times_as_fast_as(results[theirs])
            self.comparisons.append([workload, f"{ours} / {theirs}", _spread(ratios, ".2f")])

    def __str__(self) -> str:
        comparisons = _table(["Workload", "Comparison", "Times as fast"], self.comparisons)
        rows = _table(["Workload", "Contender", "Speed", "Matrix rate", "Peak MB", "Quality"], self.rows)
        return f"{comparisons}\n\n{rows}"


def _spread(values: Sequence[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}}–{max(values):{form}})"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])
