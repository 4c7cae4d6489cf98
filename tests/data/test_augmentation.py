from itertools import product

import numpy as np
import pytest

from minidl.data import augment

IMAGE = np.arange(1, 2 * 5 * 7 + 1).reshape(2, 5, 7)


def outcomes(count=600, **options):
    batch = augment(np.stack([IMAGE] * count), np.random.default_rng(0), **options)
    return {image.tobytes() for image in batch}


@pytest.mark.parametrize(("flip", "crop"), [(True, 0), (False, 2), (True, 2), (False, 0)])
def test_flips_and_crops_are_exactly_the_windows_of_the_padded_image(flip, crop):
    padded = np.pad(IMAGE, ((0, 0), (crop, crop), (crop, crop)))
    places = product(range(2 * crop + 1), range(2 * crop + 1), (1, -1) if flip else (1,))
    windows = {padded[:, top : top + 5, left : left + 7][:, :, ::step].tobytes() for top, left, step in places}
    assert outcomes(flip=flip, crop=crop) == windows


@pytest.mark.parametrize("side", [1, 2, 3])
def test_cutouts_are_exactly_the_squares_around_each_pixel(side):
    expected = set()
    for row, column in product(range(5), range(7)):
        top, left = row - side // 2, column - side // 2
        image = IMAGE.copy()
        image[:, max(top, 0) : top + side, max(left, 0) : left + side] = 0
        expected.add(image.tobytes())
    assert outcomes(cutout=side) == expected


def test_half_the_images_are_flipped_and_none_changes_place():
    batch = np.random.default_rng(1).random((1000, 2, 3, 4))
    result = augment(batch, np.random.default_rng(0), flip=True)
    is_flipped = (result != batch).any(axis=(1, 2, 3))
    np.testing.assert_array_equal(result[is_flipped], batch[is_flipped, :, :, ::-1])
    assert 450 < is_flipped.sum() < 550


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32])
def test_dtype_and_input_are_kept_and_the_seed_alone_decides(dtype):
    batch = np.stack([IMAGE] * 8).astype(dtype)
    channels_last = batch.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    first, second = (augment(x, np.random.default_rng(3), flip=True, crop=1, cutout=2) for x in (batch, channels_last))
    np.testing.assert_array_equal(first, second)
    assert first.dtype == dtype and (batch == IMAGE).all()


@pytest.mark.parametrize("options", [{"crop": -1}, {"crop": 0.1}, {"cutout": True}, {"crop": 32}])
def test_bad_amounts_are_refused(options):
    with pytest.raises(ValueError, match="number of pixels"):
        augment(IMAGE[None], np.random.default_rng(0), **options)


def test_a_single_image_is_refused():
    with pytest.raises(ValueError, match=r"\(N, C, H, W\)"):
        augment(IMAGE, np.random.default_rng(0), flip=True)
