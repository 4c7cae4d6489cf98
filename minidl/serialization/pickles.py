"""Reading a pickle without running its code.

A pickle is a program for a stack machine, which may import and call anything. The machine here imports nothing. For
the names of plain data and of NumPy's arrays it has builders of its own, and it counts the memory that they take.
"""

import argparse
import datetime
import io
import pickletools
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

# Tied weights are copied, so a file may hold more than its size. Only a bomb comes near these two.
_MAX_GROWTH = 32
_ALWAYS_ALLOWED_BYTES = 256 * 2**20
_MAX_KEY_PARTS = 64

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_EMPTY = {"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_TUPLE": tuple, "EMPTY_SET": set}
_LITERALS = ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTES", "BYTEARRAY")  # as in SHORT_BINSTRING or LONG1
_RENAMED = {"__builtin__": "builtins", "numpy.core": "numpy._core", "pathlib._local": "pathlib", "torch.cuda": "torch"}
# What a defaultdict may call. Protocol 2 has Python 2's names for the last two.
_FACTORIES: dict[str, type] = {f"builtins.{kind.__name__}": kind for kind in (list, dict, set, float, int, str)}
_FACTORIES |= {"builtins.long": int, "builtins.unicode": str}


class Refusal(ValueError):
    """The file may be whole, but is not read. The message goes on from the file's name."""


class Unknown(Refusal):
    def __init__(self, what: str) -> None:
        super().__init__(f"holds {repr(what)[1:-1]}, which was refused.")


class Unbuilt:
    """Stands for a class, function or object that a file names. It has the saved attributes and items, but no code."""

    __slots__ = ("__dict__", "_arguments", "_items", "_name")
    __hash__ = object.__hash__

    def __init__(self, name: str, arguments: Sequence[Any] = ()) -> None:
        self._name, self._arguments = name, arguments
        self._items: dict[Any, Any] = {}

    def __getitem__(self, key: Any) -> Any:
        return self._items[key]

    def keys(self) -> Iterable[Any]:
        return self._items.keys()

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"this {object.__getattribute__(self, '_name')} has only its saved data, since minidl runs no code from a "
            f"file, and so it lacks {name}. Make the object anew, and give it that data or a state_dict()."
        )

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.__getattr__("__call__")

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError(f"{self!r} cannot be compared, since minidl runs no code from a file. Compare its data.")

    def __repr__(self) -> str:
        return f"<the saved data of {self._name}>"


