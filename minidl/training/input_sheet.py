"""The picture that `minidl predict --plot` draws: each input as the model got it, with its scores."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minidl.training.plots import _figure, _short

MOST_INPUTS = 96
_COLUMNS, _SCORES = 8, 3


class Seen(NamedTuple):
    """A file's name, the uint8 image (C, H, W) made of it, and its class probabilities. A blank has only a name."""

    name: str
    image: np.ndarray | None = None
    probabilities: np.ndarray | None = None


def plot_inputs(inputs: Sequence[Seen], classes: Sequence[str], path: Path) -> None:
    """Each image between its name and its likeliest classes."""
    columns, rows = min(len(inputs), _COLUMNS), math.ceil(len(inputs) / _COLUMNS)
    figure = _figure(max(1.6 * columns, 2.4), 0.4 + 2.2 * rows, "As the model saw it")
    for place, (name, image, probabilities) in enumerate(inputs, start=1):
        axes = figure.add_subplot(rows, columns, place, xticks=[], yticks=[], aspect=1)
        axes.set_title(_short(name), fontsize=8, parse_math=False)
        lines = ["blank"]
        if image is not None and probabilities is not None:
            pixels = image[:3].transpose(1, 2, 0) if len(image) >= 3 else image[0]
            axes.imshow(pixels, cmap="gray", vmin=0, vmax=255, interpolation="nearest")
            best = np.argsort(-probabilities, kind="stable")[:_SCORES]
            lines = [f"{_short(classes[i])} ({probabilities[i]:.1%})" for i in best]
        axes.set_xlabel("\n".join(lines), fontsize=8, parse_math=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
