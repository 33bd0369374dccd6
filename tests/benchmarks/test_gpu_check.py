"""The runner of `make gpu-check`, on small programs in place of its steps. `make gpu-check` runs the real steps."""

import os
import subprocess
import sys
import zipfile

import psutil
import pytest

from benchmarks.gpu_check.runner import Step, run_steps
from tests.support.processes import eventually
from tests.support.shared import CHECKOUT


def step(name, code, seconds=120):
    return Step(name, [sys.executable, "-c", code], seconds)


@pytest.fixture
def report(tmp_path):
    return tmp_path / "new/report.md"


def test_it_goes_on_after_a_step_that_fails_or_crashes(report):
    steps = [
        step("raises", "1 / 0"),
        step("crashes", "import ctypes; ctypes.string_at(0)"),
        step("last", r"import os; os.write(1, b'found \xff 42')"),
    ]
    assert not run_steps(steps, report, 500, os.environ)
    text = report.read_text()
    assert "| raises | FAILED with exit code 1 |" in text and "ZeroDivisionError" in text
    assert "| crashes | FAILED with exit code -11 |" in text and "in string_at" in text
    assert "| last | passed |" in text and "found \ufffd 42" in text


def test_the_report_holds_each_step_before_the_next_begins(report):
    reads = step("second", f"assert '| first | passed |' in open({str(report)!r}).read()")
    assert run_steps([step("first", "pass"), reads], report, 500, os.environ)


HANGS = """
import signal, subprocess, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(500)"])
print("child", child.pid)
def stuck_in_a_collective():
    time.sleep(500)
stuck_in_a_collective()
"""


def test_a_step_that_hangs_is_ended_with_its_children_and_shows_where(report):
    assert not run_steps([step("hangs", HANGS, seconds=3), step("last", "pass")], report, 500, os.environ)
    text = report.read_text()
    assert "| hangs | FAILED: stopped after 3 s |" in text and "stuck_in_a_collective" in text
    assert "| last | passed |" in text
    child = int(text.partition("child ")[2].split()[0])
    eventually(lambda: not is_alive(child), 30)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.long
def test_the_total_time_limits_a_step_and_those_left_out_do_not_pass(report):
    steps = [step("slow", "import time; time.sleep(500)"), step("last", "pass")]
    assert not run_steps(steps, report, 1, os.environ)
    assert "| slow | FAILED: stopped after" in report.read_text() and "| last | not run |" in report.read_text()


def check(*arguments):
    command = [sys.executable, "-m", "benchmarks.gpu_check", *map(str, arguments)]
    return subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("form", ["wheel", "folder"])
def test_extra_packages_override_those_installed_and_a_failure_sets_the_exit_code(tmp_path, report, form):
    stand_in = "raise SystemExit('the stand-in for torch was imported')"
    if form == "folder":
        (tmp_path / "torch.py").write_text(stand_in)
    else:
        with zipfile.ZipFile(tmp_path / "stand_in-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr("torch.py", stand_in)
            wheel.writestr("stand_in-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: stand_in\nVersion: 1\n")
            wheel.writestr("stand_in-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr("stand_in-1.dist-info/RECORD", "")
    assert check("marked_tests", "speed", "--packages", tmp_path, "--report", report).returncode == 1
    assert report.read_text().count("the stand-in for torch was imported") == 2
    assert "selftest" not in report.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"), [(["sped"], "no step sped. Choose from"), (["--packages", "absent"], "is not a folder")]
)
def test_a_mistake_is_named_before_anything_runs(report, arguments, message):
    done = check(*arguments, "--report", report)
    assert done.returncode == 2 and message in done.stderr
    assert not report.exists()
