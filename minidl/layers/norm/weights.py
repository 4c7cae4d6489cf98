"""Norms of a layer's weight, which is then computed afresh at each use. The state_dict keys are PyTorch's."""

from typing import Any, TypeVar

from minidl.layers.conv import ConvTranspose2d
from minidl.layers.distances import normalize as unit
from minidl.layers.module import Module
from minidl.layers.norm.base import check_number, checked_eps
from minidl.layers.parameter import Parameter
from minidl.ops.creation import randn
from minidl.ops.normalization import normalize_over
from minidl.tensor import Tensor
from minidl.tensor.arguments import axis_of
from minidl.tensor.dtypes import widened
from minidl.tensor.modes import autocast, no_grad

Layer = TypeVar("Layer", bound=Module)

# PyTorch's first forms of two norms stored their tensors as weight_g and so on. These are their places now.
WEIGHT_NORM_KEYS = {"g": "original0", "v": "original1"}
SPECTRAL_NORM_KEYS = {"orig": "original", "u": "0._u", "v": "0._v"}


def weight_norm(module: Layer, name: str = "weight", dim: int | None = 0) -> Layer:
    """Learn the weight as g * v / |v|, with one length g for each index of `dim`, or one in all (arXiv:1602.07868).

    The layer is changed in place and returned, and computes what it did before.
    """
    return _parametrize(module, name, WeightNorm(parameter_of(module, name), dim))


