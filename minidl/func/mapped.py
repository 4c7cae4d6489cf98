"""A tensor that stands for one sample of a batch, and the watcher that runs its ops on all samples at once."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from minidl.autograd.function import _FunctionOp
from minidl.func.rules import batched
from minidl.ops.creation import _choose, _draw
from minidl.ops.shapes import stack
from minidl.tensor import Tensor
from minidl.tensor.core import Node, Size
from minidl.tensor.fusable import Fusable
from minidl.tensor.modes import OpSettings, Watcher, hidden_from
from minidl.tensor.primitive import Op, apply
from minidl.tensor.storage import Storage
from minidl.tensor.writes import Write, overwrite, replace

_depths = itertools.count()


def _refuse_reading(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "under vmap, a tensor has other values for each sample, so item(), numpy(), `if` and masks as indices cannot "
        "read it. Branch with minidl.where, or return the tensor from the mapped function and read it afterwards."
    )


class _Outline:
    """What the engine asks of an array, without its values."""

    def __init__(self, shape: Size, dtype: Any) -> None:
        self.shape, self.dtype, self.ndim, self.size = shape, dtype, len(shape), math.prod(shape)

    __getattr__ = __array__ = _refuse_reading


class Mapped(Tensor):
    """One sample of `batch`, whose first axis lists them. Only `batch` is on the tape."""

    _is_mapped = True

    def __init__(self, batch: Tensor, level: Level) -> None:
        self.batch, self.level = batch, level

    _array = property(lambda self: _Outline(Size(self.batch.shape[1:]), self.batch.dtype))
    _storage = property(lambda self: self.batch._storage)
    _values = property(lambda self: self.batch._values)
    device = property(lambda self: self.batch.device)
    _read = _refuse_reading

    @property  # type: ignore[override]
    def _node(self) -> Node | None:
        return self.batch._node

    @_node.setter
    def _node(self, node: Node | None) -> None:
        if node is not self._node:
            _refuse_the_tape()

    def _recorded_node(self, purpose: str) -> NoReturn:
        _refuse_the_tape()

    def _is_shared(self) -> bool:
        return self.batch._is_shared()

    def new_full(self, size: Sequence[int], fill_value: Any, **options: Any) -> Tensor:
        """Each sample gets its own, so that it can be written to."""
        return Mapped(self.batch.new_full((self.level.size, *size), fill_value, **options), self.level)

    def __repr__(self) -> str:
        return f"<one sample of {self.batch!r}>"


def _refuse_the_tape() -> NoReturn:
    raise RuntimeError("under vmap, take derivatives with minidl.func.grad or vjp, or call backward() on vmap's result")


class Level(Watcher):
    """One call of `vmap`. Of nested ones, the innermost unwraps its tensors first."""

    opens_composites = False

    def __init__(self, size: int, randomness: str) -> None:
        self.size, self.randomness, self.depth = size, randomness, next(_depths)
        self.made_inside: weakref.WeakSet[Storage] = weakref.WeakSet()

    def owns(self, x: object) -> bool:
        return isinstance(x, Mapped) and x.level is self

    def wrap(self, batch: Tensor) -> Tensor:
        """The first axis becomes this level's batch."""
        if isinstance(batch, Mapped) and batch.level.depth > self.depth:
            return Mapped(self.wrap(batch.batch.transpose(0, 1)), batch.level)
        return Mapped(batch, self)

    def unwrap(self, x: Tensor) -> Tensor:
        """The reverse. A tensor that is the same for all samples is repeated, which takes no memory."""
        if not isinstance(x, Mapped) or x.level.depth < self.depth:
            return x.expand(self.size, *x.shape)
        return x.batch if x.level is self else Mapped(self.unwrap(x.batch).transpose(0, 1), x.level)

    def stand_in(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any] | None:
        if op is _draw or op is _choose:
            return self._draw(op, inputs, settings)
        if max([x.level.depth for x in inputs if isinstance(x, Mapped)], default=None) != self.depth:
            return None
        if isinstance(op, Write):
            return self._write(op, inputs, settings)
        if isinstance(op, _FunctionOp):
            y = self.loop(lambda *own: op.function.apply(*op.arguments(own, settings)), inputs)
            return [y, y, None]
        are_mapped = list(map(self.owns, inputs))
        batches = [self.unwrap(x) if self.owns(x) else x for x in inputs]
        if (outputs := batched(op, batches, are_mapped, self.size, settings)) is not None:
            return [Mapped(y, self) for y in outputs if isinstance(y, Tensor)]
        if isinstance(op, Fusable):
            return op.run_plainly(inputs, settings)
        return list(self.loop(lambda *own: tuple(apply(op, own, settings)), inputs))

    def computed(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings, outputs: list[Any]) -> None:
        if not (op.is_view or isinstance(op, Write)):
            self.made_inside.add(outputs[0]._storage)

    def loop(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
        """For an op that has no rule: one sample after another."""
        results = [function(*(self.unwrap(x)[i] if self.owns(x) else x for x in inputs)) for i in range(self.size)]

        def joined(samples: Sequence[Any]) -> Any:
            return self.wrap(stack(samples)) if isinstance(samples[0], Tensor) else samples[0]

        is_several = isinstance(results[0], tuple | list)
        return tuple(map(joined, zip(*results, strict=True))) if is_several else joined(results)

    def _draw(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any] | None:
        if self.randomness == "error" or (self.randomness == "same" and any(map(self.owns, inputs))):
            raise RuntimeError(
                'this function draws random numbers, as dropout does. Give vmap randomness="different" or "same", '
                "or call model.eval() first."
            )
        if self.randomness == "same":
            return None
        with hidden_from(lambda watcher: watcher is self):
            batches = [self.unwrap(x) for x in inputs]
            draws = [apply(op, [x[i] for x in batches], settings)[0] for i in range(self.size)]
            return [self.wrap(stack(draws))]

    def _write(self, op: Write, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any]:
        for target in (targets := op.targets(inputs, settings)):
            if not self.owns(target):
                self._give_each_sample_its_own(target)
        if op is overwrite or op is replace:
            values = self.unwrap(inputs[0])
            apply(op, [values if self.owns(inputs[0]) else values.clone(), self.unwrap(inputs[1])], settings)
        else:
            self.loop(lambda *own: apply(op, own, settings) and None, inputs)
        return [targets[0]]

    def _give_each_sample_its_own(self, x: Any) -> None:
        if x._storage not in self.made_inside or x._is_shared():
            raise RuntimeError(
                "under vmap, the samples cannot all write to one tensor, as a batch norm does with its running "
                "statistics. Call model.eval(), swap in group norm with nn.replace_norms, or map that tensor too."
            )
        batch = self.unwrap(x).clone()
        x.__class__, x.__dict__ = Mapped, {"batch": batch, "level": self}
