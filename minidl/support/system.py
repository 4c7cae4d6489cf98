"""What differs between operating systems: replacing a file safely, showing its name, and quoting a command."""

import contextlib
import errno
import functools
import os
import shlex
import shutil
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
    """Write `data` to `path`. A file that is already there keeps its mode, and stays whole until all is on disk."""
    target = path.resolve()  # write through a link, not over it
    _remove_drafts_once(target.parent)
    try:
        while not _replace_by_draft(target, data):
            pass
    except OSError as error:
        raise type(error)(error.errno, f"cannot save {path}: {error.strerror or error}") from error
    # The new name is durable only once its folder is, but Windows and some mounts cannot sync a folder.
    with contextlib.suppress(OSError):
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _replace_by_draft(target: Path, data: bytes) -> bool:
    """False if another process has removed the draft, since it cannot tell it from a dead one's."""
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    file = draft.open("xb")
    try:
        with file:
            with contextlib.suppress(OSError):  # the file may be new, and some mounts have no modes
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        _patiently(lambda: draft.replace(target))
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE) or draft.exists():  # the second is NFS's way to say it
            raise
        return False
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    return True


def remove_drafts(folder: Path) -> None:
    """Remove what a kill left of a save."""
    for draft in folder.glob(f".{'[0-9a-f]' * 32}.partial"):
        with contextlib.suppress(OSError):
            draft.unlink()


_remove_drafts_once = functools.cache(remove_drafts)  # listing the folder at each of many saves would be slow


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


def readable(name: str) -> str:
    """A file's name with its bytes that are not UTF-8 read as Latin-1. Python's stand-ins for them cannot be drawn."""
    return name.translate({0xDC00 + byte: byte for byte in range(128, 256)})


def command_line(words: Sequence[str]) -> str:
    """The words as a command that this system's shell takes."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
