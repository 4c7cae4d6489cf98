"""Building a user's norm, and fitting it to its place without changing what it computes.

One written for minidl takes a sample's shape, and one written for PyTorch the number of features. Trial calls show on
which axis it takes those.
"""

import copy
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from minidl.backend.random import default_generator
from minidl.layers.module import Module
from minidl.layers.norm.tokens import Rearranged
from minidl.ops.creation import arange
from minidl.support.specs import build, parameters_of
from minidl.tensor import Tensor
from minidl.tensor.modes import no_grad

# What a norm calls its number of features. The name also hints at the axis on which it expects them.
_LAST = {"dim", "d", "d_model", "n_embd", "embed_dim", "embedding_dim", "hidden_size", "hidden_dim", "ndim", "width"}
_SECOND = {"num_features", "n_features", "features", "num_channels", "n_channels", "channels", "in_channels", "planes"}
_OTHER_COUNT = re.compile(
    r"(n|num|in|input|out)?_?(channel|chan|ch|plane|feature|feat|dim)s?(_num|_size)?|normalized_shape"
)
_SETTING = re.compile(r"eps\w*|p|\w*groups?(_\w+)?|momentum|alpha|beta|gamma|affine|axis|axes|dims")

TRIES = 8  # since a stochastic norm may hand its input on untouched

# True while the model of a run of format 1 or 2 is built. Its norms got each token or pixel as a sample.
as_in_old_runs = ContextVar("as_in_old_runs", default=False)


def build_own(
    builder: Callable[..., Any],
    shape: tuple[Any, ...],
    axis: int,
    /,
    *,
    takes_shape: bool = False,
    own_axis: int | None = None,
    per_token: bool = False,
    **options: Any,
) -> Any:
    """A norm for samples of `shape`, whose features are on `axis`. Its `_reading` says how it was built and placed."""
    if own_axis not in (None, 1, -1):
        raise ValueError(f"own_axis must be 1, for (N, C, ...), or -1, for (N, ..., D); got {own_axis!r}")
    norm, sizes = _construct(builder, shape, takes_shape, axis == -1 or len(shape) == 1, options)
    if not isinstance(norm, Module):
        return norm
    name, size = next(iter(sizes.items()), ("", None))
    if as_in_old_runs.get():
        per_token = axis == -1 or (len(shape) > 1 and isinstance(size, int) and _was_per_pixel(norm, name, shape))
    if per_token:
        vars(norm)["forward"] = Rearranged(norm, shape[0], axis, 1, rank=2)
    elif own_axis or axis == -1 or (len(shape) > 1 and size != shape and not as_in_old_runs.get()):
        way = _way_in(norm, shape, axis, own_axis, name, size == shape)
        if way != (axis, None):
            vars(norm)["forward"] = Rearranged(norm, shape[0], axis, *way)
    call = ", ".join(f"{key}={value!r}" for key, value in (sizes | options).items())
    where = vars(norm).get("forward") or f"gets its input whole, with the features on axis {axis}"
    vars(norm)["_reading"] = f"{getattr(builder, '__name__', type(norm).__name__)}({call}) {where}"
    return norm


