"""Norms by name, so that every model, command and report accepts every norm."""

import difflib
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeAlias, TypeVar

from minidl.layers.linear import Identity
from minidl.layers.module import Module
from minidl.layers.norm.batch import BatchNorm1d, BatchNorm2d, PerActivationBatchNorm
from minidl.layers.norm.dynamic_tanh import DynamicErf, DynamicTanh
from minidl.layers.norm.evonorm import EvoNormB0, EvoNormS0
from minidl.layers.norm.filter_response import FilterResponseNorm
from minidl.layers.norm.foreign import build_own
from minidl.layers.norm.ghost import GhostBatchNorm
from minidl.layers.norm.group import GroupNorm, GroupRMSNorm
from minidl.layers.norm.instance import InstanceNorm1d, InstanceNorm2d
from minidl.layers.norm.layer import LayerNorm, RMSNorm
from minidl.layers.norm.local_response import LocalResponseNorm
from minidl.layers.norm.renorm import BatchRenorm
from minidl.layers.norm.switchable import SwitchableNorm
from minidl.layers.norm.sync import SyncBatchNorm
from minidl.layers.norm.tokens import put_features_last
from minidl.layers.norm.whiten import DecorrelatedBatchNorm
from minidl.support import loading
from minidl.support.specs import as_name, build, own_builder, parse_spec
from minidl.tensor.arguments import shape_of

SampleShape: TypeAlias = tuple[Any, ...]  # H and W are None where `replace_norms` cannot know them
NormChoice: TypeAlias = str | Callable[..., Any]  # a name, a class or function that builds a norm, or an instance
Builder = TypeVar("Builder", bound=Callable[..., Module])

_builders: dict[str, Callable[..., Module]] = {}
_built_in: set[str] = set()


def register_norm(name: str) -> Callable[[Builder], Builder]:
    """Decorate a class, or a function that returns a Module, which takes one sample's shape and then its options.

    Registering a name again replaces it, as when a notebook's cell is rerun, but the built-in names are taken.
    """
    if not isinstance(name, str) or not name or name != name.strip() or ":" in name or name.lower().endswith(".py"):
        raise ValueError(f'write @register_norm("my-norm"), with no ":" and no ".py" ending in the name; got {name!r}')
    if name in _built_in:
        raise ValueError(f"{name!r} is a built-in norm; register yours under another name")

    def register(builder: Builder) -> Builder:
        _builders[name] = builder
        return builder

    return register


def norm_names() -> list[str]:
    """The names that `make_norm` knows, the built-in ones first."""
    return list(_builders)


def make_norm(name: NormChoice, shape: int | Sequence[int], *, feature_axis: int = 1, **options: Any) -> Module:
    """A new norm layer for samples of `shape`, which is (C,), (C, L) or (C, H, W).

    `name` is one of `norm_names()`, "file.py:MyNorm" or "package.module:MyNorm". Options may follow it, as in
    "group:groups=8,eps=1e-3"; those passed as keywords win. It may also be a class, or an instance to copy. A class
    with an argument called `dim`, `num_features` or the like gets C in place of the shape.

    With `feature_axis=-1` the input is tokens (N, T, D) or heads (N, H, T, D), and only D matters in `shape`. A
    built-in norm takes each token as a sample. One of your own gets the tensor whole.
    """
    sample = shape_of([shape])
    if not 1 <= len(sample) <= 3 or min(sample) < 1:
        raise ValueError(f"shape is that of one sample, (C,) or (C, H, W), without the batch axis; got {sample}")
    return build_norm(name, sample, options, feature_axis)


def build_norm(choice: NormChoice, shape: SampleShape, options: dict[str, Any], feature_axis: int) -> Module:
    if feature_axis not in (1, -1):
        raise ValueError(f"feature_axis must be 1, for (N, C, ...), or -1, for (N, ..., D); got {feature_axis!r}")
    shape = shape if feature_axis == 1 else shape[-1:]
    source, name, written_options = parse_spec(text := as_name(choice))
    builder, options = norm_builder(text), written_options | options
    is_built_in = name in _built_in and builder is _builders[name]
    try:
        if is_built_in:
            norm = build(builder, shape, **options)
        else:
            with loading.surroundings() if source else nullcontext():
                norm = build_own(builder, shape, feature_axis, **options)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        place = loading.place_of(error) if source else ""
        raise kind(f"cannot build the norm {name!r} for samples of shape {shape}{place}: {error}") from error
    if not isinstance(norm, Module):
        raise TypeError(
            f"the norm {name!r} must be an nn.Module of minidl, but is a {type(norm).__name__}. Name PyTorch code as "
            "file.py:Name, or call minidl.as_torch() before you import it."
        )
    vars(norm)["_sample_shape"] = shape  # marks the layer as a norm for `replace_norms`
    if feature_axis == -1:
        vars(norm)["_feature_axis"] = -1
        if is_built_in:
            put_features_last(norm, shape[0])
    return norm


