"""Measurements of any model on one batch. Each runs the model in the mode it is in, and leaves it as it was."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minidl.autograd import grad
from minidl.lab.borrowing import borrowed
from minidl.layers import Module
from minidl.layers.functional import cross_entropy
from minidl.layers.norm.base import Norm
from minidl.layers.norm.tokens import has_features_last, with_channels_second
from minidl.layers.surgery import output_features
from minidl.ops.creation import tensor
from minidl.tensor import Tensor
from minidl.tensor.modes import enable_grad, no_grad

Loss = Callable[[Any, Any], Tensor]


class ChannelStatistics(NamedTuple):
    """The `mean` and `var` of each channel of one layer's output, both of shape (C,)."""

    layer: str
    kind: str
    mean: np.ndarray
    var: np.ndarray


class StatisticsGap(NamedTuple):
    """One layer's running statistics beside those of its input, each of shape (C,), or None where it keeps none."""

    layer: str
    running_mean: np.ndarray | None
    running_var: np.ndarray | None
    batch_mean: np.ndarray
    batch_var: np.ndarray


class LayerSizes(NamedTuple):
    """The root mean square of a layer's output, and the length of the gradient of its weight."""

    layer: str
    activation: float
    gradient: float


class GradientPath(NamedTuple):
    """With g the gradient at the weights w: L(w - step * g) and |gradient(w - step * g) - g|, one for each step."""

    loss: float
    gradient_norm: float
    steps: np.ndarray
    losses: np.ndarray
    gradient_changes: np.ndarray


def channel_statistics(model: Module, inputs: Tensor) -> list[ChannelStatistics]:
    """The mean and biased variance of each feature of each layer's output, in the order in which they are computed.

    A block is listed after the layers in it, and a layer that runs twice is listed twice. The features are on
    axis 1 after a convolution, and on the last axis after a linear layer, an embedding or a norm for tokens.
    """
    found, latest = [], (1, 0)  # the axis and number of features, as of the last layer that told

    def note(name: str, layer: Module, _: Any, output: Any) -> None:
        nonlocal latest
        if isinstance(output, Tensor) and output.ndim >= 2:
            own_axis = -1 if has_features_last(layer) else 1 if isinstance(layer, Norm) else 0
            axis, count = output_features(layer) or ((own_axis, output.shape[own_axis]) if own_axis else latest)
            axis = -axis if output.shape[axis] != count == output.shape[-axis] else axis  # after a transpose
            latest, output = (axis, count), output.flatten(0, -2) if axis == -1 else output
            found.append(ChannelStatistics(name, type(layer).__name__, *_moments(output, output.shape[1])))

    with borrowed(model), no_grad():
        for name, layer in model.named_modules():
            layer.register_forward_hook(partial(note, name))
        model(inputs)
    return found


def statistics_gap(model: Module, inputs: Tensor) -> list[StatisticsGap]:
    """For each layer with a `running_mean` or `running_var`: those, and the mean and unbiased variance of its input.

    The running statistics are the ones from before this batch.
    """
    found = []

    def note(name: str, running: list[np.ndarray | None], layer: Module, arguments: tuple[Tensor, ...]) -> None:
        count = next(len(vector) for vector in running if vector is not None)
        x = with_channels_second(layer, arguments[0])
        found.append(StatisticsGap(name, running[0], running[1], *_moments(x, count, correction=1)))

    with borrowed(model), no_grad():
        for name, layer in model.named_modules():
            held = [getattr(layer, statistic, None) for statistic in ("running_mean", "running_var")]
            if any(isinstance(vector, Tensor) for vector in held):
                running = [None if vector is None else _flat([vector]) for vector in held]
                layer.register_forward_pre_hook(partial(note, name, running))
        model(inputs)
    return found


def sizes_by_depth(model: Module, inputs: Tensor, targets: Any, loss: Loss = cross_entropy) -> list[LayerSizes]:
    """For each convolution, linear layer and embedding that trains, in the order in which they first run."""
    layers = {layer: name for name, layer in model.named_modules() if output_features(layer)}
    sizes: dict[Any, float] = {}

    def note(layer: Module, _: Any, output: Tensor) -> None:
        if any(parameter.requires_grad for parameter in layer.parameters()):
            sizes.setdefault(layer, float(np.sqrt(np.mean(_flat([output]) ** 2))))

    with borrowed(model), enable_grad():
        for layer in layers:
            layer.register_forward_hook(note)
        value = loss(model(inputs), targets)
        weights = [max(_trained_parameters(layer), key=Tensor.numel) for layer in sizes]
        lengths = [float(np.linalg.norm(_flat([each]))) for each in _gradients(value, weights)] if weights else []
    return [LayerSizes(layers[layer], sizes[layer], length) for layer, length in zip(sizes, lengths, strict=True)]