class Reader:
    """Unless it `keeps_unknown` names as `Unbuilt`, it refuses them."""

    def __init__(self, file_size: int, keeps_unknown: bool = False) -> None:
        self.allowed_bytes, self.used_bytes = max(_ALWAYS_ALLOWED_BYTES, _MAX_GROWTH * file_size), 0
        self.keeps_unknown = keeps_unknown
        self.constants: dict[str, Any] = {}
        self.builders: dict[str, Callable[..., Any]] = {
            "_codecs.encode": lambda text, _encoding: _bytes(text),
            "builtins.bytes": _bytes,
            "builtins.bytearray": lambda data=b"": bytearray(_bytes(data)),
            "builtins.complex": complex,
            "builtins.range": range,
            "builtins.xrange": range,
            "builtins.set": lambda items=(): set(map(self.key, _listed(items))),
            "builtins.frozenset": lambda items=(): frozenset(map(self.key, _listed(items))),
            "collections.OrderedDict": lambda pairs=(): OrderedDict(self.make_dict(pairs)),
            "collections.Counter": lambda counts: Counter(self.make_dict(counts)),
            "collections.defaultdict": lambda factory=None: defaultdict(factory and _FACTORIES.get(name_of(factory))),
            "collections.deque": lambda items=(), maxlen=None: deque(_listed(items), maxlen),
            "argparse.Namespace": argparse.Namespace,
            "types.SimpleNamespace": SimpleNamespace,
            "pathlib.PosixPath": Path,
            "pathlib.WindowsPath": lambda *parts: Path(PureWindowsPath(*parts).as_posix()),
            "pathlib.PurePosixPath": PurePosixPath,
            "pathlib.PureWindowsPath": PureWindowsPath,
            **{f"datetime.{name}": getattr(datetime, name) for name in ("date", "datetime", "timedelta", "timezone")},
            "numpy._core.multiarray.scalar": _scalar,
            "numpy._core.numeric._frombuffer": _array,
        }

    def run(self, stream: io.BytesIO) -> Any:
        """The value of the next pickle."""
        stack: list[Any] = []
        outer: list[list[Any]] = []  # the stacks below each mark
        memo: dict[int, Any] = {}
        built: dict[Unbuilt, Any] = {}  # an array enters the memo before its values are known
        argument: Any
        for opcode, argument, _ in pickletools.genops(stream):
            if pickletools.markobject in opcode.stack_before:
                marked, stack = stack, outer.pop()
            match name := opcode.name:
                case "PROTO" | "FRAME" | "STOP" | "POP_MARK":
                    pass
                case "POP":
                    stack.pop()
                case "MARK":
                    outer.append(stack)
                    stack = []
                case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                    if (index := len(memo) if argument is None else argument) > self.allowed_bytes // 8:
                        raise ValueError(f"it claims to hold {index:,} objects")
                    memo[index] = stack[-1]
                case "GET" | "BINGET" | "LONG_BINGET":
                    value = memo[argument]
                    stack.append(built.get(value, value) if isinstance(value, Unbuilt) else value)
                case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                    stack.append(tuple(marked) if name == "TUPLE" else _pop(stack, int(name[-1])))
                case "LIST":
                    stack.append(marked)
                case "DICT":
                    stack.append(self.make_dict(_pairs(marked)))
                case "FROZENSET":
                    stack.append(frozenset(map(self.key, marked)))
                case "ADDITEMS":
                    set.update(stack[-1], map(self.key, marked))
                case "APPEND" | "APPENDS":
                    items = map(self.finished, marked if name == "APPENDS" else _pop(stack, 1))
                    if isinstance(target := stack[-1], Unbuilt):
                        target._items.update(enumerate(items, len(target._items)))
                    else:
                        target.extend(items)
                case "SETITEM" | "SETITEMS":
                    target = stack[-1 if name == "SETITEMS" else -3]
                    for key, value in _pairs(marked if name == "SETITEMS" else _pop(stack, 2)):
                        _dict_of(target)[self.key(key)] = self.finished(value)
                case "GLOBAL" | "STACK_GLOBAL":
                    stack.append(self.look_up(*(argument.split() if name == "GLOBAL" else _pop(stack, 2))))
                case "REDUCE" | "NEWOBJ":
                    stack.append(self.call(*_pop(stack, 2)))
                case "BUILD":
                    target, state = _pop(stack, 2)
                    stack.append(self.with_state(target, state))
                    if stack[-1] is not target:
                        built[target] = stack[-1]
                case "BINPERSID":
                    stack.append(self.persistent(*stack.pop()))
                case _ if name in _EMPTY:
                    stack.append(_EMPTY[name]())
                case _ if name in _CONSTANTS or name.rstrip("1248").endswith(_LITERALS):
                    stack.append(_CONSTANTS.get(name, argument))
                case _:
                    raise Unknown(f"the pickle instruction {name}")
        return self.finished(stack.pop())

    def look_up(self, module: str, member: str) -> Any:
        """What stands for a class, function or constant that the pickle names."""
        self.reserve_for([module, member])
        for old, new in _RENAMED.items():
            module = module.replace(old, new)
        if (name := ".".join([module, member])) in self.constants:
            return self.constants[name]
        if not (self.keeps_unknown or any(name in known for known in (self.builders, _FACTORIES, _NUMPY))):
            raise Unknown(name)
        return Unbuilt(name)

    def call(self, function: Unbuilt, arguments: Sequence[Any]) -> Any:
        self.reserve_for(arguments)
        if builder := self.builders.get(name_of(function)):
            return builder(*arguments)
        return Unbuilt(function._name, arguments)

    def with_state(self, target: Any, state: Any) -> Any:
        parts = state if type(state) is tuple else (state,)  # an object with slots has a dict for those too
        self.reserve_for(parts)
        if isinstance(target, Unbuilt) and (finish := _NUMPY.get(target._name)):
            return finish(target, *parts)
        _expected(target, OrderedDict, Unbuilt, argparse.Namespace, SimpleNamespace)
        if all(isinstance(part, dict | None) for part in parts):
            for attributes in parts:
                vars(target).update(attributes or {})
        else:
            vars(target)["state"] = state
        return target

    def persistent(self, *identity: Any) -> Any:
        """What stands for an object that is stored outside the pickle."""
        raise Unknown("a reference to another file")

    def make_dict(self, pairs: Any) -> dict[Any, Any]:
        pairs = pairs.items() if isinstance(pairs, dict) else _listed(pairs)
        return {self.key(key): self.finished(value) for key, value in pairs}

    def key(self, key: Any) -> Any:
        """Hashing a tuple that holds itself many times over, level by level, would never end."""
        parts = [key]
        for part in parts:
            parts += part if isinstance(part, tuple | frozenset) else ()
            if len(parts) > 1 + _MAX_KEY_PARTS:
                raise Unknown(f"a {type(key).__name__} as a key, with over {_MAX_KEY_PARTS} parts")
        return self.finished(key)

    def finished(self, value: Any) -> Any:
        if isinstance(value, Unbuilt) and not self.keeps_unknown:
            raise Unknown(f"a bare storage or class, or an unusual array ({value._name})")
        return value

    def reserve_for(self, values: Sequence[Any]) -> None:
        """Count what a copy of each would take, since a pickle can hand over the same value again and again."""
        for value in _listed(values):
            size = len(value) if isinstance(value, str | bytes | bytearray) else 8
            self.reserve(8 + (64 * len(value) if isinstance(value, list | tuple | dict) else size))

    def reserve(self, size: int) -> None:
        self.used_bytes += size
        if self.used_bytes > self.allowed_bytes:
            raise Refusal(
                f"is too large: it claims to hold {self.used_bytes:,} bytes or more, and the limit for a file of its "
                f"size is {self.allowed_bytes:,}."
            )


