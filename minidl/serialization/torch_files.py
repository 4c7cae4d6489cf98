"""The state dicts that `torch.save` wrote, read without PyTorch and without unpickling.

Such a file holds a pickle, which describes the tensors, and the storages that they are cut from. Since PyTorch 1.6
these are members of a zip archive, and before that they simply followed each other. A pickle is a program for a stack
machine. The machine here has only the instructions that build plain data, and it imports nothing.
"""

import io
import math
import pickletools
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minidl.tensor import Tensor

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_PICKLE_BYTES = 32 * 2**20
# Tied weights are copied, so a file may hold more than its size. Only a bomb comes near these two.
_MAX_GROWTH = 32
_ALWAYS_ALLOWED_BYTES = 256 * 2**20

_ELEMENTS = {
    "torch.FloatStorage": "f4",
    "torch.DoubleStorage": "f8",
    "torch.HalfStorage": "f2",
    "torch.BFloat16Storage": "u2",  # the upper half of a float32
    "torch.LongStorage": "i8",
    "torch.IntStorage": "i4",
    "torch.ShortStorage": "i2",
    "torch.CharStorage": "i1",
    "torch.ByteStorage": "u1",
    "torch.BoolStorage": "b1",
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE", "SHORT_BINSTRING"}


class _Refusal(ValueError):
    """The file may be whole, but holds what is not read."""


class _Storage(NamedTuple):
    key: str
    element: str
    length: int


def read(name: object, data: bytes, place: Callable[[np.ndarray], Tensor]) -> Any:
    """Tensors, numbers, strings and None in dicts, lists and tuples. `place` puts each array on its device."""
    reader = _Reader(max(_ALWAYS_ALLOWED_BYTES, _MAX_GROWTH * len(data)))
    try:
        value = reader.read_zip(data) if data.startswith(b"PK") else reader.read_legacy(data)
    except _Refusal as refusal:
        raise ValueError(f"{name} {refusal}") from None
    except Exception as error:  # damaged input leads to errors of nearly every type
        raise ValueError(f"{name} is damaged, cut off or not written by torch.save ({error})") from error
    for tensor, *_ in reader.cuts:
        tensor.data = place(tensor.array)
    return value


class _Reader:
    def __init__(self, allowed_bytes: int) -> None:
        self.allowed_bytes, self.used_bytes = allowed_bytes, 0
        self.cuts: list[tuple[Tensor, _Storage, int, tuple[int, ...]]] = []
        self.storages: dict[str, _Storage] = {}

    def read_zip(self, data: bytes) -> Any:
        archive = zipfile.ZipFile(io.BytesIO(data))
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

        def content(name: str, limit: float = math.inf) -> bytes:
            if name not in members:
                raise ValueError(f"it is a zip archive without {name}")
            if (size := members[name].file_size) > limit:
                raise _Refusal(f"is too large: its {name} has {size:,} bytes, and the limit is {limit:,}.")
            self.reserve(size)
            with archive.open(members[name]) as stream:
                return stream.read(size + 1)  # without a count, all is unpacked before the size is compared

        value = self.run(io.BytesIO(content("data.pkl", _MAX_PICKLE_BYTES)))
        order = ">" if "byteorder" in members and content("byteorder") == b"big" else "<"
        self.fill({key: content(f"data/{key}") for key in self.storages}, order)
        return value

    def read_legacy(self, data: bytes) -> Any:
        stream = io.BytesIO(data)
        if self.run(stream) != _LEGACY_MAGIC:
            raise _Refusal("is a pickle that torch.save did not write, and minidl never unpickles.")
        _version, _system, value, keys = (self.run(stream) for _ in range(4))
        contents = {}
        for storage in (self.storages[_key(key)] for key in keys):
            length = int.from_bytes(stream.read(8), "little")
            contents[storage.key] = stream.read(length * np.dtype(storage.element).itemsize)
        self.fill(contents, "<")
        return value

    def run(self, stream: io.BytesIO) -> Any:
        """The value of the next pickle."""
        stack: list[Any] = []
        outer: list[list[Any]] = []  # the stacks below each mark
        memo: dict[Any, Any] = {}
        for opcode, argument, _ in pickletools.genops(stream):
            if pickletools.markobject in opcode.stack_before:
                marked, stack = stack, outer.pop()
            match opcode.name:
                case "PROTO" | "FRAME" | "STOP":
                    pass
                case name if name in _LITERALS or name in _CONSTANTS:
                    stack.append(_CONSTANTS.get(name, argument))
                case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                    memo[len(memo) if argument is None else argument] = stack[-1]
                case "BINGET" | "LONG_BINGET":
                    stack.append(memo[argument])
                case "MARK":
                    outer.append(stack)
                    stack = []
                case "EMPTY_DICT" | "EMPTY_LIST" | "EMPTY_TUPLE":
                    stack.append({"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_TUPLE": tuple}[opcode.name]())
                case "TUPLE":
                    stack.append(tuple(marked))
                case "TUPLE1" | "TUPLE2" | "TUPLE3":
                    stack.append(_pop(stack, int(opcode.name[-1])))
                case "APPEND" | "APPENDS":
                    items = marked if opcode.name == "APPENDS" else _pop(stack, 1)
                    stack[-1].extend(map(_finished, items))
                case "SETITEM" | "SETITEMS":
                    items = marked if opcode.name == "SETITEMS" else _pop(stack, 2)
                    stack[-1].update(self.make_dict(list(zip(items[::2], items[1::2], strict=True))))
                case "GLOBAL" | "STACK_GLOBAL":
                    stack.append(self.look_up(".".join(str(argument).split() if argument else _pop(stack, 2))))
                case "REDUCE":
                    function, arguments = _pop(stack, 2)
                    stack.append(function(*arguments))
                case "BUILD":  # sets a state dict's `_metadata`, the versions of PyTorch's layers
                    stack.pop()
                case "BINPERSID":
                    stack.append(self.note_storage(*stack.pop()))
                case _:
                    raise _unread(f"the pickle instruction {opcode.name}")
        return _finished(stack.pop())

    def look_up(self, name: str) -> Any:
        """What stands for a class or function that the pickle names."""
        known: dict[str, Any] = _ELEMENTS | {
            "collections.OrderedDict": self.make_dict,
            "collections.Counter": self.make_dict,  # MultiStepLR's milestones
            "torch.Size": _sizes,
            "torch._utils._rebuild_tensor": self.note_tensor,
            "torch._utils._rebuild_tensor_v2": self.note_tensor,
            "torch._utils._rebuild_parameter": self.note_parameter,
        }
        if (stand_in := known.get(name.replace("torch.cuda.", "torch."))) is None:
            raise _unread(name)
        return stand_in

    def make_dict(self, pairs: Any = ()) -> dict[Any, Any]:
        self.reserve(64 * len(pairs))
        return {_key(key): _finished(value) for key, value in (pairs.items() if isinstance(pairs, dict) else pairs)}

    def note_storage(self, _: str, element: str, key: str, _device: str, length: int, view: Any = None) -> _Storage:
        if view is not None:
            raise _unread("a view of a storage, from before PyTorch 0.4")
        if not (isinstance(element, str) and element in _ELEMENTS.values()):
            raise ValueError("a storage has no type")
        return self.storages.setdefault(_key(key), _Storage(key, element, *_sizes([length])))

    def note_tensor(
        self, storage: _Storage, offset: int, shape: Any, strides: Any, requires_grad: Any = False, *rest: Any
    ) -> Tensor:
        """A tensor that `fill` gives its values, since the older format has the storages last."""
        if any(rest[1:]):
            raise _unread("a tensor with the bit neg or conj")
        shape, strides, (offset,) = _sizes(shape), _sizes(strides), _sizes([offset])
        dtype = np.dtype("f4" if storage.element == "u2" else storage.element)
        self.reserve(math.prod(shape) * dtype.itemsize)
        tensor = Tensor(np.empty(shape, dtype))
        self.cuts.append((tensor, storage, offset, strides))
        return self.note_parameter(tensor, requires_grad)

    def note_parameter(self, tensor: Tensor, requires_grad: Any, _hooks: Any = None) -> Tensor:
        tensor.requires_grad = requires_grad is True
        return tensor

    def fill(self, contents: dict[str, bytes], byte_order: str) -> None:
        for tensor, storage, offset, strides in self.cuts:
            element, content = np.dtype(byte_order + storage.element), contents[storage.key]
            size = element.itemsize
            if len(content) != storage.length * size:
                raise ValueError(f"a storage of {storage.length:,} values has {len(content):,} bytes")
            if not tensor.array.size:
                continue
            if offset + sum((n - 1) * step for n, step in zip(tensor.shape, strides, strict=True)) >= storage.length:
                raise ValueError(f"a tensor of shape {tensor.shape} reaches past its storage")
            values = np.ndarray(tensor.shape, element, content, offset * size, [step * size for step in strides])
            tensor.array[...] = (values.astype(np.uint32) << 16).view("f4") if storage.element == "u2" else values

    def reserve(self, size: int) -> None:
        self.used_bytes += size
        if self.used_bytes > self.allowed_bytes:
            raise _Refusal(
                f"is too large: it claims to hold {self.used_bytes:,} bytes or more, and the limit for a file of its "
                f"size is {self.allowed_bytes:,}."
            )


def _unread(what: str) -> _Refusal:
    return _Refusal(
        f"holds {what!r}, which minidl does not load. It reads tensors, numbers, strings and None in dicts, lists and "
        "tuples. In PyTorch, save a model's state_dict(), and turn NumPy's numbers into Python's."
    )


def _pop(stack: list[Any], count: int) -> tuple[Any, ...]:
    return tuple([stack.pop() for _ in range(count)][::-1])


def _finished(value: Any) -> Any:
    if isinstance(value, _Storage) or callable(value):
        raise _unread("a bare storage or class")
    return value


def _key(key: Any) -> Any:
    """Hashing a tuple that holds itself many times over, level by level, would never end."""
    parts = key if type(key) is tuple and len(key) <= 64 else [key]
    if not all(isinstance(part, str | int | float | None) for part in parts):
        raise _unread(f"a {type(key).__name__} as a key")
    return key


def _sizes(numbers: Any) -> tuple[int, ...]:
    if len(numbers) > 64 or not all(type(number) is int and 0 <= number < 2**63 for number in numbers):
        raise ValueError("a size is negative, or no number")
    return tuple(numbers)
