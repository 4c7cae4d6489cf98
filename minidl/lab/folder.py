"""A comparison on disk. Every file is replaced whole, so a sweep may be killed at any moment.

sweep.json       the format version, the command, the shared settings, and the keys of its runs
runs/KEY.json    one run; those of earlier sweeps stay, in case they are asked for again
results.csv, report.html
"""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from minidl.lab.report import as_html
from minidl.lab.results import Comparison, Run, as_csv
from minidl.serialization import check_format
from minidl.system import replace_file, unless_held
from minidl.training import Epoch

_FORMAT_VERSION = 1
_REPORTS = {"results.csv": as_csv, "report.html": as_html}


class SweepFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.manifest = self.path / "sweep.json"

    def begin(self, keys: list[str], settings: dict[str, Any], command: str) -> None:
        if self.manifest.exists():
            self.read_manifest()
        elif taken := [name for name in _REPORTS if (self.path / name).exists()]:
            raise FileExistsError(f"{self.path} has a {taken[0]} that no comparison wrote. Choose another folder.")
        (self.path / "runs").mkdir(parents=True, exist_ok=True)
        manifest = {"format_version": _FORMAT_VERSION, "command": command, "settings": settings, "runs": keys}
        _write(self.manifest, json.dumps(manifest, indent=1))

    def read_manifest(self) -> dict[str, Any]:
        try:
            manifest = json.loads(self.manifest.read_bytes())
            version = manifest["format_version"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{self.manifest} is damaged, or not minidl's. Choose another folder.") from error
        check_format(self.manifest, version, _FORMAT_VERSION)
        return manifest

    def read_run(self, key: str) -> Run | None:
        """None if it is missing or damaged, and so has to be run."""
        try:
            stored = json.loads((self.path / "runs" / f"{key}.json").read_bytes())
            return Run(**stored | {"history": [Epoch(**epoch) for epoch in stored["history"]]})
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def write_run(self, key: str, run: Run) -> None:
        stored = asdict(run) | {"history": [epoch._asdict() for epoch in run.history]}
        _write(self.path / "runs" / f"{key}.json", json.dumps(stored))

    def write_reports(self, comparison: Comparison) -> None:
        for name, render in _REPORTS.items():
            with unless_held(self.path / name):
                _write(self.path / name, render(comparison))


def load_comparison(folder: str | os.PathLike[str]) -> Comparison:
    """The latest comparison in a folder that `compare` wrote, with the runs that have ended so far."""
    stored = SweepFolder(folder)
    manifest = stored.read_manifest()
    runs = [run for key in manifest["runs"] if (run := stored.read_run(key))]
    return Comparison(runs, manifest["settings"], manifest["command"])


def _write(path: Path, text: str) -> None:
    replace_file(path, text.encode(errors="backslashreplace"))
