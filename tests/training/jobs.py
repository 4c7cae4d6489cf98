"""A training job small enough to run many times, and ways to look at what it left."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import safetensors.numpy

from minidl.data import ImageData, Split

# Dropout makes the result depend on the global random state, and the norm on the running statistics.
NET = """
import os
import time

from minidl import nn

class Net(nn.Sequential):
    def __init__(self, shape, num_classes, norm, dropout=0.2):
        channels, height, width = shape
        super().__init__(
            nn.Conv2d(channels, 4, 3, padding=1, bias=False), norm((4, height, width)), nn.ReLU(), nn.Flatten(),
            nn.Dropout(dropout), nn.Linear(4 * height * width, num_classes),
        )

    def forward(self, x):
        time.sleep(float(os.environ.get("NET_DELAY", 0)))
        return super().forward(x)
"""
ENVIRONMENT = os.environ | {"MINIDL_KERNELS": "reference", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
MINIDL = [sys.executable, "-m", "minidl"]


def stripes(train=48, test=12):
    """Dim 6x6 images in which the label says which row is bright."""
    labels = np.arange(train + test) % 3
    images = np.random.RandomState(0).randint(60, size=(len(labels), 1, 6, 6)).astype(np.uint8)
    images[np.arange(len(labels)), 0, 2 * labels] += 150
    return ImageData(Split(images[:train], labels[:train]), Split(images[train:], labels[train:]), ["0", "1", "2"])


def write_job(folder, train=48):
    """Write the data and the model into `folder`, and return the options that train on them."""
    data = stripes(train)
    arrays = {"x_train": data.train.images, "y_train": data.train.labels}
    np.savez(folder / "stripes.npz", **arrays, x_test=data.test.images, y_test=data.test.labels)
    (folder / "net.py").write_text(NET)
    return ["--data", str(folder / "stripes.npz"), "--model", f"{folder / 'net.py'}:Net", "--batch-size", "8"]


def start(command, delay=0.0):
    """Run a command whose model sleeps `delay` seconds a step."""
    environment = ENVIRONMENT | {"NET_DELAY": str(delay)}
    return subprocess.Popen(command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def finish(process):
    """The status, output and errors of a process, which must not hang."""
    try:
        output, errors = process.communicate(timeout=120)
    finally:
        process.terminate()
    return process.returncode, output, errors


def wait_for(path, process):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def outcome(folder):
    """The bytes of every stored tensor, and the metrics but for their times."""
    files = [safetensors.numpy.load_file(folder / name) for name in ("checkpoint.safetensors", "weights.safetensors")]
    tensors = {key: array.tobytes() for arrays in files for key, array in arrays.items()}
    return tensors, [{key: value for key, value in line.items() if "seconds" not in key} for line in metrics(folder)]
