"""PyTorch's first weight norms, `nn.utils.weight_norm` and `spectral_norm`.

Their tensors lie beside the layer's own, as `weight_g` and so on, and a hook computes `weight` before each call.
"""

from typing import Any

from minidl.layers import Module, Parameter
from minidl.layers.functional import normalize
from minidl.layers.norm import weights
from minidl.layers.norm.base import check_number, checked_eps
from minidl.ops.creation import randn
from minidl.tensor import Tensor
from minidl.tensor.modes import autocast


def weight_norm(module: Module, name: str = "weight", dim: int | None = 0) -> Module:
    """As `nn.weight_norm`, with the parameters `weight_g` and `weight_v`."""
    recipe = weights.WeightNorm(weights.parameter_of(module, name), dim)
    module.register_parameter(f"{name}_g", recipe.original0)
    module.register_parameter(f"{name}_v", recipe.original1)
    hook = _Rescale(module, name, recipe.dim)
    hook(module, ())
    return module


def spectral_norm(
    module: Module, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> Module:
    """As `nn.spectral_norm`, with `weight_orig`, `weight_u` and `weight_v`. It iterates only at a call of the layer."""
    check_number("n_power_iterations", n_power_iterations, least=1, whole=True)
    weight, eps = weights.parameter_of(module, name), checked_eps(eps)
    dim = weights.output_axis(module, weight, dim)
    module.register_parameter(f"{name}_orig", weight)
    for suffix, length in zip("uv", weights.as_matrix(weight, dim).shape, strict=True):
        module.register_buffer(f"{name}_{suffix}", normalize(randn(length).to(weight), dim=0, eps=eps))
    _DivideBySigma(module, name, dim, n_power_iterations, eps)
    setattr(module, name, weight.data)  # until the first call, so that nn.init reaches the parameter
    return module


def remove_norm(module: Module, name: str = "weight") -> Module:
    """Turn a weight under one of these norms back into a plain parameter, with the value that it has in evaluation."""
    for hook in module._hooks["pre"].values():
        if isinstance(hook, _Hook) and hook.name == name:
            setattr(module, name, Parameter(hook.compute(module, is_training=False).detach()))
            for suffix in hook.newer_names:
                delattr(module, f"{name}_{suffix}")
            for handle in hook.handles:
                handle.remove()
            return module
    raise ValueError(f"{type(module).__name__}.{name} is not under nn.utils.weight_norm or spectral_norm")


class _Hook:
    """Takes the place of the parameter `name` in the module that it is made for."""

    newer_names: dict[str, str]

    def __init__(self, module: Module, name: str, dim: Any) -> None:
        self.name, self.dim = name, dim
        delattr(module, name)
        self.handles = [module.register_forward_pre_hook(self), module.register_load_state_dict_pre_hook(self.rename)]

    def compute(self, module: Module, is_training: bool) -> Tensor:
        raise NotImplementedError

    def tensors(self, module: Module) -> list[Tensor]:
        return [getattr(module, f"{self.name}_{suffix}") for suffix in self.newer_names]

    def __call__(self, module: Module, _args: Any) -> None:
        setattr(module, self.name, weights.read_only(self.compute(module, module.training), self.name))

    def rename(self, _module: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """minidl 0.2 saved the newer keys for these functions too."""
        for suffix, newer in self.newer_names.items():
            if (key := f"{prefix}parametrizations.{self.name}.{newer}") in state:
                state[f"{prefix}{self.name}_{suffix}"] = state.pop(key)


class _Rescale(_Hook):
    newer_names = weights.WEIGHT_NORM_KEYS

    def compute(self, module: Module, is_training: bool) -> Tensor:
        g, v = self.tensors(module)
        return weights.rescaled(g, v, self.dim)


class _DivideBySigma(_Hook):
    newer_names = weights.SPECTRAL_NORM_KEYS

    def __init__(self, module: Module, name: str, dim: int, iterations: int, eps: float) -> None:
        super().__init__(module, name, dim)
        self.iterations, self.eps = iterations, eps

    @autocast(False)
    def compute(self, module: Module, is_training: bool) -> Tensor:
        weight, u, v = self.tensors(module)
        matrix = weights.as_matrix(weight, self.dim)
        if is_training:
            weights.iterate(matrix.T, v, u, self.iterations, self.eps)  # this form updates v first
        return weight / u.clone().dot(matrix @ v.clone())
