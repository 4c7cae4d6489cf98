"""Learning-rate schedules. Call `step()` after the optimizer's, once an epoch or once a batch."""

import copy
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, SupportsFloat

import numpy as np

from minidl.optim.optimizer import Optimizer

_SCHEDULED = ("lr", "momentum", "betas")
_NOT_SAVED = ("optimizer", "lr_lambdas", "_is_initial", "_is_resumed", "_overwrote")


class LRScheduler:
    """Sets each group's "lr" to what `get_lr` gives for `last_epoch`, the number of calls of `step` so far.

    To resume, load the optimizer's state and this one's, in any order; or load the optimizer's, and pass `last_epoch`.
    """

    _scales_present_rate = False  # as opposed to computing it from the first rate
    _is_resumed = False
    _overwrote: list[dict[str, Any]] | None = None

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        if last_epoch != -1 and not all("initial_lr" in group for group in optimizer.param_groups):
            raise ValueError("last_epoch resumes a schedule, so load the optimizer's state_dict before passing it")
        self.optimizer, self._is_resumed = optimizer, last_epoch != -1
        self._overwrote = getattr(optimizer, "_loaded_rates", None)
        if self._overwrote == []:
            self._overwrote += [{k: group[k] for k in _SCHEDULED if k in group} for group in optimizer.param_groups]
        self.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._is_initial = True
        if self._is_resumed and self._scales_present_rate:
            self._catch_up(last_epoch + 1)
        else:
            self.step()
        self._is_initial = False

    def _catch_up(self, steps: int) -> None:
        """The loaded rates have had this many steps already, unless they are the first ones or one step behind."""
        loaded = self._scaled(1)
        self._set(list(self.base_lrs))
        for self.last_epoch in range(steps + 1):
            previous = self._scaled(1)
            self._set(self.get_lr())
        if loaded not in (previous, self.base_lrs):
            self._set(loaded)

    def get_lr(self) -> list[float]:
        raise NotImplementedError(f"{type(self).__name__} needs a method named get_lr")

    def step(self) -> None:
        if added := self.optimizer.param_groups[len(self.base_lrs) :]:
            self._adopt(added)
        self._advance()
        self._set(self.get_lr())

    def _advance(self) -> None:
        if not getattr(self, "_is_initial", False):
            if self._scales_present_rate and self._forgets_loaded_steps():
                warnings.warn(
                    f"the optimizer was loaded from the middle of a schedule, but this {type(self).__name__} starts "
                    "again from its rate. To resume, load the scheduler's state_dict too, or pass last_epoch.",
                    stacklevel=3,
                )
            self.optimizer._loaded_rates, self.optimizer._loaded_mid_schedule = None, False
        self.last_epoch += 1

    def _forgets_loaded_steps(self) -> bool:
        return self.last_epoch == 0 and not self._is_resumed and self.optimizer._loaded_mid_schedule

    def _adopt(self, groups: list[dict[str, Any]]) -> None:
        """Take in groups that were added to the optimizer after this schedule was made."""
        self.base_lrs = self.base_lrs + [group.setdefault("initial_lr", group["lr"]) for group in groups]

    def _refuse_new_groups(self, groups: list[dict[str, Any]]) -> None:
        raise ValueError(
            f"a parameter group was added after this {type(self).__name__} was made, which has no rate for it. "
            "Add the group first (its parameters may stay frozen until you need them), or make a new schedule."
        )

    def _set(self, rates: list[float]) -> None:
        self._last_lr = rates
        for group, lr in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = lr

    def _scaled(self, factor: float) -> list[float]:
        """Scaling the present rates, rather than the first ones, lets several schedules act on one optimizer."""
        return [group["lr"] * factor for group in self.optimizer.param_groups]

    def get_last_lr(self) -> list[float]:
        return self._last_lr

    def state_dict(self) -> dict[str, Any]:
        """Everything but the optimizer and any functions."""
        return {name: value for name, value in vars(self).items() if name not in _NOT_SAVED}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if missing := self.state_dict().keys() - state_dict.keys():
            raise ValueError(f"the state lacks {sorted(missing)}, so it is not from a {type(self).__name__}")
        self._take({name: value for name, value in state_dict.items() if name not in _NOT_SAVED})  # PyTorch's has more

    def _take(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved, _is_resumed=True)
        loaded = getattr(self.optimizer, "_loaded_rates", None)
        if loaded is None:  # the optimizer's own state comes later, or not at all
            if len(getattr(self, "_last_lr", ())) == len(self.optimizer.param_groups):
                self._set(self._last_lr)
        elif loaded is self._overwrote:  # making this schedule set the loaded rates back to its start
            for group, rates in zip(self.optimizer.param_groups, loaded or (), strict=False):
                group.update(rates)