def is_registered(module: Module) -> bool:
    return type(module) in _builders.values()


def norm_builder(text: str) -> Callable[..., Module]:
    if (own := own_builder(text, "norm")) is not None:
        return own
    name = parse_spec(text).name
    if name not in _builders:
        guess = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name.lower(), _builders, 1))
        raise ValueError(f"unknown norm {name!r}.{guess} Choose from {', '.join(_builders)}, or give file.py:MyNorm.")
    return _builders[name]


# The built-in norms


def _by_channels(layer: type[Module], **defaults: Any) -> Callable[..., Module]:
    return lambda shape, **options: build(layer, shape[0], **defaults | options)


def _batch(shape: SampleShape, **options: Any) -> Module:
    return build(BatchNorm2d if len(shape) == 3 else BatchNorm1d, shape[0], **options)


def _layer(shape: SampleShape, eps: float = 1e-5, affine: bool = True) -> Module:
    return GroupNorm(1, shape[0], eps, affine) if None in shape else LayerNorm(shape, eps, affine)


def _rms(shape: SampleShape, eps: float | None = None, affine: bool = True) -> Module:
    if None in shape:
        return GroupRMSNorm(1, shape[0], 1e-7 if eps is None else eps, affine)
    return RMSNorm(shape, eps, affine)


def _group(shape: SampleShape, groups: int | None = None, eps: float = 1e-5, affine: bool = True) -> Module:
    return GroupNorm(_default_groups(shape) if groups is None else groups, shape[0], eps, affine)


def _instance(shape: SampleShape, eps: float = 1e-5, affine: bool = True) -> Module:
    if _map_size(shape) == 1:  # a plain vector counts as a single map
        return GroupNorm(1, shape[0], eps, affine)
    return (InstanceNorm2d if len(shape) == 3 else InstanceNorm1d)(shape[0], eps, affine=affine)


def _local_response(shape: SampleShape, size: int = 5, alpha: float = 1e-4, beta: float = 0.75, k: float = 1) -> Module:
    return LocalResponseNorm(size, alpha, beta, k, num_features=shape[0])


def _evonorm_s0(shape: SampleShape, groups: int | None = None, eps: float = 1e-5) -> Module:
    return EvoNormS0(_default_groups(shape) if groups is None else groups, shape[0], eps)


def _whiten(shape: SampleShape, groups: int | None = None, **options: Any) -> Module:
    """By default, the fewest groups of at most 16 channels."""
    fewest = next(n for n in range(-(-shape[0] // 16), shape[0] + 1) if shape[0] % n == 0)
    return build(DecorrelatedBatchNorm, fewest if groups is None else groups, shape[0], **options)


def _default_groups(shape: SampleShape) -> int:
    """The most groups, up to the paper's 32, that leave each 4 channels and 16 values to take statistics of."""
    channels = shape[0]
    smallest = max(4, 16 / _map_size(shape))
    return max((n for n in range(1, 33) if channels % n == 0 and channels // n >= smallest), default=1)


def _map_size(shape: SampleShape) -> float:
    return math.inf if None in shape else math.prod(shape[1:])


_builders.update(
    {
        "batch": _batch,
        "activation": lambda shape, **options: build(PerActivationBatchNorm, shape, **options),
        "layer": _layer,
        "group": _group,
        "instance": _instance,
        "rms": _rms,
        "lrn": _local_response,
        "renorm": _by_channels(BatchRenorm, warmup_steps=100),  # the paper's 5,000 would outlast most runs here
        "ghost": _by_channels(GhostBatchNorm),
        "frn": _by_channels(FilterResponseNorm),
        "evonorm-b0": _by_channels(EvoNormB0),
        "evonorm-s0": _evonorm_s0,
        "dyt": lambda shape, alpha=0.5: DynamicTanh(shape[0], alpha, channels_last=False),
        "switchable": _by_channels(SwitchableNorm),
        "sync": _by_channels(SyncBatchNorm),
        "none": lambda shape: Identity(),
        "derf": lambda shape, alpha=0.5: DynamicErf(shape[0], alpha, channels_last=False),
        "whiten": _whiten,
    }
)
_built_in.update(_builders)
