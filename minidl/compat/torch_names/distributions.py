"""Sampling from the simple distributions that stochastic norms and text generators use. They have no densities."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.backend.random import Generator, host_stream
from minidl.ops.creation import _draw, as_tensor, rand, randn
from minidl.tensor import Tensor
from minidl.tensor.dtypes import get_default_dtype

__all__ = ["Bernoulli", "Beta", "Categorical", "Dirichlet", "Gamma", "Multinomial", "Normal", "Uniform"]


class _Distribution:
    def __init__(self, **parameters: Any) -> None:
        tensors = {name: as_tensor(value) for name, value in parameters.items()}
        self.batch_shape = np.broadcast_shapes(*(x.shape for x in tensors.values()))
        vars(self).update({n: x if x.is_floating_point() else x.to(get_default_dtype()) for n, x in tensors.items()})

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"minidl's {type(self).__name__} has no {name}: its distributions can only be sampled.")

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws of shape (*sample_shape, *batch_shape), off the tape."""
        return self._draw((*sample_shape, *self.batch_shape)).detach()


class Normal(_Distribution):
    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        super().__init__(loc=loc, scale=scale)

    def _draw(self, shape: Sequence[int]) -> Tensor:
        return self.loc + self.scale * randn(shape, dtype=self.loc.dtype, device=self.loc.device)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """As `sample`, but differentiable in the parameters."""
        return self._draw((*sample_shape, *self.batch_shape))


class Uniform(_Distribution):
    def __init__(self, low: Any, high: Any, validate_args: bool | None = None) -> None:
        super().__init__(low=low, high=high)

    def _draw(self, shape: Sequence[int]) -> Tensor:
        return self.low + (self.high - self.low) * rand(shape, dtype=self.low.dtype, device=self.low.device)

    rsample = Normal.rsample


class Bernoulli(_Distribution):
    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        super().__init__(probs=as_tensor(logits).sigmoid() if probs is None else probs)

    def _draw(self, shape: Sequence[int]) -> Tensor:
        return (rand(shape, device=self.probs.device) < self.probs).to(self.probs)


class Multinomial(_Distribution):
    def __init__(
        self, total_count: int = 1, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        weights = as_tensor(logits).softmax(-1) if probs is None else as_tensor(probs)
        super().__init__(probs=weights / weights.sum(-1, keepdim=True))
        self.total_count = total_count

    def _draw(self, shape: Sequence[int]) -> Tensor:
        probs = self.probs.double() / self.probs.double().sum(-1, keepdim=True)
        return _by_numpy("multinomial", shape[:-1], as_tensor(self.total_count), probs).to(self.probs)


class Categorical(Multinomial):
    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        super().__init__(1, probs, logits)

    def _draw(self, shape: Sequence[int]) -> Tensor:
        return super()._draw(shape).argmax(-1)


class Beta(_Distribution):
    def __init__(self, concentration1: Any, concentration0: Any, validate_args: bool | None = None) -> None:
        super().__init__(concentration1=concentration1, concentration0=concentration0)

    def _draw(self, shape: Sequence[int]) -> Tensor:
        return _by_numpy("beta", shape, self.concentration1, self.concentration0).to(self.concentration1)


class Gamma(_Distribution):
    def __init__(self, concentration: Any, rate: Any, validate_args: bool | None = None) -> None:
        super().__init__(concentration=concentration, rate=rate)

    def _draw(self, shape: Sequence[int]) -> Tensor:
        return _by_numpy("standard_gamma", shape, self.concentration).to(self.rate) / self.rate


class Dirichlet(_Distribution):
    def __init__(self, concentration: Any, validate_args: bool | None = None) -> None:
        super().__init__(concentration=concentration)

    def _draw(self, shape: Sequence[int]) -> Tensor:
        parts = _by_numpy("standard_gamma", shape, self.concentration)
        return (parts / parts.sum(-1, keepdim=True)).to(self.concentration)


def _by_numpy(name: str, shape: Sequence[int], *parameters: Tensor) -> Tensor:
    def draw(generator: Generator | None) -> np.ndarray:
        return getattr(host_stream(generator), name)(*arrays, size=shape)

    arrays = [np.array(x.tolist()) for x in parameters]
    return _draw(distribution=draw, arguments=(), generator=None)
