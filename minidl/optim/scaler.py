"""Loss scaling, which keeps small float16 gradients from rounding to 0 (arXiv:1710.03740)."""

import functools
import math
import operator
from typing import Any

from minidl.backend.device import CPU, Array, Device, array_module
from minidl.backend.seam import kernel
from minidl.ops.creation import full
from minidl.optim.optimizer import Optimizer
from minidl.optim.skipping import gradients_of, step_unless, unscale
from minidl.tensor import Tensor
from minidl.tensor.dtypes import float16, widened
from minidl.tensor.writes import write_op


class GradScaler:
    """Multiplies the loss by a scale, and divides the gradients by it before the optimizer's step:

        scaler.scale(loss).backward();  scaler.step(optimizer);  scaler.update()

    A step whose gradients overflow is skipped, and the scale is multiplied by `backoff_factor`. After
    `growth_interval` good steps in a row it is multiplied by `growth_factor`. The scale starts on `device` and follows
    the loss. If not `enabled`, the three calls are a plain backward pass and step.
    """

    def __init__(
        self,
        device: str = CPU,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if not (0 < init_scale < math.inf and growth_factor > 1 and 0 < backoff_factor < 1 and growth_interval >= 1):
            raise ValueError(
                "GradScaler needs init_scale > 0, growth_factor > 1, backoff_factor between 0 and 1 and "
                f"growth_interval >= 1, got {init_scale}, {growth_factor}, {backoff_factor} and {growth_interval}"
            )
        home = Device(device)
        self._scale = full((), float(init_scale), device=home if enabled else CPU)
        self._good_steps = full((), 0, device=self._scale.device)
        self._settings: dict[str, Any] = {
            "growth_factor": growth_factor,
            "backoff_factor": backoff_factor,
            "growth_interval": growth_interval,
        }
        self._enabled = enabled
        self._overflowed: dict[Optimizer, Tensor] = {}  # these two hold what has happened since the last update()
        self._stepped: list[Optimizer] = []

    def scale(self, outputs: Tensor) -> Tensor:
        """The loss times the scale, in float32 or wider."""
        if not self._enabled:
            return outputs
        return widened(outputs) * self._scale_on(outputs.device)

    def _scale_on(self, device: str) -> Tensor:
        self._scale, self._good_steps = self._scale.to(device), self._good_steps.to(device)
        return self._scale

    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the gradients by the scale ahead of `step`, so that you can clip or inspect them."""
        if not self._enabled:
            return
        if optimizer in self._overflowed:
            raise RuntimeError("these gradients are unscaled already: call scaler.update() at the end of each step")
        grads = gradients_of(optimizer)
        if any(grad.dtype == float16 for grad in grads):
            raise ValueError(
                "unscaled float16 gradients would underflow. Keep the model in float32 and use autocast()."
            )
        self._overflowed[optimizer] = unscale(self._scale_on(grads[0].device), *grads)

    def step(self, optimizer: Optimizer) -> Any:
        """Unscale the gradients if that is still to do, and step unless one of them holds inf or NaN."""
        if not self._enabled:
            return optimizer.step()
        if optimizer in self._stepped:
            raise RuntimeError("this optimizer has been stepped already: call scaler.update() at the end of each step")
        if optimizer not in self._overflowed:
            self.unscale_(optimizer)
        self._stepped.append(optimizer)
        return step_unless(self._overflowed[optimizer], optimizer)

    def update(self, new_scale: float | None = None) -> None:
        """End a step: lower the scale after an overflow, raise it after enough good steps, or set it."""
        if not self._enabled:
            return
        if new_scale is not None:
            self._scale.fill_(new_scale)
        elif self._overflowed:
            overflowed = functools.reduce(operator.or_, self._overflowed.values())
            _adjust_scale(overflowed, self._scale, self._good_steps, **self._settings)
        else:
            raise RuntimeError("there is nothing to update the scale from: call scaler.step(optimizer) first")
        self._overflowed.clear()
        self._stepped.clear()

    def get_scale(self) -> float:
        """The scale, or 1 if not enabled. This waits for the GPU."""
        return self._scale.item() if self._enabled else 1.0

    def is_enabled(self) -> bool:
        return self._enabled

    def state_dict(self) -> dict[str, Any]:
        """The scale, the settings and the count of good steps, as numbers. It is empty if not enabled."""
        if not self._enabled:
            return {}
        return {"scale": self.get_scale(), **self._settings, "_growth_tracker": self._good_steps.item()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take over a `state_dict()`. A scaler that is not enabled needs none."""
        if not self._enabled:
            return
        if missing := {"scale", "_growth_tracker", *self._settings} - state_dict.keys():
            raise ValueError(f"the state lacks {sorted(missing)}, so it is not from an enabled GradScaler")
        self._scale.fill_(state_dict["scale"])
        self._good_steps.fill_(state_dict["_growth_tracker"])
        self._settings.update({name: state_dict[name] for name in self._settings})


@write_op(reads=1)
@kernel
def _adjust_scale(
    overflowed: Array,
    scale: Array,
    good_steps: Array,
    *,
    growth_factor: float,
    backoff_factor: float,
    growth_interval: int,
) -> None:
    xp = array_module(scale)
    count, grown = xp.where(overflowed, 0, good_steps + 1), scale * growth_factor
    due = count >= growth_interval
    scale[...] = xp.where(overflowed, scale * backoff_factor, xp.where(due & xp.isfinite(grown), grown, scale))
    good_steps[...] = xp.where(due, 0, count)
