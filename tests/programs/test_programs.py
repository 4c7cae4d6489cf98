"""Programs as users write them give the same numbers in minidl and in PyTorch."""

from contextlib import chdir
from types import SimpleNamespace

import numpy as np
import pytest

import minidl
from tests.ops.cases import assert_same
from tests.programs import coursework, research

PROGRAMS = {program.__name__: program for program in [*coursework.PROGRAMS, *research.PROGRAMS]}


def run(program, library, dtype, folder):
    """Everything that the program yields. The two libraries draw different random numbers, so NumPy draws them."""
    rng = np.random.default_rng(0)

    def randn(*shape):
        return library.tensor(rng.normal(size=shape).astype(dtype))

    def labels(classes, *shape):
        return library.tensor(rng.integers(0, classes, shape))

    def seeded(model):
        with library.no_grad():
            for p in model.parameters():
                p.copy_(randn(*p.shape) / p[0].numel() ** 0.5 if p.dim() > 1 else 0.5 + 0.1 * randn(*p.shape))
        return model

    draw = SimpleNamespace(randn=randn, labels=labels, seeded=seeded)
    library.set_default_dtype(getattr(library, dtype))
    try:
        with chdir(folder):
            return [y.detach().numpy().copy() for y in program(library, library.nn, library.nn.functional, draw)]
    finally:
        library.set_default_dtype(library.float32)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-7), ("float32", 2e-4)])
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
def test_program_matches_pytorch(name, dtype, tolerance, tmp_path):
    torch = pytest.importorskip("torch")
    expected = run(PROGRAMS[name], torch, dtype, tmp_path)
    assert expected
    assert_same(run(PROGRAMS[name], minidl, dtype, tmp_path), expected, tolerance)
