import numpy as np
import pytest

from minidl.backend.seam import reference_kernels
from minidl.cli import main
from tests.cli.demo_page.digits import digit


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """A run that has learned 0, 1 and 7."""
    folder, rng, labels = tmp_path_factory.mktemp("digits"), np.random.default_rng(0), np.arange(156) % 3
    images = np.array([digit(label, rng.integers(-2, 3, 2), int(rng.integers(2, 4))) for label in labels])
    np.savez(folder / "digits.npz", x_train=images[6:], y_train=labels[6:], x_test=images[:6], y_test=labels[:6])
    options = ["--model", "mlp", "--norm", "layer", "--epochs", "2", "--batch-size", "25"]
    with reference_kernels():
        assert main(["train", "--data", str(folder / "digits.npz"), "--out", str(folder / "run"), *options]) == 0
    return folder / "run"
