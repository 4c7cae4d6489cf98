"""Rewrites recorded.json from other packages' layers, for the norms that PyTorch lacks.

    pip install --no-deps --target DIR timm==1.0.32 torchrl==0.15.0 x-transformers==2.35.4
    python tests/layers/norm/record_oracles.py DIR

Those packages bring many dependencies, so only the definitions are taken from their files.
"""

import __future__

import ast
import json
import sys
from pathlib import Path

import torch

NAMES = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, "Module": torch.nn.Module, "tensor": torch.tensor}


def layer_class(file, *names):
    """The first of `names`, with the others at hand."""
    tree = ast.parse((Path(sys.argv[1]) / file).read_bytes())
    tree.body = [node for node in tree.body if getattr(node, "name", None) in names]
    namespace = NAMES | {"_assert": torch._assert}
    exec(compile(tree, file, "exec", __future__.annotations.compiler_flag), namespace)
    return namespace[names[0]]


def record(layer, shape, renamed=None):
    """One training call with its gradients, then one in evaluation, from a random state."""

    def named(pairs):
        return {(renamed or {}).get(name, name): value.tolist() for name, value in pairs}

    def draw(size):
        return (torch.randn(size, dtype=torch.float64) * 64).round() / 64

    layer = layer.double()
    for name, value in layer.state_dict().items():
        if value.is_floating_point():
            value.copy_(draw(value.shape).abs() + 0.125 if name == "running_var" else draw(value.shape))
    case = {"state": named(layer.state_dict().items())}
    x = (2 * draw(shape) + 1).requires_grad_()
    y = layer(x)
    dy = draw(y.shape)
    y.backward(dy)
    case["gradients"] = named((name, p.grad) for name, p in layer.named_parameters())
    case["buffers"] = named(layer.named_buffers())
    return case | named({"x": x, "dy": dy, "y": y, "dx": x.grad, "y_eval": layer.eval()(x)}.items())


if __name__ == "__main__":
    torch.manual_seed(0)
    image, evo = (3, 4, 2, 3), "timm/layers/evo_norm.py"
    renorm = layer_class("torchrl/modules/models/batchrenorm.py", "BatchRenorm1d")
    dyt = layer_class("x_transformers/x_transformers.py", "DynamicTanh")
    std_conv = layer_class("timm/layers/std_conv.py", "StdConv2d")
    frn = layer_class("timm/layers/filter_response_norm.py", "FilterResponseNormTlu2d", "inv_instance_rms")
    cases = {
        "frn": record(frn(4), image),
        "evonorm-b0": record(layer_class(evo, "EvoNorm2dB0", "instance_std")(4), image),
        "evonorm-s0": record(layer_class(evo, "EvoNorm2dS0", "group_std")(4, groups=2), image),
        "renorm": record(renorm(6, warmup_steps=0, max_r=2.0, max_d=1.5), (5, 6)),
        "dyt": record(dyt(4), (3, 2, 4), {"pre_tanh_scale": "alpha", "gamma": "weight", "beta": "bias"}),
        "std-conv": record(std_conv(4, 3, 2, padding=0), image, {"weight": "parametrizations.weight.original"}),
    }
    lines = [f"{json.dumps(name)}: {json.dumps(case)}" for name, case in cases.items()]
    Path(__file__).with_name("recorded.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
