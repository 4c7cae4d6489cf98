"""A drawing or a photo of one, prepared as MNIST's digits were: light ink on black, fitted to a box, and centred."""

import numpy as np

from minidl.data.files import File
from minidl.data.images import decode, inspect
from minidl.training.batches import Inputs

_BOX, _STROKE = 20 / 28, 2.6 / 28  # MNIST's, as shares of the image's side
_SMALLEST, _LARGEST = 128, 512  # pixels on the longer side, at which ink is looked for
_FINE = 168  # pixels on the shorter side, at which the stroke is thickened
_WIDEST_STROKE = 1 / 3  # of the picture's longer side. Anything wider is ground
_FAINTEST, _ABOVE_NOISE = 0.06, 12  # ink stands out by this share of white, and by this many times the noise
_PALE = 0.35  # a mark that stands out less may be the paper's ruling, or a patch of light
_EDGE = 0.4  # a stroke ends where it has this share of the ink's full strength
_INSIDE = 0.15  # at least this share of a stroke does not lie along a side
_CORNERS = [0, 0, -1, -1], [0, -1, 0, -1]
_SPECK = 0.025  # of the picture's longer side


def read_drawing(file: File, inputs: Inputs) -> np.ndarray | None:
    """The drawing in an image file as uint8 of `inputs.shape`, or None if the picture is blank.

    For a model that learned light grounds, it is dark on white.
    """
    size = np.array(inspect(file)[1])
    height, width = np.rint(size * np.clip(size.max(), _SMALLEST, _LARGEST) / size.max()).astype(int).clip(1).tolist()
    strokes = _strokes(_lightest_ink(decode(file, (3, height, width))))
    if strokes is None:
        return None
    image = _framed(strokes, *inputs.shape[1:])
    return np.repeat((image if has_dark_ground(inputs) else 255 - image)[None], inputs.shape[0], 0)


def has_dark_ground(inputs: Inputs) -> bool:
    """Whether the images that a model learned are mostly dark."""
    return bool(np.mean(inputs.mean) < 0.5)


def _lightest_ink(picture: np.ndarray) -> np.ndarray:
    """The channel of uint8 (3, H, W) in which thin things stand out most, from 0 to 1; negated if they are dark."""
    from scipy import ndimage

    def evidence(plane: np.ndarray, usual: np.ndarray) -> float:
        # The hole in a dark 0 is thin and light, but no lighter than most of what surrounds it.
        ground = np.maximum(_ground(plane, _WIDEST_STROKE / 2 * _SMALLEST), usual)
        thin, unusual = (((plane - level).clip(0) ** 4).sum() for level in (ground, usual))
        return float(thin + 1e-3 * unusual)  # a stroke that lies wholly along a side does not look thin

    is_grey = (picture == picture[0]).all()
    channels, scores = picture[: 1 if is_grey else 3].astype(np.float32) / 255, {}
    for number, channel in enumerate(channels):
        small = _resized(channel, _SMALLEST / max(channel.shape))
        usual = _resized(ndimage.median_filter(_resized(small, 1 / 8), 9), shape=small.shape)
        scores[number, 1], scores[number, -1] = evidence(small, usual), evidence(-small, -usual)
    number, sign = max(scores, key=scores.__getitem__)
    plane = sign * channels[number]
    return ndimage.gaussian_filter(-plane if _is_gaps_of_a_bold_symbol(plane) else plane, 0.7)


def _is_gaps_of_a_bold_symbol(plane: np.ndarray) -> bool:
    """Whether the light parts are only the paper that a tight crop has left, in the corners and between strokes."""
    from scipy import ndimage

    low, high = np.quantile(plane, [0.1, 0.9])
    is_dark, is_light = plane < low + 0.25 * (high - low), plane > high - 0.25 * (high - low)
    fills_the_frame = min(is_dark.any(0).mean(), is_dark.any(1).mean()) > 0.9
    has_two_tones = (is_dark | is_light).mean() > 0.85
    is_paper = is_light[_CORNERS].sum() >= 2 and ndimage.label(is_light)[1] > ndimage.label(is_dark)[1]
    return bool(fills_the_frame and has_two_tones and is_paper)


