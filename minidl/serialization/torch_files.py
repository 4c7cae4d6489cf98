"""The files that `torch.save` wrote, read without PyTorch and without running their code.

Such a file holds a pickle, which describes the tensors, and the storages that they are cut from. Since PyTorch 1.6
these are members of a zip archive, and before that they simply followed each other.
"""

import io
import math
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from minidl.backend.device import Device
from minidl.layers.parameter import Parameter
from minidl.serialization.pickles import Reader, Refusal, Unbuilt, Unknown, name_of
from minidl.tensor import Tensor
from minidl.tensor.core import Size

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_PACKED_PICKLE_BYTES = 32 * 2**20

# By dtype, which NumPy and PyTorch call the same. The wider unsigned ones lie in an untyped storage.
STORAGES = {
    "float16": "HalfStorage",
    "float32": "FloatStorage",
    "float64": "DoubleStorage",
    "int8": "CharStorage",
    "int16": "ShortStorage",
    "int32": "IntStorage",
    "int64": "LongStorage",
    "uint8": "ByteStorage",
    "bool": "BoolStorage",
}
DTYPES = (*STORAGES, "uint16", "uint32", "uint64")
_UNTYPED, _BFLOAT16 = "torch.storage.UntypedStorage", "torch.BFloat16Storage"
_ELEMENTS = {f"torch.{kind}": np.dtype(name) for name, kind in STORAGES.items()}
_ELEMENTS |= {_UNTYPED: np.dtype("uint8"), _BFLOAT16: np.dtype("uint16")}  # bfloat16 is the upper half of a float32


class _Storage(NamedTuple):
    kind: str
    key: str
    device: str
    size: int  # in bytes


class _Cut(NamedTuple):
    """Where the values of an array lie. The older format has the storages last, so arrays are filled at the end."""

    array: np.ndarray
    storage: _Storage
    offset: int
    strides: tuple[int, ...]


def read(name: object, data: bytes, place: Callable[[np.ndarray, str], Tensor], weights_only: bool) -> Any:
    """The saved value. `place` gets each array and the device that it was saved from."""
    reader = _TensorReader(len(data), keeps_unknown=not weights_only)
    try:
        value = reader.read_zip(data) if data.startswith(b"PK") else reader.read_legacy(data)
    except Unknown as refusal:
        remedy = "With weights_only=False, an unknown object loads as a record of its data. " if weights_only else ""
        raise ValueError(
            f"{name} {refusal} minidl runs no code from a file, and has only dense tensors of real numbers. "
            f"{remedy}In place of a whole model, save its state_dict()."
        ) from None
    except Refusal as refusal:
        raise ValueError(f"{name} {refusal}") from None
    except Exception as error:  # damaged input leads to errors of nearly every type
        raise ValueError(f"{name} is damaged, cut off or not written by torch.save ({error})") from error
    for tensor, cut in reader.cuts.items():
        tensor.data = place(cut.array, cut.storage.device)
    return value


