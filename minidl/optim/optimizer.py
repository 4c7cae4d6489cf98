"""What optimizers share: groups of parameters with their settings, and the state kept for each parameter."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from minidl.ops.creation import full, zeros
from minidl.tensor import Tensor
from minidl.tensor.dtypes import float16, float32, widened
from minidl.tensor.modes import enable_grad

# Settings of PyTorch's optimizers that change a step, and that may arrive in a group or a saved state.
_ABSENT_SETTINGS = ("amsgrad", "dampening", "maximize", "differentiable")


class Optimizer:
    """Takes parameters, or dicts that each hold "params" and settings of their own.

    To write your own, override `step`: read `param_groups`, and keep what you need in `state[parameter]`.
    The built-in ones accept PyTorch's hints about speed, `foreach`, `fused` and `capturable`, which change nothing.
    """

    param_groups: list[dict[str, Any]] = []  # noqa: RUF012  # each has its "params", and settings such as "lr"

    # From `load_state_dict` until a schedule's next step: the loaded rates, once a new schedule has overwritten them.
    _loaded_rates: list[dict[str, Any]] | None = None
    _loaded_mid_schedule = False

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any]) -> None:
        self.defaults = defaults
        self._setting_names = tuple(defaults)  # a subclass may add defaults that `_update` does not know
        self.param_groups = []
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes a list of parameters: write [w], or model.parameters()")
        items = list(params) if isinstance(params, Iterable) else [params]
        if any(map(callable, items)):
            raise TypeError(f"an optimizer takes model.parameters(), with the brackets, not a {type(params).__name__}")
        for group in items if items and isinstance(items[0], dict) else [{"params": items}]:
            self.add_param_group(group)
        if not self._parameters():
            raise ValueError(
                "the optimizer got no parameters. model.parameters() is a generator and can be used only once: "
                "call it again, or keep list(model.parameters())."
            )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a dict of "params" and any settings that differ from the defaults."""
        given = param_group["params"]
        params = [given] if isinstance(given, Tensor) else list(given)
        if not all(isinstance(p, Tensor) and p.is_leaf for p in params):
            raise TypeError("only leaf tensors can be optimized. Make one with nn.Parameter(t.detach()).")
        everything = self._parameters() + params
        if len(set(everything)) < len(everything):
            raise ValueError("a parameter is listed twice and would be stepped twice; list each once")
        group: dict[str, Any] = self.defaults | param_group | {"params": params}
        self._check_group(group)
        self.param_groups.append(group)

    def _check_group(self, group: dict[str, Any]) -> None:
        for name in ("lr", "eps", "momentum", "weight_decay"):
            if not group.get(name, 0) >= 0:
                raise ValueError(f"{name} must be 0 or more, got {group[name]}")
        self._refuse_absent_settings(group)

    def _refuse_absent_settings(self, group: dict[str, Any]) -> None:
        is_built_in = type(self)._update is not Optimizer._update  # a user's own `step` may read any setting
        for name in _ABSENT_SETTINGS:
            if is_built_in and group.get(name) and name not in self.defaults:
                raise ValueError(f"minidl's {type(self).__name__} lacks {name}={group[name]}. Leave that setting out.")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients, which otherwise add up over backward passes."""
        for parameter in self._parameters():
            parameter._clear_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. `closure`, if given, is called first and its result returned."""
        with enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if params := [p for p in group["params"] if p.grad is not None]:
                self._update(params, {name: group[name] for name in self._setting_names})
        return loss

    def _update(self, params: list[Tensor], settings: dict[str, Any]) -> None:
        """Change `params` in place, by their gradients."""
        raise NotImplementedError(f"{type(self).__name__} needs a method named step")

    def _state_of(self, params: list[Tensor], name: str) -> list[Tensor]:
        """Each parameter's state of this name, which starts as zeros. "step" is one number; the rest match it."""
        tensors = []
        for p in params:
            state = self.state[p]
            if name not in state:
                state[name] = zeros((), device=p.device) if name == "step" else p.new_zeros(p.shape)
            if not isinstance(state[name], Tensor):  # before 1.12, PyTorch saved the step as a number
                state[name] = full((), float(state[name]), device=p.device)
            if state[name]._array.dtype == float16:
                state[name] = widened(state[name])
            if type(state[name]._array) is not type(p._array):
                raise RuntimeError(
                    f"a parameter was moved to {p.device} after this optimizer's first step, and its state was not. "
                    "Call optimizer.load_state_dict(optimizer.state_dict()) after the move."
                )
            tensors.append(state[name])
        return tensors

    def __repr__(self) -> str:
        groups = [
            ", ".join([f"tensors={len(group['params'])}", *(f"{k}={v}" for k, v in group.items() if k != "params")])
            for group in self.param_groups
        ]
        body = groups[0] if len(groups) == 1 else "".join(f"\n  {group}" for group in groups) + "\n"
        return f"{type(self).__name__}({body})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)  # optimizers written for PyTorch call this through super()

    def _parameters(self) -> list[Tensor]:
        return [p for group in self.param_groups for p in group["params"]]

    def state_dict(self) -> dict[str, Any]:
        """The state and settings, with parameters numbered in order. The tensors are shared, not copied."""
        numbers = {p: number for number, p in enumerate(self._parameters())}
        return {
            "state": {number: dict(self.state[p]) for p, number in numbers.items() if self.state.get(p)},
            "param_groups": [group | {"params": [numbers[p] for p in group["params"]]} for group in self.param_groups],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take over a copy of a `state_dict()`. If it does not fit, nothing is changed."""
        groups = state_dict["param_groups"]
        saved_sizes, sizes = ([len(group["params"]) for group in each] for each in (groups, self.param_groups))
        if saved_sizes != sizes:
            raise ValueError(f"the state has groups of {saved_sizes} parameters, but this optimizer has {sizes}")
        if missing := self.defaults.keys() - groups[0].keys():
            raise ValueError(f"the state lacks {sorted(missing)}, so it is not from a {type(self).__name__} optimizer")
        for group in groups:
            self._refuse_absent_settings(group)
        parameter_of = dict(zip((n for group in groups for n in group["params"]), self._parameters(), strict=True))
        state = {
            parameter_of[number]: {name: _fitted(name, value, parameter_of[number]) for name, value in entry.items()}
            for number, entry in state_dict["state"].items()
        }
        self.state = defaultdict(dict, state)
        for group, saved in zip(self.param_groups, groups, strict=True):
            group.update(copy.deepcopy(saved), params=group["params"])
        self._loaded_rates = []
        self._loaded_mid_schedule = any(
            group.get("initial_lr", group["lr"]) != group["lr"] for group in groups if "lr" in group
        )


def _fitted(name: str, value: Any, parameter: Tensor) -> Any:
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    if value.ndim and value.shape != parameter.shape:
        raise ValueError(f"the saved {name} has shape {value.shape}, but its parameter has {parameter.shape}")
    # A subclass's own `step` may keep float16 state; the built-in ones widen theirs at the next step.
    is_wide_enough = name == "step" or (parameter.dtype == float16 and value.dtype == float32)
    return value.detach().to(parameter.device, None if is_wide_enough else parameter.dtype).clone()
