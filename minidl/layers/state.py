"""Gathering a module's state and loading it, through the methods and hooks by which a layer can take part."""

from __future__ import annotations

import copy
import re
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from minidl.backend.device import is_array
from minidl.tensor import Tensor

if TYPE_CHECKING:
    from minidl.layers.module import Module

State = dict[str, Any]
_EXTRA = "_extra_state"
_COMPILED = r"(?<![^.])_orig_mod\."  # PyTorch's compile puts this into the keys of the module that it wraps


class UnmatchedKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def hooks_of(module: Module, kind: str) -> list[Callable[..., Any]]:
    return list(module._hooks.get(kind, {}).values())


def _children(module: Module, ancestors: tuple[Module, ...]) -> list[tuple[str, Module]]:
    return [(name, child) for name, child in module._all_children() if child not in (*ancestors, module)]


def gather(
    module: Module, state: State | None, prefix: str, keep_vars: bool, ancestors: tuple[Module, ...] = ()
) -> State:
    """Add the state of `module` and its children. `state._metadata` notes each one's version."""
    if state is None:
        state = OrderedDict()
        vars(state)["_metadata"] = OrderedDict()
    metadata = getattr(state, "_metadata", {})[prefix[:-1]] = {"version": module._version}
    for hook in hooks_of(module, "before saving"):
        hook(module, prefix, keep_vars)
    module._save_to_state_dict(state, prefix, keep_vars)
    for name, child in _children(module, ancestors):
        if child._has_own_state_dict():
            child.state_dict(destination=state, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        else:
            gather(child, state, f"{prefix}{name}.", keep_vars, (*ancestors, module))
    for hook in hooks_of(module, "after saving"):
        hook(module, state, prefix, metadata)
    return state


def save_own(module: Module, state: State, prefix: str, keep_vars: bool) -> None:
    for name, tensor in module._saved_tensors():
        state[prefix + name] = tensor if keep_vars else tensor.detach()
    if hasattr(type(module), "get_extra_state"):
        state[prefix + _EXTRA] = module.get_extra_state()  # type: ignore[attr-defined]


def load(module: Module, given: Mapping[str, Any], strict: bool) -> UnmatchedKeys:
    """Fill `module` and its children. After an error, they are as they were."""
    has_such_a_child = any(re.search(_COMPILED, prefix) for prefix, _ in module._walk())

    def plain(key: object) -> str:
        return str(key) if has_such_a_child else re.sub(_COMPILED, "", str(key))

    state = {plain(key): value for key, value in given.items()}
    metadata = {plain(f"{key}.")[:-1]: value for key, value in getattr(given, "_metadata", {}).items()}
    unmatched = UnmatchedKeys([], [])
    faults: list[str] = []

    def visit(owner: Module, state: State, prefix: str, ancestors: tuple[Module, ...]) -> None:
        owner._load_from_state_dict(state, prefix, metadata.get(prefix[:-1], {}), True, *unmatched, faults)
        for name, child in _children(owner, ancestors):
            inner = f"{prefix}{name}."
            visit(child, {key: state[key] for key in state if key.startswith(inner)}, inner, (*ancestors, owner))
        for hook in hooks_of(owner, "after loading"):
            hook(owner, unmatched)

    with _undone_after_an_error(module):
        visit(module, state, "", ())
        # States from minidl 0.2 and before have no versions and no extra state, and must still load.
        excused = [] if metadata else [key for key in unmatched.missing_keys if key.endswith(_EXTRA)]
        if strict and (unmatched.unexpected_keys or unmatched.missing_keys != excused):
            faults.append(f"missing keys {unmatched[0]}, unexpected keys {unmatched[1]} (strict=False skips those)")
        if faults:
            raise RuntimeError(f"the state does not fit this {type(module).__name__}: {'; '.join(faults)}")
    if strict and excused:
        warnings.warn(f"the state lacks {excused}, so set_extra_state was not called.", stacklevel=4)
    return unmatched


def load_own(
    module: Module, state: State, prefix: str, missing: list[str], unexpected: list[str], faults: list[str]
) -> None:
    own = {prefix + name: tensor for name, tensor in module._saved_tensors()}
    for key, tensor in own.items():
        if key not in state:
            missing.append(key)
        elif not (isinstance(state[key], Tensor) or is_array(state[key])):
            faults.append(f"{key} is no Tensor or array")
        elif state[key].shape != tensor.shape:
            faults.append(f"{key} has shape {tensor.shape} here, not {state[key].shape}")
        else:
            tensor.copy_(state[key])
    known = set(own)
    if hasattr(type(module), "set_extra_state"):
        known.add(key := prefix + _EXTRA)
        if key in state:
            module.set_extra_state(state[key])  # type: ignore[attr-defined]
        else:
            missing.append(key)
    inner = tuple(f"{prefix}{name}." for name, _ in module._all_children())
    unexpected += [key for key in state if key.startswith(prefix) and key not in known and not key.startswith(inner)]


@contextmanager
def _undone_after_an_error(model: Module) -> Iterator[None]:
    """A layer's own method may look at what was just loaded, so loading cannot wait until all is checked."""
    modules: list[Any] = list(model.modules())
    attributes = [(vars(module), dict(vars(module))) for module in modules]
    tensors = [(tensor, tensor.clone()) for module in modules for _, tensor in module._saved_tensors()]
    with_extra = [each for each in modules if all(hasattr(type(each), f"{verb}{_EXTRA}") for verb in ("get", "set"))]
    extras = [(module, copy.deepcopy(module.get_extra_state())) for module in with_extra]
    try:
        yield
    except Exception:
        for now, before in attributes:
            now.update(before)
        for tensor, old in tensors:
            if tensor.shape == old.shape:
                tensor.copy_(old)
            else:
                tensor.data = old
        for module, extra in extras:
            module.set_extra_state(extra)
        raise
