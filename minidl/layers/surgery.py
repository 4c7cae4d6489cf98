"""Changing the norms of a built model: swapping them for another kind, and folding batch norm away."""

import copy
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any, TypeVar

from minidl.layers.activations import ReLU
from minidl.layers.containers import Sequential
from minidl.layers.conv import Conv1d, Conv2d, ConvTranspose2d
from minidl.layers.embedding import Embedding
from minidl.layers.linear import Identity, Linear
from minidl.layers.module import Module
from minidl.layers.norm.base import Norm
from minidl.layers.norm.batch import FrozenBatchNorm, _NormBase
from minidl.layers.norm.foreign import trial
from minidl.layers.norm.layer import LayerNorm, RMSNorm
from minidl.layers.norm.registry import NormChoice, SampleShape, build_norm, is_registered
from minidl.layers.norm.statistics import in_modes
from minidl.layers.norm.sync import SyncBatchNorm
from minidl.layers.norm.tokens import Rearranged, has_features_last
from minidl.layers.parameter import Parameter
from minidl.support.nesting import leaves, map_leaves
from minidl.tensor import Tensor
from minidl.tensor.arguments import shape_of
from minidl.tensor.modes import no_grad

Model = TypeVar("Model", bound=Module)
_REMEDY = "Pass a batch of input, as in replace_norms(model, name, example=x), to give the exact shapes."


def replace_norms(
    model: Model,
    name: NormChoice,
    example: Tensor | None = None,
    *,
    feature_axis: int | None = None,
    only: type | str | Sequence[type | str] | None = None,
    verbose: bool = True,
    **options: Any,
) -> Model:
    """Swap every norm in `model` for a new `make_norm(name, ..., **options)`, in place. Make the optimizer afterwards.

    `example`, a batch of input, gives the exact shape at each norm. Without it, a norm that `make_norm` did not build
    tells only its channels, so the shape is (C,) or (C, None, None). Then "layer" and "rms" have a weight per channel.

    A new norm keeps the old one's feature axis: the last for a LayerNorm(D), and axis 1 for a BatchNorm2d(C). For a
    norm of your own, which does not say, give `feature_axis` as 1 or -1.

    `only` picks the layers to swap, by class or by a pattern of names such as "blocks.*.norm1". They may be of any
    class. Each swap is listed on stderr, unless `verbose` is False.

    Where a norm that includes an activation comes or goes, the ReLU after it in a Sequential goes or comes.
    """
    names = {module: path for path, module in model.named_modules()}
    norms = list(dict.fromkeys(norms_in(model) if only is None else _picked(model, names, only)))
    if not norms:
        raise ValueError(f"this {type(model).__name__} holds no norm to replace. Name a class of your own in only=.")
    traced, replacements = {} if example is None else _traced_shapes(model, norms, example), {}
    for old, before in _layers_before(model, norms).items():
        shape = traced.get(old) or _declared_shape(old, before)
        if shape is None:
            raise ValueError(f"cannot tell what shape reaches {old!r}. {_REMEDY}")
        axis = feature_axis or _feature_axis(old, before, shape, is_exact=old in traced)
        replacements[old] = _successor(old, shape, axis, name, options, model)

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
    if verbose:
        _tell(names, replacements)
    return model


def _tell(names: dict[Module, str], replacements: dict[Module, Module]) -> None:
    gone = {part for old in replacements for part in old.modules()}
    for module, path in names.items():
        if module in replacements:
            print(f"{path}: {_summary(module)} -> {_summary(replacements[module])}", file=sys.stderr)
        elif module not in gone and path and "Norm" in type(module).__name__:
            print(f"{path}: {_summary(module)} stays. To swap it too, name it in only=.", file=sys.stderr)


def _summary(module: Module) -> str:
    return f"{type(module).__name__} with {sum(p.numel() for p in module.parameters()):,} parameters"


def _picked(model: Module, names: dict[Module, str], only: Any) -> list[Module]:
    picked = set()
    for wanted in [only] if isinstance(only, type | str) else only:
        if not isinstance(wanted, type | str):
            raise TypeError(f"only= takes classes and patterns of names, not {wanted!r}")
        found = {
            module
            for module, path in names.items()
            if path and (fnmatchcase(path, wanted) if isinstance(wanted, str) else isinstance(module, wanted))
        }
        if not found:
            raise ValueError(f"no layer of this {type(model).__name__} matches {wanted!r}. See its named_modules().")
        picked |= found
    inner = {part for module in picked for part in module.modules() if part is not module}
    return [module for module in names if module in picked and module not in inner]


def norms_in(module: Module, ancestors: tuple[Module, ...] = ()) -> Iterator[Module]:
    """The outermost norms: a user's norm may be made of others."""
    for child in module.children():
        if isinstance(child, Norm) or "_sample_shape" in vars(child) or is_registered(child):
            yield child
        elif child not in ancestors:
            yield from norms_in(child, (*ancestors, module))


