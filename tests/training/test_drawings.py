"""However a digit was drawn, it must come out as the same MNIST-like image."""

import io
from pathlib import PurePath

import numpy as np
import pytest
from PIL import Image, ImageChops, ImageDraw
from scipy import ndimage

from minidl.data.files import File
from minidl.training.batches import Inputs
from minidl.training.drawings import read_drawing

MNIST = Inputs((1, 28, 28), (0.13,), (0.31,))
NINE = [(0.6, 0.5), (0, 0.5), (0, 0), (0.6, 0), (0.6, 1)]


def drawn(ground="white", ink="black", pen=12, size=100, corner=(70, 50), sheet=(200, 200), points=NINE):
    picture = Image.new("RGBA", sheet, ground)
    ImageDraw.Draw(picture).line([(corner[0] + x * size, corner[1] + y * size) for x, y in points], ink, pen, "curve")
    return picture


def photographed(picture):
    """In uneven light, with the edge of a shadow across it, a strip of table, specks and noise."""
    pixels = np.array(picture.convert("RGB"), float)
    rows, columns = np.indices(pixels.shape[:2])[..., None] / len(pixels)
    pixels[:, :9] = 90, 60, 40
    pixels[[15, 185, 100], [150, 30, 185]] = 0
    pixels *= (0.5 + 0.4 * columns) * np.where(rows + 0.2 * columns > 0.6, 0.6, 1)
    return Image.fromarray((pixels + np.random.default_rng(0).normal(0, 3, pixels.shape)).clip(0, 255).astype(np.uint8))


def prepared(picture, inputs=MNIST, **options):
    content = io.BytesIO()
    picture.save(content, "PNG", compress_level=0, **options)
    return read_drawing(File(PurePath("drawing.png"), 0, content.getvalue), inputs)


def with_gaps():
    picture = drawn()
    for row in (75, 125):
        ImageDraw.Draw(picture).line([(0, row), (200, row)], "white", 5)
    return picture


PICTURES = {
    "a hairline": lambda: drawn(pen=1, size=500, sheet=(700, 700)),
    "chalk": lambda: drawn("darkgreen", "white"),
    "yellow on white": lambda: drawn(ink="yellow"),
    "red on green of the same lightness": lambda: drawn((0, 130, 0), (255, 0, 0)),
    "black on nothing": lambda: drawn((0, 0, 0, 0)),
    "white on nothing": lambda: drawn((255, 255, 255, 0), "white"),
    "small, in the corner of a wide sheet": lambda: drawn(pen=6, size=50, corner=(560, 6), sheet=(600, 200)),
    "a pencil in a photo": lambda: photographed(drawn("wheat", "dimgray", pen=4)),
    "a pen that skips": with_gaps,
}


@pytest.mark.parametrize("picture", PICTURES.values(), ids=PICTURES)
def test_a_drawing_comes_out_like_an_mnist_digit(picture):
    (image,) = prepared(picture())
    wanted = np.array(drawn("black", "white", 26, 174, (88, 66), (280, 280)).convert("L").reduce(10))
    wanted = ndimage.shift(wanted, np.subtract(ndimage.center_of_mass(image), ndimage.center_of_mass(wanted)), order=1)
    assert image.dtype == np.uint8 and image.max() == 255
    assert np.corrcoef(image.ravel(), wanted.ravel())[0, 1] > 0.85
    assert 0.8 < image.sum() / wanted.sum() < 1.2
    assert image.any(1).sum() == 20
    np.testing.assert_allclose(ndimage.center_of_mass(image), 14, atol=0.5)


SEVEN = [(0, 0), (0.6, 0), (0.2, 1)]
TWO = [(0, 0.2), (0.3, 0), (0.6, 0.2), (0, 1), (0.6, 1)]
EIGHT = [(0.3, 0), (0.6, 0.25), (0, 0.75), (0.3, 1), (0.6, 0.75), (0, 0.25), (0.3, 0), (0.6, 0.25)]
AT_THE_EDGE = {  # how it is drawn, and the sides to which it is cropped
    "a bar along the top": ({"points": SEVEN}, "top"),
    "a bar along the bottom": ({"points": TWO}, "bottom"),
    "a stem along the right": ({"points": NINE}, "right"),
    "a 1 along the left": ({"points": [(0, 0), (0, 1)]}, "left"),
    "a tight 7": ({"points": SEVEN}, "left top right bottom"),
    "a tight 2 in chalk": ({"points": TWO, "ground": "black", "ink": "white"}, "left top right bottom"),
    "a tight 7 in pale pencil": ({"points": SEVEN, "ink": "silver", "pen": 5}, "left top right bottom"),
    "a tight bold 8": ({"points": EIGHT, "pen": 26}, "left top right bottom"),
}


@pytest.mark.parametrize(("how", "sides"), AT_THE_EDGE.values(), ids=AT_THE_EDGE)
def test_a_drawing_needs_no_margin(how, sides):
    picture = drawn(**how).convert("L")
    tight = picture.point(lambda level: level != picture.getpixel((0, 0))).getbbox()
    ends = zip(["left", "top", "right", "bottom"], tight, (0, 0, *picture.size), strict=True)
    cropped = picture.crop([near if side in sides else far for side, near, far in ends])
    assert np.corrcoef(prepared(cropped).ravel(), prepared(picture).ravel())[0, 1] > 0.85


def test_a_photo_is_turned_upright():
    tags = Image.Exif()
    tags[0x0112] = 6
    picture = drawn(sheet=(160, 240))
    assert np.array_equal(prepared(picture.rotate(90, expand=True), exif=tags), prepared(picture))


def ruled():
    picture = Image.new("RGB", (200, 200), "white")
    for row in range(10, 200, 30):
        ImageDraw.Draw(picture).line([(0, row), (200, row + 6)], "lightblue", 2)
    return picture


BLANKS = {
    "white": lambda: Image.new("L", (50, 40), 255),
    "transparent": lambda: Image.new("RGBA", (300, 300)),
    "one pixel": lambda: Image.new("L", (1, 1)),
    "one row": lambda: Image.new("L", (3000, 1)),
    "a photo": lambda: photographed(Image.new("RGB", (200, 200), "wheat")),
    "ruled": ruled,
    "squared": lambda: ImageChops.darker(ruled(), ruled().rotate(90)),
    "ruled, askew in a photo": lambda: photographed(ruled().rotate(20, Image.Resampling.BICUBIC, fillcolor="white")),
}


@pytest.mark.parametrize("picture", BLANKS.values(), ids=BLANKS)
def test_a_blank_picture_gives_none(picture):
    assert prepared(picture()) is None


def test_a_drawing_takes_the_size_channels_and_ground_of_the_model():
    image = prepared(drawn(points=[(0, 0.5), (1, 0.5)]), Inputs((3, 14, 56), (0.9,) * 3, (0.2,) * 3))
    assert image.shape == (3, 14, 56) and (image == image[0]).all()
    assert (image[0] < 255).any(0).sum() == 40 and image[0, 0, 0] == 255
