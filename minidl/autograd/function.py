"""Function: an op with a backward pass that you write yourself."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from minidl.autograd.audit import Audit, holds_floats, refusing_derivatives
from minidl.ops.shapes import cat
from minidl.tensor import Tensor
from minidl.tensor.core import Node, wrap
from minidl.tensor.modes import OpSettings, grad_mode, hidden_from, no_grad
from minidl.tensor.primitive import Kind, Op, Rule, Saved, apply


class Context:
    """Carries values from `forward` to `backward`: saved tensors, and any attributes that you set."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._constant_outputs: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `backward`, which finds them in `saved_tensors`."""
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        """Leave these outputs off the tape."""
        self._constant_outputs = outputs


class Function:
    """Subclass it with the static methods `forward(ctx, *args)` and `backward(ctx, *output_gradients)`; call `apply`.

    `backward` returns a gradient or None for each argument. Or write `forward(*args)` and
    `setup_context(ctx, args, output)`. Second derivatives work if `backward` uses tensor ops on the inputs, outputs
    and gradients; otherwise they raise.
    """

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    setup_context: Callable[..., None] | None = None
    _audited, _kind = True, Kind.OTHER

    @classmethod
    def apply(cls, *args: Any) -> Any:
        """Run `forward` off the tape, and record it as one op."""
        if not hasattr(cls, "forward"):
            raise NotImplementedError(f"{cls.__name__} needs a static method named forward")
        others = {i: x for i, x in enumerate(args) if not isinstance(x, Tensor)}
        packed, result, call = apply(_FunctionOp(cls), [x for x in args if isinstance(x, Tensor)], {"others": others})
        if call is None or not call.slots:
            return result
        outputs = dict(enumerate(result if isinstance(result, tuple) else (result,))) | call.unpack(packed)
        return tuple(outputs.values()) if isinstance(result, tuple) else outputs[0]


