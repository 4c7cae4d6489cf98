"""Random state: one seedable stream, from which every draw on either device follows."""

from __future__ import annotations

from typing import Any

import numpy as np

from minidl.backend.device import CPU, Array, Device, load_cupy


class Generator:
    """A stream of random numbers. Functions that draw take one as `generator=` and otherwise use the global one."""

    def __init__(self) -> None:
        self._host = np.random.default_rng()
        self._cuda: Any = None

    def manual_seed(self, seed: int) -> Generator:
        """Restart the stream. The same seed gives the same numbers, though not PyTorch's."""
        self._host, self._cuda = np.random.default_rng(int(seed) % 2**64), None
        return self

    def get_state(self) -> dict[str, Any]:
        """The position in the stream, as numbers and strings."""
        return dict(self._host.bit_generator.state)

    def set_state(self, state: dict[str, Any]) -> None:
        """Go back to a position from `get_state`."""
        self._host.bit_generator.state, self._cuda = state, None

    def _on(self, device: Device) -> Any:
        if device == CPU:
            return self._host
        if self._cuda is None:
            self._cuda = load_cupy().random.default_rng(int(self._host.integers(2**63)))
        return self._cuda


default_generator = Generator()


def manual_seed(seed: int) -> Generator:
    """Seed the stream behind initialization, dropout, shuffling and `rand`."""
    return default_generator.manual_seed(seed)


def host_stream(generator: Generator | None = None) -> np.random.Generator:
    return (generator or default_generator)._host


def uniform(shape: tuple[int, ...], dtype: np.dtype, device: Device, generator: Generator | None = None) -> Array:
    """Draws from [0, 1), in float32 or wider."""
    return (generator or default_generator)._on(device).random(shape, dtype=np.promote_types(dtype, np.float32))


def normal(shape: tuple[int, ...], dtype: np.dtype, device: Device, generator: Generator | None = None) -> Array:
    """Draws from N(0, 1), in float32 or wider."""
    stream = (generator or default_generator)._on(device)
    return stream.standard_normal(shape, dtype=np.promote_types(dtype, np.float32))