def along_gradient(
    model: Module, inputs: Tensor, targets: Any, steps: Sequence[float], loss: Loss = cross_entropy
) -> GradientPath:
    """How `loss(model(inputs), targets)` and its gradient change after a plain gradient step of each size in `steps`.

    Every step starts from the model's own weights and buffers, and meets the same dropout masks.
    """
    parameters = _trained_parameters(model)

    def measure(change: np.ndarray | None) -> tuple[float, np.ndarray]:
        with borrowed(model), enable_grad():
            if change is not None:
                for parameter, part in zip(parameters, _shaped_like(parameters, change), strict=True):
                    parameter.data.add_(part)
            value = loss(model(inputs), targets)
            return value.item(), _flat(_gradients(value, parameters))

    start, gradient = measure(None)
    losses, changes = np.empty(len(steps)), np.empty(len(steps))
    for i, step in enumerate(steps):
        losses[i], moved = measure(-step * gradient)
        changes[i] = np.linalg.norm(moved - gradient)
    return GradientPath(start, float(np.linalg.norm(gradient)), np.array(steps, float), losses, changes)


def top_hessian_eigenvalue(
    model: Module, inputs: Tensor, targets: Any, loss: Loss = cross_entropy, *, tolerance: float = 1e-3
) -> float:
    """The largest eigenvalue of the Hessian of `loss(model(inputs), targets)` in the trained parameters.

    It is the most positive one, not the largest in magnitude. Lanczos iteration finds it from Hessian-vector
    products, to the relative `tolerance`.
    """
    from scipy.sparse.linalg import LinearOperator, eigsh

    parameters = _trained_parameters(model)
    with borrowed(model), enable_grad():
        gradients = _gradients(loss(model(inputs), targets), parameters, create_graph=True)

        def times_hessian(vector: np.ndarray) -> np.ndarray:
            parts = zip(gradients, _shaped_like(parameters, vector), strict=True)
            slope = sum(((gradient * part).sum() for gradient, part in parts), start=gradients[0].new_zeros(()))
            product = _flat(_gradients(slope, parameters, retain_graph=True)) if slope.requires_grad else 0 * vector
            if not np.isfinite(product).all():
                raise RuntimeError("the Hessian holds NaN or inf. Find the op at fault with minidl.detect_anomaly().")
            return product

        size = sum(parameter.numel() for parameter in parameters)
        start = np.random.default_rng(0).normal(size=size)
        first = times_hessian(start)
        if size == 1 or not first.any():  # the two cases that ARPACK refuses
            return float(first[0] / start[0])
        hessian = LinearOperator((size, size), matvec=times_hessian, dtype=np.float64)
        return float(eigsh(hessian, k=1, which="LA", v0=start, tol=tolerance, return_eigenvectors=False)[0])


def _moments(x: Tensor, count: int, correction: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Statistics for each channel or, if `count` says so, for each element of a sample."""
    values = x.detach().cpu().numpy().astype(np.float64)
    axes = (0, *range(2, x.ndim)) if count == x.shape[1] else (0,)
    return values.mean(axes).ravel(), values.var(axes, ddof=correction).ravel()


def _trained_parameters(model: Module) -> list[Tensor]:
    parameters: list[Tensor] = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ValueError(f"this {type(model).__name__} has no parameter that requires grad; call requires_grad_()")
    return parameters


def _gradients(value: Tensor, parameters: list[Tensor], **options: bool) -> list[Tensor]:
    found = grad(value, parameters, None, allow_unused=True, **options)
    return [p.new_zeros(p.shape) if g is None else g for p, g in zip(parameters, found, strict=True)]


def _flat(tensors: Sequence[Tensor]) -> np.ndarray:
    return np.concatenate([part.detach().cpu().numpy().ravel() for part in tensors], dtype=np.float64)


def _shaped_like(parameters: list[Tensor], vector: np.ndarray) -> list[Tensor]:
    parts = np.split(vector, np.cumsum([parameter.numel() for parameter in parameters])[:-1])
    return [tensor(part.reshape(p.shape), p.dtype, p.device) for p, part in zip(parameters, parts, strict=True)]