class _FunctionOp(Op):
    """A Function as an op. Its setting `others` holds, by position, the arguments that are not tensors."""

    def __init__(self, function: type[Function]) -> None:
        self.function, self.name, self.kind = function, function.__name__, function._kind

    def arguments(self, inputs: Sequence[Tensor], settings: OpSettings) -> tuple[Any, ...]:
        others, tensors = settings["others"], iter(inputs)
        return tuple(others[i] if i in others else next(tensors) for i in range(len(inputs) + len(others)))

    def run(self, inputs: Sequence[Tensor], settings: OpSettings) -> list[Any]:
        """The value for the tape, what `forward` returned, and the `_Call` if it is to be recorded."""
        function, args = self.function, self.arguments(inputs, settings)
        ctx = Context(tuple(isinstance(x, Tensor) and x.requires_grad for x in args))
        versions = [(x, x._storage.version) for x in inputs if x.requires_grad]
        is_recorded = grad_mode.get() and bool(versions)
        with no_grad(), hidden_from(lambda watcher: watcher.wants_plain_ops):
            result = function.forward(ctx, *args) if function.setup_context is None else function.forward(*args)
            if function.setup_context is not None:
                function.setup_context(ctx, args, result)
            results = result if isinstance(result, tuple) else (result,)
            first = next((y for y in results if isinstance(y, Tensor)), None)
            if first is None:
                raise TypeError(f"{self.name}.forward must return a Tensor or a tuple with one: use minidl.tensor(...)")
            if not is_recorded and self.kind is Kind.OTHER:
                return [first, result, None]
            if any(x._storage.version != version for x, version in versions):
                raise RuntimeError(
                    f"{self.name}.forward wrote in place to an input that requires grad; clone() it first"
                )
            call = _Call(function, ctx, args, results)
            return [_pack([results[i] for i in call.slots] or [first], inputs), result, call]

    def save(self, inputs: Sequence[Tensor], outputs: list[Any], settings: OpSettings) -> Any:
        return outputs[2]

    def backward(self, node: Node, dy: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
        if dy._is_mapped:  # a user's code need not know of vmap
            return dy.level.loop(lambda one: self.backward(node, one, wanted), [dy])  # type: ignore[attr-defined]
        return node.saved.backward(node, dy)

    def rules_for(self, wanted: Sequence[bool]) -> list[Rule]:
        return [self.function.backward]


def _pack(outputs: list[Tensor], inputs: Sequence[Tensor]) -> Tensor:
    """A node has one value, so several outputs are recorded as one flat tensor, and then cut apart."""
    if len(outputs) > 1:
        return cat([y.flatten() for y in outputs])
    (y,) = outputs
    return y.clone() if any(y._storage is x._storage for x in inputs) else y.detach()


class _Call:
    """One call of a Function. It holds tensors as `Saved`, so that later writes to them are noticed."""

    def __init__(self, function: type[Function], ctx: Context, args: Sequence[Any], results: Sequence[Any]) -> None:
        self.function, self.name = function, function.__name__
        self.shapes = [x.shape if isinstance(x, Tensor) else None for x in args]
        self.layouts = [(y.shape, y.dtype, y.device) if isinstance(y, Tensor) else None for y in results]
        constants = {id(y) for y in ctx._constant_outputs}
        self.slots = [
            i
            for i, y in enumerate(results)
            if isinstance(y, Tensor) and y.is_floating_point() and id(y) not in constants
        ]
        slot_of = {id(results[i]): i for i in self.slots if not any(results[i] is x for x in args)}
        ctx._constant_outputs = ()

        def kept(value: Any) -> Any:
            return (Saved(value), slot_of.get(id(value))) if isinstance(value, Tensor) else (value, None)

        self.saved = [kept(value) for value in ctx.saved_tensors]
        self.attributes = {name: kept(value) for name, value in vars(ctx).items() if name != "saved_tensors"}
        given = {id(x) for x in [*args, *(getattr(function.forward, "__defaults__", None) or ())]}
        held = [*ctx.saved_tensors, *(value for name, value in vars(ctx).items() if name != "saved_tensors")]
        self.holds_by_products = any(holds_floats(value, given) for value in held if id(value) not in slot_of)

    def unpack(self, packed: Tensor) -> dict[int, Tensor]:
        if len(self.slots) == 1:
            return {self.slots[0]: packed}
        layouts: list[Any] = [self.layouts[i] for i in self.slots]
        pieces = packed.split([math.prod(shape) for shape, _, _ in layouts])
        return {
            i: piece.view(shape).to(dtype).clone()
            for i, piece, (shape, dtype, _) in zip(self.slots, pieces, layouts, strict=True)
        }

    def backward(self, node: Node, dy: Tensor) -> list[Tensor | None]:
        if not hasattr(self.function, "backward"):
            raise NotImplementedError(f"{self.name} needs a static method named backward")
        ctx = Context(())
        vars(ctx).update({name: self._restore(node, *entry) for name, entry in self.attributes.items()})
        ctx.saved_tensors = tuple(self._restore(node, *entry) for entry in self.saved)
        incoming = self.unpack(dy.clone())  # other nodes may share dy, and `backward` may write to it
        dys = [incoming[i] if i in incoming else _zeros(layout) for i, layout in enumerate(self.layouts)]
        if not (grad_mode.get() and self.function._audited):
            return self._checked(self.function.backward(ctx, *dys))

        audit = Audit([*dys, *ctx.saved_tensors, *vars(ctx).values()])
        with audit.watching():
            gradients = self._checked(self.function.backward(ctx, *dys))
            audit.judge(gradients)
        if not (audit.has_exit or audit.has_stranger or self.holds_by_products):
            return gradients
        sources = [*node.inputs, dy._node if audit.has_exit else None]
        return [None if g is None else refusing_derivatives(g, sources, self.name) for g in gradients]

    def _restore(self, node: Node, value: Any, slot: int | None) -> Any:
        if not isinstance(value, Saved):
            return value
        tensor = value.restore(node)
        if slot is None or not grad_mode.get():
            return tensor
        # An output was saved without its node, to avoid a reference cycle. It is cut from the node's value again.
        packed = _pack([tensor if i == slot else _zeros(self.layouts[i]) for i in self.slots], [])
        packed._node = node
        return self.unpack(packed)[slot]

    def _checked(self, result: Any) -> list[Tensor | None]:
        """The gradients of the arguments that are tensors."""
        gradients, count = list(result) if isinstance(result, tuple | list) else [result], len(self.shapes)
        if len(gradients) < count or any(extra is not None for extra in gradients[count:]):
            raise RuntimeError(
                f"{self.name}.backward must return a gradient or None for each of the {count} arguments of forward, "
                f"but returned {len(gradients)}"
            )
        pairs = [(g, shape) for g, shape in zip(gradients, self.shapes, strict=False) if shape is not None]
        for g, shape in pairs:
            if not (g is None or isinstance(g, Tensor)):
                raise TypeError(f"{self.name}.backward returned a {type(g).__name__}. Wrap it with minidl.tensor(...).")
            if g is not None and not _broadcasts(shape, g.shape):
                swapped = (*g.shape[:-2], *g.shape[-2:][::-1]) == shape
                hint = "Is a transpose missing?" if swapped else "Undo any broadcast with sum_to_size(input.shape)."
                raise RuntimeError(
                    f"{self.name}.backward returned shape {g.shape} for an input of shape {shape}. {hint}"
                )
        return [g for g, _ in pairs]


def _zeros(layout: Any) -> Any:
    return None if layout is None else wrap(layout[2].xp.zeros(*layout[:2]))


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(n in (1, m) for n, m in zip(shape[::-1], to[::-1], strict=False))
