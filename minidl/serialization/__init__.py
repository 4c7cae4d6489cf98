"""Checkpoints, as safetensors files. Loading a file never runs code.

Tensors are stored under their dotted path ("model.0.weight"). The nesting around them is JSON in the file's metadata,
beside a checksum, which a file may lack. `torch_files` reads the files that `torch.save` wrote.
"""

import json
import os
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from minidl.backend.device import CPU, Device, is_array, move
from minidl.support.system import replace_file
from minidl.tensor import Tensor
from minidl.tensor.core import wrap

_FORMAT_VERSION = 1
_PICKLE_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def save(obj: Any, f: str | os.PathLike[str] | BinaryIO) -> None:
    """Write tensors, arrays, numbers, strings and None, nested in dicts, lists and tuples, to a path or binary file.

    A file already at the path stays whole until the new one is complete and on disk.
    """
    import safetensors.numpy

    arrays: dict[str, np.ndarray] = {}
    structure = json.dumps(_encode(obj, (), arrays))
    metadata = {"format": "pt", "minidl_version": str(_FORMAT_VERSION), "minidl_structure": structure}
    data = safetensors.numpy.save(arrays, metadata | {"minidl_crc32": _checksum(structure, arrays)})
    if isinstance(f, str | os.PathLike):
        replace_file(Path(f), data)
    else:
        f.write(data)


def load(
    f: str | os.PathLike[str] | BinaryIO,
    map_location: str | Mapping[str, str] | Callable[[Tensor, str], Tensor | None] | None = None,
    *,
    weights_only: bool = True,
) -> Any:
    """What `save` or `torch.save` wrote, or the dict of tensors in any safetensors file. No code in the file is run.

    Tensors arrive on the CPU, unless `map_location` is a device, a dict from saved devices to new ones, or a function
    that is called as `map_location(tensor, "cpu")`. An object of an unknown class is refused if `weights_only`, and
    otherwise arrives as a record of its attributes and items.
    """
    import safetensors.numpy

    place = _placing(map_location)
    name, data = (f, Path(f).read_bytes()) if isinstance(f, str | os.PathLike) else ("the file", f.read())
    try:
        arrays = safetensors.numpy.load(data)
    except KeyError as error:
        raise ValueError(f"{name} holds {error} values, which NumPy lacks. Save them as float32.") from error
    except safetensors.SafetensorError as error:
        if not data.startswith(_PICKLE_STARTS):
            raise ValueError(f"{name} is damaged, cut off or not a safetensors file ({error})") from error
        arrays = None
    if arrays is None:
        from minidl.serialization import torch_files

        return torch_files.read(name, data, place, weights_only)

    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    metadata = header.get("__metadata__") or {}
    if "minidl_version" not in metadata:
        return {key: place(arrays[key], CPU) for key in header if key in arrays}
    check_format(name, metadata["minidl_version"], _FORMAT_VERSION)
    if "minidl_crc32" in metadata and metadata["minidl_crc32"] != _checksum(
        metadata.get("minidl_structure", ""), arrays
    ):
        raise ValueError(f"{name} is damaged: its contents do not match its checksum. Copy it again from its source.")
    try:
        return _decode(json.loads(metadata["minidl_structure"]), arrays, place)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{name} is damaged: its contents do not fit its description ({error!r})") from error


def _placing(map_location: Any) -> Callable[[np.ndarray, str], Tensor]:
    """What makes a tensor of an array, given the device that it was saved from."""
    if callable(map_location):
        return lambda array, _: wrap(array) if (moved := map_location(wrap(array), CPU)) is None else moved
    if isinstance(map_location, Mapping):
        return lambda array, origin: wrap(move(array, Device(map_location.get(origin, CPU))))
    device = Device(map_location or CPU)
    return lambda array, _: wrap(move(array, device))


def _encode(value: Any, path: tuple[Any, ...], arrays: dict[str, np.ndarray]) -> Any:
    """`value` as JSON, with its arrays moved to `arrays`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, Mapping):  # as pairs, since JSON would turn number keys into strings
        return {"dict": [[_encode(k, path, arrays), _encode(v, (*path, k), arrays)] for k, v in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, (*path, i), arrays) for i, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}

    key = ".".join(map(str, path)) or "value"
    array = value._read() if isinstance(value, Tensor) else value
    if not is_array(array) or array.dtype.kind not in "fiub":
        raise TypeError(
            f"cannot save the {type(value).__name__} at {key!r}: a checkpoint holds tensors, numbers, strings and "
            "None, in dicts, lists and tuples. For a model, optimizer or scheduler, save its state_dict()."
        )
    while key in arrays or key == "__metadata__":
        key += "_"
    arrays[key] = np.asarray(move(array, CPU), order="C")  # the writer would scramble a strided array
    return {"tensor": key, "requires_grad": value.requires_grad} if isinstance(value, Tensor) else {"array": key}


def _decode(value: Any, arrays: dict[str, np.ndarray], place: Callable[[np.ndarray, str], Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode(item, arrays, place) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return place(arrays[value["tensor"]], CPU).requires_grad_(value["requires_grad"])
    if "array" in value:
        return arrays[value["array"]]
    if "tuple" in value:
        return tuple(_decode(value["tuple"], arrays, place))
    return dict(_decode(value["dict"], arrays, place))


def _checksum(structure: str, arrays: dict[str, np.ndarray]) -> str:
    checksum = zlib.crc32(structure.encode())
    for key, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{key} {array.dtype.name} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.astype(array.dtype.newbyteorder("<"), copy=False).ravel().data, checksum)
    return f"{checksum:08x}"


def check_format(path: object, found: object, known: int) -> None:
    """Refuse a file that a later release wrote."""
    if str(found) not in map(str, range(1, known + 1)):
        raise ValueError(f"{path} has format version {found}; upgrade minidl to read it")
