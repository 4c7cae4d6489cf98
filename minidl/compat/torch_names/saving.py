"""`torch.save`, which writes PyTorch's format so that the real `torch.load` can read it, and `torch.load`.

`serialization/torch_files.py` describes the format.
"""

import argparse
import io
import math
import os
import pickle
import struct
import warnings
import zipfile
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, NoReturn

import numpy as np

from minidl import serialization
from minidl.backend.device import Device
from minidl.compat.torch_names.tensors import bfloat16
from minidl.layers import Parameter
from minidl.serialization.torch_files import DTYPES, LEGACY_MAGIC, STORAGES
from minidl.support.system import replace_file
from minidl.tensor import Tensor
from minidl.tensor.core import Size

File = str | os.PathLike[str] | BinaryIO
_PLAIN_KINDS: dict[type, Any] = {Mapping: dict, list: list, tuple: tuple, int: int, float: float, str: "".join}
_ALIGNMENT = 64  # of a storage in the file, which torch.load may map into memory


def save(
    obj: Any, f: File, pickle_module: Any = None, pickle_protocol: int = 2, _use_new_zipfile_serialization: bool = True
) -> None:
    """Write `obj` as PyTorch does. What cannot be pickled for PyTorch is saved as its data, with a warning."""
    changes: list[str] = []
    portable = _portable(obj, "obj", changes, {})
    if changes and isinstance(portable, str):
        raise TypeError(f"cannot save a {type(obj).__name__}. Save a state_dict(), or tensors in a list or dict.")
    pickler = _Pickler(pickle_protocol, is_legacy=not _use_new_zipfile_serialization)
    pickler.dump(portable)
    data = _legacy_file(pickler) if pickler.is_legacy else _zip_file(pickler)
    if isinstance(f, str | os.PathLike):
        replace_file(Path(f), data)
    else:
        f.write(data)
    if changes:
        warnings.warn(f"the file is saved, but not all can be pickled: {'; '.join(changes)}.", stacklevel=2)


def load(
    f: File, map_location: Any = None, pickle_module: Any = None, *, weights_only: bool | None = None, mmap: Any = None
) -> Any:
    """As `minidl.load`, but unknown objects are refused only if asked, since older scripts do not know that option."""
    return serialization.load(f, map_location, weights_only=bool(weights_only))


def _save_file(tensors: Mapping[str, Tensor], filename: str, metadata: dict[str, str] | None = None) -> None:
    import safetensors.numpy

    arrays = {name: np.array(x.detach().cpu().numpy(), order="C") for name, x in tensors.items()}
    replace_file(Path(filename), safetensors.numpy.save(arrays, metadata))


safetensors_files = SimpleNamespace(
    load_file=lambda filename, device="cpu": load(filename, device), save_file=_save_file
)


def _can_pickle(value: Any) -> bool:
    try:
        _Pickler().dump(value)
    except Exception:  # an object's own pickling may raise anything
        return False
    return True


def _portable(value: Any, path: str, changes: list[str], seen: dict[int, tuple[Any, Any]]) -> Any:
    """`value` if it can be pickled, and otherwise as much of it as can. An error here would cost the training."""
    if id(value) in seen:
        return seen[id(value)][1]
    if _can_pickle(value):
        return value

    def part(item: Any, step: str) -> Any:
        return _portable(item, path + step, changes, seen)

    text = f"<{getattr(value, '__qualname__', type(value).__qualname__)}>"
    result: Any = text
    seen[id(value)] = value, text  # for a part that points back here; holding `value` keeps its id taken
    with suppress(Exception):  # as may its own state_dict or iteration
        if hasattr(type(value), "state_dict"):
            result = part(value.state_dict(), "")
            changes.append(f"{path} became its state_dict()")
        elif isinstance(value, Mapping):
            keys = [key if _can_pickle(key) else f"<{type(key).__name__} {i}>" for i, key in enumerate(value)]
            result = {key: part(item, f"[{key!r}]") for key, item in zip(keys, value.values(), strict=True)}
            changes.extend(f"{path} got the key {key}" for key in keys if key not in value)
        elif isinstance(value, Collection):
            items = [part(item, f"[{i}]") for i, item in enumerate(value)]
            result = tuple(items) if isinstance(value, tuple) else items
        elif vars(value) and not hasattr(value, "__name__"):  # as a class, function or module has
            result = argparse.Namespace(**{name: part(item, f".{name}") for name, item in vars(value).items()})
            changes.append(f"{path} became a Namespace")
    if result is text:
        changes.append(f"{path} became the text {text}")
    seen[id(value)] = value, result
    return result


