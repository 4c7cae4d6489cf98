"""Reading what users type for a norm or a model: `name`, `name:key=value,...`, `file.py:Name[:key=value,...]`."""

import ast
import functools
import hashlib
import inspect
import re
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

_FILE_SPEC = re.compile(r"(?P<file>.+?\.py)\s*(?::(?P<rest>.*))?", re.IGNORECASE)  # the file may start with "C:"
_OPTION_SEPARATOR = re.compile(r",(?=\s*(?:\w+\s*=|$))")  # not the comma inside a value such as (1, 2)
_WORDS = {"true": True, "false": False, "none": None, "inf": float("inf")}


class Spec(NamedTuple):
    file: str | None
    name: str
    options: dict[str, Any]


class Given(str):
    """The name of an object that was passed where a name goes. The object travels with it, as `value`."""

    value: Any

    def __deepcopy__(self, memo: Any) -> "Given":
        return self


def as_name(value: Any, name: str | None = None) -> str:
    """Text as it is, and a class, a function or an instance as a `Given`."""
    if isinstance(value, str) and name is None:
        return value
    given = Given(name or _name_of(value))
    given.value = value.value if isinstance(value, Given) else value
    return given


def _name_of(value: Any) -> str:
    if isinstance(value, functools.partial):
        arguments = [*map(repr, value.args), *(f"{key}={each!r}" for key, each in value.keywords.items())]
        return f"{_name_of(value.func)}({', '.join(arguments)})"
    return getattr(value, "__name__", type(value).__name__)


def parse_spec(text: str) -> Spec:
    """The file, if there is one, the name and the options. A value is a Python literal, or else stays text."""
    if isinstance(text, Given):
        return Spec(None, str(text), {})
    in_file = _FILE_SPEC.fullmatch(text.strip())
    file, rest = (in_file["file"], in_file["rest"] or "") if in_file else (None, text)
    name, _, listed = rest.partition(":")
    if file and not name.strip():
        raise ValueError(f"{text!r} does not say which class in the file to use; write {file}:ClassName")
    options: dict[str, Any] = {}
    for option in filter(str.strip, _OPTION_SEPARATOR.split(listed)):
        key, _, value = (part.strip() for part in option.partition("="))
        if not (key.isidentifier() and value) or key in options:
            raise ValueError(f"cannot read {option!r} in {text!r}: write name:key=value,key=value with each key once")
        options[key] = _value_of(value)
        if not file and _FILE_SPEC.fullmatch(str(options[key]).strip()):  # or a built-in name could hide stored code
            raise ValueError(f"the option {key} in {text!r} may not name a Python file; give that as --norm")
    return Spec(file, name.strip(), options)


def _value_of(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return _WORDS.get(text.lower(), text)


def own_builder(text: str, kind: str) -> Callable[..., Any] | None:
    """The user's object, or the class or function in their file. None if `text` is a plain name."""
    if not isinstance(text, Given):
        file, name, _ = parse_spec(text)
        return load_from_file(file, name) if file else None
    if not callable(text.value):
        raise TypeError(f"a {kind} is a name, a class or an instance, not {text.value!r}")
    return text.value


def load_from_file(file: str, name: str) -> Callable[..., Any]:
    """The class or function `name` of a Python file, which is run once, and again only if it has changed."""
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path} to load {name} from")
    module = _run(path, path.read_bytes())
    found = getattr(module, name, None)
    if not callable(found):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise ValueError(f"{file} has no class or function named {name!r}; it defines {', '.join(defined) or 'none'}")
    return found


@functools.cache
def _run(path: Path, source: bytes) -> types.ModuleType:
    module = types.ModuleType(f"_minidl_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look there
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that the file can import its neighbours, as a script can
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f" at line {lines[-1]}" if lines else ""  # a SyntaxError names its own
        raise ValueError(f"{path} failed to load{place}: {type(error).__name__}: {error}") from error
    return module


def parameters_of(factory: Callable[..., Any]) -> list[inspect.Parameter]:
    """Those that a call of this class or function can fill."""
    target = factory.__init__ if isinstance(factory, type) else factory  # type: ignore[misc]
    return list(inspect.signature(target).parameters.values())[isinstance(factory, type) :]


def build(factory: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """`factory(*args, **options)`. An option that it does not have is refused with a list of those it has."""
    parameters = parameters_of(factory)
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
        known = [parameter.name for parameter in parameters[len(args) :]]
        if unknown := [key for key in options if key not in known]:
            offer = f"its options are {', '.join(known)}" if known else "it takes none"
            raise TypeError(f"there is no option {unknown[0]!r}; {offer}")
    return factory(*args, **options)