def _check_length(name: str, steps: float) -> None:
    if not steps > 0:
        raise ValueError(f"{name} counts calls of step(), so it must be above 0; got {steps}")


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    _scales_present_rate = True

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        _check_length("step_size", step_size)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._scaled(self.gamma if self.last_epoch and self.last_epoch % self.step_size == 0 else 1)


class MultiStepLR(LRScheduler):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    _scales_present_rate = True

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = Counter(milestones), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._scaled(self.gamma ** self.milestones[self.last_epoch])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.milestones = Counter(self.milestones)  # a file may hold them as a dict or a list


class ExponentialLR(LRScheduler):
    """Multiplies the rate by `gamma` at every step."""

    _scales_present_rate = True

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._scaled(self.gamma if self.last_epoch else 1)


class LinearLR(LRScheduler):
    """Scales the rate by a factor that moves from `start_factor` to `end_factor` in `total_iters` steps: a warm-up."""

    _scales_present_rate = True

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(f"need 0 < start_factor <= 1 and 0 <= end_factor <= 1, got {start_factor}, {end_factor}")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch == 0:
            return self._scaled(self.start_factor)
        if self.last_epoch > self.total_iters:
            return self._scaled(1)
        slope = (self.end_factor - self.start_factor) / self.total_iters
        return self._scaled(1 + slope / (self.start_factor + slope * (self.last_epoch - 1)))


