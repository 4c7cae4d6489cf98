"""Precise batch norm (arXiv:2105.07576): measuring a model's running statistics afresh."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from minidl.layers.module import Module
from minidl.layers.norm.instance import _InstanceNorm
from minidl.layers.norm.running import RunningNorm
from minidl.layers.norm.statistics import in_modes
from minidl.layers.norm.tokens import with_channels_second
from minidl.layers.norm.whiten import DecorrelatedBatchNorm
from minidl.support.nesting import leaves
from minidl.support.restoring import restoring
from minidl.tensor import Tensor
from minidl.tensor.modes import no_grad


@no_grad()
def recalibrate_statistics(model: Module, batches: Iterable[Any], *, pooled: bool = True) -> None:
    """Replace the running statistics by those of `batches`, with weights fixed.

    A batch is an input, or a sequence such as (input, label). If `pooled`, the result is the mean and variance of all
    values together; otherwise the averages of the batches' means and unbiased variances. A layer that keeps other
    statistics, such as one of your own, gets the average of those. Dropout is off meanwhile, and a batch with NaN or
    inf is left out. Modes are restored, and after an error nothing has changed.
    """
    tallies: list[_Moments | _Averages] = []
    for module in model.modules():
        if isinstance(module, RunningNorm) and _is_built_in(module) and not isinstance(module, _InstanceNorm):
            tallies += [] if module.running_var is None else [_Moments(module, module.running_var.ndim, pooled)]
        elif isinstance(module, _InstanceNorm | DecorrelatedBatchNorm) or not _is_built_in(module):
            tallies += [_Averages(module, pooled, tallies)] if module._own_buffers() else []
    if not tallies:
        raise ValueError(f"this {type(model).__name__} has no norm with running statistics to recalibrate")

    device = next(model.buffers()).device
    with in_modes(model, training=()), ExitStack() as stack:
        for tally in tallies:
            tally.attach(stack)
        for batch in batches:
            model((batch[0] if isinstance(batch, list | tuple) else batch).to(device))

    if not any(tally.statistics for tally in tallies):
        raise ValueError("recalibrate_statistics needs running statistics, and at least one batch without NaN or inf")
    for tally in tallies:
        for name, buffer in tally.layer._own_buffers():
            if name in tally.statistics:
                buffer.copy_(tally.statistics[name])


def _is_built_in(module: Module) -> bool:
    """Whether no subclass has changed what the layer computes or keeps."""
    methods = (getattr(type(module), name, Module.forward) for name in ("forward", "_normalize_by_input", "_track"))
    return all(method.__module__.startswith("minidl.") for method in methods)


class _Moments:
    """The mean and variance of a layer's inputs so far, in float64."""

    def __init__(self, layer: Module, kept_axes: int, pooled: bool) -> None:
        self.layer, self.kept_axes, self.pooled = layer, kept_axes, pooled
        self.weight = 0
        self.statistics: dict[str, Tensor] = {}

    def attach(self, stack: ExitStack) -> None:
        self.layer.training = True
        stack.enter_context(self.layer.register_forward_hook(self.add))

    def add(self, layer: Module, inputs: tuple[Tensor, ...], _output: Tensor) -> None:
        x = with_channels_second(layer, inputs[0]).double()
        axes = (0, *range(1 + self.kept_axes, x.ndim))
        mean, var = x.mean(axes), x.var(axes, correction=0 if self.pooled else 1)
        if not var.isfinite().all():
            return
        weight = x.numel() // mean.numel() if self.pooled else 1
        self.weight += weight
        old_mean, old_var = (self.statistics.get(name, 0.0) for name in ("running_mean", "running_var"))
        share, shift = weight / self.weight, mean - old_mean
        spread_of_means = share * (1 - share) * shift * shift if self.pooled else 0
        self.statistics = {
            "running_mean": old_mean + share * shift,
            "running_var": old_var + share * (var - old_var) + spread_of_means,
        }


class _Averages:
    """The average of whatever a layer keeps. Trial calls show which value each batch draws a buffer toward."""

    def __init__(self, layer: Module, by_size: bool, all_tallies: Sequence[object]) -> None:
        self.layer, self.forward, self.by_size, self.all_tallies = layer, layer.forward, by_size, all_tallies
        self.weight = 0
        self.statistics: dict[str, Tensor] = {}

    def attach(self, stack: ExitStack) -> None:
        attributes = vars(self.layer)
        if "forward" in attributes:
            stack.enter_context(restoring([self.layer], "forward"))
        else:
            stack.callback(attributes.pop, "forward")
        attributes["forward"] = self.call  # a hook would not get the keywords

    def call(self, *args: Any, **kwargs: Any) -> Any:
        inputs = [x for _, x in leaves((args, kwargs)) if isinstance(x, Tensor)]
        if inputs and inputs[0].isfinite().all():
            weight = inputs[0].numel() if self.by_size else 1
            self.weight += weight
            for name, value in self.targets(args, kwargs).items():
                old = self.statistics.get(name, vars(self.layer)[name].double())
                self.statistics = self.statistics | {name: old + weight / self.weight * (value - old)}
        self.layer.training = bool(self.statistics)  # a layer whose buffers are constants may hold dropout
        return self.forward(*args, **kwargs)

    def targets(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        """A running average takes `start` to (1 - rate) * start + rate * target.

        Two starts reveal both unknowns, and a third shows whether the buffer follows that rule.
        """
        now = dict(self.layer._own_buffers())

        def after_a_call(start: dict[str, Tensor]) -> dict[str, Tensor]:
            with restoring([self.layer, *self.all_tallies]):
                vars(self.layer).update({name: x.to(now[name]).clone() for name, x in (now | start).items()})
                self.layer.training = True
                self.forward(*args, **kwargs)
                return {name: vars(self.layer)[name].double() for name in now}

        usual = after_a_call({})
        counts = {name: x * 0 for name, x in now.items() if usual[name].equal(x.double() + 1)}
        moved = {
            name: x.double()
            for name, x in now.items()
            if x.is_floating_point() and name not in counts and not usual[name].equal(x.double())
        }
        if not moved:
            return {}
        from_zero = after_a_call(counts | {name: x * 0 for name, x in moved.items()})
        far = {name: 2 * (from_zero[name].abs() + x.abs()) for name, x in moved.items()}
        from_far, from_near = after_a_call(counts | far), after_a_call(counts | {n: x / 4 for n, x in far.items()})
        targets = {}
        for name, start in far.items():
            remains = from_far[name] - from_zero[name]
            rate = 1 - (remains * start).sum() / start.square().sum()
            misfit = (from_near[name] - from_zero[name] - (1 - rate) * start / 4).norm() / start.norm()
            if not (rate > 1e-5 and misfit < 0.02 * rate):
                raise ValueError(
                    f"{type(self.layer).__name__}.{name} changes in training, but is no running average, so it cannot "
                    "be measured afresh. Run the batches through the model in training mode, under no_grad()."
                )
            targets[name] = from_zero[name] / rate
        return targets
