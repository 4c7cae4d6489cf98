import colorsys
import io

import numpy as np
import pytest
from PIL import Image

import minidl
from minidl.data import Split
from minidl.data.corruptions import CORRUPTIONS, parse_corruptions


def corrupted(text, images):
    (corruption,) = parse_corruptions([text])
    return corruption.applied_to(Split(images, np.arange(len(images)) % 3)).images


COLOUR = np.random.default_rng(0).integers(256, size=(6, 3, 32, 32), dtype=np.uint8)


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_severity_raises_the_damage_and_the_result_is_always_the_same(name):
    clean = minidl.data.load("sample").test.images[:40]
    damage = [np.abs(corrupted(f"{name}:{s}", clean).astype(int) - clean).mean() for s in (1, 3, 5)]
    assert 0 < damage[0] < damage[1] < damage[2]
    for images in (COLOUR, COLOUR[:, :2, :1, :7], COLOUR[:, :, :9, :20]):
        first = corrupted(f"{name}:5", images)
        assert first.shape == images.shape and np.array_equal(first, corrupted(f"{name}:5", images))


def test_values():
    grey = np.full((300, 1, 8, 8), 128, np.uint8)
    noisy = corrupted("noise:5", grey)
    assert noisy.std() == pytest.approx(25.5, rel=0.02) and not np.array_equal(noisy[0], noisy[256])
    assert corrupted("contrast:2", np.uint8([[[[0, 200]]]])).tolist() == [[[[50, 150]]]]

    hue, saturation, value = colorsys.rgb_to_hsv(0.4, 0.2, 0)
    brighter = 255 * np.array(colorsys.hsv_to_rgb(hue, saturation, value + 0.2))
    assert corrupted("brightness:4", np.uint8([102, 51, 0]).reshape(1, 3, 1, 1)).ravel() == pytest.approx(
        brighter, abs=1
    )

    dot = np.zeros((1, 1, 32, 32), np.uint8)
    dot[..., 16, 16] = 255
    assert corrupted("blur:5", dot)[0, 0, 16, 16:18] == pytest.approx(255 / 2 / np.pi * np.exp([0, -0.5]), abs=0.6)

    Image.fromarray(COLOUR[0].transpose(1, 2, 0)).save(file := io.BytesIO(), "JPEG", quality=40)
    assert np.array_equal(corrupted("jpeg:5", COLOUR)[0].transpose(1, 2, 0), Image.open(file))


def test_downloaded_folders(tmp_path):
    (cifar := tmp_path / "CIFAR-10-C").mkdir()
    for name in ("fog", "snow"):
        np.save(cifar / name, np.concatenate([COLOUR // s for s in range(1, 6)]).transpose(0, 2, 3, 1))
    np.save(cifar / "labels", np.arange(30, dtype=np.uint8) % 3)
    (cifar / "._fog.npy").write_text("what macOS leaves")
    assert len(parse_corruptions([cifar])) == 10
    assert np.array_equal(corrupted(f"{cifar}/fog:3", COLOUR), COLOUR // 3)
    with pytest.raises(ValueError, match="Give the --data"):
        corrupted(f"{cifar}/fog.npy:3", COLOUR[:, :1])

    (mnist := tmp_path / "mnist_c" / "zigzag").mkdir(parents=True)
    for split in ("train", "test"):
        np.save(mnist / f"{split}_images", COLOUR[:, 0, ..., None])
        np.save(mnist / f"{split}_labels", np.arange(6) % 3)
    assert [each[:2] for each in parse_corruptions([mnist.parent])] == [("mnist_c/zigzag", 1)]
    assert np.array_equal(corrupted(mnist, COLOUR[:, 1:2]), COLOUR[:, :1])


@pytest.mark.parametrize(("text", "message"), [("fog", "Choose from noise"), ("", "unknown"), ("noise:6", "1 to 5")])
def test_refusals(text, message):
    with pytest.raises(ValueError, match=message):
        parse_corruptions([text])
