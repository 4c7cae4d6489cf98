import numpy as np

import minidl
from minidl.autograd.functional import jvp


def assert_jvp_matches_finite_differences(function, inputs, step=1e-6):
    """`function` takes float64 tensors and returns a tuple of them."""
    rng = np.random.default_rng(0)
    vectors = tuple(minidl.tensor(rng.normal(size=x.shape)) for x in inputs)

    def at(distance):
        return function(*((x.detach() + distance * v).requires_grad_() for x, v in zip(inputs, vectors, strict=True)))

    values, tangents = jvp(function, tuple(inputs), vectors)
    for value, tangent, here, ahead, behind in zip(values, tangents, at(0), at(step), at(-step), strict=True):
        np.testing.assert_allclose(value.array, here.array, rtol=1e-12, atol=1e-12)
        assert tangent.shape == value.shape and tangent.dtype == value.dtype
        np.testing.assert_allclose(tangent.array, (ahead.array - behind.array) / (2 * step), rtol=1e-5, atol=1e-6)
