"""`torch.jit` and its kin. They are hints about speed, so each gives back what it gets."""

import typing
from contextlib import nullcontext
from types import SimpleNamespace as Names
from typing import Any

from minidl.layers import Module


def unchanged(function: Any = None, *_: Any, **__: Any) -> Any:
    """A decorator, with or without arguments."""
    return function if callable(function) else unchanged


def never() -> bool:
    return False


class ScriptModule(Module):
    """Nothing is scripted, so no other module is one."""


_DECORATORS = "script script_method script_if_tracing trace ignore unused export interface _overload _overload_method"
jit = Names(
    **dict.fromkeys(_DECORATORS.split(), unchanged),
    ScriptModule=ScriptModule,
    Final=typing.Final,
    is_scripting=never,
    is_tracing=never,
    annotate=lambda kind, value: value,
    Attribute=lambda value, kind: value,
    fuser=nullcontext,
)
compiler = Names(
    is_compiling=never, is_exporting=never, is_dynamo_compiling=never, disable=unchanged, allow_in_graph=unchanged
)
fx = Names(wrap=lambda function: function)
