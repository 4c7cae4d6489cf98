"""PyTorch's answers, recorded so that values are checked where it is not installed.

After adding or changing a case, record again with PyTorch installed:  MINIDL_RECORD=1 pytest -k "pytorch or torch"
"""

import functools
import hashlib
import importlib.util
import io
import os
from pathlib import Path

import numpy as np
import pytest

RECORDING = Path(__file__).with_name("pytorch-2.13.npz")


@functools.cache
def _recorded():
    return dict(np.load(RECORDING)) if RECORDING.exists() else {}


def from_pytorch(case, compute):
    """`compute(torch)`, a list of arrays: live if PyTorch is installed, and otherwise as recorded under `case`."""
    key = hashlib.sha256(repr(case).encode()).hexdigest()[:16]
    live = None
    if importlib.util.find_spec("torch"):
        live = [np.asarray(array) for array in compute(importlib.import_module("torch"))]
        if os.environ.get("MINIDL_RECORD"):
            np.savez(packed := io.BytesIO(), *live)
            _recorded()[key] = np.frombuffer(packed.getvalue(), np.uint8)
            np.savez_compressed(RECORDING, **_recorded())
    if key not in _recorded():
        pytest.fail(f"PyTorch's answer for {case} is not recorded; tests/oracle.py says how to record it")
    recorded = list(np.load(io.BytesIO(_recorded()[key].tobytes())).values())
    for now, then in zip(recorded if live is None else live, recorded, strict=True):
        np.testing.assert_allclose(now, then, 1e-3, 1e-3, err_msg="the recording is out of date")
    return recorded if live is None else live
