"""Runs the tests of the simulated GPU under coverage, and reports the lines that only CUDA reaches.

Usage: python -m tests.support.gpu.cuda_coverage [ARGUMENTS OF PYTEST]. It fails if such a line is neither run nor
listed in docs/testing.md, or if a line is listed there without need.
"""

import ast
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import coverage

from tests.support.gpu.cuda_lines import cuda_lines
from tests.support.shared import CHECKOUT

_PACKAGE = CHECKOUT / "train_entry"
"""The launcher imports no torch."""
_LISTED = re.compile(r"^\| `(\S+\.py)` \| `(.+?)` \| \S.* \|$", re.MULTILINE)
_SETTINGS = """
[run]
data_file = {folder}/coverage
source_dirs = {package}
patch = subprocess, fork, _exit
disable_warnings = no-data-collected
"""


def main(arguments):
    with tempfile.TemporaryDirectory() as folder:
        settings = Path(folder, "settings")
        settings.write_text(_SETTINGS.format(folder=folder, package=_PACKAGE))
        command = [sys.executable, "-m", "coverage", "run", f"--rcfile={settings}", "-m", "pytest", "-q"]
        tests = subprocess.run(
            [*command, "-m", "gpu_coverage or not long", *arguments, *_simulated_tests()], cwd=CHECKOUT, check=False
        )
        measured = coverage.Coverage(config_file=str(settings))
        measured.combine()
        not_run = _report(measured)
    listed = set(_LISTED.findall((CHECKOUT / "docs/testing.md").read_text()))
    for file, number, text in not_run:
        print(f"{'Listed' if (file, text) in listed else 'NOT RUN'}: {file}:{number}: {text}")
    to_list = {(file, text) for file, _, text in not_run}
    for file, text in sorted(listed - to_list):
        print(f"LISTED WITHOUT NEED: {file}: {text}")
    return tests.returncode or int(listed != to_list)


def _simulated_tests():
    """Yields the files in tests/gpu/, and the tests elsewhere that use the simulated GPU or are marked for this."""
    yield "tests/gpu"
    for file in sorted((CHECKOUT / "tests").rglob("test_*.py")):
        for test in ast.parse(file.read_text()).body if file.parent != CHECKOUT / "tests/gpu" else []:
            is_test = isinstance(test, ast.FunctionDef) and test.name.startswith("test_")
            if is_test and (
                "gpu" in [each.arg for each in test.args.args]
                or re.search("simulated_gpu|gpu_coverage", ast.unparse(test))
            ):
                yield f"{file.relative_to(CHECKOUT)}::{test.name}"


def _report(measured):
    """Prints each file's count. Returns the file, the number and the text of each line that did not run."""
    sources = {str(file.relative_to(CHECKOUT)): file.read_text() for file in sorted(_PACKAGE.rglob("*.py"))}
    not_run, total, total_run = [], 0, 0
    for file, lines in cuda_lines(sources).items():
        _, statements, _, missing, _ = measured.analysis2(str(CHECKOUT / file))
        counted, missed = set(lines) & set(statements), sorted(set(lines) & set(missing))
        not_run += [(file, number, sources[file].splitlines()[number - 1].strip()) for number in missed]
        print(f"{len(counted) - len(missed):4} of {len(counted):3}  {file}")
        total, total_run = total + len(counted), total_run + len(counted) - len(missed)
    print(f"{total_run} of the {total} lines that only CUDA reaches ran on the simulated GPU.")
    return not_run


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
