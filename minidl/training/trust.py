"""Which of the Python files that a stored run names may be run.

Anything in a run's folder may come from a stranger, so the proof lies in the user's home: an empty file, named by a
digest, for each model or norm that they have named themselves and for each run that they have trained with it.
"""

import contextlib
import hashlib
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from minidl.explain.table import printable
from minidl.support.specs import parse_spec
from minidl.support.system import command_line
from minidl.training.settings import Settings


def require_trust(settings: Settings, origin: Mapping[str, Any], named: Collection[str], run: Path) -> None:
    """Refuse anchored `settings` with a file that is not known, unless the user has just `named` that option."""
    wanted = []
    for option, spec, file in _code_in(settings):
        if option in named:
            _keep(_file_mark(spec, file))
        elif not (os.path.exists(_run_mark(spec, origin)) or os.path.exists(_file_mark(spec, file))):
            wanted += [f"--{option}", spec]
    if wanted:
        raise PermissionError(
            f"{run} would run Python code that you have not trained it with or named before. Read that file. If you "
            f"trust it, name it once, at the place where it is now (in Python, as model= or norm=): "
            f"{printable(command_line(wanted))}"
        )


def remember_training(settings: Settings, origin: Mapping[str, Any]) -> None:
    for _, spec, file in _code_in(settings):
        _keep(_run_mark(spec, origin))
        _keep(_file_mark(spec, file))


def _code_in(settings: Settings) -> Iterator[tuple[str, str, Path | None]]:
    """A module has no file here."""
    for option, text in (("model", settings.model), ("norm", settings.norm)):
        if text and (spec := parse_spec(text)).source:
            yield option, text, Path(spec.file) if spec.file else None


def _run_mark(spec: str, origin: Mapping[str, Any]) -> Path:
    """It goes by what the run was trained from, so it holds if the run moves or its owner edits the file."""
    return _mark("run", spec, origin.get("data_fingerprint"), origin.get("sources"))


def _file_mark(spec: str, file: Path | None) -> Path:
    """It goes by the content, so it does not hold for another download to the same place."""
    return _mark("file", spec, file.read_bytes() if file and file.is_file() else None)


def _mark(*facts: object) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    return state / "minidl" / "trusted" / hashlib.sha256(ascii(facts).encode()).hexdigest()


def _keep(mark: Path) -> None:
    with contextlib.suppress(OSError):  # in a read-only home, the file has to be named each time
        mark.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        mark.touch()
