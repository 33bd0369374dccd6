"""`podtrain selftest` on this machine. Faults are planted in its processes through a `sitecustomize`."""

import functools
import json
import os
import signal
import subprocess
import textwrap

import psutil
import pytest

from tests.support.forks import GPU_STARTUP
from tests.support.gpu import simulated_gpu
from tests.support.planted import PLANTED
from tests.support.processes import PODTRAIN, eventually, podtrain

LIBRARIES_OF_OTHER_WORK = ("kubernetes", "s3fs", "datasets", "optuna", "pytest", "accelerate", "benchmarks")


class Selftest:
    """Runs the command with a store, a home and a temporary folder of its own, and with secrets in its variables."""

    def __init__(self, folder):
        self.folder, self.store, self.report = folder, folder / "store", folder / "report.md"
        for name in ("store", "site", "home", "tmp"):
            (folder / name).mkdir()
        (self.store / "theirs.txt").write_text("somebody else's")
        self._planted = ["import os, sys, time, wrapt", f"sys.modules |= dict.fromkeys({LIBRARIES_OF_OTHER_WORK})"]

    def plant(self, module, code):
        """Has every process run `code` once it has imported the module, which is `module` there."""
        body = textwrap.indent(textwrap.dedent(code), "    ")
        self._planted.append(f"@wrapt.when_imported({module!r})\ndef _(module):\n{body}")

    def start(self, *flags):
        (self.folder / "site/sitecustomize.py").write_text("\n".join(self._planted))
        own = {"HOME": self.folder / "home", "TMPDIR": self.folder / "tmp"}
        own["PYTHONPATH"] = os.pathsep.join([str(self.folder / "site"), os.environ.get("PYTHONPATH", "")])
        environment = os.environ | PLANTED | {name: str(value) for name, value in own.items()}
        del environment["PODTRAIN_CACHE"]
        command = [*PODTRAIN, "selftest", "--json", f"--store={self.store}", f"--report={self.report}", *flags]
        # A shell's background job, as the tests may be, ignores SIGINT and passes that on.
        heed_interrupts = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=environment, preexec_fn=heed_interrupts, **pipes)

    def finish(self, process, code):
        """Checks the exit code and that nothing is left, and returns what the command printed."""
        printed, said = process.communicate()
        assert process.returncode == code, self.report.read_text() + said
        assert "canary" not in self.report.read_text() + printed + said
        assert [file.name for file in self.store.iterdir()] == ["theirs.txt"]
        assert not list((self.folder / "tmp").iterdir()) and not list((self.folder / "home").iterdir())
        eventually(lambda: not self.processes(), 10)
        return printed

    def run(self, *flags, code):
        """Returns the JSON, with its checks by name."""
        found = json.loads(self.finish(self.start(*flags), code))
        assert found["passed"] == (code == 0)
        return found | {"checks": {check["check"]: check for check in found["checks"]}}

    def processes(self):
        every = psutil.process_iter(["environ"])
        return [each for each in every if (each.info["environ"] or {}).get("HOME") == str(self.folder / "home")]


@pytest.fixture
def selftest(tmp_path):
    return Selftest(tmp_path)


def failures(found):
    return {name: check["detail"] for name, check in found["checks"].items() if check["result"] == "failed"}


def test_it_passes_without_the_libraries_of_other_work_and_says_what_it_did_not_try(selftest):
    found = selftest.run("--timeout=600", code=0)
    checks, report = found["checks"], selftest.report.read_text()
    assert {check["result"] for check in checks.values()} == {"passed"}
    for name in ("encoder, exact", "decoder, exact", "decoder, exact sharded", "podtrain run"):
        assert checks[name]["detail"] == "the same bits as one process"
    figures = [value for name in ("store", "all-to-all", "speed") for value in checks[name]["figures"].values()]
    assert len(figures) == 6 and min(figures) > 0
    assert (found["facts"]["processes"], found["facts"]["precision"]) == (2, "fp32")
    assert report.startswith("# podtrain selftest: passed") and "| transformers | 5." in report
    assert "- a GPU, since torch sees none\n- NCCL, which needs two GPUs\n- a job," in report


@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("gpus", [pytest.param(2, marks=pytest.mark.gpu_coverage), 1, 4])
def test_it_passes_on_simulated_gpus(selftest, gpus):
    simulate = f"""
        import runpy
        path = os.environ["PYTHONPATH"]
        runpy.run_path({GPU_STARTUP!r} + "/sitecustomize.py")  # which the planted one hides
        os.environ["PYTHONPATH"] = path
    """
    selftest.plant("torch", simulate)
    selftest.plant("train_entry.selftest.training", "module.SPEED_SIZES['cuda'] = module.SPEED_SIZES['cpu']")
    selftest.plant("train_entry.selftest.collectives", "module.MEGABYTES['cuda'] = 1")
    with simulated_gpu(count=gpus):
        found = selftest.run("--timeout=900", code=0)
    assert (found["facts"]["gpus"], found["facts"]["precision"]) == (gpus, "bf16")
    assert found["facts"]["processes"] == max(2, gpus)
    assert ("NCCL, which needs two GPUs" in found["not_tried"]) == (gpus == 1)