class LambdaLR(LRScheduler):
    """The first rate times `lr_lambda(steps so far)`. Give one function, or one for each group."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Any, last_epoch: int = -1) -> None:
        count = len(optimizer.param_groups)
        self.lr_lambdas: list[Callable[[int], float]] = [lr_lambda] * count if callable(lr_lambda) else list(lr_lambda)
        if len(self.lr_lambdas) != count:
            raise ValueError(f"the optimizer has {count} groups, but {len(self.lr_lambdas)} functions were given")
        super().__init__(optimizer, last_epoch)

    def _adopt(self, groups: list[dict[str, Any]]) -> None:
        if any(factor is not self.lr_lambdas[0] for factor in self.lr_lambdas):
            self._refuse_new_groups(groups)
        self.lr_lambdas += self.lr_lambdas[:1] * len(groups)
        super()._adopt(groups)

    def get_lr(self) -> list[float]:
        return [lr * float(factor(self.last_epoch)) for lr, factor in zip(self.base_lrs, self.lr_lambdas, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        """A factor that is an object may keep numbers of its own, which are saved too."""
        kept = [getattr(factor, "__dict__", {}).items() for factor in self.lr_lambdas]
        numbers = [{name: value for name, value in each if isinstance(value, int | float)} for each in kept]
        return super().state_dict() | {"lr_lambdas": numbers}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({"lr_lambdas": None} | state_dict)
        for factor, attributes in zip(self.lr_lambdas, state_dict.get("lr_lambdas", ()), strict=False):
            getattr(factor, "__dict__", {}).update(attributes or {})


class CosineAnnealingLR(LRScheduler):
    """eta_min + (first rate - eta_min) * (1 + cos(pi * steps / T_max)) / 2 (arXiv:1608.03983)."""

    _scales_present_rate = True

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        _check_length("T_max", T_max)
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        rates = self._scaled(1)
        if self.last_epoch == 0:
            return rates
        before, now = ((1 + math.cos(math.pi * t / self.T_max)) / 2 for t in (self.last_epoch - 1, self.last_epoch))
        if before == 0:  # past T_max the curve rises again, from a height that no ratio can leave
            return [lr + (base - self.eta_min) * now for lr, base in zip(rates, self.base_lrs, strict=True)]
        return [self.eta_min + (lr - self.eta_min) * now / before for lr in rates]


class SequentialLR(LRScheduler):
    """Follows one schedule after another. Each of the `milestones` is the step at which the next one starts."""

    def __init__(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]) -> None:
        if len(milestones) != len(schedulers) - 1 or any(each.optimizer is not optimizer for each in schedulers):
            raise ValueError("SequentialLR needs schedulers of this optimizer, and one milestone fewer than those")
        self.schedulers, self.milestones = list(schedulers), list(milestones)
        super().__init__(optimizer)

    def get_lr(self) -> list[float]:
        current = self.schedulers[sum(milestone <= self.last_epoch for milestone in self.milestones)]
        if self.last_epoch not in (0, *self.milestones):
            current.step()
        else:
            self._set(list(self.base_lrs))
            current.last_epoch, current._is_initial = -1, True
            current.step()
            current._is_initial = False
        return current.get_last_lr()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        state["_schedulers"] = [each.state_dict() for each in state.pop("schedulers")]  # under PyTorch's keys
        state["_milestones"] = state.pop("milestones")
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # minidl 0.2 saved these two keys without the underscore.
        parts, milestones = (state_dict.get(f"_{key}", state_dict.get(key, ())) for key in ("schedulers", "milestones"))
        if len(parts) != len(self.schedulers):
            raise ValueError(f"the state is not from a SequentialLR of {len(self.schedulers)} schedules")
        for scheduler, state in zip(self.schedulers, parts, strict=True):
            scheduler.load_state_dict(state)
        own = {"schedulers": self.schedulers, "milestones": list(milestones), "base_lrs": self.schedulers[0].base_lrs}
        self._take({key: state_dict[key] for key in ("last_epoch", "_last_lr")} | own)

    def _adopt(self, groups: list[dict[str, Any]]) -> None:
        for scheduler in self.schedulers:
            scheduler._adopt(groups)
        super()._adopt(groups)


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
            # PyTorch's schedule reads these from the optimizer's state.
            group.update(max_lr=peak, min_lr=group["initial_lr"] / final_div_factor)
            group.update(base_momentum=base_momentum, max_momentum=max_momentum)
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

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """PyTorch's state lacks the peaks, so this schedule must have been made with the same ones."""
        if phases := state_dict.get("_schedule_phases"):
            state_dict = self.state_dict() | state_dict | {"base_lrs": self.base_lrs}
            state_dict["peak_step"] = phases[0]["end_step"]
            state_dict["anneal_strategy"] = state_dict.get("_anneal_func_type", self.anneal_strategy)
            trial = copy.copy(self)
            vars(trial).update(state_dict)
            fits = len(phases) == 2 and state_dict["cycle_momentum"] == bool(self.momenta)
            if not (fits and np.allclose(trial.get_lr(), state_dict["_last_lr"], atol=1e-12)):
                raise ValueError("make this OneCycleLR with the settings of the saved one. minidl lacks three_phase.")
            state_dict = {name: state_dict[name] for name in self.state_dict()}
        super().load_state_dict(state_dict)

    _adopt = LRScheduler._refuse_new_groups

    def _set(self, rates: list[float]) -> None:
        super()._set(rates)
        if self.momenta:
            momentum = self._between(*self.momenta)
            for group in self.optimizer.param_groups:
                group.update({"betas": (momentum, group["betas"][1])} if "betas" in group else {"momentum": momentum})


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` once the metric given to `step` has not improved for over `patience` calls.

    To improve is to fall (or, in mode "max", rise) by more than `threshold` times the size of the best value so far,
    or by more than `threshold` itself in the `threshold_mode` "abs". A cut of at most `eps` is left out.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0,
        eps: float = 1e-8,
    ) -> None:
        if mode not in ("min", "max") or not 0 <= factor < 1:
            raise ValueError(f'need mode "min" or "max" and a factor below 1, got {mode!r}, {factor}')
        if threshold_mode not in ("rel", "abs"):
            raise ValueError(f'threshold_mode must be "rel" or "abs", got {threshold_mode!r}')
        if isinstance(min_lr, Sequence) and len(min_lr) != len(optimizer.param_groups):
            raise ValueError(f"min_lr takes one number, or one for each of the optimizer's groups; got {min_lr}")
        self.optimizer, self.mode, self.factor, self.patience = optimizer, mode, factor, patience
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.cooldown, self.min_lr, self.eps = cooldown, min_lr, eps
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0
        self._last_lr = self._scaled(1)

    def step(self, metrics: SupportsFloat) -> None:  # type: ignore[override]
        self._advance()
        value, sign = float(metrics), -1 if self.mode == "min" else 1
        self.num_bad_epochs += 1
        best = sign * self.best
        bar = (
            best + self.threshold if self.threshold_mode == "abs" else best * (1 + math.copysign(self.threshold, best))
        )
        if sign * value > bar:
            self.best, self.num_bad_epochs = value, 0
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        rates = self._scaled(1)
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            floors = self.min_lr if isinstance(self.min_lr, Sequence) else [self.min_lr] * len(rates)
            cuts = [max(lr * self.factor, floor) for lr, floor in zip(rates, floors, strict=True)]
            rates = [cut if lr - cut > self.eps else lr for lr, cut in zip(rates, cuts, strict=True)]
        self._set(rates)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        lacking: dict[str, Any] = {"threshold_mode": "rel", "eps": 0}  # from the states of minidl 0.2
        if floors := state_dict.get("min_lrs"):  # PyTorch's name
            lacking["min_lr"] = floors[0] if len(set(floors)) == 1 else floors
        super().load_state_dict(lacking | state_dict)
