"""What the page shows of one image: probabilities, feature maps and a gradient. Pictures are PNG data URLs."""

import base64
import io
import math
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from minidl.autograd import grad
from minidl.backend.seam import reference_kernels
from minidl.layers import Identity, Module
from minidl.layers.norm.tokens import has_features_last
from minidl.layers.surgery import norms_in, output_features
from minidl.tensor import Tensor
from minidl.tensor.modes import enable_grad
from minidl.training import Classifier

_MOST_MAPS, _COLUMNS = 64, 16
_LONGEST_SIDE = 48  # pixels of one map, beyond which it is thinned out
_BLUE, _WHITE, _RED = (33, 102, 172), (255, 255, 255), (178, 24, 43)
_GAP = 255  # the colour between maps. The 255 before it run from blue through white to red
_SHADES = [np.interp(range(_GAP), [0, 127, 254], ends) for ends in zip(_BLUE, _WHITE, _RED, strict=True)]
_PALETTE = np.vstack([np.transpose(_SHADES), (200, 204, 210)]).round().astype(np.uint8).tobytes()


class Layer(NamedTuple):
    """One call of a layer on one image. `before` is None unless it is a norm."""

    name: str
    module: Module
    before: np.ndarray | None
    after: np.ndarray


class Inside(NamedTuple):
    probabilities: np.ndarray
    target: int
    gradient: np.ndarray  # of the target's score, for each pixel from 0 to 255: (C, H, W)
    layers: list[Layer]


@enable_grad()
def look_inside(classifier: Classifier, image: np.ndarray, target: int | None = None) -> Inside:
    """One forward and one backward pass for a uint8 image (C, H, W). `target` is by default the likeliest class."""
    model, inputs, settings = classifier.model.eval(), classifier.inputs, replace(classifier.settings, compile=False)
    names = {layer: name for name, layer in model.named_modules()}
    norms = {norm for norm in norms_in(model) if not isinstance(norm, Identity)}  # which is what `--norm none` gives
    layers: list[Layer] = []
    arrived: dict[Module, np.ndarray | None] = {}

    def before(layer: Module, args: tuple[Any, ...]) -> None:
        arrived[layer] = _values(args[0]) if args else None  # copied now, since the norm may write to it

    def after(layer: Module, args: tuple[Any, ...], output: Any) -> None:
        if (values := _values(output)) is not None:
            layers.append(Layer(names[layer], layer, arrived.get(layer), values))

    # One image is too little work to repay the seconds that it takes to compile a kernel.
    with ExitStack() as hooks, reference_kernels():
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(before))
        for layer in norms or filter(output_features, names):
            hooks.enter_context(layer.register_forward_hook(after))
        x = Tensor(inputs.scale(image[None], settings), requires_grad=True)
        (scores,) = replace(classifier, settings=settings).scores(x.clone()).double()
        probabilities = scores.detach().softmax(0).cpu().numpy()
        if not np.isfinite(probabilities).all():
            raise ValueError("The model gives NaN for this image. minidl.detect_anomaly() finds the op that makes it.")
        target = int(probabilities.argmax()) if target is None else target
        (slope,) = grad(scores[target], x, allow_unused=True) if scores.requires_grad else (None,)
    gradient = np.zeros(image.shape) if slope is None else slope[0].cpu().numpy()
    return Inside(probabilities, target, gradient / (255 * np.array(inputs.std)[:, None, None]), layers)


def _values(x: Any) -> np.ndarray | None:
    return np.array(x.detach().cpu().numpy(), np.float32) if isinstance(x, Tensor) and x.numel() else None


def answer(classifier: Classifier, image: np.ndarray, target: int | None) -> dict[str, Any]:
    """`look_inside`, as the page takes it."""
    inside = look_inside(classifier, image, target)
    return {
        "input": picture_of(image),
        "probabilities": inside.probabilities.tolist(),
        "target": inside.target,
        "gradient": _heat_map(inside.gradient.sum(0)[None], 1),
        "layers": [
            {
                "title": f"{name}: {type(module).__name__}",
                "before": None if before is None else _panel(before, module),
                "after": _panel(after, module),
            }
            for name, module, before, after in inside.layers
        ],
    }


def picture_of(image: np.ndarray) -> str:
    """A uint8 image (C, H, W), in colour if it has three channels or more."""
    return _png(image[:3].transpose(1, 2, 0) if len(image) >= 3 else image[0])


def _panel(values: np.ndarray, layer: Module) -> dict[str, str]:
    maps = _as_maps(np.atleast_2d(values), has_features_last(layer) or (output_features(layer) or [1])[0] == -1)
    shown = f", the first {_MOST_MAPS} maps" if len(maps) > _MOST_MAPS else ""
    shape = " × ".join(map(str, values.shape[1:] if values.shape[:1] == (1,) else values.shape))
    with np.errstate(all="ignore"):
        caption = f"{shape}{shown}; mean {values.mean():.2f}, spread {values.std():.2f}"
    step = 1 if len(maps) == 1 else math.ceil(max(maps.shape[1:]) / _LONGEST_SIDE)
    return {"caption": caption, "picture": _heat_map(maps[:_MOST_MAPS, ::step, ::step], _COLUMNS)}


def _as_maps(values: np.ndarray, are_tokens: bool) -> np.ndarray:
    """A batch of one as (maps, rows, columns). A square number of tokens is taken for the patches of the image."""
    if values.ndim == 3 and are_tokens:
        tokens = values.reshape(-1, values.shape[-1])
        side = math.isqrt(len(tokens))
        return tokens.T.reshape(-1, side, side) if side > 1 and side**2 == len(tokens) else tokens[None]
    if values.ndim <= 3 or values.shape[-2:] == (1, 1):  # a vector, in rows of equal length
        length = max(64, 4 * math.isqrt(values.size))
        return np.pad(values.ravel(), (0, -values.size % length), constant_values=np.nan).reshape(1, -1, length)
    return values.reshape(-1, *values.shape[-2:])


def _heat_map(maps: np.ndarray, columns: int) -> str:
    """The maps side by side on one scale: blue below 0 and red above. The top 0.5% take the deepest colour."""
    is_finite = np.isfinite(maps)
    sizes = np.abs(maps[is_finite & (maps != 0)])
    limit = np.quantile(sizes, 0.995) if sizes.size else 1
    shades = np.where(is_finite, np.rint(127 + 127 * (maps / limit).clip(-1, 1)), _GAP).astype(np.uint8)
    columns = columns if len(maps) > 1 else 1
    shades = np.pad(shades, ((0, -len(maps) % columns), (0, 1), (0, 1)), constant_values=_GAP)
    sheet = shades.reshape(-1, columns, *shades.shape[1:]).swapaxes(1, 2).reshape(-1, columns * shades.shape[2])
    return _png(sheet[:-1, :-1], _PALETTE)


def _png(pixels: np.ndarray, palette: bytes | None = None) -> str:
    from PIL import Image

    picture, content = Image.fromarray(pixels), io.BytesIO()
    if palette:
        picture.putpalette(palette)
    picture.save(content, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"
