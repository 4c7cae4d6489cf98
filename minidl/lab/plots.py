"""The report's pictures. Each norm keeps its colour and marker throughout, and names are drawn as typed."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.data.corruptions import SEVERITIES
from minidl.lab.results import Comparison, gathered
from minidl.lab.runs import Group, Run
from minidl.lab.shifts import Series, all_series
from minidl.support.system import readable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444"  # Okabe and Ito's
_MARKERS = "osD^vP"
_COLUMNS, _WIDTH, _PHONE_WIDTH, _NAME_WIDTH, _MOST_MARKERS = 3, 9.5, 3.8, 32, 30
_AXIS_NAMES = {"batch_size": "batch size", "lr": "learning rate"}
for_phones = ContextVar("for_phones", default=False)  # then a figure is one narrow column of panels
Curve = Callable[[Run], tuple[Sequence[float] | np.ndarray, Sequence[float] | np.ndarray]]


def by_seed(comparison: Comparison, quantity: str, label: str, factor: float, *, from_zero: bool = False) -> Figure:
    """An attribute of `Run`, times `factor`: a dot for each seed, and a stroke at their mean."""
    figure, panels = _rows_of_norms(comparison, label)
    for axes, groups in zip(panels, comparison.contests().values(), strict=True):
        for group in groups:
            row, values = comparison.norms.index(group.norm), factor * group.values(quantity)
            if len(values):
                rows = row + np.linspace(-0.2, 0.2, len(values) + 2)[1:-1]  # apart, as seeds may tie
                axes.plot(values, rows, linestyle="", alpha=0.8, **_style(comparison, group.norm))
                axes.plot(values.mean(), row, "|", color="black", markersize=15)
            if group.mishaps:
                place, height = axes.get_yaxis_transform(), row - 0.3 if len(values) else row
                axes.text(0.07, height, group.mishaps, transform=place, va="center", color="#b00020", fontsize=8)
        if from_zero:
            axes.axvline(0, color="grey", linewidth=0.8)
    return figure


def differences(comparison: Comparison) -> Figure:
    """Each norm's paired difference from the baseline or the leader, with its interval."""
    reference = "baseline" if comparison.baseline else "leader"
    figure, panels = _rows_of_norms(comparison, f"accuracy less the {reference}'s, points")
    for axes, found in zip(panels, comparison.differences().values(), strict=True):
        axes.axvline(0, color="grey", linewidth=0.8)
        for norm, each in found.items():
            margin = 100 * (each.high - each.mean) if math.isfinite(each.high) else None
            axes.errorbar(100 * each.mean, comparison.norms.index(norm), None, margin, **_style(comparison, norm))
    return figure


def _rows_of_norms(comparison: Comparison, label: str) -> tuple[Figure, list[Any]]:
    norms = comparison.norms
    figure, panels = _panels(list(comparison.contests()), 1.1 + 0.32 * len(norms), sharex=True)
    for axes in panels:
        axes.set_yticks(range(len(norms)), _short_names(norms), parse_math=False)
        axes.set(xlabel=label, ylim=(len(norms) - 0.5, -0.5))
    return figure, panels


def curves(comparison: Comparison, curve: Curve, xlabel: str, ylabel: str, *, log: bool = False) -> Figure:
    """A faint line for each seed, and the mean of those that finished."""
    contests = comparison.contests()
    figure, panels = _panels(list(contests), 3.0)
    for axes, groups in zip(panels, contests.values(), strict=True):
        for group in groups:
            style, lines = _style(comparison, group.norm), [curve(run) for run in group.runs]
            for line in lines:
                axes.plot(*line, color=style["color"], alpha=0.3, linewidth=0.8)
            longest = max(len(places) for places, _ in lines)
            whole = [line for line, run in zip(lines, group.runs, strict=True) if run.status == "ok"]
            if whole := [line for line in whole if len(line[0]) == longest]:
                style["markevery"] = longest // 10 if longest > _MOST_MARKERS else 1
                axes.plot(whole[0][0], np.array([values for _, values in whole]).mean(0), **style)
        axes.set(xlabel=xlabel, ylabel=ylabel)
        axes.locator_params(axis="x", integer=True, min_n_ticks=1, nbins=6)
    if log:
        _fit_without_blow_ups(panels[0], [run for each in contests.values() for g in each for run in g.runs], curve)
    return _with_legend(figure, comparison)


def _fit_without_blow_ups(axes: Any, runs: list[Run], curve: Curve) -> None:
    """The runs that learned decide the range. If there is none, it ends at 1,000 times the highest start."""
    learned = [line for run in runs if run.status == "ok" and not run.at_chance and len(line := curve(run)[1])]
    lines = learned or [line for run in runs if len(line := curve(run)[1])]
    if not lines:
        return
    low, high = min(map(min, lines)), min(max(map(max, lines)), 1e3 * max(abs(line[0]) for line in lines))
    if high > 20 * low > 0:
        axes.set(yscale="log", ylim=(low / 1.3, high * 1.3))
    elif high > low:
        axes.set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))


