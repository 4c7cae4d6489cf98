"""Random flips, crops and cutouts for a whole batch at once, on the device that holds it."""

import numpy as np

from minidl.backend.device import Array, array_module, is_array


def augment(images: Array, rng: np.random.Generator, *, flip: bool = False, crop: int = 0, cutout: int = 0) -> Array:
    """Return a randomly changed batch. `images`, a NumPy or CuPy array (N, C, H, W) of any dtype, is left as it is.

    flip:   mirror each image left to right with probability 1/2.
    crop:   pad each side with this many zeros, then cut a window of H by W at a random place.
    cutout: set a square of this side to zero. Its centre is a random pixel, so it may hang over the edge.

    Every image gets its own draws from `rng`. They are made on the host, so both devices give the same result.
    """
    if not is_array(images):
        raise TypeError(f"augment takes a NumPy or CuPy array, not {type(images).__name__}. For a Tensor, pass .array.")
    if images.ndim != 4:
        raise ValueError(f"augment takes a batch of shape (N, C, H, W), not {images.shape}.")
    side = max(images.shape[2:])
    for name, pixels in (("crop", crop), ("cutout", cutout)):
        if isinstance(pixels, bool) or not isinstance(pixels, int | np.integer) or not 0 <= pixels <= side:
            raise ValueError(f"{name} must be a number of pixels from 0 to the image's side, {side}, not {pixels!r}.")
    if flip or crop:
        images = _flip_and_crop(images, rng, flip, crop)
    if cutout:
        images = _cut_out(images, rng, cutout)
    return images


def _flip_and_crop(images: Array, rng: np.random.Generator, flip: bool, padding: int) -> Array:
    """Both only choose which pixel goes where, so one gather does them together."""
    xp = array_module(images)
    N, C, H, W = images.shape
    padded = xp.zeros((N, C, H + 2 * padding, W + 2 * padding), images.dtype)
    padded[:, :, padding : padding + H, padding : padding + W] = images
    top, left = rng.integers(2 * padding + 1, size=(2, N, 1))
    rows, columns = top + np.arange(H), left + np.arange(W)
    if flip:
        columns = np.where(rng.random((N, 1)) < 0.5, columns[:, ::-1], columns)
    planes = xp.arange(N * C).reshape(N, C, 1, 1)
    row_starts = (planes * padded.shape[2] + xp.asarray(rows)[:, None, :, None]) * padded.shape[3]
    return padded.take(row_starts + xp.asarray(columns)[:, None, None, :])


def _cut_out(images: Array, rng: np.random.Generator, side: int) -> Array:
    xp = array_module(images)
    N, _, H, W = images.shape

    def covered(length: int) -> Array:
        start = rng.integers(length, size=(N, 1)) - side // 2
        return xp.asarray((start <= np.arange(length)) & (np.arange(length) < start + side))

    square = covered(H)[:, None, :, None] & covered(W)[:, None, None, :]
    return xp.where(square, images.dtype.type(0), images)
