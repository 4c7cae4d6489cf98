"""Learning-rate schedules. Call `step()` after the optimizer's, once an epoch or once a batch."""

import math
from collections.abc import Sequence
from typing import Any

from minidl.optim.optimizer import Optimizer


class LRScheduler:
    """Sets each group's "lr" to what `get_lr` gives for `last_epoch`, the number of calls of `step` so far."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self.last_epoch = -1
        self.step()

    def get_lr(self) -> list[float]:
        raise NotImplementedError

    def step(self) -> None:
        self.last_epoch += 1
        self._last_lr = self.get_lr()
        for group, lr in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = lr

    def get_last_lr(self) -> list[float]:
        return self._last_lr

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)


class OneCycleLR(LRScheduler):
    """Rises from max_lr / div_factor to max_lr over `pct_start` of the batches, then falls to that start divided by
    `final_div_factor` (arXiv:1708.07120). Momentum, or Adam's first beta, moves the opposite way."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float = 0.85,
        max_momentum: float = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
    ) -> None:
        self.total_steps = total_steps or (epochs or 0) * (steps_per_epoch or 0)
        if self.total_steps < 1:
            raise ValueError("OneCycleLR needs total_steps, or epochs and steps_per_epoch, of at least 1")
        if anneal_strategy not in ("cos", "linear") or not 0 <= pct_start <= 1:
            raise ValueError(
                f'need "cos" or "linear" and a pct_start from 0 to 1, got {anneal_strategy!r}, {pct_start}'
            )
        if cycle_momentum and not optimizer.defaults.keys() & {"momentum", "betas"}:
            raise ValueError(f"{type(optimizer).__name__} has no momentum to cycle; pass cycle_momentum=False")
        self.max_lrs = list(max_lr) if isinstance(max_lr, Sequence) else [max_lr] * len(optimizer.param_groups)
        self.peak_step, self.anneal_strategy = pct_start * self.total_steps - 1, anneal_strategy
        self.momenta = (max_momentum, base_momentum, max_momentum) if cycle_momentum else None
        self.final_div_factor = final_div_factor
        for group, peak in zip(optimizer.param_groups, self.max_lrs, strict=True):
            group["initial_lr"] = peak / div_factor
        super().__init__(optimizer)

    def _between(self, start: float, peak: float, end: float) -> float:
        if self.last_epoch <= self.peak_step:
            first, last, elapsed, length = start, peak, float(self.last_epoch), self.peak_step
        else:
            first, last = peak, end
            elapsed, length = self.last_epoch - self.peak_step, self.total_steps - 1 - self.peak_step
        share = elapsed / length if length else 1.0
        return first + (last - first) * (
            share if self.anneal_strategy == "linear" else (1 - math.cos(math.pi * share)) / 2
        )

    def get_lr(self) -> list[float]:
        pairs = zip(self.base_lrs, self.max_lrs, strict=True)
        return [self._between(start, peak, start / self.final_div_factor) for start, peak in pairs]

    def step(self) -> None:
        if self.last_epoch >= self.total_steps:
            raise ValueError(f"OneCycleLR was stepped more than its {self.total_steps} total_steps; raise that number")
        super().step()
        if self.momenta:
            momentum = self._between(*self.momenta)
            for group in self.optimizer.param_groups:
                group.update({"betas": (momentum, group["betas"][1])} if "betas" in group else {"momentum": momentum})
