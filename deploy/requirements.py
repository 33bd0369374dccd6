"""Prints what the image installs before podtrain itself. Runs on a bare Python, beside pyproject.toml."""

import sys
import tomllib
from pathlib import Path


def requirements(pyproject: Path, extras: list[str]) -> list[str]:
    """Returns what the build, the package and the given extras require, each once."""
    settings = tomllib.loads(pyproject.read_text(encoding="utf-8"))
    optional = settings["project"]["optional-dependencies"]
    if unknown := [extra for extra in extras if extra not in optional]:
        sys.exit(f"EXTRAS: podtrain has no extra {unknown[0]!r}. It has {', '.join(optional)}.")
    found: list[str] = [*settings["build-system"]["requires"], *settings["project"]["dependencies"]]
    for requirement in (requirement for extra in extras for requirement in optional[extra]):
        # An extra may name others as podtrain[...], which pip would look for in the index.
        if requirement.startswith("podtrain["):
            found += requirements(pyproject, requirement.removeprefix("podtrain[").rstrip("]").split(","))
        else:
            found.append(requirement)
    return list(dict.fromkeys(found))


if __name__ == "__main__":
    print(*requirements(Path("pyproject.toml"), sys.argv[1].replace(",", " ").split()), sep="\n")
