"""`python -m deploy` writes the dashboard into the chart, and then the chart into manifests/."""

import shutil
import sys

from deploy.chart import CHART
from deploy.dashboard import dashboard_json
from deploy.manifests import FOLDER, manifest_files


def main() -> None:
    if not shutil.which("helm"):
        sys.exit("helm is not on PATH. Install it, or run tests/cluster/install.")
    (CHART / "files/dashboard.json").write_text(dashboard_json(), encoding="utf-8")
    files = {FOLDER / path: text for path, text in manifest_files().items()}
    for left_over in set(FOLDER.rglob("*.yaml")) - set(files):
        left_over.unlink()
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