def spectral_norm(
    module: Layer, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Layer:
    """Divide the weight by its largest singular value, as a matrix with rows along `dim` (arXiv:1802.05957).

    Each use in training refines the estimate. `dim` defaults to the output axis. The layer is changed in place.
    """
    check_number("n_power_iterations", n_power_iterations, least=1, whole=True)
    weight = parameter_of(module, name)
    estimate = _DivideBySigma(weight, output_axis(module, weight, dim), n_power_iterations, checked_eps(eps))
    return _parametrize(module, name, _Transformed(weight, estimate))


def weight_standardization(module: Layer, name: str = "weight", eps: float = 1e-5, dim: int | None = None) -> Layer:
    """Use (W - mean) / sqrt(var + eps), over the fan-in of each output channel (arXiv:1903.10520).

    It is meant for a convolution that a norm follows. `dim` defaults to the output axis. The layer is changed in place.
    """
    weight = parameter_of(module, name)
    axis = output_axis(module, weight, dim)
    if weight.numel() < 2 * weight.shape[axis]:
        raise ValueError(f"a weight of shape {weight.shape} has one value an output, which would be standardized to 0")
    return _parametrize(module, name, _Transformed(weight, _Standardize(axis, checked_eps(eps))))


@no_grad()
def remove_parametrizations(module: Layer, tensor_name: str = "weight") -> Layer:
    """Turn a weight under one of these norms back into a plain parameter, with the value that it has in evaluation."""
    held = vars(module).get("parametrizations")
    if held is None or tensor_name not in vars(held):
        raise ValueError(f"{type(module).__name__}.{tensor_name} is not under a weight norm")
    recipe = getattr(held, tensor_name).eval()
    weight = Parameter(recipe(), any(parameter.requires_grad for parameter in recipe.parameters()))
    delattr(held, tensor_name)
    _install_properties(module)
    setattr(module, tensor_name, weight)
    return module


class WeightNorm(Module):
    def __init__(self, weight: Parameter, dim: int | None) -> None:
        self.dim = None if dim is None else axis_of(dim, weight.ndim)
        self.original0 = Parameter(_length(weight.detach(), self.dim).to(weight.dtype), weight.requires_grad)  # g
        self.original1 = weight  # v
        if not self.original0.all():
            raise ValueError("weight norm needs a direction, but part of this weight is all zeros; initialize it first")

    def forward(self) -> Tensor:
        return rescaled(self.original0, self.original1, self.dim)


def _length(v: Tensor, dim: int | None) -> Tensor:
    others = [axis for axis in range(v.ndim) if axis != dim]
    return widened(v).square().sum(others, keepdim=dim is not None).sqrt() if others else widened(v).abs()


def rescaled(g: Tensor, v: Tensor, dim: int | None) -> Tensor:
    """g * v / |v|"""
    return (v * (g / _length(v, dim))).to(v.dtype)


class _Transformed(Module):
    def __init__(self, weight: Parameter, transform: Module) -> None:
        self.original = weight
        self.add_module("0", transform)

    def forward(self) -> Tensor:
        return getattr(self, "0")(self.original)


class _Standardize(Module):
    def __init__(self, dim: int, eps: float) -> None:
        self.dim, self.eps = dim, eps

    def forward(self, weight: Tensor) -> Tensor:
        fan_in = tuple(axis for axis in range(weight.ndim) if axis != self.dim)
        return normalize_over(weight, None, None, axes=fan_in, eps=self.eps)[0]


class _DivideBySigma(Module):
    _u: Tensor
    _v: Tensor

    def __init__(self, weight: Tensor, dim: int, n_power_iterations: int, eps: float) -> None:
        self.dim, self.n_power_iterations, self.eps = dim, n_power_iterations, eps
        matrix = as_matrix(weight, dim)
        for name, length in zip(("_u", "_v"), matrix.shape, strict=True):
            self.register_buffer(name, unit(randn(length).to(matrix), dim=0, eps=eps))
        iterate(matrix, self._u, self._v, 15, eps)

    @autocast(False)
    def forward(self, weight: Tensor) -> Tensor:
        matrix = as_matrix(weight, self.dim)
        if self.training:
            iterate(matrix, self._u, self._v, self.n_power_iterations, self.eps)
        u, v = self._u.clone(), self._v.clone()  # a GAN iterates again before this call's backward pass
        return weight / u.dot(matrix @ v)


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    """With a row for each index of `dim`."""
    others = [axis for axis in range(weight.ndim) if axis != dim]
    return weight.permute(dim, *others).reshape(weight.shape[dim], -1)


@no_grad()
@autocast(False)
def iterate(matrix: Tensor, u: Tensor, v: Tensor, times: int, eps: float) -> None:
    """Move u and v toward the first singular vectors, in place."""
    new_u, new_v = u, v
    for _ in range(times):
        new_u = unit(matrix @ new_v, dim=0, eps=eps)
        new_v = unit(matrix.T @ new_u, dim=0, eps=eps)
    healthy = new_v.norm() > 0  # from NaN or zeros the iteration would never recover
    u.copy_(new_u.where(healthy, u))
    v.copy_(new_v.where(healthy, v))


def parameter_of(module: Module, name: str) -> Parameter:
    weight = vars(module).get(name)
    if isinstance(weight, Parameter):
        return weight
    if name in vars(vars(module).get("parametrizations", Module())):
        raise ValueError(
            f"{type(module).__name__}.{name} is under a weight norm already; remove_parametrizations first"
        )
    raise ValueError(f"{type(module).__name__} has no parameter {name!r}; pass one layer, such as a Linear or Conv2d")


def output_axis(module: Module, weight: Tensor, dim: int | None) -> int:
    if dim is None:
        return 1 if isinstance(module, ConvTranspose2d) else 0
    return axis_of(dim, weight.ndim)


def _parametrize(module: Layer, name: str, recipe: Module) -> Layer:
    if "parametrizations" not in vars(module):
        module.add_module("parametrizations", Module())
    vars(module)["parametrizations"].add_module(name, recipe.train(module.training))
    delattr(module, name)
    _install_properties(module)
    return module


def _install_properties(module: Module) -> None:
    """Give the layer a class of its own, in which reading a parametrized attribute runs its recipe."""
    plain = vars(type(module)).get("_plain_class", type(module))
    properties = {name: _computed(name) for name, _ in vars(module)["parametrizations"].named_children()}
    if properties:
        members = {**properties, "_plain_class": plain, "_load_from_state_dict": _load_older_keys_too}
        module.__class__ = type(f"Parametrized{plain.__name__}", (plain,), members)
    else:
        module.__class__ = plain
        delattr(module, "parametrizations")


def _advice(name: str) -> str:
    return (
        f"{name} is computed at each use, so a write to it would be lost. Initialize the layer before you apply the "
        "norm, change the tensors in layer.named_parameters(), or work on a clone()."
    )


def read_only(weight: Tensor, name: str) -> Tensor:
    """Make a computed weight refuse writes."""
    weight._storage.read_only = _advice(name)
    return weight


def _computed(name: str) -> property:
    def refuse(module: Module, value: Any) -> None:
        raise TypeError(_advice(name))

    return property(lambda module: read_only(getattr(module.parametrizations, name)(), name), refuse)


def _load_older_keys_too(module: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    for name, recipe in module.parametrizations.named_children():
        older = WEIGHT_NORM_KEYS if isinstance(recipe, WeightNorm) else SPECTRAL_NORM_KEYS
        if all(f"{prefix}{name}_{old}" in state for old in older):
            for old, new in older.items():
                state[f"{prefix}parametrizations.{name}.{new}"] = state.pop(f"{prefix}{name}_{old}")
    module._plain_class._load_from_state_dict(module, state, prefix, *rest)
