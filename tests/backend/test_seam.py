"""The choice between a fast kernel and the reference."""

import os
import subprocess
import sys

import numpy as np
import pytest

from minidl.backend import seam

needs_fast = pytest.mark.skipif(seam.part("compiler") is None, reason="fast/ has been removed")


@seam.kernel
def example(x):
    return "reference"


@pytest.fixture(autouse=True)
def offers(monkeypatch):
    monkeypatch.setattr(seam, "_offers", {})
    monkeypatch.setattr(seam, "why_not_fast", lambda device: None)


def test_a_kernel_serves_only_the_calls_that_it_accepts():
    seam.fast("example", "cpu", lambda x: x.ndim == 1)(lambda x: "fast")
    assert [example(np.zeros(2)), example(np.zeros((2, 2)))] == ["fast", "reference"]
    with seam.reference_kernels():
        assert example(np.zeros(2)) == "reference"


def test_a_kernel_that_fails_does_not_fall_back():
    seam.fast("example", "cpu", lambda x: True)(lambda x: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        example(np.zeros(2))


@pytest.mark.parametrize(
    ("prelude", "choice", "expected"),
    [
        ("", "reference", "2.0 MINIDL_KERNELS=reference is set"),
        pytest.param(
            "import sys; sys.modules['llvmlite'] = None;", "", "Install minidl with the extra fast", marks=needs_fast
        ),
        ("", "quick", "ValueError: MINIDL_KERNELS is 'quick'"),
    ],
)
def test_the_reference_takes_over_with_a_reason(prelude, choice, expected):
    code = prelude + "import minidl as m; print((m.ones(1) + 1).item(), m.backend.seam.why_not_fast('cpu'))"
    environment = os.environ | {"MINIDL_KERNELS": choice}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert expected in result.stdout + result.stderr
