"""Step capture: record the GPU's work in a training step once, then replay it with no Python in between."""

import functools
import sys
import warnings
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from minidl.backend import precision, seam
from minidl.backend.device import CPU, CUDA, is_array
from minidl.fast.capture.footprint import Footprint
from minidl.support.nesting import leaves, map_leaves
from minidl.tensor import Tensor
from minidl.tensor.core import wrap
from minidl.tensor.modes import autocast_mode, grad_mode, watchers
from minidl.tensor.writes import overwrite

Step = TypeVar("Step", bound=Callable[..., Any])

_KEPT_CASES = 16  # each graph holds the memory of a whole step
_WASTED_RECORDINGS = 2


def capture(step: Step) -> Step:
    """`minidl.capture` has the description."""
    cases: list[_Case] = []  # the most recently used comes first

    @functools.wraps(step)
    def captured(*args: Any, **kwargs: Any) -> Any:
        if not _can_capture():
            return step(*args, **kwargs)
        arguments = args, kwargs
        is_flat = not kwargs and all(type(each) is Tensor for each in args)  # the usual call, which needs no walk
        given: dict[Any, Any] = dict(enumerate(args) if is_flat else leaves(arguments))
        if any(leaf.device == CPU if isinstance(leaf, Tensor) else is_array(leaf) for leaf in given.values()):
            return step(*args, **kwargs)

        key = list(given), list(map(_signature, args)) if is_flat else map_leaves(_signature, arguments), _switches()
        case = next((case for case in cases if case.key == key and case.footprint.modes_match()), None) or _Case(key)
        result = case.call(step, arguments, [leaf for leaf in given.values() if _is_data(leaf)])
        cases[:] = [case, *(other for other in cases if other is not case)][:_KEPT_CASES]
        return result

    return captured  # type: ignore[return-value]


class _Case:
    """The calls that one graph serves."""

    def __init__(self, key: Any) -> None:
        self.key = key
        self.footprint = Footprint()
        self.graph: Any = None
        self.warm = False  # a plain call has made the optimizer's state, compiled kernels and chosen algorithms
        self.plain_for_good = False
        self.recordings_since_replay = 0
        self.inputs: list[Tensor] = []
        self.outputs: Any = None

    def call(self, step: Callable[..., Any], arguments: Any, data: list[Tensor]) -> Any:
        if self.graph and (change := self.footprint.change()):
            self._drop_graph(change)
        if self.plain_for_good:
            return step(*arguments[0], **arguments[1])
        if self.graph:
            self._replay(data)
        else:
            self.inputs = [wrap(tensor._array.copy()) for tensor in data]
            inputs = iter(self.inputs)
            args, kwargs = map_leaves(lambda leaf: next(inputs) if _is_data(leaf) else leaf, arguments)
            (self._record if self.warm else self._warm_up)(functools.partial(step, *args, **kwargs))
        for given, own in zip(data, self.inputs, strict=True):
            if own._storage.version:  # the step wrote to its argument
                overwrite(own, given)
        return map_leaves(_copy, self.outputs)

    def _warm_up(self, run: Callable[[], Any]) -> None:
        footprint = Footprint()
        with footprint.watching():
            self.outputs = run()
        tensors = [
            *self.inputs,
            *footprint.tensors(),
            *(leaf for _, leaf in leaves(self.outputs) if isinstance(leaf, Tensor)),
        ]
        self.footprint, self.warm = footprint, True
        self.plain_for_good = all(tensor.device == CPU for tensor in tensors)

    def _record(self, run: Callable[[], Any]) -> None:
        from minidl.fast.cuda.graph import Graph

        graph = Graph()
        footprint = Footprint(graph, self.footprint)
        footprint.variables.follow(run)
        try:
            with graph.recording(), footprint.watching():
                self.outputs = run()
        except BaseException:
            footprint.undo()  # none of the recorded work has run
            raise
        graph.launch()
        footprint.operands.let_go()
        self.graph, self.footprint = graph, footprint
        self.recordings_since_replay += 1
        if change := footprint.change_by_step():
            self._drop_graph(change)

    def _replay(self, data: list[Tensor]) -> None:
        for given, own in zip(data, self.inputs, strict=True):
            own._array[...] = given._array
        self.footprint.before_replay()
        self.graph.launch()
        self.footprint.after_replay()
        self.recordings_since_replay = 0

    def _drop_graph(self, change: str) -> None:
        self.graph, self.warm = None, False
        if self.recordings_since_replay >= _WASTED_RECORDINGS:
            self.plain_for_good = True
            warnings.warn(
                f"this step runs uncaptured, because {change} keeps changing and a graph would not follow it. "
                "Keep what changes in a GPU tensor, and update that in place.",
                stacklevel=4,
            )


def _can_capture() -> bool:
    """Not inside another capture, nor under a Tape, nor on the reference kernels, whose matmul cannot be recorded."""
    if "cupy" not in sys.modules or watchers.get():
        return False
    return seam.is_fast(CUDA)


def _is_data(leaf: Any) -> bool:
    """Whether an argument is copied into the graph. A tensor that collects a gradient must stay itself."""
    return isinstance(leaf, Tensor) and not leaf.requires_grad


def _signature(leaf: Any) -> Any:
    if _is_data(leaf):
        return leaf._array.shape, leaf._array.dtype
    if isinstance(leaf, Tensor):
        return id(leaf), id(leaf._array), leaf, leaf._array  # held, so that the ids are not reused
    if not isinstance(leaf, Hashable):
        raise TypeError(
            f"a captured step cannot tell when its {type(leaf).__name__} argument changes. "
            "Pass tensors, numbers and strings, or tuples, lists and dicts of them."
        )
    return type(leaf), leaf


def _switches() -> Any:
    """What changes the GPU's work, besides the step's arguments and what it touches."""
    return grad_mode.get(), autocast_mode.get(), precision.allow_tf32


def _copy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return wrap(leaf._array.copy())
    return leaf.copy() if is_array(leaf) else leaf