def _pop(stack: list[Any], count: int) -> tuple[Any, ...]:
    return tuple([stack.pop() for _ in range(count)][::-1])


def _pairs(items: Sequence[Any]) -> list[tuple[Any, Any]]:
    return list(zip(items[::2], items[1::2], strict=True))


def _expected(value: Any, *kinds: type) -> Any:
    """A value of another kind could take any time or memory to walk through, as a range does."""
    if not isinstance(value, kinds):
        raise ValueError(f"a {type(value).__name__} stands in place of a {kinds[0].__name__}")
    return value


def _listed(items: Any) -> Sequence[Any]:
    return _expected(items, list, tuple)


def _dict_of(target: Any) -> dict[Any, Any]:
    return target._items if isinstance(target, Unbuilt) else _expected(target, dict)


def name_of(stand_in: Any) -> str:
    """The name that the pickle gave for a class or function."""
    return _expected(stand_in, Unbuilt)._name


def _bytes(data: Any = b"") -> bytes:
    """Python 2 wrote bytes as text, and so does protocol 2."""
    return data.encode("latin1") if isinstance(data, str) else bytes(_expected(data, bytes, bytearray))


def _array(data: Any, dtype: Any, shape: tuple[int, ...], order: Any = "C", axes: Any = None) -> np.ndarray | Unbuilt:
    if not isinstance(dtype, np.dtype):
        return Unbuilt("numpy.ndarray", (data, dtype, shape))
    if dtype.hasobject:
        return np.fromiter(_listed(data), object).reshape(shape)
    array = np.ndarray(shape, dtype, bytearray(_bytes(data)), order="F" if order == "F" else "C")
    return array if axes is None else array.transpose(axes)


def _scalar(dtype: Any, data: Any) -> Any:
    array = _array(data, dtype, ())
    return array if isinstance(array, Unbuilt) else array[()]


def _finish_array(array: Unbuilt, _version: int, shape: Any, dtype: Any, is_fortran: bool, data: Any) -> Any:
    return _array(data, dtype, shape, "F" if is_fortran else "C")


def _finish_dtype(dtype: Unbuilt, _version: int, byte_order: str, *_rest: Any) -> Any:
    """NumPy's own `__setstate__` trusts the file. Records and dates, which need more of the state, stay unbuilt."""
    code = _bytes(dtype._arguments[0]).decode()
    if not (code[0] in "biufcSUO" and code[1:].isdigit()):
        return dtype
    return np.dtype("O" if code[0] == "O" else code).newbyteorder(_bytes(byte_order).decode())  # type: ignore[arg-type]


# These are built in two steps, by a call and then a state.
_NUMPY: dict[str, Any] = {
    "numpy.dtype": _finish_dtype,
    "numpy._core.multiarray._reconstruct": _finish_array,
    "numpy.ndarray": None,
}
