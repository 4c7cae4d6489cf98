"""The rows of `explain.fusion`: a tracer that writes down what it does."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from minidl.fast import Unsupported
from minidl.fast.compiler.notes import Note
from minidl.fast.compiler.region import Region
from minidl.fast.compiler.stages import Group
from minidl.fast.compiler.trace import Call
from minidl.fast.compiler.tracer import Tracer
from minidl.tensor import Tensor
from minidl.tensor.modes import OpSettings
from minidl.tensor.primitive import Op

Row = tuple[list[str], list[str], str]  # layers, ops, and how they are computed


def report(function: Callable[..., Any], inputs: Sequence[Any], names: dict[int, str]) -> tuple[list[Row], int]:
    """The rows for one compiled call, and how many programs it runs. `names` has the layers' names by their id."""
    log = _Log(names)
    log.run(function, inputs, {})
    return log.rows, log.programs


class _Log(Tracer):
    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self.names, self.layer, self.programs = names, "", 0
        self.rows: list[Row] = []
        self.layers: dict[int, str] = {}  # that made each slot
        self.waiting: list[Row] = []  # for ops that run on their own, and may first need the trace computed
        self.is_expected = False  # whether an op or the end of the call, and not the user's code, asks for values

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        def whole() -> Any:
            result = function(*args, **kwargs)
            self.is_expected = True
            return result

        return super().run(whole, (), {})

    def call_layer(self, layer: Any, call: Callable[[], Any]) -> Any:
        outer, self.layer = self.layer, self.names.get(id(layer), type(layer).__name__)
        try:
            return call()
        finally:
            self.layer = outer

    def stand_in(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any] | None:
        self.is_expected = True
        outputs = super().stand_in(op, inputs, settings)
        self.layers |= dict.fromkeys(range(len(self.layers), len(self.holders)), self.layer)
        self.is_expected = outputs is None
        if outputs is not None:
            self.computed(op, inputs, settings, outputs)
        return outputs

    def computed(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings, outputs: list[Any]) -> None:
        self.rows += self.waiting
        self.is_expected, self.waiting = False, []

    def _refused(self, op: Op, reason: str) -> None:
        self.waiting.append(([self.layer], [op.name], f"on its own: {reason}"))

    def _chose(self, note: Note, plan: Any) -> None:
        reason = getattr(plan, "reason", "")
        self.programs += not reason
        for calls, how in [(plan.stages, f"one by one: {reason}")] if reason else _described(plan):
            if ops := [call.op.name for call in calls if not call.op.is_view]:
                self.rows.append(([self.layers.get(call.outputs[0], self.layer) for call in calls], ops, how))
        self.layers = {}
        if not self.is_expected:
            self.rows.append(
                ([self.layer], [], "a cut: the code read a value, as item(), if, print and register_hook do")
            )


def _described(plan: Any) -> Iterator[tuple[Sequence[Call], str]]:
    for stage in plan.stages:
        if isinstance(stage, Group):
            region = next(iter(stage.plans.values()), None)
            yield stage.calls, _passes(region) if isinstance(region, Region) else "generated loops"
        else:
            yield [stage], "a tuned kernel"


def _passes(region: Region) -> str:
    forward = f"fused: {region.passes} pass{'es' * (region.passes != 1)} forward"
    try:
        backward = sum(region.backward_plan(slot).passes for slot in region.backward_ops)
    except Unsupported as error:
        return f"{forward}; the plain rules run backward, since {error}"
    return f"{forward}, {backward} backward" if region.backward_ops else forward
