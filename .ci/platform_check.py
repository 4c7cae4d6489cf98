"""A short check of what depends on the platform: kernels, compiled programs, a run's files and the commands."""

import contextlib
import io
import platform
import tempfile
import warnings
from pathlib import Path

import numpy as np
from PIL import Image

import minidl
from minidl import nn
from minidl.backend import seam
from minidl.cli import main


def two_steps(dtype, wrap=lambda model: model):
    """Gradients of a network with both kinds of convolution, norms, pooling and attention, around an Adam step."""
    minidl.manual_seed(0)
    model = nn.Sequential(
        *[nn.Conv2d(3, 10, 3, padding=1, bias=False), nn.BatchNorm2d(10), nn.ReLU(), nn.MaxPool2d(2)],
        *[nn.Conv2d(10, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.Tanh(), nn.Flatten(2)],
        *[nn.TransformerEncoderLayer(64, 2, 40, 0.0, lambda x: nn.functional.gelu(x).sin(), batch_first=True)],
        *[nn.Flatten(), nn.Linear(1024, 10)],
    ).to(dtype)
    images, labels = minidl.randn(16, 3, 16, 16).to(dtype), minidl.randint(10, (16,))
    optimizer = minidl.optim.Adam(model.parameters(), eps=1e-3)
    for _ in range(2):
        optimizer.zero_grad()
        nn.functional.cross_entropy(wrap(model)(images), labels).backward()
        optimizer.step()
    return np.concatenate([p.grad.numpy().ravel() for p in model.parameters()])


def check_kernels():
    assert not seam.why_not_fast("cpu"), seam.why_not_fast("cpu")
    minidl.set_num_threads(3)
    with seam.reference_kernels():
        exact = two_steps(minidl.float64)
    for name, found in {
        "kernels": two_steps(minidl.float32),
        "compiled": two_steps(minidl.float32, minidl.compile),
        "compiled in float64": two_steps(minidl.float64, minidl.compile),
    }.items():
        error = np.abs(found - exact).max()
        assert error < 2e-5, (name, error)
        print(f"{name}: gradients within {error:.1e} of the reference in float64", flush=True)


def command(*words):
    """What a command prints to an output that holds only Windows' western code page."""
    output = io.TextIOWrapper(io.BytesIO(), "cp1252")
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(notes := io.StringIO()):
        status = main([*words, "--traceback"])
    printed = output.buffer.getvalue().decode("cp1252") + notes.getvalue()
    assert status == 0, printed
    return printed


def check_commands():
    for label, name in enumerate(["dark", "żółw"]):
        Path("images", name).mkdir(parents=True)
        for number in range(20):
            Image.new("L", (8, 8), 200 * label + number).save(f"images/{name}/{number}.png")
    train = ["train", "--data", "images", "--model", "mlp", "--batch-size", "8"]
    folder = "runs/mlp-images-1"
    assert f"minidl eval {Path(folder)}" in command(*train)
    assert "already finished" in command("train", "--resume", "--out", folder)
    assert "100.00%" in command("eval", folder)
    assert command("predict", folder, "images/dark/*.png").count(": dark") == 20
    with open(Path(folder, "metrics.jsonl")):  # on Windows, this keeps it from being replaced
        assert "Test accuracy" in command(*train, "--epochs", "1", "--out", folder, "--overwrite")
    assert "report.html" in command("compare", *train[1:5], "--norms", "batch", "--seeds", "1", "--epochs", "1")
    print("commands: train, resume, eval, predict and compare work", flush=True)


if __name__ == "__main__":
    print(platform.system(), platform.machine(), flush=True)
    warnings.filterwarnings("ignore", "Glyph")
    check_kernels()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        check_commands()
