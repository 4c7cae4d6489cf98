"""Noticing which modules, optimizers and gradients a step touches, without a call for that in their own code.

For the first two calls of a captured step, their classes get methods that report each access. Then those go again.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from minidl.backend.replay import refuse_while_recording
from minidl.layers.module import Module
from minidl.optim import GradScaler, Optimizer
from minidl.optim.lr_scheduler import LRScheduler
from minidl.tensor import Tensor

_one_at_a_time = threading.RLock()


@contextmanager
def tripwires(used: Callable[[object], None], touched_grad: Callable[[Tensor, bool], None]) -> Iterator[None]:
    """Before each access on this thread, call `used(holder)`, or `touched_grad(tensor, is_read)`."""
    thread = threading.get_ident()

    def after(report: Callable[[Any], None], method: Callable[..., Any]) -> Callable[..., Any]:
        def wired(self: Any, *args: Any) -> Any:
            if threading.get_ident() == thread:
                report(self)
            return method(self, *args)

        return wired

    def put(owner: type, name: str, member: Any) -> None:
        if name in vars(owner):
            undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            undo.callback(delattr, owner, name)
        setattr(owner, name, member)

    def refuse(_: LRScheduler) -> None:
        refuse_while_recording("scheduler.step()", "Call it after the step: each replay uses the new rate.")

    with _one_at_a_time, ExitStack() as undo:
        for owner in (Module, Optimizer, GradScaler):
            for name in ("__getattribute__", "__setattr__"):
                put(owner, name, after(used, getattr(owner, name)))
        put(LRScheduler, "_advance", after(refuse, LRScheduler._advance))
        grad = vars(Tensor)["grad"]
        read, write = (
            after(lambda x: touched_grad(x, True), grad.fget),
            after(lambda x: touched_grad(x, False), grad.fset),
        )
        put(Tensor, "grad", property(read, write))
        yield