def _construct(
    builder: Callable[..., Any], shape: tuple[Any, ...], takes_shape: bool, is_last: bool, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The norm, and the arguments that it got besides `options`. An instance is copied."""
    if isinstance(builder, Module):
        if options:
            raise TypeError(f"an instance has its options already. Pass its class to set {next(iter(options))}")
        return copy.deepcopy(builder), {}
    parameters = _named_parameters(builder)
    free = [p for p in parameters if p.name not in options and p.kind is not p.VAR_KEYWORD]
    if takes_shape or as_in_old_runs.get():
        size = free[0].name, shape[0] if free[0].name in _LAST | _SECOND and not takes_shape else shape
    elif not (size := _size_argument(free, parameters, shape, _is_for_pytorch(builder))):  # type: ignore[assignment]
        return build(builder, **options), {}
    name, value = size
    placement = {p.name: is_last for p in free if p.name == "channels_last" and p.default is p.empty}

    def call(value: Any) -> tuple[Any, dict[str, Any]]:
        is_by_position = name == parameters[0].name and parameters[0].kind is not inspect.Parameter.KEYWORD_ONLY
        args, named = ([value], placement) if is_by_position else ([], {name: value} | placement)
        return build(builder, *args, **named, **options), {name: value} | placement

    try:
        return call(value)
    except TypeError as error:
        if "subscriptable" not in str(error) and not as_in_old_runs.get():
            raise
        return call(shape)  # it takes a shape after all, as in dim[0]


def _named_parameters(builder: Callable[..., Any]) -> list[inspect.Parameter]:
    """A class that only passes its `*args` on has those of its base."""
    own = parameters_of(builder)
    if isinstance(builder, type) and builder is not object and own and own[0].kind is own[0].VAR_POSITIONAL:
        return _named_parameters(builder.__mro__[1]) or own
    return own


def _size_argument(
    free: list[inspect.Parameter], parameters: list[inspect.Parameter], shape: tuple[Any, ...], is_for_pytorch: bool
) -> tuple[str, Any] | None:
    """The name of the parameter that takes the shape or the number of features, and which of the two."""
    for parameter in free:
        name, default = parameter.name, parameter.default
        if name in ("dim", "dims", "d") and (isinstance(default, tuple | list) or default in range(-4, 5)):
            continue  # an axis
        if name in _LAST | _SECOND or (is_for_pytorch and _OTHER_COUNT.fullmatch(name)):
            return name, shape[0]
        if name.endswith("shape"):
            return name, shape
        is_open = default is parameter.empty or (default is None and not is_for_pytorch)
        if parameter is parameters[0] and is_open and not _SETTING.fullmatch(name):
            return name, shape[0] if is_for_pytorch else shape
    return None


def _is_for_pytorch(builder: Any) -> bool:
    """Whether the file that defines it has imported a part of `torch`."""
    home = sys.modules.get(getattr(getattr(builder, "func", builder), "__module__", ""))
    imported = [value.__name__ for value in getattr(home, "__dict__", {}).values() if isinstance(value, ModuleType)]
    return any(name.partition(".")[0] == "torch" for name in imported)


def _way_in(
    norm: Module, shape: tuple[Any, ...], axis: int, own_axis: int | None, name: str, knows_shape: bool
) -> tuple[int, int | None]:
    """The axis on which the norm takes its features, and the number of axes that it needs, if not the input's."""
    features, rank = shape[0], 3 if axis == -1 else 1 + len(shape)
    if axis == -1 and type(norm).__module__.startswith("minidl.") and trial(norm, features, 1, 2) is not None:
        return (-1, None) if trial(norm, features, -1, 3) is not None else (1, 2)
    for tried in dict.fromkeys([rank, 3, 4]):
        outputs = {each: trial(norm, features, each, tried) for each in ([own_axis] if own_axis else [axis, -axis])}
        fitting = [each for each, y in outputs.items() if y is not None]
        is_doubtful = len(fitting) == 2 and name in (_LAST if axis == 1 else _SECOND)
        if is_doubtful and not outputs[1].allclose(outputs[-1], 1e-3, 1e-4, equal_nan=True):  # type: ignore[union-attr, arg-type]
            raise ValueError(
                f"it runs with its features on axis 1 and on the last axis, and the results differ. They come on axis "
                f"{axis} here, but it calls them {name}. Add the option own_axis=1 or own_axis=-1 to say which it means"
            )
        if fitting:
            return fitting[0], None if tried == rank else tried
    if trial(norm, features, 1, 2) is None:
        return own_axis or axis, None  # so that its own error shows, or it runs after all on the true input
    if not knows_shape:
        raise ValueError(
            "it takes only (N, C). To give it each token or pixel as a sample, add the option per_token=true"
        )
    return 1, 2


def trial(norm: Module, features: int, axis: int, rank: int) -> Tensor | None:
    """What a copy makes of input that has its features on `axis`, or None if it refuses. They come back on axis 1."""
    # No other axis, and no reshape of those, may pass for the features.
    samples, side = 26 if features % 13 else 34, 5 if features % 5 else 7
    x = arange(samples * features * side ** (rank - 2)).float().sin().view(samples, features, *[side] * (rank - 2))
    x, state = x.movedim(1, axis).contiguous(), default_generator.get_state()
    try:
        with suppress(Exception), no_grad():  # users' code can refuse in any way
            twin, x = copy.deepcopy(norm), x.to(next(norm.parameters(), x))
            for _ in range(TRIES):
                y = twin(x.clone())
            return y.movedim(axis, 1) if y.shape == x.shape else None
    finally:
        default_generator.set_state(state)
    return None


def _was_per_pixel(norm: Module, name: str, shape: tuple[Any, ...]) -> bool:
    is_last = name in _LAST or trial(norm, shape[0], 1, 1 + len(shape)) is None
    return is_last and trial(norm, shape[0], 1, 2) is not None
