"""Outputs recorded from the real systems. MINIDL_GOLDEN names another folder of such files; see golden/README.md."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import minidl
from minidl import compat

FOLDER = Path(os.environ.get("MINIDL_GOLDEN") or Path(__file__).parent / "golden")
SYSTEM_OF_OP = {op: getattr(compat, name) for name in compat.__all__ for op in getattr(compat, name).__all__}
CASES = [case for path in sorted(FOLDER.glob("*.json")) for case in json.loads(path.read_bytes())["cases"]]
RESULT_NAMES = ("y", "loss", "db")


def array_of(entry):
    return np.array(entry["data"], np.float64).reshape(entry["shape"])


def run(case, dtype, device):
    """Call the function named by the case's op with its inputs and params, then differentiate if it asks for that."""
    op = case["op"]
    inputs = {key: minidl.tensor(array_of(entry), dtype, device) for key, entry in case["inputs"].items()}
    if op.startswith("loss_multiclass"):
        inputs["labels"] = inputs["labels"].long()
    upstream = None if op.endswith("bias_gradient") else inputs.pop("dy", None)
    variables = {f"d{key}": x.requires_grad_() for key, x in inputs.items() if f"d{key}" in case["outputs"]}
    for name, x in variables.items():
        earlier = inputs.pop(f"dest_{name}", None)
        x.grad = earlier if case["params"].get("add_to") else None
    before = {key: x.detach().clone() for key, x in inputs.items()}

    result = getattr(SYSTEM_OF_OP[op], op)(**inputs, **case["params"])

    outputs = result._asdict() if isinstance(result, tuple) else dict.fromkeys(RESULT_NAMES, result)
    if variables:
        outputs["y"].backward(upstream)
    assert all((inputs[key] == x).all() for key, x in before.items()), "an input was changed"
    return outputs | {name: x.grad for name, x in variables.items()}


@pytest.mark.parametrize("dtype", [minidl.float64, minidl.float32], ids=str)
@pytest.mark.parametrize("case", CASES, ids=[f"{case['op']}-{number}" for number, case in enumerate(CASES)])
def test_recorded_case(case, dtype, device):
    rtol, atol = case["rtol"], case["atol"]
    if dtype == minidl.float32 and rtol < 1e-4:
        rtol, atol = 1e-4, 1e-5
    outputs = run(case, dtype, device)
    for key, entry in case["outputs"].items():
        assert (outputs[key].shape, outputs[key].dtype) == (tuple(entry["shape"]), dtype), key
        np.testing.assert_allclose(outputs[key].detach().cpu().numpy(), array_of(entry), rtol, atol, err_msg=key)


def test_the_folder_has_cases():
    assert CASES, f"no cases in {FOLDER}"


@pytest.mark.skipif("MINIDL_GOLDEN" in os.environ, reason="another set need not cover every op")
def test_every_op_has_a_recorded_case():
    assert {case["op"] for case in CASES} == set(SYSTEM_OF_OP)
