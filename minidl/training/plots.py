"""The pictures in a run's folder. Names are drawn as typed, never as mathematics."""

from __future__ import annotations

import base64
import io
import math
import textwrap
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from minidl.data import Split
from minidl.support.system import readable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from minidl.training.trainer import Trainer

_MOST_CLASSES, _MOST_MISTAKES, _COLUMNS = 30, 24, 8
_MOST_POINTS, _SECONDS_A_PICTURE = 200, 2.0


def _figure(width: float, height: float, title: str) -> Figure:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), layout="constrained")
    figure.suptitle(textwrap.fill(readable(title), int(10 * width)), parse_math=False)
    return figure


def _short(name: str) -> str:
    return readable(name if len(name) <= 20 else f"{name[:12]}…{name[-7:]}")


def averaged(losses: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """Steps and losses for a plot. A point of a long run is the mean over some steps."""
    edges = np.linspace(0, len(losses), min(len(losses), _MOST_POINTS) + 1).astype(int)
    return (edges[:-1] + edges[1:] + 1) / 2, np.add.reduceat(np.array(losses, float), edges[:-1]) / np.diff(edges)


def curves_png(trainer: Trainer) -> bytes:
    """The loss by step, and the results of each epoch."""
    figure = _figure(9, 3.6, trainer.settings.title)
    loss, accuracy = figure.subplots(1, 2)
    history, ends = trainer.history, [record.epoch * len(trainer.batches) for record in trainer.history]
    loss.plot(*averaged(trainer.losses), linewidth=1, label="train")
    loss.plot(ends, [record.test_loss for record in history], "o", label="test")
    accuracy.plot(ends, [100 * record.train_accuracy for record in history], "o-", label="train, over the epoch")
    accuracy.plot(ends, [100 * record.test_accuracy for record in history], "o-", label="test")
    for axes, label in ((loss, "loss"), (accuracy, "accuracy, %")):
        axes.set(xlabel="step", ylabel=label, xlim=(0, 1.03 * trainer.total_steps))
        axes.locator_params(axis="x", integer=True, nbins=6)
        axes.grid(alpha=0.3)
        axes.legend()
    loss.set_ylim(bottom=0)
    accuracy.set_ylim(None if history else (0, 100))
    figure.savefig(picture := io.BytesIO(), format="png")
    return picture.getvalue()


class NotebookCurves:
    """One picture in a notebook's output, which is redrawn as the run goes on."""

    def __init__(self) -> None:
        from IPython.display import display

        self.output, self.due = display({"text/plain": "training"}, raw=True, display_id=True), 0.0

    def update(self, trainer: Trainer) -> None:
        if self.output and (time.monotonic() >= self.due or trainer.steps_done == trainer.total_steps):
            self.output.update({"image/png": base64.b64encode(curves_png(trainer)).decode()}, raw=True)
            self.due = time.monotonic() + _SECONDS_A_PICTURE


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