def by_severity(comparison: Comparison) -> Figure:
    """A panel for each corruption and way to adapt. A bar is the interval of the difference from the reference."""
    is_alone = len(comparison.contests()) == 1

    def title(each: Series) -> str:
        return f"{each.corruption}, adapt: {each.adapt}" + ("" if is_alone else f", {each.contest}")

    by_panel = gathered(all_series(comparison), title)
    ways = len({each.adapt for panel in by_panel.values() for each in panel})
    figure, panels = _panels(list(by_panel), 2.6, columns=ways if ways > 1 else None)
    for axes, panel in zip(panels, by_panel.values(), strict=True):
        for each in panel:
            found = [each.difference([severity], 1, comparison.resolution) for severity in each.ours]
            margins = [100 * (d.high - d.mean) if d and math.isfinite(d.high) else np.nan for d in found]
            means = [100 * each.accuracy(severity) for severity in each.ours]
            axes.errorbar([*each.ours], means, margins, capsize=3, **_style(comparison, each.norm))
        axes.set(xlabel="severity", ylabel="test accuracy, %", xticks=SEVERITIES, xlim=(0.7, 5.3))
    panels[0].set_ylim(np.clip(panels[0].get_ylim(), 0, 100))
    return _with_legend(figure, comparison)


def accuracy_against(comparison: Comparison, along: str) -> Figure:
    """Accuracy against "batch_size" or "lr", with a panel for each value of the rest. Bars span the seeds.

    Rates are shown by what they are chosen by.
    """
    chosen = along == "batch_size" and comparison._chooses
    split = "validation" if along == "lr" and comparison.validation else "test"

    def title(group: Group) -> str:
        rate = f"lr {group.lr:g}"
        if scale := comparison.scale_lr:
            rate = f"lr {group.lr * scale / group.batch_size:g} at batch size {scale}"
        held = f"batch size {group.batch_size}" if along == "lr" else "best rate" if chosen else rate
        return f"{group.model}, {held}" if len(comparison.models) > 1 else held

    shown = [group for groups in comparison.contests().values() for group in groups] if chosen else comparison._grid()
    by_panel = gathered(shown, title)
    figure, panels = _panels(list(by_panel), 3.2)
    ticks = sorted({getattr(run, along) for run in comparison.runs})
    for axes, panel in zip(panels, by_panel.values(), strict=True):
        for norm, groups in gathered(panel, lambda group: group.norm).items():
            seeds = [100 * values if len(values := each.values(f"{split}_accuracy")) else [np.nan] for each in groups]
            mean, low, high = (np.array([reduce(values) for values in seeds]) for reduce in (np.mean, np.min, np.max))
            places = [getattr(group, along) for group in groups]
            axes.errorbar(places, mean, np.abs([mean - low, high - mean]), capsize=3, **_style(comparison, norm))
        axes.set(xscale="log", xlim=(ticks[0] / 1.3, ticks[-1] * 1.3))
        axes.set(xlabel=_AXIS_NAMES[along], ylabel=f"{split} accuracy, %")
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.minorticks_off()
    return _with_legend(figure, comparison)


def _panels(
    titles: list[str], height: float, sharex: bool = False, columns: int | None = None
) -> tuple[Figure, list[Any]]:
    from matplotlib.figure import Figure

    count, is_narrow = len(titles), for_phones.get()
    columns = 1 if is_narrow else columns or (2 if count == 4 else min(count, _COLUMNS))
    rows, width = math.ceil(count / columns), _PHONE_WIDTH if is_narrow else _WIDTH if count > 1 else 0.7 * _WIDTH
    figure = Figure(figsize=(width, height * rows))
    figure.set_layout_engine("constrained", hspace=0.08 / math.ceil(rows / 3), wspace=0.04)
    grid = figure.subplots(rows, columns, squeeze=False, sharex=sharex, sharey=True).ravel()
    for axes in grid[count:]:
        axes.remove()
    for axes, title in zip(grid[:count], titles, strict=True):
        wrapped = textwrap.fill(readable(title[-150:]), 33 if is_narrow else 100 // max(columns, 2))
        axes.set_title(wrapped, fontsize=10, parse_math=False)
        axes.tick_params(labelbottom=True)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, list(grid[:count])


def _with_legend(figure: Figure, comparison: Comparison) -> Figure:
    from matplotlib.lines import Line2D

    norms = comparison.norms
    names = _short_names(norms)
    columns = (2 if max(map(len, names)) > 12 else 5) // (2 if for_phones.get() else 1)
    figure.set_figheight(figure.get_figheight() + 0.3 * math.ceil(len(norms) / columns))
    handles = [Line2D([], [], **_style(comparison, norm)) for norm in norms]
    legend = figure.legend(handles, ["-"] * len(norms), loc="outside lower center", ncols=columns, frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False)  # set afterwards, as a legend drops labels that start with _
    return figure


def _style(comparison: Comparison, norm: str) -> dict[str, Any]:
    place = comparison.norms.index(norm)
    return {"color": _COLOURS[place % len(_COLOURS)], "marker": _MARKERS[place % len(_MARKERS)], "markersize": 5}


def _short_names(norms: list[str]) -> list[str]:
    """Without their files or, if that makes two alike, without the folders of these."""
    parts = [norm.rpartition(".py:") for norm in norms]
    with_files = [PureWindowsPath(file).name + mark + name for file, mark, name in parts]
    names = next(each for each in ([name for *_, name in parts], with_files, norms) if len(set(each)) == len(norms))
    return [_wrapped(name) for name in names]


def _wrapped(name: str) -> str:
    """On two lines at most. Of a long path, the end says the most."""
    width = _NAME_WIDTH // (2 if for_phones.get() else 1)
    longest = 2 * width
    name = name if len(name) <= longest else f"…{name[1 - longest :]}"
    return "\n".join(textwrap.wrap(readable(name), width, break_on_hyphens=False))
