"""Starting from weights that fit only in part, and training only a part of a model."""

import warnings
from pathlib import Path
from typing import Any

from minidl import serialization
from minidl.layers import Module
from minidl.layers.surgery import norms_in, output_features

_LISTED = 4


def load_weights(model: Module, path: str) -> None:
    """Copy in a state_dict, such as PyTorch or an earlier run wrote. Layers that it does not fit keep their values.

    Beside the norms and the head, it must fit half of the model's parameters.
    """
    state = _state_in(path)
    try:
        model.load_state_dict(state)
        return
    except RuntimeError:  # which has changed nothing
        own = model.state_dict(keep_vars=True)
    if not state.keys() & own.keys():
        state = {key.removeprefix("module."): value for key, value in state.items()}  # from DataParallel
    fitting = {key for key, value in own.items() if key in state and _shape_of(state[key]) == _shape_of(value)}
    # A layer is taken whole or not at all: a bias means nothing without its weight.
    parameters = dict(model.named_parameters())
    misfits = {_layer_of(key) for key in parameters if key not in fitting}
    taken = {key for key in fitting if _layer_of(key) not in misfits}

    exempt = {id(p) for layer in (*norms_in(model), *_head(model)) for p in layer.parameters()}
    body = {key: p for key, p in parameters.items() if id(p) not in exempt} or parameters
    share = sum(p.numel() for key, p in body.items() if key in taken) / max(1, sum(p.numel() for p in body.values()))
    if share < 0.5:
        key = next(key for key in body or own if key not in fitting)
        there = f"has shape {_shape_of(state[key])}" if key in state else f"is missing, among keys such as {min(state)}"
        raise ValueError(
            f"{path} fits only {share:.0%} of this model's weights, norms and head aside: {key} of shape "
            f"{_shape_of(own[key])} {there}. Give the --model, and the kind of images, that the file was made for."
        )
    model.load_state_dict({key: state[key] for key in taken}, strict=False)
    fresh, unused = [key for key in own if key not in taken], [key for key in state if key not in taken]
    warnings.warn(
        f"{path} fits in part. Starting afresh: {_listing(fresh)}. Left out of the file: {_listing(unused)}.",
        stacklevel=2,
    )


def _state_in(path: str) -> dict[str, Any]:
    state = serialization.load(Path(path).expanduser(), weights_only=False)
    if not isinstance(state, dict) or not state:
        raise ValueError(f"{path} holds no state_dict, but {'an empty' if state == {} else 'a'} {type(state).__name__}")
    inner = (state.get(key) for key in ("model", "state_dict", "model_state_dict", "net"))
    return next((each for each in inner if isinstance(each, dict)), state)


def _shape_of(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if hasattr(value, "shape") else None


def _layer_of(key: str) -> str:
    return key.rpartition(".")[0]


def _listing(keys: list[str]) -> str:
    more = f" and {len(keys) - _LISTED} more" if len(keys) > _LISTED else ""
    layers = list(dict.fromkeys(map(_layer_of, keys)))
    return f"{', '.join(keys[:_LISTED])}{more}{f', the last in {layers[-1]}' if more else ''}" or "nothing"


def _head(model: Module) -> list[Module]:
    """The last layer with weights, if there is one."""
    return [layer for layer in model.modules() if output_features(layer)][-1:]


def freeze_all_but(model: Module, part: str) -> None:
    """`part` is "norms" or "norms+head"."""
    kept = {id(p) for layer in norms_in(model) for p in layer.parameters()}
    kept |= {id(p) for layer in _head(model) for p in layer.parameters()} if part == "norms+head" else set()
    if not kept:
        raise ValueError(f"--train-only {part} leaves nothing to train, since this model has no norm with parameters")
    for parameter in model.parameters():
        parameter.requires_grad = parameter.requires_grad and id(parameter) in kept
