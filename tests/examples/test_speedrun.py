import contextlib
import importlib
import itertools
import runpy
import sys
from dataclasses import replace

import numpy as np
import pytest

import minidl
from examples import cifar10_speedrun as speedrun
from minidl.backend.seam import reference_kernels
from minidl.data import ImageData, Split

TINY = replace(speedrun.PRESETS["cpu"], widths=(24, 24, 28), batch_size=4, dtype="float64")
SPLIT = Split(np.random.default_rng(0).integers(256, size=(9, 3, 32, 32), dtype=np.uint8), np.arange(9))
DATA = ImageData(SPLIT, SPLIT, list("012345678"))


def test_the_first_steps_and_the_six_views_match_the_recipe_in_pytorch():
    pytest.importorskip("torch")
    peer = importlib.import_module("benchmarks.speedrun")
    model, batches = speedrun.prepare(TINY, DATA, seed=0)
    twin, (ours, theirs) = peer.Net(model, TINY), itertools.tee(batches)
    losses = [loss.item() for loss in speedrun.train(model, TINY, ours, steps=5)]
    assert losses == pytest.approx([loss.item() for loss in peer.train(twin, twin, TINY, theirs, steps=5)], rel=1e-6)
    for key, value in twin.state_dict().items():
        np.testing.assert_allclose(model.state_dict()[key], value, atol=1e-5, err_msg=key)
    images = minidl.tensor(SPLIT.images[:4])
    np.testing.assert_allclose(
        speedrun.predict(model, TINY, images), peer.predict(twin.eval(), TINY, images), atol=1e-5
    )


def test_the_published_recipe_has_its_size_and_its_steps():
    recipe = speedrun.PRESETS["gpu"]
    assert round(sum(p.numel() for p in speedrun.Net(recipe.widths, 10).parameters()), -4) == 1_970_000
    assert (recipe.steps(50_000), 200 * speedrun.WHITENING_SHARE, recipe.decay) == (200, 75, pytest.approx(0.004))


def test_the_whitening_leaves_patches_uncorrelated():
    model, _ = speedrun.prepare(TINY, DATA, seed=0)
    x = model.normalized(minidl.tensor(SPLIT.images))
    y = minidl.nn.functional.conv2d(x, model.whiten.weight).transpose(0, 1).flatten(1).numpy()
    np.testing.assert_allclose(y @ y.T / y.shape[1], np.kron([[1, -1], [-1, 1]], np.eye(12)), atol=1e-3)


def test_each_image_comes_shifted_and_in_turn_mirrored(device):
    images, labels = (minidl.tensor(array, device=device) for array in (SPLIT.images, SPLIT.labels))
    padded, found = np.pad(SPLIT.images, [(0, 0), (0, 0), (2, 2), (2, 2)], "reflect"), {n: [] for n in range(9)}
    for batch, targets in itertools.islice(speedrun.batches(images, labels, 3, np.random.default_rng(0)), 9):
        for image, n in zip(batch.cpu().numpy(), targets.tolist(), strict=True):
            ways = itertools.product((1, -1), range(5), range(5))
            found[n] += [
                (s, i, j) for s, i, j in ways if (padded[n, :, i : i + 32, j : j + 32][..., ::s] == image).all()
            ]
    assert {tuple(step for step, _, _ in ways) for ways in found.values()} == {(1, -1, 1), (-1, 1, -1)}
    assert len({way[1:] for ways in found.values() for way in ways}) > 10


def test_captured_steps_in_float16_follow_those_on_the_cpu(cuda_device):
    def losses(**changes):
        recipe = replace(TINY, batch_size=2, **changes)
        model, batches = speedrun.prepare(recipe, DATA, seed=0)
        return [loss.item() for loss in speedrun.train(model, recipe, batches, steps=5)]

    with reference_kernels():
        expected = losses(dtype="float32")
    assert losses(device=cuda_device, dtype="float16") == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--batch-size", "4", "--epochs", "0.5"], "test accuracy"), ([], "from 1 to 9"), (["--epochs", "0"], "above 0")],
)
def test_the_command(options, message, tmp_path, monkeypatch, capsys):
    images, labels = SPLIT.images, SPLIT.labels % 2
    np.savez(path := tmp_path / "data.npz", x_train=images, y_train=labels, x_test=images[:1], y_test=labels[:1])
    monkeypatch.setattr(sys, "argv", ["speedrun", "--data", str(path), *options])
    with reference_kernels(), contextlib.suppress(SystemExit):
        runpy.run_path(speedrun.__file__, run_name="__main__")
    assert message in "".join(capsys.readouterr())
