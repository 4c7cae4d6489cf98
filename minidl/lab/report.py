"""A comparison as one HTML page, with its pictures inside and no script. All text passes through `escape`."""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING

from minidl.lab import plots
from minidl.lab.results import HEADINGS, Comparison

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Norm comparison</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1b1b1b; background: white; max-width: 60rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: break-word }
h2 { margin: 2.2rem 0 .4rem; font-size: 1.25rem }
img { display: block; max-width: 100%; margin: .8rem 0 }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem 1.4rem .25rem 0; border-bottom: 1px solid #ddd; text-align: left; vertical-align: top }
pre { background: #f3f3f3; padding: .8rem; white-space: pre-wrap }
p { color: #555 }
</style>
<h1>Norm comparison</h1>"""


def as_html(comparison: Comparison) -> str:
    runs, settings = comparison.runs, comparison.settings
    summary = (
        f"{settings['model']} on {settings['data']}; epochs: {settings['epochs']}; runs: {len(runs)}. "
        "For one seed, every norm had the same initial weights, data order and augmentation."
    )
    parts = [
        _HEAD,
        _tag("p", summary),
        f"<ul>{''.join(_tag('li', verdict) for verdict in comparison.verdicts())}</ul>",
        _table(HEADINGS, (group.cells() for groups in comparison.groups().values() for group in groups)),
        _tag(
            "p",
            "Test accuracy after the last epoch: the mean ± the standard deviation over the seeds that finished, "
            "and their range. The train/eval gap is in points of accuracy.",
        ),
    ]
    if any(run.status == "ok" for run in runs):
        parts += _pictures(comparison)
    if unfinished := [(run.label, run.status, run.message) for run in runs if run.status != "ok"]:
        parts += [_tag("h2", "Runs that did not finish"), _table(("run", "status", "why"), unfinished)]
    return "\n".join([*parts, *_reproduction(comparison), "</html>\n"])


def _pictures(comparison: Comparison) -> list[str]:
    accuracy = "test_accuracy", "test accuracy, %", 100
    parts = _section(
        "Accuracy", "A dot for each seed, and a stroke at their mean.", plots.by_seed(comparison, *accuracy)
    )
    parts += _section(
        "Learning curves",
        "A faint line for each seed, and a bold one for the mean of those that finished.",
        plots.learning_curves(comparison, "train_loss", "training loss", 1),
        plots.learning_curves(comparison, *accuracy),
    )
    for along, name, option in (("batch_size", "batch size", "--batch-sizes"), ("lr", "learning rate", "--lrs")):
        if len({getattr(run, along) for run in comparison.runs}) > 1:
            note = "Bars span the seeds. A point is missing where no seed finished."
            parts += _section(f"Accuracy against {name}", note, plots.accuracy_against(comparison, along))
        else:
            parts += _section(f"Accuracy against {name}", f"This sweep has one {name}. Give several with {option}.")
    parts += _section(
        "Train/eval gap",
        "Test accuracy with the norms in training mode, at the run's batch size, less that in eval mode. "
        "Above 0, the running statistics fit badly; below 0, the batch's statistics are noisy.",
        plots.by_seed(comparison, "train_eval_gap", "gap, points", 100, from_zero=True),
    )
    return parts + _section(
        "Time a step",
        "Each run's median, for the whole model. Built-in norms may have fused kernels, which one in plain ops lacks.",
        plots.by_seed(comparison, "seconds_per_step", "ms a step", 1e3, from_zero=True),
    )


def _reproduction(comparison: Comparison) -> list[str]:
    versions: dict[str, set[str]] = {}
    for run in comparison.runs:  # a sweep may have been continued elsewhere
        for name, version in run.versions.items():
            versions.setdefault(name, set()).add(version)
    settings = ", ".join(f"{name}={value}" for name, value in comparison.settings.items())
    rows = [*((name, "; ".join(sorted(found))) for name, found in versions.items()), ("settings", settings)]
    return [_tag("h2", "To reproduce"), _tag("pre", comparison.command), _table((), rows)]


def _section(title: str, note: str, *figures: Figure) -> list[str]:
    parts = [_tag("h2", title), _tag("p", note)]
    for figure in figures:
        figure.savefig(picture := io.BytesIO(), format="svg", metadata={"Date": None})
        encoded = base64.b64encode(picture.getvalue()).decode()
        parts.append(f'<img alt="{escape(title)}" src="data:image/svg+xml;base64,{encoded}">')
    return parts


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [[_tag("th", heading) for heading in headings]] if headings else []
    lines += [[_tag("td", cell) for cell in row] for row in rows]
    body = "\n".join(f"<tr>{''.join(cells)}</tr>" for cells in lines)
    return f"<div><table>\n{body}\n</table></div>"


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"
