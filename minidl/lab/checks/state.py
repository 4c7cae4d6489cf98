"""What a norm keeps between calls: is it saved, is it off the tape, and does evaluation leave it alone?"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from minidl.lab.borrowing import kept_random_state
from minidl.lab.checks.specimen import MODES, Result, Specimen, describe, difference, output, train_on, values
from minidl.layers import Module, Parameter
from minidl.ops.creation import tensor
from minidl.serialization import load, save
from minidl.support.nesting import leaves
from minidl.tensor import Tensor
from minidl.tensor.modes import no_grad

_ROUNDING = 1e-6


def checkpoint(specimen: Specimen) -> Result:
    """A copy built from another seed must, once loaded, act like the original: now, and after more training."""
    norm, copy = specimen.used(), specimen.new(seed=1)
    with tempfile.TemporaryDirectory() as folder:
        save(norm.state_dict(), path := Path(folder, "norm.safetensors"))
        try:
            copy.load_state_dict(load(path))
        except RuntimeError as error:
            return "FAULT", f"a new copy cannot load it ({describe(error)}). Give buffers their shape in __init__."
    unsaved = ", ".join(_unlike(norm, copy))
    worst = 0.0
    for seed in (4, 5):
        x = specimen.batch(seed)
        worst = max(worst, *(difference(output(copy, x, mode), output(norm, x, mode)) for mode in MODES.values()))
        for module in (norm, copy):
            with kept_random_state():  # so that both meet the same draws
                train_on(module, [x])
    if worst > _ROUNDING:
        return "FAULT", (
            f"a loaded copy's output differs by {worst:.0e}. Not in the checkpoint: {unsaved or 'some state'}. "
            "Hold state in a tensor, with self.register_buffer(name, tensor)."
        )
    if unsaved:
        return "note", f"same output, but not in the checkpoint: {unsaved}. If it matters later, make it a buffer."
    return "ok", "a loaded copy gives the same output, also after more training"


def graph_is_released(specimen: Specimen) -> Result:
    norm, sizes = specimen.new().train(), []
    for seed in range(3):
        norm(tensor(specimen.batch(seed), requires_grad=True).clone())
        sizes.append(_nodes_held(norm))
    if sum(sizes[2].values()) > sum(sizes[1].values()):
        growing = ", ".join(name for name, size in sizes[2].items() if size > sizes[1].get(name, 0))
        return "FAULT", (
            f"the graph of every step stays alive through {growing}, so memory grows without end. "
            "Update state under minidl.no_grad(), or from detach()ed values."
        )
    return "ok", "the state does not keep earlier steps alive"


def eval_keeps_state(specimen: Specimen) -> Result:
    norm, x = specimen.used(), specimen.batch()
    before = output(norm, x, training=False)
    with kept_random_state(), no_grad():
        norm.eval()(tensor(3 * specimen.batch(4) + 2))
    if (change := difference(output(norm, x, training=False), before)) > _ROUNDING:
        return "FAULT", (
            f"one eval call changes the next one's output by {change:.0e}, so test data leaks into the model. "
            "Update state only if self.training."
        )
    return "ok", "eval calls leave it alone"


def parameters_are_registered(specimen: Specimen) -> Result:
    norm = specimen.new()
    loose = [
        name
        for name, value in _held(norm)
        if isinstance(value, Tensor) and value.requires_grad and not isinstance(value, Parameter)
    ]
    if loose:
        return "FAULT", f"no optimizer will find {', '.join(loose)}. Wrap it in nn.Parameter(...), as the last step."
    norm.train()(tensor(specimen.batch(), requires_grad=True).clone()).sum().backward()
    if unused := [name for name, p in norm.named_parameters() if p.requires_grad and p.grad is None]:
        return "note", f"no gradient reaches {', '.join(unused)}"
    return "ok", f"{sum(p.numel() for p in norm.parameters())} values, all reached by the gradient"


def _held(norm: Module) -> Iterator[tuple[str, Any]]:
    """The tensors, arrays and numbers in the attributes of the norm and its layers, by name."""
    for prefix, module in norm.named_modules():
        for (name, *keys), value in leaves(vars(module)):
            if isinstance(value, Tensor | np.ndarray | np.number | int | float):
                yield f"{prefix}.{name}".lstrip(".") + "".join(f"[{key!r}]" for key in keys), value


def _unlike(norm: Module, copy: Module) -> list[str]:
    ours, theirs = (
        {name: values(value) if isinstance(value, Tensor) else value for name, value in _held(module)}
        for module in (norm, copy)
    )
    names = [name for name in ours if name not in theirs or not np.array_equal(ours[name], theirs[name])]
    return list(dict.fromkeys(name.partition("[")[0] for name in names))


def _nodes_held(norm: Module) -> dict[str, int]:
    """For each attribute, how many recorded ops it keeps alive."""
    reached: dict[str, set[Any]] = {}
    for name, value in _held(norm):
        nodes = reached.setdefault(name.partition("[")[0], set())
        frontier = [value.grad_fn] if isinstance(value, Tensor) else []
        while frontier:
            if (node := frontier.pop()) is not None and node not in nodes:
                nodes.add(node)
                frontier.extend(node.inputs)
    return {name: len(nodes) for name, nodes in reached.items()}
