"""Names at once all that this Python lacks for the other steps, each of which would stop at the first."""

import importlib.metadata
import shutil
import sys
import sysconfig
from pathlib import Path

LIBRARIES = ["torch", "transformers", "tokenizers", "huggingface-hub", "accelerate", "numpy", "pydantic", "rapidfuzz"]
LIBRARIES += ["typer", "pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "scikit-learn"]


def main() -> None:
    headers = Path(sysconfig.get_path("include"), "Python.h")
    print(f"C compiler: {shutil.which('gcc') or 'missing'}. Headers: {headers if headers.exists() else 'missing'}.")
    versions = {name: _version(name) for name in LIBRARIES}
    print(", ".join(f"{name} {version}" for name, version in versions.items() if version))
    if missing := [name for name, version in versions.items() if not version]:
        sys.exit(f"This Python lacks {', '.join(missing)}. Put their wheels in a folder, and name it in --packages.")


def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


if __name__ == "__main__":
    main()