def _ground(plane: np.ndarray, width: float, beyond: float | None = None) -> np.ndarray:
    """The plane without its light parts of up to this width. The edge of a shadow, or of the paper, stays as it is.

    `beyond` is the value around the plane. Without it the sides go on outward, so whatever lies along one is wide.
    """
    from scipy import ndimage

    reach = int(width / 2)
    padded = np.pad(plane, reach, "edge") if beyond is None else np.pad(plane, reach, constant_values=beyond)
    return ndimage.grey_opening(padded, 2 * reach + 1)[reach:-reach, reach:-reach]


def _above(plane: np.ndarray, ground: np.ndarray) -> np.ndarray:
    ink = (plane - ground) / np.where(ground < 0, np.maximum(-ground, 0.5), 1)  # shade dims paper and dark ink alike
    return ink - np.quantile(ink, 0.25)


def _strength(ink: np.ndarray) -> float:
    """How far the ink stands out: more pixels than a speck has."""
    return float(np.quantile(ink, 1 - 2 * _SPECK / min(ink.shape)))


def _ink(plane: np.ndarray, width: float) -> np.ndarray:
    """How far each pixel stands out from the ground.

    What lies along a side may be a stroke, or a strip of the table. A strip reaches a corner, and does not lead on
    into the picture. If there is one, only the marks that do lead on are strokes.
    """
    from scipy import ndimage

    inner, whole = (_above(plane, _ground(plane, width, beyond)) for beyond in (None, np.quantile(plane, 0.25)))
    threshold = _EDGE * _strength(whole)
    marks, count = ndimage.label(whole > threshold)
    numbers = np.arange(1, count + 1)
    is_stroke = ndimage.mean(inner > threshold, marks, numbers) > _INSIDE
    has_table = np.isin(numbers[~is_stroke], marks[_CORNERS]).any()
    return np.where(np.append(False, is_stroke | ~has_table)[marks], whole, inner)


def _strokes(plane: np.ndarray) -> np.ndarray | None:
    """A mask of the light drawing in a plane, cropped to it, or None if there is none."""
    from scipy import ndimage

    side = max(plane.shape)
    ink = _ink(plane, _WIDEST_STROKE * side)
    # A second look, for strokes no wider than the strongest, leaves out patches of light and shade.
    depth = ndimage.distance_transform_cdt(np.pad(ink > 0.6 * _strength(ink), 1)).max()
    ink = _ink(plane, min(4 * depth + 2 * _SPECK * side, _WIDEST_STROKE * side))
    strength = _strength(ink)
    if strength < max(_FAINTEST, _ABOVE_NOISE * np.quantile(np.abs(ink), 0.25)):
        return None
    mask = _main_marks(ink, _EDGE * strength)
    (box,) = ndimage.find_objects(mask.astype(np.uint8))
    is_ruling = strength < _PALE and _runs_off_the_picture(mask)
    is_glare = strength < _PALE and np.median(plane) > 0.25  # a little lighter than a ground that is not dark
    is_speck = max(mask[box].shape) <= _SPECK * side
    return None if is_ruling or is_glare or is_speck else mask[box]


def _runs_off_the_picture(mask: np.ndarray) -> bool:
    """Whether the marks meet the border as ruling does. A symbol touches one side, or fills the picture."""
    from scipy import ndimage

    sides = mask[0], mask[:, -1], mask[-1, ::-1], mask[::-1, 0]
    _, meetings = ndimage.label(ndimage.maximum_filter(np.concatenate(sides), 5))
    return meetings > (8 if all(side.any() for side in sides) else 1)


def _main_marks(ink: np.ndarray, threshold: float) -> np.ndarray:
    """A mask of the heaviest mark and those near it, without specks."""
    from scipy import ndimage

    is_ink, gap = ink > threshold, int(_SPECK * max(ink.shape) / 2) + 1
    marks, count = ndimage.label(ndimage.maximum_filter(is_ink, gap))  # which bridges a pencil's gaps
    marks *= is_ink
    weights = np.bincount(marks.ravel(), (ink * ink).ravel(), count + 1)[1:]
    boxes = np.array([[(side.start, side.stop) for side in box] for box in ndimage.find_objects(marks)])
    starts, stops, is_kept = boxes[..., 0], boxes[..., 1], np.arange(count) == weights.argmax()
    while True:  # a dashed stroke joins piece by piece
        start, stop = starts[is_kept].min(0), stops[is_kept].max(0)
        distances = np.maximum(starts - stop, start - stops).max(1)
        joining = ~is_kept & (distances < 0.3 * max(stop - start)) & (weights > 0.05 * weights.max())
        if not joining.any():
            return np.append(False, is_kept)[marks]
        is_kept |= joining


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
