"""Reading what users type for a norm or a model: `name`, `file.py:Name` or `module:Name`, then `:key=value,...`."""

import ast
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from minidl.support.loading import load_from_file, load_from_module

_FILE_SPEC = re.compile(r"(?P<source>.+?\.py)\s*(?::(?P<rest>.*))?", re.IGNORECASE)  # the file may start with "C:"
_MODULE_SPEC = re.compile(r"(?P<source>[^\W\d][\w.]*):(?P<rest>[^\W\d]\w*(?::.*)?)")
_OPTION_SEPARATOR = re.compile(r",(?=\s*(?:\w+\s*=|$))")  # not the comma inside a value such as (1, 2)
_WORDS = {"true": True, "false": False, "none": None, "inf": float("inf")}


class Spec(NamedTuple):
    source: str | None  # the user's file or module
    name: str
    options: dict[str, Any]

    @property
    def file(self) -> str | None:
        return self.source if self.source and self.source.lower().endswith(".py") else None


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
    """The file or module, if any, the name and the options. A value is a Python literal, or else stays text."""
    if isinstance(text, Given):
        return Spec(None, str(text), {})
    source, rest = _split_off_source(text)
    name, _, listed = rest.partition(":")
    if source and not name.strip():
        raise ValueError(f"{text!r} does not say which class in the file to use; write {source}:ClassName")
    options: dict[str, Any] = {}
    for option in filter(str.strip, _OPTION_SEPARATOR.split(listed)):
        key, _, value = (part.strip() for part in option.partition("="))
        if not (key.isidentifier() and value) or key in options:
            raise ValueError(f"cannot read {option!r} in {text!r}: write name:key=value,key=value with each key once")
        options[key] = _value_of(value)
        if not source and _split_off_source(str(options[key]))[0]:  # or a built-in name could hide stored code
            raise ValueError(f"the option {key} in {text!r} may not name a Python file or module; give that as --norm")
    return Spec(source, name.strip(), options)


def _split_off_source(text: str) -> tuple[str | None, str]:
    found = _MODULE_SPEC.fullmatch(text.strip()) or _FILE_SPEC.fullmatch(text.strip())
    return (found["source"], found["rest"] or "") if found else (None, text)


def _value_of(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return _WORDS.get(text.lower(), text)


def own_builder(text: str, kind: str) -> Callable[..., Any] | None:
    """The user's object, or the class or function in their file. None if `text` is a plain name."""
    if not isinstance(text, Given):
        spec = parse_spec(text)
        return (load_from_file if spec.file else load_from_module)(spec.source, spec.name) if spec.source else None
    if not callable(text.value):
        raise TypeError(f"a {kind} is a name, a class or an instance, not {text.value!r}")
    return text.value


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
    required = [p.name for p in parameters[len(args) :] if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    if missing := [name for name in required if name not in options]:
        raise TypeError(f"it is missing {', '.join(missing)}. Add that as an option, as in Name:{missing[0]}=...")
    return factory(*args, **options)
