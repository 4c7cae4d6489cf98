"""The built-in classifiers, for any image size, channel count and norm, and the user's own."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from minidl import layers as nn
from minidl.backend.random import default_generator, host_stream
from minidl.ops.creation import zeros
from minidl.specs import build, load_from_file, parse_spec
from minidl.tensor import Tensor
from minidl.tensor.arguments import Shape

MakeNorm = Callable[[Shape], nn.Module]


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


MODELS = {"mlp": _mlp, "cnn": _cnn, "resnet20": _resnet20, "resnet9": _resnet9}


def build_model(name: str, shape: Shape, num_classes: int, norm: str | None = None) -> nn.Module:
    """A classifier from images (N, *shape) to scores (N, num_classes), where `shape` is (C, H, W).

    `name` is "mlp", "cnn", "resnet20", "resnet9" or "file.py:Net". `norm` is whatever `nn.make_norm` takes.
    After one `manual_seed`, the other layers start with the same weights whatever the norm.
    """
    if name in MODELS:
        net = _Stack(tuple(shape), _norm_maker(norm or "batch"))
        MODELS[name](net)
        return net.linear(num_classes).layers
    file, class_name, options = parse_spec(name)
    if file is None:
        raise ValueError(f"unknown model {name!r}: choose from {', '.join(MODELS)}, or give your own as file.py:Net")
    return _build_own(file, class_name, options, tuple(shape), num_classes, norm)


def _norm_maker(name: str) -> MakeNorm:
    """Norms draw from a stream of their own, so one with random weights does not shift the next layer's."""
    seed = int(host_stream().integers(2**62))

    def make(shape: Shape) -> nn.Module:
        nonlocal seed
        seed += 1
        state = default_generator.get_state()
        default_generator.manual_seed(seed)
        try:
            return nn.make_norm(name, shape)
        finally:
            default_generator.set_state(state)

    return make


def _build_own(
    file: str, name: str, options: dict[str, Any], shape: Shape, num_classes: int, norm: str | None
) -> nn.Module:
    """The constructor gets those of `shape`, `in_channels`, `num_classes` and `norm` that it names."""
    factory = load_from_file(file, name)
    asked = inspect.signature(factory.__init__ if isinstance(factory, type) else factory).parameters  # type: ignore[misc]
    offers = {"shape": shape, "in_channels": shape[0], "num_classes": num_classes, "norm": _norm_maker(norm or "batch")}
    arguments = {key: value for key, value in offers.items() if key in asked} | options
    try:
        model = build(factory, **arguments)
    except TypeError as error:
        raise TypeError(
            f"cannot build {name}: {error}. It is given {', '.join(offers)} if it names them; write other arguments "
            f"as {file}:{name}:width=8."
        ) from error
    if not isinstance(model, nn.Module):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise TypeError(f"{name} must give a minidl.nn.Module, but gave a {kind}. Does {file} import minidl's nn?")
    if norm and "norm" not in asked:
        nn.replace_norms(model, norm, example=zeros(2, *shape))
    return model
