"""A module as a function of its parameters and buffers."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from minidl.layers import Module
from minidl.ops.shapes import stack
from minidl.support.nesting import leaves, map_leaves
from minidl.tensor import Tensor

State = dict[str, Tensor]


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: State | Sequence[State],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    strict: bool = False,
) -> Any:
    """module(*args, **kwargs), with the given tensors in place of those of the same names. Tied ones stay tied.

    With `strict`, every parameter and buffer must be given.
    """
    dicts = [parameter_and_buffer_dicts] if isinstance(parameter_and_buffer_dicts, dict) else parameter_and_buffer_dicts
    given = {name: x for each in dicts for name, x in each.items()}
    own = {
        prefix + ".".join(map(str, path)): x
        for prefix, layer in module._walk()
        for path, x in leaves(vars(layer))
        if isinstance(x, Tensor)
    }
    stand_ins = {id(own[name]): x for name, x in given.items() if name in own}
    missing = [name for name, x in (*module.named_parameters(), *module.named_buffers()) if id(x) not in stand_ins]
    if (unknown := given.keys() - own.keys()) or (strict and missing):
        raise ValueError(
            f"the module has no {sorted(unknown)}" if unknown else f"strict=True, but {missing} are missing"
        )
    if any(stand_ins[id(own[name])] is not x and not stand_ins[id(own[name])].equal(x) for name, x in given.items()):
        raise ValueError("tied tensors were given different values; give only one of their names")

    with ExitStack() as undo:
        for layer in list(module.modules()):
            for name, value in list(vars(layer).items()):
                if any(id(x) in stand_ins for _, x in leaves(value)):
                    undo.callback(vars(layer).__setitem__, name, value)
                    vars(layer)[name] = map_leaves(lambda x: stand_ins.get(id(x), x), value)
        return module(*(() if args is None else args if isinstance(args, tuple) else (args,)), **kwargs or {})


def stack_module_state(models: Sequence[Module]) -> tuple[State, State]:
    """The parameters and the buffers of like models, each stacked along a new first axis for `vmap`."""
    if len({(type(model), model.training) for model in models}) != 1:
        raise ValueError("stack_module_state needs models of one class, all in one mode")
    found = []
    for members in (Module.named_parameters, Module.named_buffers):
        states = [dict(members(model)) for model in models]
        stacked = {name: stack([state[name].detach() for state in states]) for name in states[0]}
        found.append({name: x.requires_grad_(states[0][name].requires_grad) for name, x in stacked.items()})
    return found[0], found[1]
