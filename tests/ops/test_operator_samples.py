"""PyTorch's own samples for each operator that minidl offers. `operator_samples.py` says how they are judged."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest

# docs/pytorch.md says what these lack. Every other operator must get every sample right.
IN_PART = {"gather", "norm.nuc", "normal.number_mean", "nn.functional.batch_norm", "nn.functional.dropout2d"}
IN_PART |= {f"nn.functional.interpolate.{mode}" for mode in ("area", "bicubic")}


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ["torch", "expecttest"])), reason="needs torch, expecttest")
@pytest.mark.slow
def test_a_sample_is_right_or_clearly_refused():
    # Importing the samples changes PyTorch's global settings, so they get a process of their own.
    command = [sys.executable, "-m", "tests.ops.operator_samples", "--json"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True)
    found = json.loads(run.stdout)
    faults = [(name, text) for name in found for text in found[name] if not text.startswith(("right", "refused"))]
    assert faults == []
    assert {
        name: verdicts for name, verdicts in found.items() if set(verdicts) != {"right"} and name not in IN_PART
    } == {}
    shares = [verdicts.get("right", 0) / sum(verdicts.values()) for verdicts in found.values()]
    assert len(shares) >= 250 and sum(shares) / len(shares) >= 0.96
