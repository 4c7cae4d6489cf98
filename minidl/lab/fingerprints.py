"""What decides a run's outcome, as a digest. A stored run is reused only if its digest is the same."""

import functools
import hashlib
import inspect
import json
import site
import sysconfig
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from types import ModuleType

import numpy as np

import minidl
from minidl.data import ImageData
from minidl.lab.adaptation import ShiftedTests
from minidl.layers.norm.registry import norm_builder
from minidl.support.specs import Given, parse_spec
from minidl.training import Settings
from minidl.training.models import model_builder

_PACKAGE = Path(minidl.__file__).resolve().parent


def data_digest(data: ImageData) -> str:
    digest = hashlib.sha256(repr((data.train, data.test, len(data.classes))).encode())
    for split in (data.train, data.test):
        digest.update(np.ascontiguousarray(split.images).data)
        digest.update(np.ascontiguousarray(split.labels).data)
    return digest.hexdigest()


def files_digest(settings: Settings) -> str | None:
    """Of the source of the norm and the model, and of the first weights. None if a source has no file to compare.

    It raises for a norm or a model that does not exist.
    """
    norm, model = settings.norm or "batch", settings.model
    builders = [norm_builder(norm), model_builder(model)]
    if isinstance(norm, Given) or isinstance(model, Given):  # an object may differ from what any file says
        return None
    named = [parse_spec(norm).file, parse_spec(model).file, settings.weights]
    files = {Path(path).expanduser().resolve() for path in named if path}
    for builder in builders:
        module = inspect.getmodule(builder.func if isinstance(builder, functools.partial) else builder)
        if module is None or _file_of(module) is None:  # as in a notebook
            return None
        files |= _users_files(module)
    digests = sorted(map(_file_digest, files))
    return _digest([_library_digest(), *digests])


def shifts_digest(tests: ShiftedTests) -> str:
    files = {file: _file_digest(file) for file in {file for each in tests.corruptions for file in each.files or ()}}
    return _digest([tests.ways, *([*each[:2], *map(files.get, each.files or ())] for each in tests.corruptions)])


def run_key(settings: Settings, *digests: object) -> str:
    return _digest([asdict(settings), *digests])[:20]


def _users_files(start: ModuleType) -> set[Path]:
    """The file of `start`, and those that it imports from, however indirectly, but for installed packages."""
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    libraries = [Path(folder).resolve() for folder in installed]
    files, frontier = set(), [start]
    while frontier:
        file = _file_of(module := frontier.pop())
        if file is None or file in files or file.is_relative_to(_PACKAGE):
            continue
        if module is start or not any(map(file.is_relative_to, libraries)):
            files.add(file)
            frontier += {inspect.getmodule(value) or start for value in vars(module).values()}
    return files


def _file_of(module: ModuleType) -> Path | None:
    path = Path(getattr(module, "__file__", None) or "")
    return path.resolve() if path.is_file() else None


@functools.cache
def _library_digest() -> str:
    """The version, and the built-in norms' source, which a researcher may well edit in a checkout."""
    files = [*sorted((_PACKAGE / "layers" / "norm").glob("*.py")), _PACKAGE / "ops" / "normalization.py"]
    return _digest([minidl.__version__, *map(_file_digest, files)])


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digest(parts: Sequence[object]) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()
