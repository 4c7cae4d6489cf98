"""Holding a model's running statistics still."""

from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from minidl.layers.module import Module
from minidl.support.restoring import restoring


@contextmanager
def hold_statistics(model: Module) -> Iterator[None]:
    """Inside this block no buffer of `model` moves, while layers in training mode still use their batch's statistics.

    Each call of a layer works on copies of its buffers, so this holds any module's, however it writes them.
    """
    with ExitStack() as stack:
        for module in model.modules():
            if module._buffer_is_saved:
                stack.enter_context(_working_on_copies(module))
        yield


@contextmanager
def _working_on_copies(module: Module) -> Iterator[None]:
    originals = {name: vars(module)[name] for name in module._buffer_is_saved}

    def lend_copies(*_: Any) -> None:
        for name, buffer in originals.items():
            vars(module)[name] = None if buffer is None else buffer.detach().clone()

    with restoring([module], *originals), module.register_forward_hook(lend_copies), ExitStack() as stack:
        stack.callback(originals.clear)  # a deep copy that is made meanwhile keeps the hook
        lend_copies()
        yield


@contextmanager
def in_modes(model: Module, training: Container[Module]) -> Iterator[None]:
    """A block that leaves no trace, in which the modules in `training` train and all others evaluate."""
    with hold_statistics(model), restoring(model.modules(), "training"):
        for module in model.modules():
            module.training = module in training
        yield
