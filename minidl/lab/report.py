"""A comparison as one HTML page, with its pictures inside and no script. All text passes through `escape`."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from html import escape
from typing import TYPE_CHECKING

from minidl.lab import plots
from minidl.lab.pairing import LEVEL
from minidl.lab.results import Comparison
from minidl.lab.runs import Run
from minidl.training.plots import averaged

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SEEDS = "A faint line for each seed, and a bold one for the mean of those that finished."
_SPAN = "Bars span the seeds. A point is missing where no seed finished."
_DEPTH = "The layers are the convolutions and linear layers, in the order in which they run."
# The name of each figure's files, its heading and its caption.
FIGURES = {
    "accuracy": ("Accuracy", "A dot for each seed, and a stroke at their mean."),
    "differences": ("Differences from the baseline", "The mean over pairs of seeds, and its interval."),
    "loss": ("Loss by step", _SEEDS),
    "accuracy-by-epoch": ("Accuracy by epoch", _SEEDS),
    "accuracy-by-batch-size": ("Accuracy against batch size", _SPAN),
    "accuracy-by-lr": ("Accuracy against learning rate", _SPAN),
    "activations-first": ("Activations by depth, at the start", _DEPTH),
    "activations-last": ("Activations by depth, at the last probe", _DEPTH),
    "gradients-first": ("Gradients by depth, at the start", _DEPTH),
    "gradients-last": ("Gradients by depth, at the last probe", _DEPTH),
    "hessian": ("Sharpness", "The top eigenvalue of the Hessian of the loss on 64 training images."),
    "gap": (
        "Train/eval gap",
        "Test accuracy with the norms in training mode, at the run's batch size, less that in eval mode. "
        "Above 0, the running statistics fit badly; below 0, the batch's statistics are noisy.",
    ),
    "time": ("Time a step", "Each run's median, for the whole model."),
}

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Norm comparison</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1b1b1b; background: white; max-width: 68rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: break-word }
h2 { margin: 2.2rem 0 .4rem; font-size: 1.25rem }
img { display: block; max-width: 100%; margin: .8rem 0 }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .8rem .25rem 0; border-bottom: 1px solid #ddd; text-align: left; vertical-align: top }
pre { background: #f3f3f3; padding: .8rem; white-space: pre-wrap }
.results { white-space: nowrap; font-size: .8rem }
.results td:nth-child(-n+2) { white-space: normal; overflow-wrap: anywhere; min-width: 4rem }
p { color: #555 }
</style>
<h1>Norm comparison</h1>"""


def figures(comparison: Comparison) -> Iterator[tuple[str, Figure]]:
    """Those of FIGURES that this sweep has something to show in."""
    runs, curves = comparison.runs, partial(plots.curves, comparison)
    if not any(run.status == "ok" for run in runs):
        return
    yield "accuracy", plots.by_seed(comparison, "test_accuracy", "test accuracy, %", 100)
    if comparison.baseline:
        yield "differences", plots.differences(comparison)
    yield "loss", curves(lambda run: averaged(run.losses), "step", "training loss", log=True)
    yield "accuracy-by-epoch", curves(_accuracy_by_epoch, "epoch", "test accuracy, %")
    for along in ("batch_size", "lr"):
        if len({getattr(run, along) for run in runs}) > 1:
            yield f"accuracy-by-{along.replace('_', '-')}", plots.accuracy_against(comparison, along)
    if any(run.probes for run in runs):
        moments = {"first": 0, "last": -1} if any(len(run.probes) > 1 for run in runs) else {"last": -1}
        for quantity, label in (("activations", "RMS of the output"), ("gradients", "norm of the weight's gradient")):
            for moment, index in moments.items():
                yield f"{quantity}-{moment}", curves(partial(_by_depth, quantity, index), "layer", label, log=True)
        yield "hessian", curves(_sharpness, "step", "top Hessian eigenvalue", log=True)
    yield "gap", plots.by_seed(comparison, "train_eval_gap", "gap, points", 100, from_zero=True)
    yield "time", plots.by_seed(comparison, "seconds_per_step", "ms a step", 1e3, from_zero=True)


def _accuracy_by_epoch(run: Run) -> tuple[list[int], list[float]]:
    return [each.epoch for each in run.history], [100 * each.test_accuracy for each in run.history]


def _by_depth(quantity: str, index: int, run: Run) -> tuple[range, list[float]]:
    sizes = getattr(run.probes[index], quantity) if run.probes else []
    return range(1, len(sizes) + 1), sizes


def _sharpness(run: Run) -> tuple[list[int], list[float]]:
    found = {probe.step: probe.eigenvalue for probe in run.probes if probe.eigenvalue is not None}
    return list(found), list(found.values())


def as_html(comparison: Comparison, pictures: dict[str, bytes]) -> str:
    """`pictures` holds the files of `figures/` by their paths."""
    runs, settings = comparison.runs, comparison.settings
    summary = (
        f"{settings['model']} on {settings['data']}; epochs: {settings['epochs']}; runs: {len(runs)}. "
        "For one seed, every norm had the same initial weights, data order and augmentation."
    )
    if comparison._chooses:
        summary += f" Each norm is at the rate that did best on {comparison.validation:.0%} held-out training images."
    parts = [
        _HEAD,
        _tag("p", summary),
        f"<ul>{''.join(_tag('li', line) for line in [*comparison.verdicts(), *comparison.warnings()])}</ul>",
        _results(comparison.table()),
        _tag(
            "p",
            "Test accuracy after the last epoch: the mean ± the standard deviation over the seeds that finished, and "
            "their range. Differences and the train/eval gap are in points. Verdicts rest on paired t intervals that "
            f"all hold together with {LEVEL:.0%} confidence, in which a diverged run counts as chance.",
        ),
    ]
    for name, (title, caption) in FIGURES.items():
        if picture := pictures.get(f"figures/{name}.svg"):
            image = f'<img alt="{title}" src="data:image/svg+xml;base64,{base64.b64encode(picture).decode()}">'
            parts += [_tag("h2", title), _tag("p", caption), image]
    if comparison._chooses:
        parts += [_tag("h2", "Every rate"), _results(comparison.table(every_rate=True))]
    if unfinished := [(run.model, run.label, run.status, run.message) for run in runs if run.status != "ok"]:
        parts += [_tag("h2", "Runs that did not finish"), _table(("model", "run", "status", "why"), unfinished)]
    return "\n".join([*parts, *_reproduction(comparison), "</html>\n"])


def _results(rows: list[list[str]]) -> str:
    return f'<div class="results">{_table(rows[0], rows[1:])}</div>'


def _reproduction(comparison: Comparison) -> list[str]:
    versions: dict[str, set[str]] = {}
    for run in comparison.runs:  # a sweep may have been continued elsewhere
        for name, version in run.versions.items():
            versions.setdefault(name, set()).add(version)
    settings = ", ".join(f"{name}={value}" for name, value in comparison.settings.items())
    rows = [*((name, "; ".join(sorted(found))) for name, found in versions.items()), ("settings", settings)]
    return [_tag("h2", "To reproduce"), _tag("pre", comparison.command), _table((), rows)]


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [[_tag("th", heading) for heading in headings]] if headings else []
    lines += [[_tag("td", cell) for cell in row] for row in rows]
    body = "\n".join(f"<tr>{''.join(cells)}</tr>" for cells in lines)
    return f"<div><table>\n{body}\n</table></div>"


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"
