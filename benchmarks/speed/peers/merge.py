"""One side of the comparison of merges. It prints its peak resident memory, which counts mapped files too.

`podtrain` runs that command, and `peft` merges as peft's manual does. Each notes the modules that it has imported,
and `idle` only imports those.
"""

import contextlib
import importlib
import runpy
import sys
from pathlib import Path

import psutil

from benchmarks.speed.memory import peak_of


def with_podtrain(*arguments: str) -> None:
    sys.argv = ["podtrain", *arguments]
    try:
        runpy.run_module("podtrain", run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise


def with_peft(adapter: str, target: str) -> None:
    import peft

    peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype="auto").merge_and_unload().save_pretrained(target)


def main(side: str, modules: Path, arguments: list[str]) -> None:
    if side != "podtrain":
        from train_entry.models.quantized.library import import_before_peft

        import_before_peft()  # so that bitsandbytes asks the hub for nothing
    if side == "idle":
        for name in modules.read_text().split():
            with contextlib.suppress(ImportError):  # a module that another one makes as it runs
                importlib.import_module(name)
    else:
        (with_podtrain if side == "podtrain" else with_peft)(*arguments)
        modules.write_text("\n".join(name for name in sys.modules if "__main__" not in name))
    print("peak", peak_of(psutil.Process()))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:])
