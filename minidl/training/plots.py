"""The pictures in a run's folder. Names are drawn as typed, never as mathematics."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from minidl.data import Split

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from minidl.training.trainer import Epoch

_MOST_CLASSES, _MOST_MISTAKES, _COLUMNS = 30, 24, 8


def _figure(width: float, height: float, title: str) -> Figure:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), layout="constrained")
    figure.suptitle(textwrap.fill(title, int(10 * width)), parse_math=False)
    return figure


def _short(name: str) -> str:
    return name if len(name) <= 20 else f"{name[:12]}…{name[-7:]}"


def plot_curves(history: Sequence[Epoch], title: str, path: Path) -> None:
    """Loss and accuracy by epoch."""
    figure = _figure(9, 3.6, title)
    epochs = [record.epoch for record in history]
    for axes, quantity in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        for split in ("train", "test"):
            axes.plot(epochs, [getattr(record, f"{split}_{quantity}") for record in history], ".-", label=split)
        axes.set(xlabel="epoch", ylabel=quantity)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path)


def plot_confusion(labels: np.ndarray, guesses: np.ndarray, classes: Sequence[str], path: Path) -> None:
    """How often each class was taken for each other. Of many classes, those in the most mistakes are shown."""
    wrong = labels != guesses
    mistakes = np.bincount(np.concatenate([labels[wrong], guesses[wrong]]), minlength=len(classes))
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES])
    counts = np.array([np.bincount(guesses[labels == label], minlength=len(classes))[shown] for label in shown])
    shares = counts / np.bincount(labels, minlength=len(classes))[shown, None].clip(1)

    title = "Test images" if len(shown) == len(classes) else f"The {len(shown)} most confused of {len(classes)} classes"
    side = 2.5 + 0.4 * len(shown)
    figure = _figure(side, side, title)
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    names = [_short(classes[label]) for label in shown]
    axes.set_xticks(range(len(shown)), names, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
    axes.set_yticks(range(len(shown)), names, parse_math=False)
    axes.set(xlabel="predicted", ylabel="true")
    for row, column in np.argwhere(counts):
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=8)
    figure.savefig(path)


def plot_mistakes(split: Split, probabilities: np.ndarray, classes: Sequence[str], path: Path) -> None:
    """The wrong answers that gave the true class the least probability."""
    guesses = probabilities.argmax(1)
    wrong = np.flatnonzero(guesses != split.labels)
    worst = wrong[np.argsort(probabilities[wrong, split.labels[wrong]], kind="stable")[:_MOST_MISTAKES]]
    rows = math.ceil(len(worst) / _COLUMNS)
    title = f"The worst {len(worst)} of {len(wrong)} mistakes" if len(wrong) else "No mistakes"
    figure = _figure(1.6 * _COLUMNS, 0.5 + 1.8 * rows, title)
    for place, index in enumerate(worst, start=1):
        image, guess = split.images[index], guesses[index]
        axes = figure.add_subplot(rows, _COLUMNS, place)
        axes.imshow(image[:3].transpose(1, 2, 0) if len(image) >= 3 else image[0], cmap="gray", vmin=0, vmax=255)
        truth, answer = _short(classes[split.labels[index]]), _short(classes[guess])
        axes.set_title(f"is {truth}\n{probabilities[index, guess]:.0%} {answer}", fontsize=8, parse_math=False)
        axes.set_axis_off()
    figure.savefig(path)
