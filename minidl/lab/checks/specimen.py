"""The norm under test, and what a check says about it."""

import random
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from minidl.backend.random import manual_seed
from minidl.lab.borrowing import borrowed
from minidl.layers import Module, make_norm
from minidl.ops.creation import tensor
from minidl.support.loading import place_of
from minidl.tensor import Tensor
from minidl.tensor.dtypes import float32, float64
from minidl.tensor.modes import no_grad

Verdict = Literal["ok", "property", "note", "FAULT"]
Result = tuple[Verdict, str]
MODES = {"training": True, "eval": False}
NEGLIGIBLE = 1e-3  # of an output's size: above what eps and float32 rounding do, below any real effect


class Finding(NamedTuple):
    """What one check found on input of `shape`.

    The `verdict` is "ok", "FAULT", "property" (neither right nor wrong) or "note" (a limit worth knowing).
    """

    shape: tuple[int, ...]
    check: str
    verdict: Verdict
    detail: str


@dataclass(frozen=True)
class Specimen:
    """Makes copies of a norm, and batches of `shape` for them. The same arguments always give the same."""

    norm: str
    shape: tuple[int, ...]
    feature_axis: int = 1

    @cached_property
    def widest(self) -> np.dtype:
        """float64, unless the norm cannot run in it, as when it holds float32 tensors that `double()` does not find."""
        try:
            for training in MODES.values():
                output(self.new(float64), self.batch(0, float64), training)
        except (TypeError, RuntimeError):
            return float32
        return float64

    def batch(self, seed: int = 0, dtype: np.dtype = float32) -> np.ndarray:
        """Normal draws whose mean and spread differ from channel to channel, and from a norm's initial 0 and 1."""
        channels = np.linspace(-1, 1, self.shape[self.feature_axis])
        channels = channels.reshape(-1, *[1] * (len(self.shape) - 2)) if self.feature_axis == 1 else channels
        return (np.random.default_rng(seed).normal(0.5 + channels, 1.5 - channels / 2, self.shape)).astype(dtype)

    def new(self, dtype: np.dtype = float32, seed: int = 0) -> Module:
        manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        return make_norm(self.norm, self.shape[1:], feature_axis=self.feature_axis).to(dtype)

    def used(self, dtype: np.dtype = float32) -> Module:
        """The norm as some training leaves it. A weight of 1 or a bias of 0 would hide many a mistake."""
        norm, rng = self.new(dtype), np.random.default_rng(0)
        for parameter in norm.parameters():
            if parameter.requires_grad:  # signs and upper bounds are kept, as a learned eps or mixing weight needs
                start = parameter.detach().numpy()
                parameter.data.copy_(tensor(np.where(start == 0, 0.5, start) * rng.uniform(0.4, 0.9, start.shape)))
        return train_on(norm, (self.batch(seed, dtype) for seed in (1, 2, 3)))


def train_on(norm: Module, batches: Iterable[np.ndarray]) -> Module:
    """Let the norm's state move, but not its parameters."""
    with no_grad():
        for batch in batches:
            norm.train()(tensor(batch))
    return norm


def output(norm: Module, batch: np.ndarray, training: bool) -> np.ndarray:
    """What the norm makes of `batch`. Its state and its random draws stay as they were."""
    with borrowed(norm), no_grad():
        y = norm.train(training)(tensor(batch))
    if not isinstance(y, Tensor):
        raise TypeError(f"a norm must return one tensor, but this returns a {type(y).__name__}. Wrap it in a subclass.")
    return values(y)


def values(x: Tensor) -> np.ndarray:
    return x.detach().numpy()


def difference(found: np.ndarray, expected: np.ndarray) -> float:
    """The root mean square of the difference, over that of `expected`; inf unless both are finite."""
    if not (np.isfinite(found).all() and np.isfinite(expected).all()):
        return np.inf
    expected = expected.astype(np.float64)
    return float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) + 1e-30))


def describe(error: Exception) -> str:
    return f"{type(error).__name__}{place_of(error)}: {error}"
