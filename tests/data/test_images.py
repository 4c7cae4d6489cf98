import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from minidl.data import load, read_image
from minidl.vision.datasets import ImageFolder
from tests.data.forms import put

PIXELS = np.random.default_rng(0).integers(256, size=(6, 10), dtype=np.uint8)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "I;16"])
@pytest.mark.parametrize("channels", [1, 3])
def test_every_mode_gives_the_same_pixels(mode, channels, tmp_path):
    image = Image.fromarray(PIXELS.astype(np.uint16) * 257) if mode == "I;16" else Image.fromarray(PIXELS).convert(mode)
    image.save(tmp_path / "image.png")
    found = read_image(tmp_path / "image.png", (channels, 6, 10))
    np.testing.assert_array_equal(found, np.stack([PIXELS] * channels), strict=True)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_large_jpeg_is_scaled_down(mode, tmp_path):
    image = Image.new("RGB", (1200, 900), (200, 100, 0))
    image.paste((0, 0, 255), (600, 0, 1200, 900))
    image.convert(mode).save(tmp_path / "photo.jpg")
    found = read_image(tmp_path / "photo.jpg", (3, 8, 12))
    assert found.shape == (3, 8, 12)
    np.testing.assert_allclose(found[:, 4, [0, -1]].T, [(200, 100, 0), (0, 0, 255)], atol=3)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, -1)])
def test_exif_orientation_is_applied(orientation, turns, suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for name in ("train/a", "train/b", "test/a"):
        path = tmp_path / name / f"image{suffix}"
        path.parent.mkdir(parents=True)
        options = {"quality": 100} if suffix == ".jpg" else {"compression": "tiff_lzw"}
        Image.fromarray(np.rot90(PIXELS, turns)).save(path, exif=exif, **options)
    np.testing.assert_allclose(read_image(path, (1, 6, 10))[0], PIXELS, atol=3)
    np.testing.assert_allclose(load(tmp_path).test.images[0, 0], PIXELS, atol=3)
    np.testing.assert_allclose(ImageFolder(tmp_path / "test")[0][0].getchannel("R"), PIXELS, atol=3)


@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_on_a_transparent_ground_stays_visible(ink, tmp_path):
    is_drawn = PIXELS > 128
    Image.fromarray(np.uint8(np.dstack([np.full_like(PIXELS, ink)] * 3 + [255 * is_drawn]))).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_image(tmp_path / "a.png", (1, 6, 10))[0], np.where(is_drawn, ink, 255 - ink))


def deep_png(levels):
    """Pillow cannot write colours of 16 bits."""
    height, width, channels = levels.shape
    header = struct.pack(">2I5B", width, height, 16, {1: 0, 3: 2}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def deep_tiff(levels, packed=False):
    height, width, channels = levels.shape
    strip = zlib.compress(levels.astype("<u2").tobytes()) if packed else levels.astype("<u2").tobytes()
    tags = {256: width, 257: height, 258: 16, 259: 8 if packed else 1, 262: 1 if channels == 1 else 2}
    tags |= {273: 8 + 2 + 8 * 12 + 4, 277: channels, 279: len(strip)}  # the strip follows the eight tags
    entries = b"".join(struct.pack("<2H2I", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + strip


@pytest.mark.parametrize("encode", [deep_png, deep_tiff, lambda levels: deep_tiff(levels, packed=True)])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("white", [255, 4095, 65535])
def test_every_reader_scales_deep_images_by_the_range_of_their_set(white, channels, encode, tmp_path):
    bright = np.random.default_rng(0).integers(white + 1, size=(6, 10, channels))
    pictures = {"bright": bright, "dark": bright // 20}
    for name, levels in pictures.items():
        for split in ("train", "test"):
            put(tmp_path / split / name / "image.png", encode(levels))
    expected = np.stack(list(pictures.values())).transpose(0, 3, 1, 2) * 255 / white
    data, folder, shape = load(tmp_path), ImageFolder(tmp_path / "train"), (channels, 6, 10)
    for found in (
        data.train.images,
        [np.asarray(image).transpose(2, 0, 1)[:channels] for image, _ in folder],
        [read_image(folder.samples[0][0], shape), read_image(folder.samples[1][0], shape, data.white)],
    ):
        np.testing.assert_allclose(found, expected, atol=1, rtol=0)


def test_mistakes_are_named(tmp_path):
    (tmp_path / "notes.png").write_text("not an image")
    with pytest.raises(ValueError, match=r"notes\.png is damaged, or not an image"):
        read_image(tmp_path / "notes.png", (1, 28, 28))
    with pytest.raises(FileNotFoundError, match=r"absent\.png"):
        read_image(tmp_path / "absent.png", (1, 28, 28))
    with pytest.raises(ValueError, match="1 or 3 channels"):
        read_image(tmp_path / "notes.png", (28, 28, 1))
