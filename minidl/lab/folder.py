"""A comparison on disk. Every file is replaced whole, so a sweep may be killed at any moment.

sweep.json       the format version, the command, the shared settings, and the keys of its runs
runs/KEY.json    one run; those of earlier sweeps stay, in case they are asked for again
weights/KEY.safetensors, if they are asked for
results.csv, shifts.csv, table.md, table.tex, report.html, figures/
"""

import json
import os
from pathlib import Path
from typing import Any

from minidl.lab import report, shifts, tables
from minidl.lab.adaptation import Shift
from minidl.lab.results import Comparison
from minidl.lab.runs import Probe, Run
from minidl.serialization import check_format, save
from minidl.support.system import remove_drafts, remove_file, replace_file, unless_held
from minidl.training import Epoch

_FORMAT_VERSION = 3
_TABLES = {"results.csv": tables.as_csv, "table.md": tables.as_markdown, "table.tex": tables.as_latex}
_FIGURES = [f"figures/{name}.{kind}" for name in report.FIGURES for kind in ("pdf", "svg")]
# The files that are ours to replace, by the format of the folder. Any other file of such a name is the user's.
_WRITTEN = {None: [], 1: ["results.csv", "report.html"], 3: [*_TABLES, "shifts.csv", "report.html", *_FIGURES]}
_WRITTEN[2] = [name for name in _WRITTEN[3] if "shifts" not in name]


class SweepFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.manifest = self.path / "sweep.json"

    def begin(self, keys: list[str], sweep: Comparison) -> None:
        ours = _WRITTEN[int(self.read_manifest()["format_version"]) if self.manifest.exists() else None]
        if taken := [name for name in _WRITTEN[_FORMAT_VERSION] if name not in ours and (self.path / name).exists()]:
            raise FileExistsError(f"{self.path} has a {taken[0]} that no comparison wrote. Choose another folder.")
        (self.path / "runs").mkdir(parents=True, exist_ok=True)
        for part in (".", "runs", "weights", "figures"):
            remove_drafts(self.path / part)
        _write(self.manifest, json.dumps({"format_version": _FORMAT_VERSION, **vars(sweep), "runs": keys}, indent=1))

    def read_manifest(self) -> dict[str, Any]:
        try:
            manifest = json.loads(self.manifest.read_bytes())
            version = manifest["format_version"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{self.manifest} is damaged, or not minidl's. Choose another folder.") from error
        check_format(self.manifest, version, _FORMAT_VERSION)
        return manifest

    def read_run(self, key: str, model: str = "") -> Run | None:
        """None if it is missing or damaged, and so has to be run. A run of format 1 does not name its `model`."""
        try:
            stored = json.loads((self.path / "runs" / f"{key}.json").read_bytes())
            stored["history"] = [Epoch(**epoch) for epoch in stored["history"]]
            stored["probes"] = [Probe(*probe) for probe in stored.get("probes", [])]
            stored["shifts"] = [Shift(*shift) for shift in stored.get("shifts", [])]
            return Run(**{"model": model} | stored)
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None

    def has_weights(self, run: Run) -> bool:
        return bool(run.weights) and (self.path / str(run.weights)).is_file()

    def write_run(self, key: str, run: Run, weights: dict[str, Any]) -> None:
        if run.weights:
            (self.path / "weights").mkdir(exist_ok=True)
            save(weights, self.path / run.weights)
        stored = vars(run) | {"history": [epoch._asdict() for epoch in run.history]}
        _write(self.path / "runs" / f"{key}.json", json.dumps(stored))

    def write_reports(self, comparison: Comparison) -> None:
        for name, render in _TABLES.items():
            with unless_held(self.path / name):
                _write(self.path / name, render(comparison))
        with unless_held(path := self.path / "shifts.csv"):
            if rows := shifts.records(comparison):
                _write(path, tables.rows_as_csv(shifts.COLUMNS, rows))
            else:  # an earlier sweep's
                remove_file(path)
        pictures = report.pictures(comparison)
        with unless_held(self.path / "report.html"):
            _write(self.path / "report.html", report.as_html(comparison, pictures))
        (self.path / "figures").mkdir(exist_ok=True)
        for name in _FIGURES:
            with unless_held(self.path / name):
                if name in pictures:
                    replace_file(self.path / name, pictures[name])
                else:  # an earlier sweep's
                    remove_file(self.path / name)


def load_comparison(folder: str | os.PathLike[str]) -> Comparison:
    """The latest comparison in a folder that `compare` wrote, with the runs that have ended so far."""
    stored = SweepFolder(folder)
    manifest = stored.read_manifest()
    settings = manifest["settings"]
    runs = [run for key in manifest["runs"] if (run := stored.read_run(key, settings["model"]))]
    options = {name: manifest[name] for name in ("validation", "baseline", "scale_lr") if name in manifest}
    return Comparison(runs, settings, manifest["command"], **options)


def _write(path: Path, text: str) -> None:
    replace_file(path, text.encode(errors="backslashreplace"))
