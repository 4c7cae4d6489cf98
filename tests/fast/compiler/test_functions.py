"""The generated exp, log and their relatives against float64, over the whole range of float32."""

import numpy as np
import pytest
import scipy.special

import minidl

SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e-45, 3.4e38, 88.7, 88.8, -103.0, -105.0]


def values():
    rng = np.random.default_rng(0)
    any_bits = rng.integers(2**32, size=20_000, dtype=np.uint32).view(np.float32)
    return np.concatenate([any_bits, rng.uniform(-6, 6, 20_000), rng.uniform(-100, 100, 5000), SPECIAL], dtype="f4")


def compiled(function, *arrays):
    inputs = [minidl.Tensor(array, requires_grad=True) for array in arrays]
    with minidl.no_grad():
        return minidl.compile(lambda *x: function(*x) * 1)(*inputs).numpy()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "name", ["exp", "expm1", "log", "log1p", "tanh", "erf", "sqrt", "sin", "sinh", "cosh", "arcsinh", "arctan"]
)
def test_a_function_is_within_a_few_units_in_the_last_place(name, compiled_traces):
    x = values()
    exact = (scipy.special.erf if name == "erf" else getattr(np, name))(x.astype(float)).astype(np.float32)
    np.testing.assert_allclose(compiled(getattr(minidl, name), x), exact, rtol=5e-7, atol=3e-45)
    assert compiled_traces


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_power_follows_c_at_the_edges(compiled_traces):
    edges = np.float32([0.0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.75, 7.3, np.inf, -np.inf, np.nan])
    x, exponent = (each.copy() for each in np.meshgrid(edges, edges))
    np.testing.assert_allclose(compiled(minidl.pow, x, exponent), x.astype(float) ** exponent, rtol=2e-6)
    assert compiled_traces
