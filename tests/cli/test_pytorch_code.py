"""Files that say `import torch`, as norms and models of the lab; fine-tuning; and the way back."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import minidl
from minidl import nn
from minidl.training import load_classifier

HALVES = """
import torch
import torch.nn as nn

from . import EPS
from .parts import spread
from project.layers.parts import spread as same


class Halves(torch.jit.ScriptModule):
    def __init__(self, c, eps=EPS):
        super().__init__()
        self.first, self.eps = nn.BatchNorm2d(c // 2), eps
        self.gain, self.seen = nn.Parameter(torch.ones(c - c // 2, 1, 1)), nn.Buffer(torch.zeros(()))

    def forward(self, x):
        import torch.nn.functional as F

        self.seen += self.training
        a, b = x.split([x.size(1) // 2, len(self.gain)], 1)
        return torch.cat([self.first(a), F.hardswish(self.gain * b / spread(b, self.eps))], 1)


class Net(nn.Sequential):
    def __init__(self, num_classes):
        layers = nn.Conv2d(1, 6, 5, 4), Halves(6), nn.Flatten(), nn.Linear(216, num_classes)
        super().__init__(*layers)
"""
PARTS = """
import torch

@torch.jit.script
def spread(x, eps: float):
    return x.square().mean((2, 3), keepdim=True).add(eps).rsqrt_().reciprocal()
"""
QUICK = "--epochs", 1, "--limit", 64


@pytest.fixture
def project(cli, no_curves, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("project/layers").mkdir(parents=True)
    files = {"__init__": "", "layers/__init__": "EPS = 1e-3", "layers/halves": HALVES, "layers/parts": PARTS}
    for name, text in files.items():
        Path(f"project/{name}.py").write_text(text)


@pytest.mark.parametrize("norm", ["project/layers/halves.py:Halves", "project.layers.halves:Halves"])
def test_a_pytorch_norm_in_a_package_goes_through_the_commands(norm, cli, project, tmp_path, monkeypatch):
    torch_before = sys.modules.get("torch")
    assert "No faults" in cli("check-norm", norm, "--shape", 4, 6, 3, 3)
    reading = "Halves(c=32) gets its input whole, with the features on axis 1"
    assert reading in cli("train", "--norm", norm, *QUICK, "--out", "run")
    monkeypatch.chdir("project")
    assert load_classifier(tmp_path / "run").model[1].seen == 1
    assert sys.modules.get("torch") is torch_before


def test_the_same_file_and_weights_give_the_same_scores_in_pytorch(cli, project):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    Path("project/layers/halves.py").write_text(HALVES.replace("torch.jit.ScriptModule", "nn.Module"))
    cli("train", "--model", "project/layers/halves.py:Net", *QUICK, "--out", "run")
    np.save("x.npy", x := np.random.default_rng(0).normal(size=(3, 1, 28, 28)).astype(np.float32))
    back = """
import numpy, safetensors.torch, torch
from project.layers.halves import Net
(net := Net(10).eval()).load_state_dict(safetensors.torch.load_file("run/weights.safetensors"))
numpy.save("y.npy", net(torch.tensor(numpy.load("x.npy"))).detach())
"""
    subprocess.run([sys.executable, "-c", back], check=True)
    np.testing.assert_allclose(load_classifier("run").model(minidl.tensor(x)).detach(), np.load("y.npy"), atol=1e-5)


def test_two_projects_may_each_have_a_module_of_one_name(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for eps in (0.1, 0.2):
        (folder := tmp_path / f"paper{eps}").mkdir()
        (folder / "own_utils.py").write_text(f"EPS = {eps}")
        (folder / "norm.py").write_text("import torch, own_utils as u\nmake = lambda d: torch.nn.RMSNorm(d, u.EPS)")
        assert nn.make_norm(f"{folder}/norm.py:make", 4).eps == eps


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import torch\nimport fused_norm_cuda", "line 2: ModuleNotFoundError.*CUDA extension"),
        ("from torch.utils.cpp_extension import load\nload('a', ['a.cu'])", "line 2: .*CUDA extensions"),
        (
            "import torch\nclass Norm(torch.nn.Module):\n  forward = lambda self, x: torch.fft",
            "line 3: .*no torch.fft",
        ),
        ("import torch\nclass Norm(torch.nn.Module):\n  forward = lambda self, x: x.view(7)", "line 3"),
    ],
)
def test_what_cannot_work_is_named_with_its_file_and_line(source, message, cli, no_curves):
    Path("paper.py").write_text(source)
    for command in (["check-norm"], ["train", *QUICK, "--norm"]):
        printed = " ".join(cli(*command, "paper.py:Norm", status=1).split())
        assert re.search(rf"paper\.py.*{message}", printed), printed


def test_a_stored_module_name_is_code_that_needs_trust(cli, no_curves):
    cli("train", "--model", "mlp", *QUICK, "--out", "run")
    state = minidl.load("run/checkpoint.safetensors")
    for model, message in [("os:mkdir:path='made'", "--model"), ("vit:qk_norm=os:mkdir", "may not name")]:
        state["settings"]["model"] = model
        minidl.save(state, "run/checkpoint.safetensors")
        assert message in cli("eval", "run", status=1)
    assert not Path("made").exists()


@pytest.mark.parametrize(("model", "argument"), [("cnn", "dim"), ("vit:depth=1,width=8,heads=1", "shape")])
def test_a_run_of_format_2_goes_on_giving_its_norm_rows(model, argument, cli, no_curves):
    source = f"import minidl\nclass Center(minidl.nn.Module):\n    def __init__(self, {argument}): pass\n"
    Path("center.py").write_text(source + "    def forward(self, x): return x - x.mean(1, keepdim=True)\n")
    cli("train", "--model", model, "--norm", "center.py:Center:per_token=true", *QUICK, "--out", "run")
    x, state = minidl.randn(2, 1, 28, 28), minidl.load("run/checkpoint.safetensors")
    expected = load_classifier("run").model(x)
    state["settings"]["norm"] = "center.py:Center"
    del state["settings"]["norms_get_rows"], state["settings"]["train_only"]
    minidl.save(state | {"format_version": 2}, "run/checkpoint.safetensors")
    assert minidl.equal(load_classifier("run", norm="center.py:Center").model(x), expected)


@pytest.mark.parametrize(("part", "moved"), [("norms", {"2", "5"}), ("norms+head", {"2", "5", "7"})])
def test_fine_tuning_takes_what_fits_and_trains_what_is_asked(part, moved, cli, no_curves):
    start = minidl.training.build_model("mlp", (1, 28, 28), 7).state_dict()
    minidl.save({"state_dict": {f"module.{key}": value for key, value in start.items()}}, "start.safetensors")
    options = "--model", "mlp", "--norm", "group", "--weights", "start.safetensors", *QUICK
    printed = cli("train", *options, "--train-only", part, "--out", "run")
    assert "Starting afresh: 7.weight, 7.bias. Left out of the file: 2.running_mean" in printed
    cli("train", *options, "--lr", 1e-20, "--out", "still")
    before, after = (minidl.load(f"{folder}/weights.safetensors") for folder in ("still", "run"))
    assert {key[0] for key in after if not minidl.allclose(after[key], before[key])} == moved
    assert minidl.equal(after["1.weight"], start["1.weight"])


def test_weights_of_which_little_fits_are_refused(cli):
    minidl.save(minidl.training.build_model("mlp", (3, 28, 28), 10).state_dict(), "colour.safetensors")
    printed = cli("train", "--model", "mlp", "--weights", "colour.safetensors", *QUICK, status=1)
    assert "fits only 25%" in printed and "1.weight of shape (256, 784) has shape (256, 2352)" in printed
    assert "nothing to train" in cli("train", "--norm", "none", "--train-only", "norms", *QUICK, status=1)
