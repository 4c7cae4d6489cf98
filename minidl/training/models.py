"""The built-in classifiers, for any image size, channel count and norm, and the user's own."""

import copy
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from minidl import layers as nn
from minidl.backend.random import default_generator, host_stream
from minidl.layers.lazy import _Lazy
from minidl.layers.norm.base import check_number
from minidl.layers.norm.statistics import in_modes
from minidl.ops.creation import randn, zeros
from minidl.support import loading
from minidl.support.specs import Given, as_name, build, own_builder, parameters_of, parse_spec
from minidl.tensor import Tensor
from minidl.tensor.modes import no_grad
from minidl.tensor.places import Shape

MakeNorm = Callable[..., nn.Module]  # from one sample's shape, and `feature_axis` if that is not 1


class Residual(nn.Module):
    """body(x) + shortcut(x)."""

    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        self.body, self.shortcut = body, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x) + self.shortcut(x)


class _Stack:
    """Grows a Sequential and follows the shape of one sample through it, which each norm needs to know."""

    def __init__(self, shape: Shape, norm: MakeNorm) -> None:
        self.layers, self.shape, self.norm = nn.Sequential(), shape, norm

    def add(self, layer: nn.Module, shape: Shape | None = None) -> "_Stack":
        self.layers.append(layer)
        self.shape = shape or self.shape
        return self

    def branch(self) -> "_Stack":
        return _Stack(self.shape, self.norm)

    def conv_norm(self, channels: int, stride: int = 1, size: int = 3) -> "_Stack":
        conv = nn.Conv2d(self.shape[0], channels, size, stride, size // 2, bias=False)
        self.add(conv, (channels, *(math.ceil(side / stride) for side in self.shape[1:])))
        return self.add(self.norm(self.shape))

    def linear(self, features: int) -> "_Stack":
        return self.add(nn.Linear(self.shape[0], features), (features,))

    def activate(self) -> "_Stack":
        """Identity holds the ReLU's place, so that the layers after it have the same keys with every norm."""
        return self.add(nn.Identity() if getattr(self.layers[-1], "includes_activation", False) else nn.ReLU())

    def unit(self, channels: int, stride: int = 1) -> "_Stack":
        return self.conv_norm(channels, stride).activate()

    def halve(self) -> "_Stack":
        channels, height, width = self.shape
        rows, columns = min(height, 2), min(width, 2)
        return self.add(nn.MaxPool2d((rows, columns)), (channels, height // rows, width // columns))

    def average(self) -> "_Stack":
        channels, height, width = self.shape
        return self.add(nn.AvgPool2d((height, width)), (channels, 1, 1))

    def flatten(self) -> "_Stack":
        return self.add(nn.Flatten(), (math.prod(self.shape),))

    def residual(self, body: "_Stack", shortcut: "_Stack | None" = None) -> "_Stack":
        return self.add(Residual(body.layers, shortcut.layers if shortcut else nn.Identity()), body.shape)


def _mlp(net: _Stack) -> None:
    net.flatten()
    for _ in range(2):
        net.linear(256).add(net.norm(net.shape)).activate()


def _cnn(net: _Stack) -> None:
    net.unit(32).halve()
    net.unit(64).halve()
    net.flatten().linear(128).activate()


def _resnet20(net: _Stack) -> None:
    net.unit(16)
    for channels in [16] * 3 + [32] * 3 + [64] * 3:
        stride = channels // net.shape[0]
        shortcut = net.branch().conv_norm(channels, stride, size=1) if stride > 1 else None
        net.residual(net.branch().unit(channels, stride).conv_norm(channels), shortcut).activate()
    net.average().flatten()


def _resnet9(net: _Stack) -> None:
    net.unit(64).unit(128).halve()
    net.residual(net.branch().unit(128).unit(128))
    net.unit(256).halve()
    net.unit(512).halve()
    net.residual(net.branch().unit(512).unit(512))
    net.average().flatten()


class _Patches(nn.Module):
    """Images (N, C, H, W) -> tokens (N, T, width), one for each square patch, with a learned position added."""

    def __init__(self, shape: Shape, size: int, width: int) -> None:
        channels, rows, columns = shape
        self.margins = 0, -columns % size, 0, -rows % size
        self.project = nn.Conv2d(channels, width, size, size)
        self.position = nn.Parameter(0.02 * randn(math.ceil(rows / size) * math.ceil(columns / size), width))

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.pad(x, self.margins) if any(self.margins) else x
        return self.project(x).flatten(2).transpose(1, 2) + self.position


class _MeanToken(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean(1)


def _vit(
    net: _Stack,
    depth: int = 4,
    width: int = 128,
    heads: int = 4,
    patch: int = 4,
    pre_norm: bool = True,
    qk_norm: bool | str | None = False,
) -> None:
    """`qk_norm` is the name of a norm for the queries and keys, or True for the model's own."""
    for name, number in {"depth": depth, "width": width, "heads": heads, "patch": patch}.items():
        check_number(name, number, least=1, whole=True)
    if not isinstance(pre_norm, bool):
        raise ValueError(f"pre_norm must be true or false, not {pre_norm!r}")
    net.add(_Patches(net.shape, patch, width))
    for _ in range(depth):
        block = nn.TransformerEncoderLayer(width, heads, 4 * width, 0, "gelu", batch_first=True, norm_first=pre_norm)
        block.norm1, block.norm2 = (net.norm((width,), feature_axis=-1) for _ in range(2))
        if qk_norm:
            own = {"name": qk_norm} if isinstance(qk_norm, str) else {}
            block.self_attn.q_norm, block.self_attn.k_norm = (
                net.norm((width // heads,), feature_axis=-1, **own) for _ in range(2)
            )
        net.add(block)
    net.add(net.norm((width,), feature_axis=-1) if pre_norm else nn.Identity()).add(_MeanToken(), (width,))


MODELS: dict[str, Callable[..., None]] = {
    "mlp": _mlp,
    "cnn": _cnn,
    "resnet20": _resnet20,
    "resnet9": _resnet9,
    "vit": _vit,
}


def usual_norm(model: str) -> str | None:
    """The norm that a built-in model has unless it is given another. A user's model keeps its own."""
    source, name, _ = parse_spec(model)
    return None if source or isinstance(model, Given) else "layer" if name == "vit" else "batch"


def build_model(name: Any, shape: Shape, num_classes: int, norm: Any = None) -> nn.Module:
    """A classifier from images (N, *shape) to scores (N, num_classes), where `shape` is (C, H, W).

    `name` is "mlp", "cnn", "resnet20", "resnet9", "vit" or "file.py:Net", and options may follow as in
    "vit:depth=6". It may also be a class, or an instance to copy. `norm` is whatever `nn.make_norm` takes.
    After one `manual_seed`, the other layers start with the same weights whatever the norm.
    """
    name, norm = as_name(name), None if norm is None else as_name(norm)
    if usual := usual_norm(name):
        net = _Stack(tuple(shape), _norm_maker(norm or usual))
        build(model_builder(name), net, **parse_spec(name).options)
        return net.linear(num_classes).layers
    return _build_own(name, tuple(shape), num_classes, norm)


def model_builder(text: str) -> Callable[..., Any]:
    if (own := own_builder(text, "model")) is not None:
        return own
    name = parse_spec(text).name
    if name not in MODELS:
        raise ValueError(f"unknown model {name!r}: choose from {', '.join(MODELS)}, or give your own as file.py:Net")
    return MODELS[name]


def _norm_maker(name: str) -> MakeNorm:
    """Norms draw from a stream of their own, so one with random weights does not shift the next layer's."""
    seed = int(host_stream().integers(2**62))

    def make(shape: Shape, feature_axis: int = 1, name: str = name) -> nn.Module:
        nonlocal seed
        seed += 1
        state = default_generator.get_state()
        default_generator.manual_seed(seed)
        try:
            return nn.make_norm(name, shape, feature_axis=feature_axis)
        finally:
            default_generator.set_state(state)

    return make


def _build_own(text: str, shape: Shape, num_classes: int, norm: str | None) -> nn.Module:
    """The constructor gets those of `shape`, `in_channels`, `num_classes` and `norm` that it names."""
    factory, (file, name, options) = model_builder(text), parse_spec(text)
    asked = [] if isinstance(factory, nn.Module) else [parameter.name for parameter in parameters_of(factory)]
    offers = {"shape": shape, "in_channels": shape[0], "num_classes": num_classes, "norm": _norm_maker(norm or "batch")}
    arguments = {key: value for key, value in offers.items() if key in asked} | options
    try:
        with loading.surroundings() if file else nullcontext():
            model = copy.deepcopy(factory) if isinstance(factory, nn.Module) else build(factory, **arguments)
    except TypeError as error:
        example = f"{file}:{name}:width=8" if file else f"functools.partial({name}, width=8)"
        raise TypeError(
            f"cannot build {name}: {error}. It is given {', '.join(offers)} if it names them; write other arguments "
            f"as {example}."
        ) from error
    if not isinstance(model, nn.Module):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise TypeError(f"{name} must give a minidl.nn.Module, but gave a {kind}. Name PyTorch code as file.py:Name.")
    if any(isinstance(layer, _Lazy) for layer in model.modules()):
        with no_grad(), in_modes(model, training=()):
            model(zeros(2, *shape))
    if norm and "norm" not in asked:
        nn.replace_norms(model, norm, example=zeros(2, *shape), verbose=False)
    return model
