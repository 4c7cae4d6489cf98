"""What `minidl.compile` fuses in a model, and why it leaves the rest."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from minidl.backend import seam
from minidl.explain.table import Table
from minidl.layers import Module, hold_statistics
from minidl.tensor import Tensor

_MOST_NAMES = 6


def fusion(model: Callable[..., Any], *inputs: Any) -> Table:
    """A table of how `compile(model)(*inputs)` computes its ops, in their order. A module's buffers do not move."""
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    if not tensors:
        raise TypeError("fusion needs an example batch, as in fusion(model, minidl.zeros(128, 1, 28, 28))")
    if reason := seam.why_not_fast(tensors[0].device):
        return Table(["layers", "ops", "how"], [], f"Nothing is fused, since {reason}.")
    model = getattr(model, "_orig_mod", model)
    names = {id(layer): name for name, layer in model.named_modules()} if isinstance(model, Module) else {}
    with hold_statistics(model) if isinstance(model, Module) else nullcontext():
        rows, programs = seam.part("compiler").report(model, inputs, names)
    footer = (
        f"This call runs {programs} program{'s' * (programs != 1)}. A pass is one run through a row's largest tensor."
    )
    return Table(["layers", "ops", "how"], [[_listed(layers), _listed(ops), how] for layers, ops, how in rows], footer)


def _listed(names: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(filter(None, names)))
    if len(distinct) > _MOST_NAMES:
        distinct[_MOST_NAMES - 2 : -1] = ["..."]
    return ", ".join(distinct)
