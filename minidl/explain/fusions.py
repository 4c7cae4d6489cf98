"""What `minidl.compile` fuses in a model, and why it leaves the rest."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from minidl.backend import seam
from minidl.explain.table import Table
from minidl.fast.compiler.region import Region
from minidl.fast.compiler.trace import Call
from minidl.fast.compiler.tracer import Tracer
from minidl.layers import Module, hold_statistics
from minidl.tensor import Tensor
from minidl.tensor.modes import OpSettings
from minidl.tensor.primitive import Kind, Op

_MOST_NAMES = 6


def fusion(model: Callable[..., Any], *inputs: Any) -> Table:
    """A table of how `compile(model)(*inputs)` computes its ops, in their order. A module's buffers do not move."""
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    if not tensors:
        raise TypeError("fusion needs an example batch, as in fusion(model, minidl.zeros(128, 1, 28, 28))")
    if reason := seam.why_not_fast(tensors[0].device):
        return Table(["layers", "ops", "how"], [], f"Nothing is fused, since {reason}.")
    model = getattr(model, "_orig_mod", model)
    log = _FusionLog({id(layer): name for name, layer in model.named_modules()} if isinstance(model, Module) else {})
    with hold_statistics(model) if isinstance(model, Module) else nullcontext():
        log.run(model, inputs, {})
    footer = "A pass is one run through the largest tensor of its row."
    return Table(["layers", "ops", "how"], [row for _, row in sorted(log.rows)], footer)


class _FusionLog(Tracer):
    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self.names, self.layer, self.clock = names, "", itertools.count()
        self.rows: list[tuple[int, list[str]]] = []  # each with its place in time
        self.origins: list[tuple[int, str]] = []  # the time and layer of each call that waits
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
        self.origins += [(next(self.clock), self.layer)] * (len(self.calls) - len(self.origins))
        self.is_expected = outputs is None
        return outputs

    def computed(self, op: Op, inputs: Sequence[Tensor], settings: OpSettings, outputs: list[Any]) -> None:
        self.is_expected = False

    def _plainly(self, op: Op, reason: str) -> None:
        self.rows.append((next(self.clock), [self.layer, op.name, f"on its own: {reason}"]))

    def _chose(self, calls: Sequence[Call], chosen: Any) -> None:
        (times, layers), self.origins = zip(*self.origins, strict=True), []
        ops = [call.op.name for call in calls if call.op.kind is not Kind.VIEW] or [call.op.name for call in calls]
        how = _passes(chosen) if isinstance(chosen, Region) else chosen.reason
        self.rows.append((times[-1], [_listed(layers), _listed(ops), how]))
        if not self.is_expected:
            cause = "the code read a value, as item(), if, print and register_hook do"
            self.rows.append((next(self.clock), [self.layer, "", f"a cut: {cause}"]))


def _passes(region: Region) -> str:
    forward = f"fused: {region.passes} pass{'es' * (region.passes != 1)} forward"
    if refusals := [op.refusal for op in region.backward_ops.values() if op.refusal]:
        return f"{forward}; the plain rules run backward, since {refusals[0]}"
    backward = sum(op.passes for op in region.backward_ops.values())
    return f"{forward}, {backward} backward" if region.backward_ops else forward


def _listed(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(filter(None, names)))
    if len(distinct) > _MOST_NAMES:
        distinct[_MOST_NAMES - 2 : -1] = ["..."]
    return ", ".join(distinct)
