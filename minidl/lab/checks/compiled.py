"""The compiled norm: that it gives what the plain one does, and how long it takes."""

import numpy as np

from minidl.backend import seam
from minidl.lab.checks.properties import fastest_seconds
from minidl.lab.checks.specimen import NEGLIGIBLE, Result, Specimen, difference, values
from minidl.layers import Module
from minidl.ops.creation import tensor
from minidl.speed import compile


def agreement(specimen: Specimen, training: bool) -> Result:
    if reason := seam.why_not_fast("cpu"):
        return "note", f"not checked, since {reason}"
    plain, fused = (_results(wrap(specimen.used().train(training)), specimen) for wrap in (lambda norm: norm, compile))
    # A gradient that is rightly zero holds only rounding, so each is measured against the largest of them.
    floor = 1e-3 * max(np.abs(array).max(initial=0) for array in plain.values())
    errors = {
        name: difference(np.append(fused[name], floor), np.append(array, floor))
        for name, array in plain.items()
        if not np.array_equal(fused[name], array, equal_nan=True)
    }
    if wrong := [f"{name} (by {error:.0e})" for name, error in errors.items() if error > 10 * NEGLIGIBLE]:
        return "FAULT", (
            f"differs from the plain call in {', '.join(wrong)}. Most likely the norm magnifies rounding errors. "
            "Until it agrees, train with --no-compile."
        )
    return "ok", f"within {max(errors.values(), default=0):.0e} of the plain call"


def _results(norm: Module, specimen: Specimen) -> dict[str, np.ndarray]:
    x = tensor(specimen.batch(), requires_grad=True)
    y = norm(x.clone())
    if y.requires_grad:
        y.backward(tensor(specimen.batch(4)).to(y.dtype))
    sources = {"the input": x, **dict(norm.named_parameters())}
    gradients = {f"the gradient of {name}": each.grad for name, each in sources.items() if each.grad is not None}
    return {name: values(each) for name, each in {"the output": y, **gradients, **dict(norm.named_buffers())}.items()}


def cost(specimen: Specimen) -> Result:
    if reason := seam.why_not_fast("cpu"):
        return "note", f"not timed, since {reason}"
    seconds, baseline = fastest_seconds(compile(specimen.new().train()), specimen)
    return "property", f"{1e3 * seconds:.2f} ms ({seconds / baseline:.1f}x batch norm)"
