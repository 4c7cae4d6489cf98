"""What a Tape keeps. It copies what it shows and keeps no tensor alive, so a watched program behaves as ever."""

from __future__ import annotations

import copy
import math
import weakref
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from minidl.backend.device import CPU, Array, Device, move
from minidl.explain.viewer import Origin
from minidl.tensor import Tensor
from minidl.tensor.modes import OpSettings

_MAX_KEPT, _MAX_SHOWN = 1000, 6
_MAX_SIDE, _MAX_CELLS = 6, 16  # of a matrix that is drawn


class Values:
    """An array's mean and standard deviation, and a copy of it if it is small."""

    @np.errstate(all="ignore")
    def __init__(self, array: Array) -> None:
        self.copy = np.array(move(array, CPU)) if array.size <= _MAX_KEPT else None
        self.mean = float(array.mean(dtype=np.float64)) if array.size else 0.0
        self.std = float(array.std(dtype=np.float64)) if array.size else 0.0
        self.rms = math.hypot(self.mean, self.std)
        self.digits = 3 if array.size > 1 else 4  # in a picture

    def like(self, shape: tuple[int, ...], digits: int | None = None) -> Values:
        """The same values in this shape, if they fill it, and to so many digits."""
        other = copy.copy(self)
        other.digits = digits or self.digits
        if self.copy is not None and self.copy.size == math.prod(shape):
            other.copy = self.copy.reshape(shape)
        return other

    @property
    def fits_a_line(self) -> bool:
        return self.copy is not None and self.copy.size <= _MAX_SHOWN

    def __str__(self) -> str:
        if self.copy is None or not self.fits_a_line:
            return f"mean {self.mean:.2g}, std {self.std:.2g}"
        return written(self.copy.tolist(), max(self.digits, 4))

    @property
    def matrix(self) -> np.ndarray | None:
        """The values as a small matrix, if they are one. A vector is a row."""
        if self.copy is None or not 0 < self.copy.size <= _MAX_CELLS:
            return None
        matrix = np.atleast_2d(self.copy if self.copy.ndim <= 2 else self.copy.squeeze())
        return matrix if matrix.ndim == 2 and max(matrix.shape) <= _MAX_SIDE else None

    @property
    def has_brackets(self) -> bool:
        return self.matrix is not None and self.matrix.size > 1

    def rows(self) -> list[str]:
        """Lines of one length, for a picture: a number, a small matrix, or else the mean and standard deviation."""
        if (matrix := self.matrix) is None:
            cells = [["mean", written(self.mean, 2)], ["std ", written(self.std, 2)]]
        else:
            cells = [[written(value, self.digits) for value in row] for row in matrix.tolist()]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return [" ".join(map(str.rjust, row, widths)) for row in cells]


def written(value: list | float, digits: int = 4) -> str:
    if isinstance(value, list):
        return f"[{', '.join(written(each, digits) for each in value)}]"
    return f"{value + 0.0:.{digits}g}" if isinstance(value, float) else str(value)  # adding 0 turns -0 into 0


def rounded(array: Any, digits: int) -> np.ndarray:
    """What a reader gets who types in the printed numbers."""
    return np.reshape([float(written(x + 0, digits)) for x in array.ravel().tolist()], array.shape)


class Entry:
    """A tensor on a Tape: `op` made it from `inputs`. Without inputs, `op` is "input", "parameter" or "buffer"."""

    def __init__(self, tensor: Tensor, op: str, inputs: list[Entry], origin: Origin, default_name: str) -> None:
        self.op, self.inputs, self.shape, self.dtype = op, inputs, tensor.shape, tensor.dtype
        self.requires_grad = tensor.requires_grad
        self._origin, self._default_name = origin, default_name
        self._label: str | None = None  # from the program's variables
        self._labels: Container[str] = ()  # all those of the tape
        self._values = Values(tensor._array)
        self._gradient: Values | None = None
        self._total: Array = 0  # the sum of all that an input has received
        self._is_internal = op in ("parameter", "buffer")  # whether an input belongs to the layer that uses it
        self._operation: Operation | None = None  # what made it. An input has one if it was made off the tape
        self._is_setting = False  # whether it is a number that formulas call by its name
        self._is_literal = tensor._is_literal
        self._version = tensor._storage, tensor._storage.version
        self._follow(tensor)

    def _follow(self, tensor: Tensor) -> None:
        # A tensor is named after its op has run, so read its attributes for as long as it lives.
        self._attributes, self._tensor = vars(tensor), weakref.ref(tensor, self._keep_only_name)

    def _keep_only_name(self, _: object) -> None:
        self._attributes = {"name": self._attributes.get("name")}

    def _is_current(self, tensor: Tensor) -> bool:
        return (
            self._version == (tensor._storage, tensor._storage.version) and self.requires_grad == tensor.requires_grad
        )

    @property
    def _is_named(self) -> bool:
        return self._attributes.get("name") is not None

    @property
    def _is_number(self) -> bool:
        """Whether this is a plain number in a formula, which needs no row or box of its own."""
        if self._is_literal:
            return True
        is_called = self._is_named or self._label
        return self.op == "input" and not (self.shape or self.requires_grad or is_called or self._operation)

    @property
    def name(self) -> str:
        """The tensor's `name`, its name in a model, the variable that held it, or its number on the tape."""
        if self._is_named:
            return str(self._attributes["name"])
        if self._is_number:
            return str(self._values)
        return self._label or self._default_name + "'" * (self._default_name in self._labels)

    @property
    def formula(self) -> str:
        """Such as "mul(x, 2)"."""
        return f"{self.op}({', '.join(source.name for source in self.inputs)})" if self.inputs else self.op

    @property
    def value(self) -> np.ndarray | None:
        """The values as they were when recorded, if there are at most 1,000."""
        return self._values.copy

    @property
    def grad(self) -> np.ndarray | None:
        """The gradient, if it has at most 1,000 values: an op's from the last backward pass, an input's over all."""
        return self._gradient.copy if self._gradient else None

    @property
    def layer(self) -> str:
        """Such as "body.0 (Conv2d)", or "" outside all layers."""
        return self._origin.layer if self.inputs or self._is_internal else ""

    @property
    def line(self) -> str:
        """The file and line that ran the op."""
        return f"{Path(self._origin.file).name}:{self._origin.line}" if self.inputs else ""

    def __repr__(self) -> str:
        return f"<{self.name} = {self.formula}, shape {self.shape}>"


@dataclass(eq=False)
class Operation:
    """One run of an op, with enough to run its rules again."""

    name: str
    inputs: list[Entry]
    output: Entry
    origin: Origin
    op: Any = None  # the Op, unless its rules may have effects, so that only a real backward pass may run them
    settings: OpSettings = field(default_factory=dict)
    device: Device = CPU
    extras: list[tuple[Values, tuple[int, ...], np.dtype]] = field(default_factory=list)  # its further outputs
    sent: list[Values | None] = field(default_factory=list)  # to each input, in the last backward pass
    backward: Callable[..., Any] | None = None  # a Function's, whose source the page shows
    stages: list[Operation] = field(default_factory=list)  # a norm's, which a picture may show in its place
    stage: Entry | None = None  # if it is one of those: the result that it helps to make

    @property
    def sources(self) -> list[Entry]:
        return [entry for entry in self.inputs if not (entry._is_number or entry._is_setting)]
