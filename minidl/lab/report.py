"""A comparison as one HTML page, with its pictures inside and no script. All text passes through `escape`."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from html import escape
from itertools import zip_longest
from typing import TYPE_CHECKING

from minidl.lab import plots, shifts
from minidl.lab.pairing import LEVEL
from minidl.lab.results import Comparison
from minidl.lab.runs import Run
from minidl.tensor.modes import switched
from minidl.training.plots import averaged

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SEEDS = "A faint line for each seed, and a bold one for the mean of those that finished."
_SPAN = "Bars span the seeds. A point is missing where no seed finished."
_DEPTH = "The layers are the convolutions and linear layers, in the order in which they run."
# The name of each figure's files, its heading and its caption.
FIGURES = {
    "accuracy": ("Accuracy", "A dot for each seed, and a stroke at their mean."),
    "differences": ("Differences", "The mean over pairs of seeds, and its interval."),
    "shifts": (
        "Accuracy on corrupted images",
        "The mean over the seeds. A bar is the 95% interval of that norm's paired difference from the baseline or the "
        "leader on clean images, which has no bar. In the table, the differences are of the mean over the severities, "
        "and their intervals hold together. Corruptions that minidl makes are not the images of the published files.",
    ),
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

_MINOR = ("range", "gap", "ms/step", "parameters", "seeds", "severity", "validation")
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
@media (max-width: 600px) {
  .minor { display: none }
  .results { white-space: normal }
  .results th, .results td { padding-right: .4rem }
}
</style>
<h1>Norm comparison</h1>"""


def figures(comparison: Comparison) -> Iterator[tuple[str, Figure]]:
    """Those of FIGURES that this sweep has something to show in."""
    runs, curves = comparison.runs, partial(plots.curves, comparison)
    if not any(run.status == "ok" for run in runs):
        return
    yield "accuracy", plots.by_seed(comparison, "test_accuracy", "test accuracy, %", 100)
    if any(comparison.differences().values()):
        yield "differences", plots.differences(comparison)
    if any(run.shifts for run in runs):
        yield "shifts", plots.by_severity(comparison)
    yield "loss", curves(lambda run: averaged(run.losses), "step", "training loss", log=True)
    yield "accuracy-by-epoch", curves(_accuracy_by_epoch, "epoch", "test accuracy, %")
    if len({run.batch_size for run in runs}) > 1:
        yield "accuracy-by-batch-size", plots.accuracy_against(comparison, "batch_size")
    if any(len(rates) > 1 for rates in comparison._rates()):
        yield "accuracy-by-lr", plots.accuracy_against(comparison, "lr")
    if any(run.probes for run in runs):
        moments = {"first": 0, "last": -1} if any(len(run.probes) > 1 for run in runs) else {"last": -1}
        for quantity, label in (("activations", "RMS of the output"), ("gradients", "norm of the weight's gradient")):
            for moment, index in moments.items():
                yield f"{quantity}-{moment}", curves(partial(_by_depth, quantity, index), "layer", label, log=True)
        yield "hessian", curves(_sharpness, "step", "top Hessian eigenvalue", log=True)
    yield "gap", plots.by_seed(comparison, "train_eval_gap", "gap, points", 100, from_zero=True)
    yield "time", plots.by_seed(comparison, "seconds_per_step", "ms a step", 1e3, from_zero=True)


def pictures(comparison: Comparison) -> dict[str, bytes]:
    """The files of `figures/` by their paths, and a form of each for phones."""
    found = {}
    for folder, kinds in (("figures", ("pdf", "svg")), ("phones", ("svg",))):
        with switched(plots.for_phones, folder == "phones"):
            for name, figure in figures(comparison):
                for kind in kinds:
                    undated = {"CreationDate" if kind == "pdf" else "Date": None}
                    figure.savefig(picture := io.BytesIO(), format=kind, metadata=undated)
                    found[f"{folder}/{name}.{kind}"] = picture.getvalue()
    return found


def _accuracy_by_epoch(run: Run) -> tuple[list[int], list[float]]:
    return [each.epoch for each in run.history], [100 * each.test_accuracy for each in run.history]


def _by_depth(quantity: str, index: int, run: Run) -> tuple[range, list[float]]:
    sizes = getattr(run.probes[index], quantity) if run.probes else []
    return range(1, len(sizes) + 1), sizes


def _sharpness(run: Run) -> tuple[list[int], list[float]]:
    found = {probe.step: probe.eigenvalue for probe in run.probes if probe.eigenvalue is not None}
    return list(found), list(found.values())


def as_html(comparison: Comparison, pictures: dict[str, bytes]) -> str:
    """`pictures` are those of the function of that name."""
    runs, settings = comparison.runs, comparison.settings
    limit = f"{settings['limit']:,} training images of " if settings.get("limit") else ""
    summary = (
        f"{settings['model']} on {limit}{settings['data']}; epochs: {settings['epochs']}; runs: {len(runs)}. "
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
        if f"figures/{name}.svg" in pictures:
            wide, narrow = (_as_address(pictures[f"{folder}/{name}.svg"]) for folder in ("figures", "phones"))
            image = f'<source media="(max-width: 600px)" srcset="{narrow}"><img alt="{title}" src="{wide}">'
            parts += [_tag("h2", title), _tag("p", caption), f"<picture>{image}</picture>"]
            parts += [_results(shifts.table(comparison))] if name == "shifts" else []
    if comparison._chooses:
        parts += [_tag("h2", "Every rate"), _results(comparison.table(every_rate=True))]
    if unfinished := [(run.model, run.label, run.status, run.message) for run in runs if run.status != "ok"]:
        parts += [_tag("h2", "Runs that did not finish"), _table(("model", "run", "status", "why"), unfinished)]
    return "\n".join([*parts, *_reproduction(comparison), "</html>\n"])


def _as_address(svg: bytes) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"


def _results(rows: list[list[str]]) -> str:
    """A phone shows only the columns that answer, so that the intervals are in view."""
    minor = [
        heading.startswith(_MINOR) or (heading in ("batch size", "lr") and len(set(cells)) == 1)
        for heading, *cells in zip(*rows, strict=True)
    ]
    return f'<div class="results">{_table(rows[0], rows[1:], minor)}</div>'


def _reproduction(comparison: Comparison) -> list[str]:
    versions: dict[str, set[str]] = {}
    for run in comparison.runs:  # a sweep may have been continued elsewhere
        for name, version in run.versions.items():
            versions.setdefault(name, set()).add(version)
    settings = ", ".join(f"{name}={value}" for name, value in comparison.settings.items())
    rows = [*((name, "; ".join(sorted(found))) for name, found in versions.items()), ("settings", settings)]
    return [_tag("h2", "To reproduce"), _tag("pre", comparison.command), _table((), rows)]


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], minor: Sequence[bool] = ()) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(_tag(tag, cell, is_minor) for cell, is_minor in zip_longest(cells, minor))}</tr>"

    body = "\n".join([*[line("th", headings)] * bool(headings), *(line("td", row) for row in rows)])
    return f"<div><table>\n{body}\n</table></div>"


def _tag(name: str, text: str, is_minor: bool = False) -> str:
    return f"<{name}{' class=minor' if is_minor else ''}>{escape(text)}</{name}>"
