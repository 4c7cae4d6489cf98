"""The report's pictures. Each norm keeps its colour and marker throughout, and names are drawn as typed."""

from __future__ import annotations

import math
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.lab.results import Comparison, Group, condition_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444"  # Okabe and Ito's
_MARKERS = "osD^vP"
_COLUMNS, _WIDTH, _NAME_WIDTH = 3, 9.5, 32
_AXIS_NAMES = {"batch_size": "batch size", "lr": "learning rate"}


def by_seed(comparison: Comparison, quantity: str, label: str, factor: float, *, from_zero: bool = False) -> Figure:
    """An attribute of `Run`, times `factor`: a dot for each seed, and a stroke at their mean."""
    conditions, norms = comparison.groups(), comparison.norms
    figure, panels = _panels(len(conditions), 1.0 + 0.32 * len(norms), sharey=True)
    for axes, (condition, groups) in zip(panels, conditions.items(), strict=True):
        for group in groups:
            row, values = norms.index(group.norm), factor * group.values(quantity)
            if len(values):
                rows = row + np.linspace(-0.2, 0.2, len(values) + 2)[1:-1]  # apart, as seeds may tie
                axes.plot(values, rows, linestyle="", alpha=0.8, **_style(comparison, group.norm))
                axes.plot(values.mean(), row, "|", color="black", markersize=15)
            if group.mishaps:
                place, height = axes.get_yaxis_transform(), row - 0.3 if len(values) else row
                axes.text(0.07, height, group.mishaps, transform=place, va="center", color="#b00020", fontsize=8)
        if from_zero:
            axes.axvline(0, color="grey", linewidth=0.8)
        axes.set_yticks(range(len(norms)), map(_wrapped, norms), parse_math=False)
        axes.set(title=condition_label(*condition), xlabel=label, ylim=(len(norms) - 0.5, -0.5))
    return figure


def learning_curves(comparison: Comparison, quantity: str, label: str, factor: float) -> Figure:
    """A field of `Epoch`, times `factor`: a faint line for each seed, and the mean of those that finished."""
    conditions = comparison.groups()
    figure, panels = _panels(len(conditions), 3.0)
    for axes, (condition, groups) in zip(panels, conditions.items(), strict=True):
        for group in groups:
            style, finished = _style(comparison, group.norm), []
            for run in group.runs:
                curve = [factor * getattr(epoch, quantity) for epoch in run.history]
                axes.plot(range(1, len(curve) + 1), curve, color=style["color"], alpha=0.3, linewidth=0.8)
                finished += [curve] * (run.status == "ok")
            if finished:
                axes.plot(range(1, len(finished[0]) + 1), np.mean(finished, axis=0), **style)
        axes.set(title=condition_label(*condition), xlabel="epoch", ylabel=label)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        if quantity.endswith("loss") and axes.get_ylim()[1] > 20:  # one blow-up would flatten the other curves
            axes.set_yscale("log")
    return _with_legend(figure, comparison)


def accuracy_against(comparison: Comparison, along: str) -> Figure:
    """Test accuracy against "batch_size" or "lr", with a panel for each value of the other. Bars span the seeds."""
    (other,) = _AXIS_NAMES.keys() - {along}
    lines: dict[float, dict[str, list[Group]]] = {}
    for groups in comparison.groups().values():
        for group in groups:
            lines.setdefault(getattr(group, other), {}).setdefault(group.norm, []).append(group)
    figure, panels = _panels(len(lines), 3.2, sharey=True)
    ticks = sorted({getattr(run, along) for run in comparison.runs})
    for axes, (held, by_norm) in zip(panels, lines.items(), strict=True):
        for norm, groups in by_norm.items():
            seeds = [100 * group.values() if len(group.values()) else [np.nan] for group in groups]
            mean, low, high = (np.array([reduce(values) for values in seeds]) for reduce in (np.mean, np.min, np.max))
            places = [getattr(group, along) for group in groups]
            axes.errorbar(places, mean, np.abs([mean - low, high - mean]), capsize=3, **_style(comparison, norm))
        axes.set(xscale="log", xlim=(ticks[0] / 1.3, ticks[-1] * 1.3), title=f"{_AXIS_NAMES[other]} {held:g}")
        axes.set(xlabel=_AXIS_NAMES[along], ylabel="test accuracy, %")
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.minorticks_off()
    return _with_legend(figure, comparison)


def _panels(count: int, height: float, **shared: bool) -> tuple[Figure, list[Any]]:
    from matplotlib.figure import Figure

    columns = 2 if count == 4 else min(count, _COLUMNS)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(_WIDTH if count > 1 else 0.7 * _WIDTH, height * rows))
    figure.set_layout_engine("constrained", hspace=0.08, wspace=0.04)
    grid = figure.subplots(rows, columns, squeeze=False, **shared).ravel()  # type: ignore[call-overload]
    for axes in grid[count:]:
        axes.remove()
    for axes in grid[:count]:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, list(grid[:count])


def _with_legend(figure: Figure, comparison: Comparison) -> Figure:
    from matplotlib.lines import Line2D

    norms = comparison.norms
    columns = 2 if max(map(len, norms)) > 12 else 5
    figure.set_figheight(figure.get_figheight() + 0.3 * math.ceil(len(norms) / columns))
    handles = [Line2D([], [], **_style(comparison, norm)) for norm in norms]
    legend = figure.legend(handles, ["-"] * len(norms), loc="outside lower center", ncols=columns, frameon=False)
    for text, norm in zip(legend.get_texts(), norms, strict=True):
        text.set(text=_wrapped(norm), parse_math=False)  # set afterwards, as a legend drops labels that start with _
    return figure


def _style(comparison: Comparison, norm: str) -> dict[str, Any]:
    place = comparison.norms.index(norm)
    return {"color": _COLOURS[place % len(_COLOURS)], "marker": _MARKERS[place % len(_MARKERS)], "markersize": 5}


def _wrapped(name: str) -> str:
    """On two lines at most. Of a long path, the end says the most."""
    longest = 2 * _NAME_WIDTH
    name = name if len(name) <= longest else f"…{name[1 - longest :]}"
    return "\n".join(textwrap.wrap(name, _NAME_WIDTH, break_on_hyphens=False))
