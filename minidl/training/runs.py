"""A run's folder: claiming it, filling it, and going on from it."""

import contextlib
import itertools
import json
import os
import re
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from minidl.data import ImageData
from minidl.ops.distributed import Communicator
from minidl.serialization import save
from minidl.support.system import remove_drafts, remove_file, replace_file, unless_held
from minidl.training import checkpoint, plots
from minidl.training.checkpoint import CHECKPOINT, FORMAT_VERSION
from minidl.training.origins import as_trained
from minidl.training.parallel import gather, is_first
from minidl.training.settings import Settings
from minidl.training.trainer import Trainer
from minidl.training.trust import remember_training, require_trust

_RUNS = Path("runs")
_SETTINGS, _METRICS, _WEIGHTS, _CURVES = "settings.json", "metrics.jsonl", "weights.safetensors", "curves.png"
_EVAL_PICTURES = ("confusion.png", "mistakes.png")
_RESULTS = (CHECKPOINT, _WEIGHTS, _METRICS, _CURVES, *_EVAL_PICTURES)


class RunFolder(contextlib.ExitStack):
    """A `trainer` and its `folder`, which no other run can take until the `with` block ends. Rank 0 alone writes.

    `given` holds the fields of Settings that the user chose. On `resume`, the others are the run's own.
    """

    def __init__(
        self, given: dict[str, Any], out: Path | None, *, resume: bool, overwrite: bool, comm: Communicator = None
    ) -> None:
        super().__init__()
        self.comm, self._overwrite = comm, overwrite
        settings = Settings(**given).anchored()
        given = {name: getattr(settings, name) for name in given}
        if out is None and overwrite:
            raise ValueError("--overwrite needs --out, to say which run to replace")
        if out is None and resume:
            out = self._agreed(_newest_run(given))
        self._state: dict[str, Any] = {}  # the checkpoint to go on from, if there is one
        if out is not None and resume:
            settings = self._read_earlier(out, given) or settings
        elif out is not None:
            self._refuse_to_replace(out)

        # A resumed run needs its first weights no more, and their file may be gone.
        data = self._data_to_go_on_with(settings, out) if out and self._state else None
        self.trainer = Trainer(replace(settings, weights=None) if self._state else settings, data, comm)
        self.trainer.settings, self.has_checkpoint = settings, bool(self._state)
        remember_training(settings, self.trainer.classifier._origin)
        self.folder = self._agreed(out or (_new_folder(settings) if is_first(comm) else None))
        if self._state:
            with checkpoint.blaming(self.folder / CHECKPOINT):
                checkpoint.restore(self.trainer, self._state)

    def __enter__(self) -> "RunFolder":
        if not is_first(self.comm):
            return self
        self.folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as claim:
            _lock(self.folder, claim)
            if not self._state:
                self._refuse_to_replace(self.folder)  # again, as another run may have ended here meanwhile
            remove_drafts(self.folder)
            if not self._overwrite:
                self._write_settings()
            if self._state:  # the kill may have come between the checkpoint and the files that follow from it
                self._write_results()
            self.push(claim.pop_all())
        return self

    def _agreed(self, value: Any) -> Any:
        return gather(value, self.comm)[0]

    def _refuse_to_replace(self, folder: Path) -> None:
        if folder.exists() and not folder.is_dir():
            raise NotADirectoryError(f"--out must be a folder, but {folder} is a file")
        found = [name for name in _RESULTS if (folder / name).exists()]
        if _saved_settings(folder):  # a run that ended before its first checkpoint has left nothing of value
            found = [name for name in found if name != _CURVES]
        elif (folder / _SETTINGS).exists():
            found.append(_SETTINGS)
        if found and not self._overwrite:
            raise FileExistsError(
                f"{folder} already holds {found[0]}. Pass --resume to continue that run, --overwrite to replace it, "
                "or choose another --out."
            )

    def _read_earlier(self, folder: Path, given: dict[str, Any]) -> Settings | None:
        if (path := folder / CHECKPOINT).exists():
            self._state = checkpoint.read_checkpoint(path)
            with checkpoint.blaming(path):
                saved: Settings | None = Settings(**self._state["settings"])
        elif (folder / _METRICS).exists():
            raise FileNotFoundError(f"{folder} has {_METRICS} but no {CHECKPOINT}. To start again, use --overwrite.")
        else:
            saved = _saved_settings(folder)
        if saved is None:
            return None
        settings = replace(saved, **given).anchored()
        if changes := saved.changes_in(settings):
            raise ValueError(
                f"cannot resume with other settings: {folder} has {'; '.join(changes)}. Leave those options out, or "
                f"start a new run from its weights with --weights {folder / _WEIGHTS}."
            )
        require_trust(settings, self._state, given, folder)
        return settings

    def _data_to_go_on_with(self, settings: Settings, folder: Path) -> ImageData:
        with checkpoint.blaming(folder / CHECKPOINT):
            data, is_unchanged = as_trained(settings.data, settings.image_size, self._state)
            if is_unchanged:
                return data
            raise ValueError(
                f"cannot resume: {settings.data} is not the data that {folder} was trained on "
                f"(then {self._state['settings']['data']})"
            )

    def save(self) -> None:
        """Write the checkpoint, then what follows from it. A diverged trainer raises, and the last one stays."""
        state = checkpoint.snapshot(self.trainer)
        if not is_first(self.comm):
            return
        save(state, self.folder / CHECKPOINT)
        self.has_checkpoint = True
        if self._overwrite:  # only now, so that a run that fails to start costs nothing
            for name in _EVAL_PICTURES:
                with unless_held(self.folder / name):
                    remove_file(self.folder / name)
            self._write_settings()
            self._overwrite = False
            self.draw()
        self._write_results()

    def _write_settings(self) -> None:
        contents = {"format_version": FORMAT_VERSION, "settings": asdict(self.trainer.settings)}
        with unless_held(self.folder / _SETTINGS):
            replace_file(self.folder / _SETTINGS, f"{json.dumps(contents, indent=2)}\n".encode())

    def _write_results(self) -> None:
        with unless_held(self.folder / _WEIGHTS):
            save(self.trainer.model.state_dict(), self.folder / _WEIGHTS)
        lines = "".join(f"{json.dumps(record._asdict())}\n" for record in self.trainer.history)
        with unless_held(self.folder / _METRICS):
            replace_file(self.folder / _METRICS, lines.encode())

    def draw(self) -> None:
        """Draw the curves so far, unless the folder still holds the run that this one is to replace."""
        if is_first(self.comm) and self.trainer.losses and not self._overwrite:
            with unless_held(self.folder / _CURVES):
                replace_file(self.folder / _CURVES, plots.curves_png(self.trainer))