REFUSES_WRITES = """
    write = module.LocalStore.write
    def refusing(store, pieces):
        if "/store/" in store.url:
            raise PermissionError(13, "Access denied to " + os.environ["PLANTED_SECRET_ACCESS_KEY"])
        write(store, pieces)
    module.LocalStore.write = refusing
"""
RETURNS_OTHER_BYTES = """
    import io
    def with_a_flipped_bit(store):
        content = bytearray(open(store.url, "rb").read())
        content[len(content) // 2] ^= 1
        return io.BytesIO(content)
    module.LocalStore.open = with_a_flipped_bit
"""


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        pytest.param(REFUSES_WRITES, "Access denied to <PLANTED_SECRET_ACCESS_KEY>", id="refuses writes"),
        pytest.param(RETURNS_OTHER_BYTES, "returned other bytes than were written", id="returns other bytes"),
    ],
)
def test_a_broken_store_fails_it_with_the_cause(selftest, fault, cause):
    selftest.plant("train_entry.storage.stores.local", fault)
    found = selftest.run(code=1)
    assert list(failures(found)) == ["store"] and cause in failures(found)["store"]
    assert cause in selftest.report.read_text() and "| speed | not run |" in selftest.report.read_text()


def break_collective(selftest, name, fault):
    """Has the second rank run `fault` before each such collective, with its `tensors`."""
    code = f"""
        start = module.Ranks.start_{name}
        def broken(ranks, *tensors):
            if ranks.rank == 1 and tensors[0].dtype == module.torch.float32:
                {fault}
            return start(ranks, *tensors)
        module.Ranks.start_{name} = broken
    """
    selftest.plant("train_entry.distributed.ranks", code)


@pytest.mark.parametrize(
    "name", ["all_to_all", *(pytest.param(name, marks=pytest.mark.long) for name in ("all_reduce", "all_gather"))]
)
def test_one_wrong_value_in_a_collective_fails_it_with_the_cause(selftest, name):
    break_collective(selftest, name, "tensors[-1][-1] = 0")
    ((check, cause),) = failures(selftest.run(code=1)).items()
    assert check == name.replace("_", "-") and f"the {check} gave 1 wrong values among 1,000,000" in cause


def test_a_collective_that_hangs_fails_it_and_the_report_shows_where(selftest):
    break_collective(selftest, "all_reduce", "time.sleep(3600)")
    ((check, cause),) = failures(selftest.run("--timeout=5", code=1)).items()
    assert check == "all-reduce" and cause.startswith("no result after 5 s")
    assert " in broken\n" in selftest.report.read_text()


@pytest.mark.long
def test_a_sum_of_gradients_that_is_a_little_wrong_fails_the_plain_runs_and_the_others_go_on(selftest):
    break_collective(selftest, "all_reduce", "tensors[0].mul_(0.98 if 1 << 16 < len(tensors[0]) < 10**6 else 1)")
    found = failures(selftest.run("--timeout=600", code=1))
    assert list(found) == ["encoder, plain", "decoder, plain"]
    assert all("on one process" in cause for cause in found.values())


@pytest.mark.long
def test_a_fast_path_that_fails_the_runs_own_check_fails_it(selftest):
    code = """
        attend = module.PackedAttention.__call__
        module.PackedAttention.__call__ = lambda *arguments, **keywords: 2 * attend(*arguments, **keywords)
    """
    selftest.plant("train_entry.models.packed_bert.attention", code)
    assert "differs from the stock model" in failures(selftest.run("--timeout=600", code=1))["fast path"]
    assert "does not match the stock model here" in selftest.report.read_text()


@pytest.mark.parametrize(
    ("number", "after"),
    [(signal.SIGINT, "store"), pytest.param(signal.SIGTERM, "encoder, plain", marks=pytest.mark.long)],
)
def test_an_interrupt_leaves_a_report_and_nothing_else(selftest, number, after):
    process = selftest.start("--timeout=600")
    next(line for line in process.stderr if line.startswith(f"{after}: passed"))
    eventually(lambda: len(selftest.processes()) > 1)
    process.send_signal(number)
    selftest.finish(process, 128 + number)
    report = selftest.report.read_text()
    assert report.startswith("# podtrain selftest: NOT PASSED") and "| interrupted |" in report
    assert f"| {after} | passed |" in report and "| clean-up | passed |" in report


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "output=."], "takes only train.precision"),
        (["--set", "cluster.nodes=4"], "Add --cluster"),
        (["--set", "train.precision=fp8"], "train.precision"),
        (["--store", "absent"], "is not a folder"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(tmp_path, flags, message):
    assert message in podtrain("selftest", *flags, code=2, cwd=tmp_path).stderr
    assert not list(tmp_path.iterdir())
