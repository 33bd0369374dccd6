"""Reports which network NCCL uses, since NCCL falls back from InfiniBand to plain sockets without a warning."""

import re
from collections.abc import Mapping
from pathlib import Path


class NcclLog:
    """Has NCCL write its start-up messages to files, and passes on the one that matters."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._has_told = False

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Returns what to add to the workers' environment. A user's own NCCL_DEBUG is left alone."""
        if "NCCL_DEBUG" in environment:
            return {}
        return {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT", "NCCL_DEBUG_FILE": str(self._folder / "nccl-%p.log")}

    def new_line(self) -> str:
        """Returns a line that names the network, the first time that NCCL has chosen one, and otherwise nothing."""
        for file in [] if self._has_told else self._folder.glob("nccl-*.log"):
            if found := re.search(r"Using network (.+)\n", file.read_text(errors="replace")):
                self._has_told = True
                meaning = {"IB": " (InfiniBand or RoCE)", "Socket": " (plain TCP)"}.get(found[1], "")
                return f"NCCL uses the network {found[1]}{meaning} between nodes.\n"
        return ""
