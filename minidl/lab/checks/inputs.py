"""A norm on ordinary input, and on the awkward kinds: constant, far from zero, a single sample."""

import numpy as np

from minidl.autograd import grad
from minidl.lab.checks.specimen import (
    MODES,
    NEGLIGIBLE,
    Result,
    Specimen,
    describe,
    difference,
    output,
    train_on,
    values,
)
from minidl.layers import Module
from minidl.ops.creation import tensor
from minidl.tensor.dtypes import float32
from minidl.tensor.modes import no_grad

_LARGE_MEAN = 1e4
_LOST_PRECISION = 0.05  # rounding a mean of 1e4 costs about 1e-3, and a variance that cancels about 1


def ordinary(specimen: Specimen) -> Result:
    batch = specimen.batch()
    for mode, training in MODES.items():
        norm, x = specimen.used().train(training), tensor(batch)
        with no_grad():
            y = norm(x)
        if y.shape != x.shape:
            return "FAULT", f"the output in {mode} has shape {y.shape}, not the input's"
        if y.dtype != float32:
            return "FAULT", f"float32 input gives {y.dtype} in {mode}. NumPy's arrays are float64 unless told."
        if not np.array_equal(values(x), batch):
            return (
                "FAULT",
                f"it overwrites its input in {mode}, which a shortcut still needs. Avoid -=, /= and the like.",
            )
        if spoiled := _not_finite(specimen.new().train(training), batch):
            return "FAULT", f"NaN or inf in {spoiled}, in {mode}"
    if not specimen.new()(tensor(batch, requires_grad=True).clone()).requires_grad:
        return "FAULT", "the output is not on the tape, so no earlier layer would learn. Compute it with tensor ops."
    return "ok", "the output is finite, with the input's shape and dtype"


def constant(specimen: Specimen) -> Result:
    """As after a dead ReLU, or on a blank image."""
    for level in (0, 3):
        for mode, training in MODES.items():
            norm = specimen.used().train(training)
            spoiled = _not_finite(norm, np.full(specimen.shape, level, float32))
            if not spoiled and not np.isfinite(output(norm, specimen.batch(), training=False)).all():
                spoiled = "the state"
            if spoiled:
                return "FAULT", f"all {level}s give NaN or inf in {spoiled}, in {mode}. Add eps under the square root."
    return "ok", "the output, the gradients and the state stay finite"


def large_mean(specimen: Specimen) -> Result:
    far = (np.random.default_rng(0).normal(size=specimen.shape) + _LARGE_MEAN).astype(float32)
    near, dtypes, errors = far - _LARGE_MEAN, (float32, specimen.widest), []
    for training in MODES.values():
        single, double = (_after_training(specimen, far.astype(dtype), training) for dtype in dtypes)
        usual = [_after_training(specimen, near.astype(dtype), training) for dtype in dtypes]
        is_comparable = difference(*usual) < NEGLIGIBLE  # not so if it adds noise, whose draws depend on the dtype
        errors.append(difference(single, double if is_comparable else single))
    # A norm that converts to float32 is as wrong in both. If it ignores a shift, that gives the right answer instead.
    centred, shifted, distant = (_after_training(specimen, batch, training=True) for batch in (near, near + 2, far))
    if difference(shifted, centred) < NEGLIGIBLE:
        errors.append(difference(distant, centred))
    if max(errors) > _LOST_PRECISION:
        damage = f"is off by {max(errors):.0e}" if np.isfinite(errors).all() else "gives NaN or inf"
        return "FAULT", (
            f"at mean 1e4 and spread 1, float32 {damage}. mean(x*x) - mean(x)**2 cancels: "
            "use x.var(), or subtract the mean before squaring."
        )
    return "ok", f"at mean 1e4 and spread 1, float32 is within {max(errors):.0e}"


def _after_training(specimen: Specimen, batch: np.ndarray, training: bool) -> np.ndarray:
    """The output for a batch that the norm has seen before, so that eval shows what its statistics have become."""
    return output(train_on(specimen.new(batch.dtype), [batch] * 3), batch, training)


def single_sample(specimen: Specimen, training: bool) -> Result:
    norm, x = specimen.used().train(training), specimen.batch()[:1]
    try:
        with no_grad():
            y = values(norm(tensor(x)))
    except Exception as error:  # many norms need a batch, and each may say so in its own way
        return "property", f"refused ({describe(error).partition('. ')[0]})"
    if y.shape != x.shape:
        return "FAULT", f"shape {x.shape} comes out as {y.shape}. Look for a squeeze() without an axis."
    if not (np.isfinite(y).all() and np.isfinite(output(norm, specimen.batch(), training=False)).all()):
        return "note", "gives NaN or inf, in the output or the state; raising a ValueError would be kinder"
    if np.allclose(y, output(specimen.used(), specimen.batch(4)[:1], training), atol=NEGLIGIBLE):
        return "note", "runs, but the output no longer depends on the input"
    return "property", "works"


def _not_finite(norm: Module, batch: np.ndarray) -> str | None:
    x = tensor(batch, requires_grad=True)
    y = norm(x.clone())
    if not np.isfinite(values(y)).all():
        return "the output"
    if y.requires_grad:
        sources = [x, *(parameter for parameter in norm.parameters() if parameter.requires_grad)]
        upstream = tensor(np.random.default_rng(0).normal(size=y.shape), y.dtype)
        if not all(g is None or np.isfinite(values(g)).all() for g in grad(y, sources, upstream, allow_unused=True)):
            return "a gradient"
    return None
