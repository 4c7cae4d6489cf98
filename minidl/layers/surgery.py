"""Changing the norms of a built model: swapping them for another kind, and folding batch norm away."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from typing import Any, TypeVar

from minidl.layers.activations import ReLU
from minidl.layers.containers import Sequential
from minidl.layers.conv import Conv2d, ConvTranspose2d
from minidl.layers.linear import Identity, Linear
from minidl.layers.module import Module, Parameter
from minidl.layers.norm.base import Norm
from minidl.layers.norm.batch import FrozenBatchNorm, _BatchNorm
from minidl.layers.norm.registry import SampleShape, build_norm, is_registered
from minidl.layers.norm.statistics import in_modes
from minidl.nesting import leaves, map_leaves
from minidl.tensor import Tensor
from minidl.tensor.modes import no_grad

Model = TypeVar("Model", bound=Module)


def replace_norms(model: Model, name: str, example: Tensor | None = None, **options: Any) -> Model:
    """Swap every norm in `model` for a new `make_norm(name, ..., **options)`, in place. Make the optimizer afterwards.

    `example`, a batch of input, gives the exact shape at each norm. Without it, a norm that `make_norm` did not build
    tells only its channels, so the shape is (C,) or (C, None, None). Then "layer" and "rms" have a weight per channel.

    Where a norm that includes an activation comes or goes, the ReLU after it in a Sequential goes or comes.
    """
    norms = list(dict.fromkeys(_norms_in(model)))
    if not norms:
        raise ValueError(f"this {type(model).__name__} holds no norm to replace")
    shapes = _guessed_shapes(model, norms) | ({} if example is None else _traced_shapes(model, norms, example))
    replacements = {old: _successor(old, shapes.get(old), name, options, model) for old in norms}

    for module in list(model.modules()):
        if isinstance(module, Sequential):
            for i, (layer, after) in enumerate(pairwise(list(module))):
                if layer in replacements and _activates(replacements[layer]) and type(after) is ReLU:
                    module[i + 1] = Identity().train(after.training)
        for attribute, value in list(vars(module).items()):
            if any(isinstance(member, Module) and member in replacements for _, member in leaves(value)):
                swapped = map_leaves(lambda x: replacements.get(x, x) if isinstance(x, Module) else x, value)
                if isinstance(value, list):
                    value[:] = swapped  # others may hold this container too
                elif isinstance(value, dict):
                    value.update(swapped)
                else:
                    vars(module)[attribute] = swapped
    return model


def _norms_in(module: Module, ancestors: tuple[Module, ...] = ()) -> Iterator[Module]:
    """The outermost norms: a user's norm may be made of others."""
    for child in module.children():
        if isinstance(child, Norm) or "_sample_shape" in vars(child) or is_registered(child):
            yield child
        elif child not in ancestors:
            yield from _norms_in(child, (*ancestors, module))


def _guessed_shapes(model: Module, norms: list[Module]) -> dict[Module, SampleShape]:
    shapes: dict[Module, SampleShape] = {}
    channels, map_size = None, (None, None)  # of what the latest weight layer puts out
    for module in model.modules():
        if isinstance(module, Linear):
            channels, map_size = module.out_features, ()  # type: ignore[assignment]
        elif isinstance(module, Conv2d | ConvTranspose2d):
            channels, map_size = module.out_channels, (None, None)
        elif module in norms and (shape := _declared_shape(module, channels, map_size)):
            shapes[module] = shape
    return shapes


def _declared_shape(norm: Module, channels: int | None, map_size: SampleShape) -> SampleShape | None:
    settings = vars(norm)
    if "_sample_shape" in settings:
        return settings["_sample_shape"]
    if shape := settings.get("shape") or (settings.get("channels_last", True) and settings.get("normalized_shape")):
        return shape
    if ranks := getattr(norm, "_ranks", None):
        map_size = (None,) * (ranks[0] - 2)
    channels = settings.get("num_features") or settings.get("num_channels") or channels
    return (channels, *map_size) if channels else None


