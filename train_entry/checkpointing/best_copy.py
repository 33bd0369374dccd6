"""The best model so far, as each node of a job keeps it on its own disk, so that any of them can store it."""

import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from train_entry.checkpointing.handover import broadcast_folder
from train_entry.distributed.ranks import Ranks


@dataclass(frozen=True)
class Export:
    """A best model that was exported since the last checkpoint was loaded."""

    step: int
    group: int
    """The group that validated it. After a split, two branches may each have a best model at one step."""
    metrics: dict[str, float] = field(compare=False)  # a NaN would make an export differ from its own copy


class BestCopy:
    """Every rank knows the export, and each node's first has its files."""

    def __init__(self, scratch: Path) -> None:
        self.export: Export | None = None
        self.folder: Path | None = None
        self._scratch = scratch

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="model-", dir=self._scratch))

    def replace(self, export: Export | None, folder: Path | None) -> None:
        if self.folder and self.folder != folder:
            shutil.rmtree(self.folder)
        self.export, self.folder = export, folder

    def fetch(self, export: Export | None, ranks: Ranks) -> Path | None:
        """Returns the folder with the files of `export` on each node's first rank, if any node has them.

        This is a collective, and it changes nothing that is kept.
        """
        if export is None:
            return None
        own = self.folder if self.export == export else None
        lacks = ranks.local_rank == 0 and own is None
        states = ranks.all_gather_values((own is not None, lacks))
        holders = [rank for rank, (has, _) in enumerate(states) if has]
        if not holders or not any(lacks for _, lacks in states):
            return own
        target = self.new_folder() if lacks else None
        try:
            broadcast_folder(own if ranks.rank == holders[0] else None, target, ranks, holders[0])
        except BaseException:
            if target:
                shutil.rmtree(target)
            raise
        return target or own