@dataclass
class _Name:
    """A class or function of PyTorch, which is not there to be pickled."""

    module: str
    name: str

    def __call__(self) -> NoReturn:
        raise NotImplementedError  # pickle only checks that it can be called


@dataclass
class _Storage:
    tensor: Tensor
    key: str

    def content(self) -> bytes:
        return self.tensor.detach().cpu().numpy().astype(self.tensor.dtype.newbyteorder("<"), copy=False).tobytes()

    def length(self) -> int:
        """An untyped storage counts bytes."""
        return self.tensor.numel() * (1 if self.tensor.dtype.name in STORAGES else self.tensor.dtype.itemsize)


class _Pickler(pickle._Pickler):
    """Python's own pickler, since the one in C writes only names that it can import."""

    def __init__(self, protocol: int = 2, is_legacy: bool = False) -> None:
        self.stream, self.is_legacy, self.is_in_array = io.BytesIO(), is_legacy, False
        self.storages: list[_Storage] = []
        super().__init__(self.stream, protocol)

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if obj is bfloat16:
            obj = _Name("torch", "bfloat16")
        elif isinstance(obj, np.dtype) and obj.name in DTYPES and not self.is_in_array:
            obj = _Name("torch", obj.name)
        if isinstance(obj, _Name):
            self.write(pickle.GLOBAL + f"{obj.module}\n{obj.name}\n".encode())  # type: ignore[attr-defined]
            return
        was_in_array = self.is_in_array
        self.is_in_array |= isinstance(obj, np.ndarray)
        super().save(_plain(obj), save_persistent_id)  # type: ignore[misc]
        self.is_in_array = was_in_array

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Parameter):
            return _Name("torch._utils", "_rebuild_parameter"), (obj.detach(), obj.requires_grad, OrderedDict())
        if isinstance(obj, Tensor):
            self.storages.append(_Storage(obj, str(len(self.storages))))
            strides = tuple(math.prod(obj.shape[axis + 1 :]) for axis in range(obj.ndim))
            hooks: OrderedDict[int, Any] = OrderedDict()
            arguments = self.storages[-1], 0, tuple(obj.shape), strides, obj.requires_grad, hooks
            if obj.dtype.name in STORAGES:
                return _Name("torch._utils", "_rebuild_tensor_v2"), arguments
            return _Name("torch._utils", "_rebuild_tensor_v3"), (*arguments, obj.dtype)
        if isinstance(obj, Size):
            return _Name("torch", "Size"), (tuple(obj),)
        if isinstance(obj, Device):
            return _Name("torch", "device"), (obj.type,)
        if any(str(getattr(each, "__module__", "")).startswith("minidl.") for each in (obj, *type(obj).__mro__)):
            raise pickle.PicklingError("PyTorch could not load it")
        return NotImplemented

    def persistent_id(self, obj: Any) -> Any:
        if not isinstance(obj, _Storage):
            return None
        kind = STORAGES.get(obj.tensor.dtype.name)
        name = _Name("torch", kind) if kind else _Name("torch.storage", "UntypedStorage")
        identity = "storage", name, obj.key, "cpu", obj.length()
        return (*identity, None) if self.is_legacy else identity


def _plain(value: Any) -> Any:
    """NumPy's numbers and a script's own kinds of container as Python's, which load without `weights_only=False`."""
    if isinstance(value, np.generic) and value.dtype.kind in "fiubU":
        return value.item()
    if type(value) is defaultdict and value.default_factory in (list, dict, set, int, float, str):
        return value
    if type(value) in (bool, OrderedDict, Counter, Size, Device):
        return value
    for kind, convert in _PLAIN_KINDS.items():
        if isinstance(value, kind):
            return value if type(value) in (dict, kind) else convert(value)
    return value


def _zip_file(pickler: _Pickler) -> bytes:
    records = {"data.pkl": pickler.stream.getvalue(), "byteorder": b"little", "version": b"3\n"}
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in records.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), content)
        for storage in pickler.storages:
            member = zipfile.ZipInfo(f"archive/data/{storage.key}")
            padding = -(file.tell() + 34 + len(member.filename)) % _ALIGNMENT  # the two headers take 34 bytes
            member.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            archive.writestr(member, storage.content())
    return file.getvalue()


def _legacy_file(pickler: _Pickler) -> bytes:
    version, system = 1001, {"little_endian": True}
    parts = [pickle.dumps(value, 2) for value in (LEGACY_MAGIC, version, system)]
    parts += [pickler.stream.getvalue(), pickle.dumps([storage.key for storage in pickler.storages], 2)]
    return b"".join(parts + [struct.pack("<q", storage.length()) + storage.content() for storage in pickler.storages])
