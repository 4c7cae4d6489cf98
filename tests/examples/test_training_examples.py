import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import minidl
from minidl.backend.seam import reference_kernels
from minidl.training import build_model

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        with reference_kernels():
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run_example


def write_data(train, test):
    np.savez("data.npz", x_train=train[0], y_train=train[1], x_test=test[0], y_test=test[1])
    return "data.npz"


def test_mnist(run):
    sample = minidl.data.load("sample")
    data = write_data(*[(split.images[:128], split.labels[:128]) for split in (sample.train, sample.test)])
    losses = re.findall(r"last loss ([\d.]+)", run("mnist.py", "--data", data, "--epochs", 5))
    assert len(losses) == 5
    assert float(losses[-1]) < 0.8 * float(losses[0])


@pytest.mark.parametrize(("preset", "model"), [("cpu", "resnet20"), ("gpu", "resnet9")])
def test_cifar10(run, preset, model, device):
    split = np.random.default_rng(0).integers(256, size=(4, 3, 8, 8), dtype=np.uint8), np.arange(4)
    options = ["--preset", preset, "--data", write_data(split, split), "--epochs", 1, "--device", device]
    assert "epoch 1: test accuracy" in run("cifar10.py", *options)
    assert list(minidl.load("cifar10.safetensors")) == list(build_model(model, (3, 8, 8), 4).state_dict())


def test_segmentation(run):
    overlaps = dict(re.findall(r"(\w+): intersection over union ([\d.]+)", run("segmentation.py", "--steps", 30)))
    assert float(overlaps["background"]) > 0.8
    assert float(overlaps["garment"]) > 0.5
    assert Path("segmentation.png").exists()


def test_gpt_learns_a_text_and_goes_on_with_it(run):
    Path("text.txt").write_bytes(("\ufeff" + "naïve\r\n" * 100).encode())
    sizes = ["--layers", 1, "--width", 16, "--context", 4, "--steps", 60, "--lr", 0.03, "--sample", 12]
    printed = run("gpt.py", "text.txt", "--norm", "rms", "--prompt", "na", *sizes)
    assert "of 6 kinds" in printed and float(re.search(r"validation loss ([\d.]+)", printed)[1]) < 0.1
    assert "naïve\nnaïve" in printed
