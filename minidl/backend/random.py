"""Random state: one seedable stream, from which every draw on either device follows.

A draw on the GPU takes one key from the stream and hashes it with each element's position. So the GPU has no state of
its own to save, and a replayed graph needs only a new key.
"""

from __future__ import annotations

import copy
import math
import threading
from typing import Any

import numpy as np

from minidl.backend.device import CPU, Array, Device, array_module
from minidl.backend.replay import live_number, refuse_while_recording
from minidl.backend.seam import kernel


class Generator:
    """A stream of random numbers. Functions that draw take one as `generator=` and otherwise use the global one."""

    def __init__(self) -> None:
        self._host = np.random.default_rng()

    def manual_seed(self, seed: int) -> Generator:
        """Restart the stream. The same seed gives the same numbers, though not PyTorch's."""
        refuse_while_recording("manual_seed()", "Seed outside the step.")
        self._host = np.random.default_rng(int(seed) % 2**64)
        return self

    def get_state(self) -> dict[str, Any]:
        """The position in the stream, as numbers and strings."""
        return dict(self._host.bit_generator.state)

    def set_state(self, state: dict[str, Any]) -> None:
        """Go back to a position from `get_state`."""
        self._host.bit_generator.state = state


class _GlobalGenerator(Generator):
    """A thread that has seeded it has a stream of its own. The others share one, which follows the latest seed."""

    def __init__(self) -> None:
        self._shared, self._own = np.random.default_rng(), threading.local()

    @property
    def _host(self) -> np.random.Generator:
        return getattr(self._own, "stream", self._shared)

    @_host.setter
    def _host(self, stream: np.random.Generator) -> None:
        self._own.stream = stream

    def manual_seed(self, seed: int) -> Generator:
        super().manual_seed(seed)
        is_main = threading.current_thread() is threading.main_thread()
        self._shared = self._host if is_main else copy.deepcopy(self._host)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (), {"_host": self._host}


default_generator = _GlobalGenerator()


def manual_seed(seed: int) -> Generator:
    """Seed the stream behind initialization, dropout, shuffling and `rand`."""
    return default_generator.manual_seed(seed)


def host_stream(generator: Generator | None = None) -> np.random.Generator:
    """The NumPy generator behind draws on the CPU."""
    refuse_while_recording(
        "a random draw on the CPU (randint, randperm and multinomial always are)",
        'Use rand or randn with device="cuda", or draw outside the step and pass the result in.',
    )
    return (generator or default_generator)._host


def uniform(shape: tuple[int, ...], dtype: np.dtype, device: Device, generator: Generator | None = None) -> Array:
    """Draws from [0, 1), in float32 or wider."""
    dtype = np.promote_types(dtype, np.float32)
    if device == CPU:
        return host_stream(generator).random(shape, dtype=dtype)
    source, draws = generator or default_generator, device.xp.empty(shape, dtype)
    _fill_uniform(draws, key=live_number(lambda: source._host.integers(2**63, dtype=np.uint64), np.uint64))
    return draws


def normal(shape: tuple[int, ...], dtype: np.dtype, device: Device, generator: Generator | None = None) -> Array:
    """Draws from N(0, 1), in float32 or wider."""
    if device == CPU:
        return host_stream(generator).standard_normal(shape, dtype=np.promote_types(dtype, np.float32))
    xp, (radial, angular) = device.xp, uniform((2, *shape), dtype, device, generator)
    return xp.sqrt(-2 * xp.log1p(-radial)) * xp.cos(2 * math.pi * angular)  # the Box-Muller transform


def integers(low: int, high: int, shape: tuple[int, ...], generator: Generator | None = None) -> np.ndarray:
    """Whole numbers from low to high - 1, on the CPU."""
    return np.asarray(host_stream(generator).integers(low, high, shape))


def permutation(count: int, generator: Generator | None = None) -> np.ndarray:
    """0 to count - 1 in random order, on the CPU."""
    return host_stream(generator).permutation(count)


@kernel
def _fill_uniform(draws: Array, *, key: Any) -> None:
    """The outputs of the generator SplitMix64 from the seed `key`, as fractions."""
    bits = array_module(draws).arange(1, draws.size + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + key
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    digits = np.finfo(draws.dtype).nmant + 1  # any more could round up to 1
    draws[...] = (bits >> np.uint64(64 - digits)).astype(draws.dtype).reshape(draws.shape) * 2.0**-digits