def output_features(layer: Module | None) -> tuple[int, int] | None:
    """For a layer with weights, the axis of its output that holds the features, and how many those are."""
    if isinstance(layer, Linear | Embedding):
        return -1, layer.out_features if isinstance(layer, Linear) else layer.embedding_dim
    return (1, layer.out_channels) if isinstance(layer, Conv1d | Conv2d | ConvTranspose2d) else None


def _layers_before(model: Module, norms: list[Module]) -> dict[Module, Module | None]:
    """For each norm, the last layer with weights that the model lists before it."""
    found, latest = {}, None
    for module in model.modules():
        latest = module if output_features(module) else latest
        if module in norms:
            found[module] = latest
    return found


def _declared_shape(norm: Module, before: Module | None) -> SampleShape | None:
    settings = vars(norm)
    if "_sample_shape" in settings:
        return settings["_sample_shape"]
    if shape := settings.get("shape") or (settings.get("channels_last", True) and settings.get("normalized_shape")):
        return shape_of([shape])
    axis, channels = output_features(before) or (1, None)
    ranks = getattr(norm, "_ranks", None) or [2 if axis == -1 else 3 if isinstance(before, Conv1d) else 4]
    channels = settings.get("num_features") or settings.get("num_channels") or channels
    return (channels, *[None] * (ranks[0] - 2)) if channels else None


def _feature_axis(norm: Module, before: Module | None, shape: SampleShape, is_exact: bool) -> int:
    """Where a sample is known to be one vector, the two axes are the same, and 1 is the simpler."""
    if len(shape) == 1 and is_exact and "_feature_axis" not in vars(norm):
        return 1
    built_for, hint = vars(norm).get("_sample_shape"), output_features(before)
    is_own = not isinstance(norm, Norm)
    if isinstance(norm, LayerNorm | RMSNorm) and len(shape) == 3 and trial(norm, shape[0], 1, 4) is not None:
        return 1  # a subclass for images
    if has_features_last(norm) or (is_own and built_for == shape[-1:] and built_for != shape):
        return -1
    if built_for == shape or not (is_own or isinstance(norm, LayerNorm | RMSNorm)):
        return 1
    if hint == (-1, shape[-1]) and (len(shape) == 1 or (is_own and shape[0] != shape[-1])):
        return -1
    if hint == (1, shape[0]) or len(shape) != 2:
        return 1
    raise ValueError(
        f"cannot tell which axis holds the features where {norm!r} gets samples of shape {shape}. "
        "Pass feature_axis=-1 for tokens (N, T, D), or feature_axis=1 for channels (N, C, L)."
    )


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


def _successor(old: Module, shape: SampleShape, axis: int, name: Any, options: dict[str, Any], model: Module) -> Module:
    try:
        new = build_norm(name, shape, options, axis)
    except TypeError as error:
        if None in shape and "NoneType" in str(error):
            raise ValueError(f"the norm {name!r} needs the height and width of its input. {_REMEDY}") from error
        raise
    if _activates(old) and not _activates(new):
        new = Sequential(new, getattr(old, "act", None) or ReLU())
        vars(new).update(_sample_shape=shape, includes_activation=True, _feature_axis=axis)
    floats = [t for t in (*old.parameters(), *old.buffers(), *model.parameters()) if t.is_floating_point()]
    return new.to(*floats[:1]).train(old.training)


def _activates(norm: Module) -> bool:
    """timm's norms hold their activation as `act`."""
    act = vars(norm).get("act")
    return getattr(norm, "includes_activation", False) or (isinstance(act, Module) and not isinstance(act, Identity))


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
        and type(norm).forward in (_NormBase.forward, SyncBatchNorm.forward, FrozenBatchNorm.forward)
        and isinstance(norm, _NormBase | FrozenBatchNorm)
        and norm.running_var is not None
        and norm.num_features == len(layer.weight)
        and layer.weight.ndim in (getattr(norm, "_ranks", None) or (2, 4))
        and not any(each._has_hooks() or "forward" in vars(each) for each in (layer, norm) if not _is_per_token(each))
        and not (_is_per_token(norm) and (norm._has_hooks() or type(layer) is not Linear))
    )


def _is_per_token(norm: Module) -> bool:
    return isinstance(way := vars(norm).get("forward"), Rearranged) and way.axis == -1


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
    fits_any_input = _is_per_token(norm) or getattr(norm, "_ranks", None) == (layer.weight.ndim,)
    return Identity() if fits_any_input else _Folded(layer.weight.ndim)


def _folded(layer: Any, norm: Any) -> Module:
    scale = (1 if norm.weight is None else norm.weight) / (norm.running_var + norm.eps).sqrt()
    bias = ((0 if layer.bias is None else layer.bias) - norm.running_mean) * scale
    weight = layer.weight * scale.view(-1, *[1] * (layer.weight.ndim - 1))
    layer = copy.deepcopy(layer)  # the model may use it elsewhere, without this norm
    layer.bias = Parameter((bias if norm.bias is None else bias + norm.bias).to(layer.weight.dtype))
    layer.weight = Parameter(weight.to(layer.weight.dtype))
    return layer
