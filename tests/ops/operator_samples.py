"""Runs PyTorch's own operator samples, from the installed PyTorch, on every operator that minidl offers.

    python -m tests.ops.operator_samples [--dtype int64] [--json] [OPERATOR ...]

A sample is right if the results have PyTorch's shapes, dtypes and values, and so have the gradients of all inputs for a
random gradient of the results. It is different if they have not. If minidl raises, the sample is refused where the
error is one of minidl's own or names a keyword that it lacks, and otherwise it has crashed.
"""

import argparse
import collections
import contextlib
import json
import operator
import re
import traceback
import warnings

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db

import minidl

SPELLED_OTHERWISE = {
    "where": lambda x, condition, other: minidl.where(condition, x, other),
    "einsum": lambda operands, equation: minidl.einsum(equation, *operands),
    "nn.functional.embedding": lambda weight, ids, **options: minidl.nn.functional.embedding(ids, weight, **options),
    "zero_": lambda x: x.clone().zero_(),
    "normal.in_place": minidl.Tensor.normal_,
    "normal.number_mean": lambda std, mean, *more, **options: minidl.normal(mean, std, *more, **options),
}
ARBITRARY_VALUES = ("rand", "normal", "bernoulli", "multinomial", "empty", "new_empty")  # how these names start
ARBITRARY_SIGNS = ("linalg.eigh", "linalg.svd")


def offered(info):
    """minidl's function, method or property of that name, or None."""
    for owner in (minidl, minidl.Tensor):
        with contextlib.suppress(AttributeError):
            found = operator.attrgetter(info.name)(owner)
            if callable(found := getattr(found, "fget", found)):
                return SPELLED_OTHERWISE.get(info.full_name, found)
    return None


def translated(value, twins):
    """The same argument in minidl's types. `twins` gathers the pairs of tensors that need a gradient."""
    if isinstance(value, torch.Tensor):
        twin = minidl.tensor(value.detach().numpy(), requires_grad=value.requires_grad)
        return twins.setdefault(value, twin) if value.requires_grad else twin
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(translated(each, twins) for each in value)
    if isinstance(value, dict):
        return {name: translated(each, twins) for name, each in value.items()}
    if isinstance(value, torch.dtype):
        return np.dtype(str(value).removeprefix("torch."))
    if isinstance(value, torch.memory_format | torch.layout):
        return getattr(minidl, str(value).removeprefix("torch."), value)
    return str(value) if isinstance(value, torch.device) else value


def as_array(value):
    return np.asarray(value.detach().numpy() if hasattr(value, "detach") else value)


def assert_same(what, ours, theirs, check_values=True):
    ours, theirs = as_array(ours), as_array(theirs)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), (
        f"{what}: {ours.dtype} {ours.shape} for {theirs.dtype} {theirs.shape}"
    )
    tolerance = {"float16": 1e-2, "float32": 1e-4, "float64": 1e-7}.get(ours.dtype.name, 0)
    assert not check_values or np.allclose(ours, theirs, tolerance, tolerance, equal_nan=True), f"{what}: other values"


def compare(info, function, sample, theirs):
    twins = {}
    first, args, kwargs = translated((sample.input, sample.args, sample.kwargs), twins)
    ours = function(first, *args, **kwargs)
    ours, theirs = (list(y) if isinstance(y, tuple | list) else [y] for y in (ours, theirs))
    assert len(ours) == len(theirs), f"{len(ours)} results for {len(theirs)}"
    if info.name in ARBITRARY_SIGNS:
        length = min(sample.input.shape[-2:])  # the vectors that fill U and Vh up to squares are arbitrary too
        ours, theirs = (
            [y[0][..., :length].abs(), y[1].abs(), *(vh[..., :length, :].abs() for vh in y[2:])] for y in (ours, theirs)
        )
    drops = (
        info.name.startswith("nn.functional.dropout") and kwargs.get("training", True) and kwargs.get("p") not in (0, 1)
    )
    is_random = info.name.startswith(ARBITRARY_VALUES) or drops or kwargs.get("dropout_p")
    for mine, other in zip(ours, theirs, strict=True):
        assert_same("result", mine, other, not is_random)
    pairs = [(mine, other) for mine, other in zip(ours, theirs, strict=True) if getattr(other, "requires_grad", False)]
    if is_random or not pairs or not twins:
        return
    ours, theirs = zip(*pairs, strict=True)
    dys = [torch.randn(y.shape, dtype=y.dtype) for y in theirs]
    try:
        expected = torch.autograd.grad(theirs, list(twins), dys, allow_unused=True)
    except RuntimeError:
        return  # PyTorch has no such derivative
    got = minidl.autograd.grad(ours, list(twins.values()), translated(dys, {}), allow_unused=True)
    for x, mine, other in zip(twins, got, expected, strict=True):
        zeros = torch.zeros_like(x)
        assert_same("gradient", zeros if mine is None else mine, zeros if other is None else other.to_dense())


def verdict(info, function, sample):
    """The word "right", or what went wrong. None for a sample that PyTorch itself refuses."""
    try:
        theirs = info(sample.input, *sample.args, **sample.kwargs)
    except Exception:
        return None
    try:
        compare(info, function, sample, theirs)
    except AssertionError as error:
        return f"different: {error}"
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        is_deliberate = "minidl" in frame.filename and frame.line.startswith("raise") and not error.__cause__
        names_the_keyword = re.match(r"[a-zA-Z][\w.]*\(\) got an unexpected keyword", str(error))
        return f"{'refused' if is_deliberate or names_the_keyword else 'crashed'}: {error}"
    return "right"


def survey(names=(), dtypes=("float64", "float32", "int64", "bool")):
    """For each operator, how many samples got each verdict. They have the first of `dtypes` that it supports."""
    found = {}
    for info in op_db:
        supported = [d for d in (getattr(torch, name) for name in dtypes) if d in info.supported_dtypes("cpu")]
        if (function := offered(info)) and supported and (not names or {info.name, info.full_name} & set(names)):
            torch.manual_seed(0)
            wants_gradient = info.supports_autograd and supported[0].is_floating_point
            samples = info.sample_inputs("cpu", supported[0], requires_grad=wants_gradient, set_seed=False)
            if verdicts := collections.Counter(filter(None, (verdict(info, function, each) for each in samples))):
                found[info.full_name] = verdicts
    return found


def shares(found):
    return {name: verdicts.get("right", 0) / sum(verdicts.values()) for name, verdicts in found.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("operators", nargs="*")
    parser.add_argument("--dtype", nargs=1, default=("float64", "float32", "int64", "bool"))
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    found = survey(options.operators, options.dtype)
    if options.json:
        print(json.dumps(found))
    else:
        for name, share in shares(found).items():
            if share < 1:
                print(f"{name}: {share:.0%} of {found[name].total()}")
                print(*(f"  {n} {text[:200]}" for text, n in found[name].most_common(5) if text != "right"), sep="\n")
        right = list(shares(found).values())
        kinds = collections.Counter(text.partition(":")[0] for each in found.values() for text in each.elements())
        print(
            f"{len(right)} operators, {right.count(1)} whole, mean share {np.mean(right):.1%}; samples: {dict(kinds)}"
        )
