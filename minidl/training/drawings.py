"""A drawing or a photo of one, prepared as MNIST's digits were: light ink on black, fitted to a box, and centred."""

import numpy as np

from minidl.data.files import File
from minidl.data.images import decode, inspect
from minidl.training.batches import Inputs

_BOX, _STROKE = 20 / 28, 2.6 / 28  # MNIST's, as shares of the image's side
_SMALLEST, _LARGEST = 128, 512  # pixels on the longer side, at which ink is looked for
_FINE = 168  # pixels on the shorter side, at which the stroke is thickened
_WIDEST_STROKE = 1 / 4  # of the picture's longer side. Anything wider is ground
_FAINTEST, _ABOVE_NOISE = 0.06, 8  # ink stands out by this share of white, and by this many times the noise
_EDGE = 0.4  # a stroke ends where it has this share of the ink's full strength
_SPECK = 0.025  # of the picture's longer side


def read_drawing(file: File, inputs: Inputs) -> np.ndarray | None:
    """The drawing in an image file as uint8 of `inputs.shape`, or None if the picture is blank.

    For a model that learned light grounds, it is dark on white.
    """
    size = np.array(inspect(file)[1])
    height, width = np.rint(size * np.clip(size.max(), _SMALLEST, _LARGEST) / size.max()).astype(int).clip(1).tolist()
    strokes = _strokes(_ink(decode(file, (3, height, width))))
    if strokes is None:
        return None
    image = _framed(strokes, *inputs.shape[1:])
    return np.repeat((image if has_dark_ground(inputs) else 255 - image)[None], inputs.shape[0], 0)


def has_dark_ground(inputs: Inputs) -> bool:
    """Whether the images that a model learned are mostly dark."""
    return bool(np.mean(inputs.mean) < 0.5)


def _ink(picture: np.ndarray) -> np.ndarray:
    """How far each pixel of uint8 (3, H, W) stands out from the ground near it, from 0 to 1.

    It goes by the colour channel, and the direction, in which thin things stand out most.
    """
    from scipy import ndimage

    def evidence(plane: np.ndarray, usual: np.ndarray) -> float:
        # The hole in a dark 0 is thin and light, but no lighter than most of what surrounds it.
        return float((np.minimum(plane - _ground(plane), plane - usual).clip(0) ** 3).sum())

    channels = picture.astype(np.float32) / 255
    scores = {}
    for number, channel in enumerate(channels):
        small = _resized(channel, _SMALLEST / max(channel.shape))
        usual = _resized(ndimage.median_filter(_resized(small, 1 / 8), 9), shape=small.shape)
        scores[number, 1], scores[number, -1] = evidence(small, usual), evidence(-small, -usual)
    number, sign = max(scores, key=scores.__getitem__)
    plane = ndimage.gaussian_filter(sign * channels[number], 0.7)
    ground = _ground(plane)
    return (plane - ground) / (1 if sign > 0 else np.maximum(-ground, 0.25))  # a shadow dims paper and ink alike


def _ground(plane: np.ndarray) -> np.ndarray:
    """The plane without its thin, light parts. The edge of a shadow, or of the paper, stays where it is."""
    from scipy import ndimage

    reach = int(_WIDEST_STROKE * max(plane.shape) / 2)
    padded = np.pad(plane, reach, "edge")  # so that a strip of table along one side is wide
    return ndimage.grey_opening(padded, 2 * reach + 1)[reach:-reach, reach:-reach]


def _strokes(ink: np.ndarray) -> np.ndarray | None:
    """A mask of the largest mark and those near it, cropped to them. Specks and distant marks are left out."""
    from scipy import ndimage

    ink = ink - np.median(ink)
    noise, speck = 1.5 * np.median(np.abs(ink)), _SPECK * max(ink.shape)
    strength = np.quantile(ink, 1 - min(2 * speck / ink.size, 1))  # more pixels than a speck has
    if strength < max(_FAINTEST, _ABOVE_NOISE * noise):
        return None
    is_ink = ink > _EDGE * strength
    marks, count = ndimage.label(ndimage.maximum_filter(is_ink, int(speck / 2) + 1))  # which bridges a pencil's gaps
    marks *= is_ink
    weights = np.bincount(marks.ravel(), (ink * ink).ravel(), count + 1)[1:]
    boxes = np.array([[(side.start, side.stop) for side in box] for box in ndimage.find_objects(marks)])
    starts, stops, is_kept = boxes[..., 0], boxes[..., 1], np.arange(count) == weights.argmax()
    while True:  # a dashed stroke joins piece by piece
        start, stop = starts[is_kept].min(0), stops[is_kept].max(0)
        gaps = np.maximum(starts - stop, start - stops).max(1)
        joining = ~is_kept & (gaps < 0.3 * max(stop - start)) & (weights > 0.05 * weights.max())
        if not joining.any():
            break
        is_kept |= joining
    return (
        np.append(False, is_kept)[marks[start[0] : stop[0], start[1] : stop[1]]] if max(stop - start) > speck else None
    )


def _framed(strokes: np.ndarray, height: int, width: int) -> np.ndarray:
    """uint8 (height, width): the strokes at least as thick as MNIST's, in its box, with their mass in the middle."""
    from scipy import ndimage

    frame = np.array([height, width])
    scale = (_BOX * _FINE * frame / frame.min() / strokes.shape).min()
    mask = _resized(strokes, scale) > 0.4 * min(scale, 1)  # a hairline must survive the shrinking
    mask = np.pad(mask, int(_STROKE * _FINE))
    thickness = 4 * (ndimage.distance_transform_edt(mask)[mask].mean() - 0.5)  # a band's mean depth is a quarter of it
    mask = ndimage.distance_transform_edt(~mask) <= max(_STROKE * _FINE - thickness, 0) / 2
    mask = mask[ndimage.find_objects(mask.astype(int))[0]]

    digit = _resized(mask, (_BOX * frame / mask.shape).min())
    corner = np.rint(frame / 2 - ndimage.center_of_mass(digit)).astype(int).clip(0, frame - digit.shape)
    image = np.pad(digit, list(zip(corner, frame - digit.shape - corner, strict=True)))
    return np.rint(255 * image / image.max()).astype(np.uint8)


def _resized(plane: np.ndarray, scale: float = 1, shape: tuple[int, ...] | None = None) -> np.ndarray:
    from PIL import Image

    height, width = shape or (max(round(side * scale), 1) for side in plane.shape)
    smoothing = Image.Resampling.HAMMING if scale < 1 else Image.Resampling.BILINEAR
    return np.asarray(Image.fromarray(plane.astype(np.float32)).resize((width, height), smoothing))
