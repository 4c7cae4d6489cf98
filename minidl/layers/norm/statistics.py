"""Holding a model's running statistics still, and measuring them afresh."""

from collections.abc import Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from minidl.layers.module import Module
from minidl.layers.norm.running import RunningNorm
from minidl.layers.norm.tokens import with_channels_second
from minidl.restoring import restoring
from minidl.tensor import Tensor
from minidl.tensor.modes import no_grad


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


@no_grad()
def recalibrate_statistics(model: Module, batches: Iterable[Any], *, pooled: bool = True) -> None:
    """Precise batch norm (arXiv:2105.07576): replace the running statistics by those of `batches`, with weights fixed.

    A batch is an input, or a sequence such as (input, label). If `pooled`, the result is the mean and variance of all
    values together; otherwise the averages of the batches' means and unbiased variances. Dropout is off meanwhile, and
    a batch with NaN or inf is left out. Modes are restored, and after an error nothing has changed.
    """
    norms = {m: m.running_var for m in model.modules() if isinstance(m, RunningNorm) and m.running_var is not None}
    if not norms:
        raise ValueError(f"this {type(model).__name__} has no norm with running statistics to recalibrate")
    tallies = {norm: _Tally(var.ndim, pooled) for norm, var in norms.items()}
    with in_modes(model, training=norms), ExitStack() as hooks:
        for norm, tally in tallies.items():
            hooks.callback(norm.register_forward_hook(tally.add).remove)
        device = next(iter(norms.values())).device
        for batch in batches:
            model((batch[0] if isinstance(batch, list | tuple) else batch).to(device))

    if not any(tally.weight for tally in tallies.values()):
        raise ValueError("recalibrate_statistics needs at least one batch without NaN or inf, but got none")
    for norm, tally in tallies.items():
        for buffer, value in ((norm.running_mean, tally.mean), (norm.running_var, tally.var)):
            if buffer is not None and tally.weight:
                buffer.copy_(value)


class _Tally:
    """The mean and variance of a layer's inputs so far, in float64."""

    def __init__(self, kept_axes: int, pooled: bool) -> None:
        self.kept_axes, self.pooled = kept_axes, pooled
        self.weight = 0
        self.mean: Tensor | float = 0.0
        self.var: Tensor | float = 0.0

    def add(self, norm: Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        x = with_channels_second(norm, inputs[0]).double()
        axes = (0, *range(1 + self.kept_axes, x.ndim))
        mean, var = x.mean(axes), x.var(axes, correction=0 if self.pooled else 1)
        if not var.isfinite().all():
            return
        weight = x.numel() // mean.numel() if self.pooled else 1
        self.weight += weight
        share, shift = weight / self.weight, mean - self.mean
        spread_of_means = share * (1 - share) * shift * shift if self.pooled else 0
        self.mean = self.mean + share * shift
        self.var = self.var + share * (var - self.var) + spread_of_means
