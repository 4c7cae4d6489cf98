"""What tells one norm from another, none of it right or wrong: invariances, use of the batch, and cost."""

import time
import tracemalloc
from dataclasses import replace

import numpy as np

from minidl.backend.seam import reference_kernels
from minidl.lab.checks.specimen import NEGLIGIBLE, Result, Specimen, difference, output, train_on
from minidl.layers import Module
from minidl.ops.creation import tensor

_SETTLING_STEPS = 60
_TIMED_STEPS = 7


def shift_invariance(specimen: Specimen) -> Result:
    return _invariance(specimen, np.add)


def scale_invariance(specimen: Specimen) -> Result:
    return _invariance(specimen, np.multiply)


def _invariance(specimen: Specimen, change: np.ufunc) -> Result:
    norm, x = specimen.used(), specimen.batch()
    before, rng = output(norm, x, training=True), np.random.default_rng(0)
    ignored = []
    for name, axis in (("the whole batch", None), ("each sample", 0), ("each channel", specimen.feature_axis % x.ndim)):
        amount = rng.uniform(2, 4, [n if i == axis else 1 for i, n in enumerate(x.shape)]).astype(x.dtype)
        if difference(output(norm, change(x, amount), training=True), before) < NEGLIGIBLE:
            ignored.append(name)
    return (
        "property",
        f"invariant in training, for {', for '.join(ignored)}" if ignored else "not invariant in training",
    )


def batch_dependence(specimen: Specimen, training: bool) -> Result:
    norm, x = specimen.used(), specimen.batch()
    among_others = np.concatenate([x[:1], 2 * specimen.batch(4)[1:] + 1])
    change = difference(output(norm, among_others, training)[0], output(norm, x, training)[0])
    if change > 1e-5:
        return "property", f"a sample's output depends on the others (changing them moves it by {change:.0e})"
    return "property", "a sample's output is independent of the others"


def position_dependence(specimen: Specimen, training: bool) -> Result:
    """Whether the first token or pixel notices a change in the later ones. In a causal model, that leaks the future."""
    norm, x, changed = specimen.used(), specimen.batch(), 2 * specimen.batch(4) + 1
    if x.ndim == 2:
        return "property", "this input has only one position"
    first = (..., 0, slice(None)) if specimen.feature_axis == -1 else (..., 0)
    changed[first] = x[first]
    change = difference(output(norm, changed, training)[first], output(norm, x, training)[first])
    if change <= 1e-5:
        return "property", "a position's output is independent of the other positions"
    leak = ". In a causal model, that leaks the future" * (specimen.feature_axis == -1)
    return "property", f"a position's output depends on the others (changing them moves it by {change:.0e}){leak}"


def train_eval_gap(specimen: Specimen) -> Result:
    batches = [specimen.batch(seed) for seed in range(1, 7)]
    norm, x = train_on(specimen.new(), batches * (_SETTLING_STEPS // len(batches))), specimen.batch()
    gap = difference(output(norm, x, training=False), output(norm, x, training=True))
    if gap < 1e-5:
        return "property", "none: both modes give the same output"
    if gap > 0.5:
        return "note", f"{gap:.0%} of the output after {_SETTLING_STEPS} batches. Do the running statistics move?"
    return "property", f"{gap:.1%} of the output, after {_SETTLING_STEPS} batches"


def cost(specimen: Specimen) -> Result:
    """Forward and backward, beside batch norm on the same input."""
    norms = specimen.new().train(), replace(specimen, norm="batch").new()
    seconds, baseline_seconds = fastest_seconds(norms[0], specimen)
    memory, baseline_memory = (_peak_bytes(norm, specimen.batch()) for norm in norms)
    return "property", (
        f"{1e3 * seconds:.2f} ms ({seconds / baseline_seconds:.1f}x batch norm); "
        f"peak of {memory / 2**20:.2f} MiB ({memory / baseline_memory:.1f}x batch norm, both on the reference kernels)"
    )


def fastest_seconds(norm: Module, specimen: Specimen) -> tuple[float, float]:
    """The best times of `norm` and of batch norm, which take turns."""
    x, norms = specimen.batch(), (norm, replace(specimen, norm="batch").new())
    return tuple(np.min([[_seconds(each, x) for each in norms] for _ in range(_TIMED_STEPS)], axis=0))


def _seconds(norm: Module, batch: np.ndarray) -> float:
    x, upstream = tensor(batch, requires_grad=True).clone(), tensor(batch)
    start = time.perf_counter()
    norm(x).backward(upstream)
    return time.perf_counter() - start


def _peak_bytes(norm: Module, batch: np.ndarray) -> int:
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    try:
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        with reference_kernels():  # fast kernels reuse pooled buffers, which would not be counted
            _seconds(norm, batch)
        return tracemalloc.get_traced_memory()[1] - before
    finally:
        if not was_tracing:
            tracemalloc.stop()