def _saved_settings(folder: Path) -> Settings | None:
    """The settings of the run in `folder`, if it has any that this version can read."""
    try:
        contents = json.loads((folder / _SETTINGS).read_bytes())
        return Settings(**checkpoint.upgraded(contents, folder)["settings"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _newest_run(given: dict[str, Any]) -> Path | None:
    """The run that this very command started, or else the newest that agrees with the options given."""
    candidates, asked = [], Settings(**given)
    binding = {name: value for name, value in given.items() if name not in ("device", "capture", "compile")}
    for path in _RUNS.glob(f"*/{_SETTINGS}"):
        saved = _saved_settings(path.parent)
        if saved and replace(saved, **binding) == saved:
            candidates.append((saved == asked, path.stat().st_mtime_ns, path.parent))
    return max(candidates)[-1] if candidates else None


def _new_folder(settings: Settings) -> Path:
    name = re.sub(r"[^\w-]+", "-", f"{Path(settings.model).name}-{Path(settings.data).name}")[:80]
    _RUNS.mkdir(exist_ok=True)
    for number in itertools.count(1):
        with contextlib.suppress(FileExistsError):  # of two runs that start together, only one can make it
            (folder := _RUNS / f"{name}-{number}").mkdir()
            break
    return folder


def _lock(folder: Path, owner: contextlib.ExitStack) -> None:
    """The system drops this lock with the process, so a killed run leaves none behind."""
    if sys.platform == "win32":
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    owner.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise RuntimeError(f"another run is writing to {folder}. Stop it, or choose another --out.") from None
    except OSError:
        pass  # NFS cannot lock a folder
