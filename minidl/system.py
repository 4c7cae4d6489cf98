"""What differs between operating systems: replacing a file that another program holds, and quoting a command."""

import contextlib
import os
import shlex
import subprocess
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

_HELD = (5, 32)  # Windows' error codes for a file that another program has open
_PAUSES = (0.01, 0.03, 0.1, 0.3, 0.6, 1.0)  # seconds; a virus scanner or a sync client soon lets go


def replace_file(path: Path, data: bytes) -> None:
    """Write `data` to `path`. A file that is already there stays whole until the new one is complete and on disk."""
    target = path.resolve()  # write through a link, not over it
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        _patiently(lambda: draft.replace(target))
    except OSError as error:
        raise type(error)(error.errno, f"cannot save {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    # The new name is durable only once its folder is, but Windows and some mounts cannot sync a folder.
    with contextlib.suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def remove_file(path: Path) -> None:
    _patiently(lambda: path.unlink(missing_ok=True))


def _patiently(action: Callable[[], object]) -> None:
    for pause in (*_PAUSES, None):
        try:
            action()
            return
        except PermissionError as error:
            if pause is None or getattr(error, "winerror", None) not in _HELD:
                raise
            time.sleep(pause)


@contextlib.contextmanager
def unless_held(path: Path) -> Iterator[None]:
    """For a file that can be made again: if this block may not write to it, warn and go on."""
    try:
        yield
    except PermissionError:
        warnings.warn(f"could not update {path}. If it is open, close it in the other program.", stacklevel=3)


def command_line(words: Sequence[str]) -> str:
    """The words as a command that this system's shell takes."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
