"""Running the user's Python file or module, to get a class or function from it."""

import builtins
import functools
import hashlib
import importlib
import re
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

# The block in which users' code is loaded. The package sets it, so that `import torch` gives minidl there.
surroundings: Callable[[], AbstractContextManager[Any]] = nullcontext
_COMPILED = re.compile(r"'([\w.]*(\b_C|_ext|_cpp|cuda\w*)|apex|triton|flash_attn)'|libtorch|libc10")  # in an error
_added: list[str] = []  # to sys.path


def load_from_file(file: str, name: str) -> Callable[..., Any]:
    """The class or function `name` of a Python file, which is run once, and again only if it has changed."""
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path} to load {name} from")
    return _member(_run(path, path.read_bytes()), file, name)


def load_from_module(module: str, name: str) -> Callable[..., Any]:
    """The class or function `name` of a module that is installed, or that lies below the working folder."""
    if file := local_file(module):
        return load_from_file(str(file), name)
    with _explaining_failure(module):
        return _member(importlib.import_module(module), module, name)


def local_file(module: str) -> Path | None:
    path = Path(*module.split("."))
    return next((file for file in (path.with_suffix(".py"), path / "__init__.py") if file.is_file()), None)


def _member(module: types.ModuleType, source: str, name: str) -> Callable[..., Any]:
    if callable(found := getattr(module, name, None)):
        return found
    defined = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
    raise _Absent(f"{source} has no class or function named {name!r}; it defines {', '.join(defined) or 'none itself'}")


class _Absent(ValueError):
    pass


@functools.cache
def _run(path: Path, source: bytes) -> types.ModuleType:
    top = path.parent.parent  # a package need not have an __init__.py
    while (top / "__init__.py").is_file() and top != top.parent:
        top = top.parent
    _prefer([str(folder) for folder in (path.parent, top, Path.cwd()) if path.is_relative_to(folder)])
    package = _package_for(path.parent)
    module = types.ModuleType(f"{package.__name__}.{path.stem.replace('.', '_')}")
    module.__file__, module.__package__ = str(path), package.__name__
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
    sys.modules[module.__name__] = module  # dataclasses and pickle look there
    with _explaining_failure(path):
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def _import(name: str, *how: Any, **more: Any) -> types.ModuleType:
    """For an `import` inside one of the file's functions, which runs long after the file was loaded."""
    is_settled = name in sys.modules and not name.startswith(("torch", "timm"))
    with nullcontext() if is_settled else surroundings():
        return builtins.__import__(name, *how, **more)


def _prefer(folders: list[str]) -> None:
    """Let a file import its neighbours and its own package by name, even if an earlier file had others so named."""
    names = {entry.name.removesuffix(".py") for folder in folders for entry in Path(folder).glob("*")} - {"minidl"}
    others = [folder for folder in _added if folder not in folders]
    for name, module in list(sys.modules.items()):
        if (top := name.partition(".")[0]) in names:
            file = Path((getattr(module, "__file__", None) or "").removesuffix(".py"))
            if any(file.is_relative_to(Path(folder, top)) for folder in others):
                del sys.modules[name]
    fixed = [entry for entry in sys.path if entry not in _added]  # so that no user's file hides an installed package
    _added[:] = [folder for folder in dict.fromkeys([*folders, *others]) if folder not in fixed]
    sys.path[:] = fixed + _added


@functools.cache
def _package_for(folder: Path) -> types.ModuleType:
    """For relative imports. Its `__init__.py` often imports a whole project, so it runs only once it is needed."""
    if folder == folder.parent:
        name = f"_minidl_user_{hashlib.sha256(bytes(folder)).hexdigest()[:6]}"
    else:
        name = f"{_package_for(folder.parent).__name__}.{folder.name.replace('.', '%2E')}"
    package = sys.modules[name] = types.ModuleType(name)

    def look_up(member: str) -> Any:
        start = folder / "__init__.py"
        if member.startswith("__") or not start.is_file() or (folder / f"{member}.py").is_file():
            raise AttributeError(member)
        del vars(package)["__getattr__"]
        exec(compile(start.read_bytes(), start, "exec", dont_inherit=True), vars(package))
        return getattr(package, member)

    vars(package).update(__path__=[str(folder)], __package__=name, __getattr__=look_up)
    return package


@contextmanager
def _explaining_failure(source: Path | str) -> Iterator[None]:
    try:
        with surroundings():
            yield
    except _Absent:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise ValueError(
                f"there is no module {error.name}. Install it, or write file.py:Name. Options are written as key=value."
            ) from error
        place = place_of(error)  # a SyntaxError names its own
        place = place.replace(f" in {source},", " at")
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, ImportError) and _COMPILED.search(str(error)):
            cause += ". That is a C++ or CUDA extension, which minidl cannot run. Use a version in plain tensor ops."
        raise ValueError(f"{source} failed to load{place}: {cause}") from error


def place_of(error: BaseException) -> str:
    """As " in file.py, line 7": the last line of users' code that led to an error. Empty if there was none."""
    others = {"minidl", "numpy", "cupy", "scipy", "PIL", "__main__", *sys.stdlib_module_names}
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "minidl").partition(".")[0] not in others:
            return f" in {frame.f_code.co_filename}, line {line}"
    return ""