class _TensorReader(Reader):
    def __init__(self, file_size: int, keeps_unknown: bool) -> None:
        super().__init__(file_size, keeps_unknown)
        self.cuts: dict[Tensor, _Cut] = {}
        self.storages: dict[str, _Storage] = {}
        self.constants |= {f"torch.{name}": np.dtype(name) for name in DTYPES} | {"torch.bfloat16": np.dtype("float32")}
        self.constants |= {name: Unbuilt(name) for name in (*_ELEMENTS, "torch.Tensor")}
        self.builders |= {
            "torch.Size": lambda lengths: Size(_sizes(lengths)),
            "torch.device": _device,
            "torch.torch_version.TorchVersion": lambda text: "".join([text]),
            "torch._tensor._rebuild_from_type_v2": lambda function, _type, arguments, _: self.call(function, arguments),
            "torch._utils._rebuild_tensor": self.note_tensor,
            "torch._utils._rebuild_tensor_v2": self.note_tensor,
            "torch._utils._rebuild_tensor_v3": lambda *given: self.note_tensor(*given[:6], *given[7:], dtype=given[6]),
            "torch._utils._rebuild_parameter": self.note_parameter,
            "torch._utils._rebuild_parameter_with_state": self.note_parameter,
        }

    def read_zip(self, data: bytes) -> Any:
        archive = zipfile.ZipFile(io.BytesIO(data))
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

        def content(name: str, limit: float = math.inf) -> bytes:
            if (member := members.get(name)) is None:
                raise ValueError(f"it is a zip archive without {name}")
            if (size := member.file_size) > limit:
                raise Refusal(f"is too large: its {name} has {size:,} bytes, and the limit is {limit:,}.")
            self.reserve(size)
            if member.CRC == 0:  # as torch.serialization.set_crc32_options(False) leaves it
                del member.CRC
            with archive.open(member) as stream:
                return stream.read(size + 1)  # without a count, all is unpacked before the size is compared

        value = self.run(io.BytesIO(content("data.pkl", max(_MAX_PACKED_PICKLE_BYTES, len(data)))))
        order = ">" if "byteorder" in members and content("byteorder") == b"big" else "<"
        self.fill({key: content(f"data/{key}") for key in self.storages}, order)
        return value

    def read_legacy(self, data: bytes) -> Any:
        stream = io.BytesIO(data)
        if type(magic := self.run(stream)) is not int or magic != LEGACY_MAGIC:
            raise Refusal("is a pickle that torch.save did not write, and minidl never unpickles.")
        _version, _system, value, keys = (self.run(stream) for _ in range(4))
        contents = {}
        for storage in (self.storages[self.key(key)] for key in keys):
            length = int.from_bytes(stream.read(8), "little")
            contents[storage.key] = stream.read(length * _ELEMENTS[storage.kind].itemsize)
        self.fill(contents, "<")
        return value

    def persistent(self, *identity: Any) -> Unbuilt:
        if identity[0] == "module":  # the older format keeps a layer's source code beside its class
            return identity[1]
        _, kind, key, device, length, *view = identity
        if any(view):
            raise Unknown("a view of a storage, from before PyTorch 0.4")
        if (kind := name_of(kind)) not in _ELEMENTS:
            raise Unknown(kind)
        size = _sizes([length])[0] * _ELEMENTS[kind].itemsize
        self.storages.setdefault(self.key(key), _Storage(kind, key, self.key(device), size))
        return Unbuilt(kind, [key])

    def note_tensor(
        self,
        stored: Unbuilt,
        offset: int,
        shape: Any,
        strides: Any,
        requires_grad: Any = False,
        *rest: Any,
        dtype: Any = None,
    ) -> Tensor:
        if any(rest[1:]):
            raise Unknown("a tensor with the bit neg or conj")
        if isinstance(dtype, Unbuilt):
            raise Unknown(dtype._name)
        storage, shape = self.storages[self.key(stored._arguments[0])], _sizes(shape)
        if not isinstance(dtype, np.dtype):
            dtype = np.dtype("float32") if storage.kind == _BFLOAT16 else _ELEMENTS[storage.kind]
        self.reserve(math.prod(shape) * dtype.itemsize)
        tensor = Tensor(np.empty(shape, dtype), requires_grad=requires_grad is True)
        self.cuts[tensor] = _Cut(tensor._array, storage, _sizes([offset])[0], _sizes(strides))
        return tensor

    def note_parameter(self, tensor: Tensor, requires_grad: Any, *_hooks_and_attributes: Any) -> Parameter:
        parameter = Parameter(tensor, requires_grad is True)
        self.cuts[parameter] = self.cuts.pop(tensor)
        return parameter

    def fill(self, contents: dict[str, bytes], byte_order: Any) -> None:
        for array, storage, offset, strides in self.cuts.values():
            element = (_ELEMENTS[_BFLOAT16] if storage.kind == _BFLOAT16 else array.dtype).newbyteorder(byte_order)
            content, size = contents[storage.key], element.itemsize
            if len(content) != storage.size:
                raise ValueError(f"a storage that needs {storage.size:,} has {len(content):,} bytes")
            if not array.size:
                continue
            last = offset + sum((length - 1) * step for length, step in zip(array.shape, strides, strict=True))
            if last >= storage.size // size:
                raise ValueError(f"a tensor of shape {array.shape} reaches past its storage")
            values = np.ndarray(array.shape, element, content, offset * size, [step * size for step in strides])
            array[...] = (values.astype(np.uint32) << 16).view("f4") if storage.kind == _BFLOAT16 else values


def _device(kind: str, index: int | None = None) -> str:
    """One that minidl lacks, such as a second GPU, stays a name."""
    name = ":".join([kind, f"{index:d}"] if index else [kind])
    return Device(name) if name in ("cpu", "cuda") else name


def _sizes(numbers: Any) -> tuple[int, ...]:
    if len(numbers) > 64 or not all(type(number) is int and 0 <= number < 2**63 for number in numbers):
        raise ValueError("a size is negative, or no number")
    return tuple(numbers)
