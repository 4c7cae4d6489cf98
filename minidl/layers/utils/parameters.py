"""Clipping gradients, and treating all parameters as one vector."""

from collections.abc import Iterable

from minidl.autograd.gradients import as_tuple
from minidl.ops.creation import zeros
from minidl.ops.shapes import cat, stack
from minidl.tensor import Tensor
from minidl.tensor.arguments import checked
from minidl.tensor.dtypes import widened
from minidl.tensor.modes import no_grad


def _listed(parameters: Tensor | Iterable[Tensor]) -> tuple[Tensor, ...]:
    listed = as_tuple(parameters)
    if not listed:
        raise ValueError(
            "got no parameters. model.parameters() is a generator and can be used only once: call it again."
        )
    if not all(isinstance(p, Tensor) for p in listed):
        raise TypeError("parameters must be Tensors, such as those from model.parameters()")
    return listed


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [p.grad for p in dict.fromkeys(_listed(parameters)) if p.grad is not None]


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale all gradients by min(1, max_norm / (norm + 1e-6)), their norm taken as one vector's. Returns that norm."""
    gradients = _gradients(parameters)
    if not gradients:
        return zeros(())
    total = stack([widened(g).norm(float(norm_type)) for g in gradients]).norm(float(norm_type))
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the gradients' norm is {total}. Find the op that caused it with minidl.detect_anomaly().")
    scale = (max_norm / (total + 1e-6)).clamp(max=1)
    for gradient in gradients:
        gradient.mul_(scale)
    return total


@no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None) -> None:
    """Hold every value of every gradient between -clip_value and clip_value."""
    for gradient in _gradients(parameters):
        gradient.clamp_(-clip_value, clip_value)


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """All values in one vector, which stays on the tape."""
    return cat([p.flatten() for p in _listed(parameters)])


@checked
def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Give the parameters copies of the values in `vec`, in the order of `parameters_to_vector`."""
    listed = _listed(parameters)
    sizes = [p.numel() for p in listed]
    if vec.shape != (sum(sizes),):
        raise ValueError(f"the parameters hold {sum(sizes)} values, but the vector has shape {vec.shape}")
    for parameter, values in zip(listed, vec.detach().split(sizes), strict=True):
        parameter.data = values.view(parameter.shape).to(parameter).clone()
