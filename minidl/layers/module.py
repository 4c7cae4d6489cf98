"""Module: a function with parameters. What it holds is simply its attributes."""

from __future__ import annotations

import functools
import itertools
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from minidl.backend.seam import Function
from minidl.layers import state
from minidl.layers.backward_hooks import call_with_backward_hooks
from minidl.layers.blame import name_the_layer
from minidl.layers.members import MemberView, directly_held, once_each
from minidl.layers.parameter import Parameter
from minidl.layers.state import State
from minidl.support.nesting import leaves
from minidl.tensor import Tensor
from minidl.tensor.dtypes import float16, float32, float64
from minidl.tensor.hooks import Handle
from minidl.tensor.modes import no_grad, watchers


class Module:
    """Subclass it, set layers and parameters as attributes, and write `forward`.

    Layers and parameters in plain lists, tuples and dicts count too, under names such as "blocks.0.weight".
    """

    training: bool
    _buffer_is_saved: dict[str, bool]
    _hooks: dict[str, dict[int, Callable[..., Any]]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)  # set up here, so that a forgotten super().__init__() does no harm
        vars(module).update(training=True, _buffer_is_saved={}, _hooks={"pre": {}, "forward": {}, "backward": {}})
        return module

    def __init__(self) -> None:
        pass

    def _missing_forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} needs a method named forward")

    forward: Callable[..., Any] = _missing_forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(self._call_with_hooks, args, kwargs)
        for watcher in watchers.get():
            call = functools.partial(watcher.call_layer, self, call)
        return call()

    def _call_with_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for hook in list(self._hooks["pre"].values()):
            if (changed := hook(self, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        if not self._hooks["backward"]:
            return self._forward(args, kwargs)
        hooks = [functools.partial(hook, self) for hook in self._hooks["backward"].values()]
        return call_with_backward_hooks(lambda tapped: self._forward(tapped, kwargs), args, hooks)

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            output = self.forward(*args, **kwargs)
        except (ValueError, TypeError, IndexError, RuntimeError) as error:
            name_the_layer(error, self)
            raise
        for hook in list(self._hooks["forward"].values()):
            if (changed := hook(self, args, output)) is not None:
                output = changed
        return output

    def register_forward_pre_hook(self, hook: Callable[..., Any]) -> Handle:
        """Call `hook(module, args)` before each forward pass. What it returns replaces the arguments."""
        return Handle(self._hooks["pre"], hook)

    def register_forward_hook(self, hook: Callable[..., Any]) -> Handle:
        """Call `hook(module, args, output)` after each forward pass. What it returns replaces the output."""
        return Handle(self._hooks["forward"], hook)

    def register_full_backward_hook(self, hook: Callable[..., Any]) -> Handle:
        """Call `hook(module, grad_input, grad_output)` in each backward pass. What it returns replaces grad_input."""
        return Handle(self._hooks["backward"], hook)

    def _has_hooks(self) -> bool:
        return any(self._hooks.values())

    # What it holds

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Parameter):
            self._buffer_is_saved.pop(name, None)
        elif value is not None and isinstance(vars(self).get(name), Parameter):
            raise TypeError(
                f"{type(self).__name__}.{name} is a Parameter, and a {type(value).__name__} in its place would not be "
                f"trained. Assign nn.Parameter(...), or keep the parameter and call {name}.data.copy_(...)."
            )
        elif isinstance(value, Tensor) and "_is_persistent" in vars(value):  # from nn.Buffer
            self._buffer_is_saved[name] = vars(value).pop("_is_persistent")
        elif name in self._buffer_is_saved and not (value is None or isinstance(value, Tensor)):
            raise TypeError(f"the buffer {type(self).__name__}.{name} takes a Tensor or None, not {value!r}")
        super().__setattr__(name, value)

    if not TYPE_CHECKING:  # with it, mypy would let any name pass

        def __getattr__(self, name: str) -> Any:
            """PyTorch's three tables of members. Its wrappers also call this method for ordinary attributes."""
            if name == "_modules":
                return MemberView(self, lambda _, value: isinstance(value, Module), self.add_module)
            if name == "_parameters":
                return MemberView(self, lambda _, value: isinstance(value, Parameter), self.register_parameter)
            if name == "_buffers":
                saved = self._buffer_is_saved
                return MemberView(
                    self, lambda n, _: n in saved, lambda n, x: self.register_buffer(n, x, saved.get(n, True))
                )
            return object.__getattribute__(self, name)  # which also keeps the error of a property that failed

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._buffer_is_saved.pop(name, None)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Hold state that is not trained. It moves with the module, and is saved with it if `persistent`."""
        self._buffer_is_saved[name] = persistent
        setattr(self, name, tensor)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        setattr(self, name, param)

    def add_module(self, name: str, module: Module | None) -> None:
        if not (module is None or isinstance(module, Module)):
            raise TypeError(f"{type(self).__name__} holds Modules such as nn.ReLU(), but got {module!r}")
        setattr(self, name, module)

    def _members(self, kind: type) -> list[tuple[str, Any]]:
        """The attributes of this kind, then any others in plain containers."""
        attributes = vars(self).items()
        direct = [(name, value) for name, value in attributes if isinstance(value, kind)]
        contained = [
            (".".join(map(str, path)), member)
            for name, value in attributes
            if isinstance(value, list | tuple | dict) and name not in ("_hooks", "_buffer_is_saved")
            for path, member in leaves(value, path=(name,))
            if isinstance(member, kind)
        ]
        if not contained:
            return direct
        known = directly_held(self)  # a list that only points at layers held elsewhere, or at a parent, adds no names
        return direct + [(name, x) for name, x in contained if id(x) not in known and id(self) not in directly_held(x)]

    def get_submodule(self, target: str) -> Module:
        """The module with this dotted name."""
        for prefix, module in self._walk():
            if prefix[:-1] == target:
                return module
        raise AttributeError(f"{type(self).__name__} has no module {target!r}; named_modules() lists the names")

    def _walk(self, prefix: str = "", ancestors: tuple[Module, ...] = ()) -> Iterator[tuple[str, Module]]:
        """Every module under each of its names, as prefixes such as "body.0."."""
        yield prefix, self
        for name, child in self._members(Module):
            if child is not self and child not in ancestors:
                yield from child._walk(f"{prefix}{name}.", (*ancestors, self))

    def _own_buffers(self) -> list[tuple[str, Tensor]]:
        return [(name, vars(self)[name]) for name in self._buffer_is_saved if vars(self)[name] is not None]

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return once_each(iter(self._members(Module)))

    def named_modules(self, *, prefix: str = "") -> Iterator[tuple[str, Module]]:
        return once_each((path[:-1], module) for path, module in self._walk(prefix and f"{prefix}."))

    def named_parameters(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Parameter]]:
        owners = itertools.islice(self._walk(prefix and f"{prefix}."), None if recurse else 1)
        return once_each((path + name, p) for path, owner in owners for name, p in owner._members(Parameter))

    def named_buffers(self, prefix: str = "", recurse: bool = True) -> Iterator[tuple[str, Tensor]]:
        owners = itertools.islice(self._walk(prefix and f"{prefix}."), None if recurse else 1)
        return once_each((path + name, b) for path, owner in owners for name, b in owner._own_buffers())

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Every parameter once, even one that is tied between layers."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    # Changing all of it

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        """Call `fn` on every module in this one, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Set the mode that dropout and batch statistics go by, here and in every child."""
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.parameters():
            parameter._clear_grad(set_to_none)

    @no_grad()
    def to(self, *targets: Any, **keywords: Any) -> Self:
        """Move parameters, gradients and buffers to a device, or the floating-point ones to a dtype, in place."""
        for tensor in [*self.parameters(), *self.buffers()]:
            moved = tensor.to(*targets, **keywords)
            if not tensor.is_leaf:  # a buffer that was assigned a computed value
                tensor._node = None
            tensor.data = moved if tensor.is_floating_point() else tensor.to(moved.device)
            tensor.grad = None if tensor.grad is None else tensor.grad.to(tensor)
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: str | int | None = None) -> Self:
        return self.to("cuda" if device is None else device)

    def half(self) -> Self:
        return self.to(float16)

    def float(self) -> Self:
        return self.to(float32)

    def double(self) -> Self:
        return self.to(float64)

    # Saving

    _version = 1  # a subclass that changes its state raises this, and finds the saved one in `local_metadata`

    def state_dict(self, destination: State | None = None, prefix: str = "", keep_vars: bool = False) -> State:
        """Parameters and persistent buffers by name. They share the module's memory: deep-copy for a snapshot.

        To save more, give the class `get_extra_state()` and `set_extra_state(state)`.
        """
        return state.gather(self, destination, prefix, keep_vars)

    @no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> state.UnmatchedKeys:
        """Copy values in by name. If anything does not fit, nothing is changed."""
        return state.load(self, state_dict, strict)

    def _save_to_state_dict(self, destination: State, prefix: str, keep_vars: bool) -> None:
        """Add this module's own state, without its children's. A subclass may override this and the next."""
        state.save_own(self, destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: State,
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in state.hooks_of(self, "before loading"):
            hook(self, state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        state.load_own(self, state_dict, prefix, missing_keys, unexpected_keys, error_msgs)

    def register_state_dict_pre_hook(self, hook: Callable[..., None]) -> Handle:
        """Call `hook(module, prefix, keep_vars)` before the state is gathered."""
        return Handle(self._hooks.setdefault("before saving", {}), hook)

    def register_state_dict_post_hook(self, hook: Callable[..., None]) -> Handle:
        """Call `hook(module, state_dict, prefix, local_metadata)` afterwards. It may change the state in place."""
        return Handle(self._hooks.setdefault("after saving", {}), hook)

    def register_load_state_dict_pre_hook(self, hook: Callable[..., None]) -> Handle:
        """Before loading, call `hook` with the module and the arguments of `_load_from_state_dict`."""
        return Handle(self._hooks.setdefault("before loading", {}), hook)

    def register_load_state_dict_post_hook(self, hook: Callable[..., None]) -> Handle:
        """Call `hook(module, unmatched_keys)` once the module and its children are loaded."""
        return Handle(self._hooks.setdefault("after loading", {}), hook)

    def _saved_tensors(self) -> list[tuple[str, Tensor]]:
        return self._members(Parameter) + [(name, x) for name, x in self._own_buffers() if self._buffer_is_saved[name]]

    def _all_children(self) -> list[tuple[str, Module]]:
        return self._members(Module)

    def _has_own_state_dict(self) -> bool:
        return type(self).state_dict is not Module.state_dict

    def extra_repr(self) -> str:
        """The settings that `repr` shows: by default, the attributes that are numbers, strings or tuples of them."""
        lacks_bias = vars(self).get("weight") is not None and vars(self).get("bias", True) is None
        return ", ".join(
            f"{name}={value!r}"
            for name, value in (vars(self) | ({"bias": False} if lacks_bias else {})).items()
            if name != "training" and not name.startswith("_") and _is_setting(value)
        )

    def __repr__(self) -> str:
        children = [f"({name}): {child!r}" for name, child in self._members(Module)]
        if not children:
            return f"{type(self).__name__}({self.extra_repr()})"
        body = "\n".join(filter(None, [self.extra_repr(), *children]))
        return f"{type(self).__name__}(\n{textwrap.indent(body, '  ')}\n)"


def placeable(init: Function) -> Function:
    """Gives a constructor two last arguments, `device` and `dtype`, to which the finished layer is moved."""
    own = init.__code__.co_argcount - 1

    @functools.wraps(init)
    def construct(self: Module, *args: Any, device: str | None = None, dtype: Any = None, **kwargs: Any) -> None:
        init(self, *args[:own], **kwargs)
        if targets := [target for target in (*args[own:], device, dtype) if target is not None]:
            Module.to(self, *targets)

    return construct  # type: ignore[return-value]


def _is_setting(value: Any) -> bool:
    return all(isinstance(item, int | float | str) for item in (value if isinstance(value, tuple) else [value]))
