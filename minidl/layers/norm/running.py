"""Running statistics: the averages that stand in for a batch's statistics in evaluation."""

from minidl.backend.device import Array, array_module
from minidl.backend.seam import kernel
from minidl.tensor import Tensor
from minidl.tensor.primitive import arrays_of
from minidl.tensor.storage import writable


def update_running(
    running_mean: Tensor,
    running_var: Tensor,
    batches: Tensor | None,
    mean: Tensor,
    var: Tensor,
    *,
    momentum: float | None,
    var_scale: float = 1.0,
) -> None:
    """running += momentum * (batch - running), for the mean and for var * var_scale; `batches` counts the update.

    Momentum None weighs all batches alike. A batch with NaN or inf is skipped, as it would spoil the averages for good.
    """
    if momentum is None and batches is None:
        raise ValueError("momentum=None needs a count of batches, which only a layer keeps; pass a number")
    arrays_of("the running statistics", [running_mean, running_var, mean])
    targets = writable(running_mean), writable(running_var), None if batches is None else writable(batches)
    batch = mean.array.reshape(running_mean.shape), var.array.reshape(running_var.shape)
    _update_running(*targets, *batch, momentum=momentum, var_scale=var_scale)


@kernel
def _update_running(
    running_mean: Array,
    running_var: Array,
    batches: Array | None,
    mean: Array,
    var: Array,
    *,
    momentum: float | None,
    var_scale: float,
) -> None:
    xp = array_module(mean)
    healthy = (xp.isfinite(mean) & xp.isfinite(var)).all()  # an array, so that a GPU need not report back
    rate = momentum
    if batches is not None:
        batches += healthy
        rate = 1 / xp.maximum(batches, 1) if momentum is None else momentum
    for running, batch in ((running_mean, mean), (running_var, var * var_scale)):
        running += rate * xp.where(healthy, batch - running, 0)