@no_grad()
def _traced_shapes(model: Module, norms: list[Module], example: Tensor) -> dict[Module, SampleShape]:
    shapes: dict[Module, SampleShape] = {}

    def note(norm: Module, inputs: tuple[Tensor, ...]) -> None:
        shapes[norm] = inputs[0].shape[1:]

    with in_modes(model, training=()), ExitStack() as hooks:
        for norm in norms:
            hooks.callback(norm.register_forward_pre_hook(note).remove)
        model(example)
    return shapes


def _successor(old: Module, shape: SampleShape | None, name: str, options: dict[str, Any], model: Module) -> Module:
    remedy = "Pass a batch of input, as in replace_norms(model, name, example=x), to give the exact shapes."
    if shape is None:
        raise ValueError(f"cannot tell what shape reaches {old!r}. {remedy}")
    try:
        new = build_norm(name, shape, options)
    except TypeError as error:
        if None in shape and "NoneType" in str(error):
            raise ValueError(f"the norm {name!r} needs the height and width of its input. {remedy}") from error
        raise
    if _activates(old) and not _activates(new):
        new = Sequential(new, ReLU())
        vars(new).update(_sample_shape=shape, includes_activation=True)
    floats = [t for t in (*old.parameters(), *old.buffers(), *model.parameters()) if t.is_floating_point()]
    return new.to(*floats[:1]).train(old.training)


def _activates(norm: Module) -> bool:
    return getattr(norm, "includes_activation", False)


@no_grad()
def fold_batch_norm(model: Model) -> Model:
    """A copy of `model` for evaluation, in which each Conv2d or Linear has taken in the batch norm that follows it.

    With s = weight / sqrt(running_var + eps), the layer gets W * s and (b - running_mean) * s + bias, and the norm
    becomes an Identity. Only neighbours in a Sequential are folded, and a Linear's output must be (N, C).
    """
    folded, pairs = copy.deepcopy(model).eval(), 0
    for module in list(folded.modules()):
        if type(module).forward is Sequential.forward and isinstance(module, Sequential):
            for i, (layer, norm) in enumerate(pairwise(list(module))):
                if _can_fold(layer, norm):
                    module[i], module[i + 1] = _folded(layer, norm), _placeholder(layer, norm).eval()
                    pairs += 1
    if not pairs:
        raise ValueError("nothing to fold: no Conv2d or Linear is followed by a batch norm in a Sequential")
    return folded


def _can_fold(layer: Any, norm: Any) -> bool:
    # A subclass with its own forward, a weight norm or a hook could make the pair anything but affine.
    return (
        type(layer) in (Conv2d, Linear)
        and type(norm).forward in (_BatchNorm.forward, FrozenBatchNorm.forward)
        and isinstance(norm, _BatchNorm | FrozenBatchNorm)
        and norm.running_var is not None
        and norm.num_features == len(layer.weight)
        and layer.weight.ndim in (getattr(norm, "_ranks", None) or (2, 4))
        and not any(each._has_hooks() or "forward" in vars(each) for each in (layer, norm))
    )


class _Folded(Identity):
    """Stands where a norm was, and refuses input whose axis 1 is not the one that took the norm in."""

    def __init__(self, ndim: int) -> None:
        self.ndim = ndim

    def forward(self, x: Any) -> Any:
        if x.ndim != self.ndim:
            raise ValueError(
                f"a batch norm was folded into the layer before it, which is right only for {self.ndim}-d output, "
                f"but that layer gave shape {x.shape}. Use the model as it was before fold_batch_norm."
            )
        return x


def _placeholder(layer: Any, norm: Any) -> Module:
    return Identity() if getattr(norm, "_ranks", None) == (layer.weight.ndim,) else _Folded(layer.weight.ndim)


def _folded(layer: Any, norm: Any) -> Module:
    scale = (1 if norm.weight is None else norm.weight) / (norm.running_var + norm.eps).sqrt()
    bias = ((0 if layer.bias is None else layer.bias) - norm.running_mean) * scale
    weight = layer.weight * scale.view(-1, *[1] * (layer.weight.ndim - 1))
    layer = copy.deepcopy(layer)  # the model may use it elsewhere, without this norm
    layer.bias = Parameter((bias if norm.bias is None else bias + norm.bias).to(layer.weight.dtype))
    layer.weight = Parameter(weight.to(layer.weight.dtype))
    return layer
