"""A comparison's results on corrupted test sets, set against each other seed by seed."""

import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from minidl.lab.pairing import Difference, paired
from minidl.lab.results import Comparison
from minidl.lab.runs import Group

COLUMNS = ("norm", "seed", "corruption", "severity", "adapt", "accuracy", "model", "batch_size", "lr", "status")


class Series(NamedTuple):
    """One norm on one corruption, with one way to adapt. `ours` has, for each severity, the accuracy of each seed."""

    contest: str
    corruption: str
    adapt: str
    norm: str
    ours: dict[int, dict[int, float]]
    reference: dict[int, dict[int, float]] | None  # likewise for the baseline or leader, unless this is it

    def accuracy(self, severity: int) -> float:
        return statistics.fmean(self.ours[severity].values())

    def difference(self, severities: list[int], comparisons: int, resolution: float) -> Difference | None:
        """From the reference, in the mean over these severities."""
        if self.reference is None:
            return None
        ours, theirs = (
            {seed: statistics.fmean(each[s][seed] for s in severities) for seed in each[severities[0]]}
            for each in (self.ours, self.reference)
        )
        return paired(ours, theirs, comparisons, resolution)


def records(comparison: Comparison) -> list[dict[str, Any]]:
    """The rows of shifts.csv."""
    rows = (vars(run) | shift._asdict() for run in comparison.runs for shift in run.shifts)
    return [{column: row[column] for column in COLUMNS} for row in rows]


def all_series(comparison: Comparison) -> Iterator[Series]:
    for label, groups in comparison.contests().items():
        reference, found = comparison._reference(groups), {group.norm: _accuracies(group) for group in groups}
        for key in dict.fromkeys(key for each in found.values() for key in each):
            for norm, own in found.items():
                theirs = found[reference.norm].get(key) if reference and reference.norm != norm else None
                if key in own:
                    yield Series(label, *key, norm, own[key], theirs)


def _accuracies(group: Group) -> dict[tuple[str, str], dict[int, dict[int, float]]]:
    """By corruption and way to adapt, then severity, then seed. As elsewhere, a run that diverged counts as chance."""
    found: dict[tuple[str, str], dict[int, dict[int, float]]] = {}
    for run in group.runs:
        for shift in run.shifts if run.status != "failed" else ():
            by_seed = found.setdefault((shift.corruption, shift.adapt), {}).setdefault(shift.severity, {})
            by_seed[run.seed] = run.chance if shift.accuracy is None else shift.accuracy
    return found


def table(comparison: Comparison) -> list[list[str]]:
    """The headings, and a row for each series. It is empty if there is none."""
    if not (found := list(all_series(comparison))):
        return []
    severities, contests = sorted({s for each in found for s in each.ours}), comparison.contests()
    count = sum(each.reference is not None for each in found)
    less = f"less {comparison.baseline or 'the clean leader'}"
    rows = [["setting", "corruption", "adapt", "norm", *(f"severity {s}" for s in severities), "mean %", less]]
    for each in found:
        cells = [f"{100 * each.accuracy(s):.1f}" if s in each.ours else "" for s in severities]
        mean = f"{100 * statistics.fmean(map(each.accuracy, each.ours)):.1f}"
        rows.append([*each[:4], *cells, mean, str(each.difference([*each.ours], count, comparison.resolution) or "")])
    return [row[len(contests) == 1 :] for row in rows]
