"""The outcome of a comparison: which runs are set against which, and what may be concluded."""

import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from minidl.explain.table import aligned
from minidl.lab.pairing import LEAST_SEEDS, Difference, paired
from minidl.lab.runs import HEADINGS, Group, Run

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
_UNEQUAL_SIZES = 1.05
_MOST_SEEDS_ADVISED = 50


@dataclass(frozen=True, repr=False)
class Comparison:
    """The `runs` of a sweep, the `settings` that they share, and the `command` that repeats it.

    `validation` is the share of the training data that was held out, and `baseline` the norm that the others are set
    against. `scale_lr` is the batch size that the rates were given for, if they were scaled. `print` shows the table.
    """

    runs: list[Run]
    settings: dict[str, Any]
    command: str
    validation: float = 0.0
    baseline: str | None = None
    scale_lr: int | None = None

    @property
    def resolution(self) -> float:
        """The accuracy that one test image makes."""
        return max((1 / run.test_images for run in self.runs if run.test_images), default=0)

    @property
    def norms(self) -> list[str]:
        return list(dict.fromkeys(run.norm for run in self.runs))

    @property
    def models(self) -> list[str]:
        return list(dict.fromkeys(run.model for run in self.runs))

    def records(self) -> list[dict[str, Any]]:
        """A flat dict for each run, as in results.csv. `pandas.DataFrame` takes the list whole."""
        return [run.record() for run in self.runs]

    def groups(self) -> dict[tuple[int, float], list[Group]]:
        """For each pair of batch size and learning rate, the runs of each model and norm."""
        seeds = gathered(self.runs, lambda run: (run.model, run.norm, run.batch_size, run.lr))
        groups = (Group(*key[1:], runs) for key, runs in seeds.items())
        return dict(sorted(gathered(groups, lambda group: (group.batch_size, group.lr)).items()))

    def _grid(self) -> list[Group]:
        models, groups = self.models, (group for groups in self.groups().values() for group in groups)
        return sorted(groups, key=lambda group: models.index(group.model))

    def _rates(self) -> list[list[Group]]:
        """For each model, batch size and norm, its groups from the lowest rate to the highest."""
        return list(gathered(self._grid(), lambda group: (group.model, group.batch_size, group.norm)).values())

    @property
    def _chooses(self) -> bool:
        return bool(self.validation) and any(len(rates) > 1 for rates in self._rates())

    def _label(self, group: Group, with_rate: bool) -> str:
        model = f"{group.model}, " * (len(self.models) > 1)
        return f"{model}batch size {group.batch_size}" + f", lr {group.lr:g}" * with_rate

    def contests(self) -> dict[str, list[Group]]:
        """The groups that are set against each other, by a label. With validation data, each is at its best rate."""
        chooses = self._chooses
        groups = map(_best, self._rates()) if chooses else self._grid()
        found = gathered(groups, lambda group: (group.model, group.batch_size, chooses or group.lr)).values()
        return {self._label(rivals[0], not chooses): rivals for rivals in found}

    def differences(self) -> dict[str, dict[str, Difference]]:
        """For each contest, each norm's accuracy less that of the baseline or, if there is none, of the leader."""
        contests = self.contests()
        # Any norm might have led, so without a baseline every pair counts as a comparison.
        count = sum(len(each) - 1 if self.baseline else math.comb(len(each), 2) for each in contests.values())
        return {
            label: {
                group.norm: paired(group.by_seed(), reference.by_seed(), count, self.resolution)
                for group in groups
                if (reference := self._reference(groups)) and group is not reference and group.by_seed()
            }
            for label, groups in contests.items()
        }

    def _reference(self, groups: list[Group]) -> Group | None:
        eligible = [group for group in groups if group.by_seed() and self.baseline in (None, group.norm)]
        return max(eligible, key=lambda group: statistics.fmean(group.by_seed().values()), default=None)

    def verdicts(self) -> list[str]:
        """A sentence for each contest. A norm is ahead only if the whole interval of the difference says so."""
        differences = self.differences()
        return [f"At {label}: {self._verdict(each, differences[label])}." for label, each in self.contests().items()]

    def _verdict(self, groups: list[Group], differences: dict[str, Difference]) -> str:
        reference = self._reference(groups)
        if not any(len(group.values()) for group in groups):
            return "no run finished"
        if reference is None:
            return f"the baseline, {self.baseline}, has no results"
        if not differences:
            return f"only {reference.norm} has results"
        runs = [run for group in groups for run in group.runs if run.status != "failed"]
        if (lost := sum(run.at_chance or run.status != "ok" for run in runs)) == len(runs):
            return "no winner, as no run did better than chance. Train for longer, or at another rate"
        if max(each.pairs for each in differences.values()) < LEAST_SEEDS:
            return f"no winner, as that takes {LEAST_SEEDS} seeds or more"
        is_mostly_chance, other, clauses = 2 * lost > len(runs), reference.norm, []
        for norm, each in differences.items():
            if each.is_clear:
                winner, loser = (norm, other) if each.mean > 0 else (other, norm)
                low, high = sorted([100 * abs(each.low), 100 * abs(each.high)])
                clauses.append(f"{winner} beats {loser} by {100 * abs(each.mean):.1f} points [{low:.1f}, {high:.1f}]")
        is_won = not self.baseline and len(clauses) == len(differences)
        opening = f"{other} wins, as " if is_won else "" if clauses else "no winner, as "
        if open_ones := [
            f"{n} ({_outlook(each, is_mostly_chance)})" for n, each in differences.items() if not each.is_clear
        ]:
            clauses.append(f"the seeds do not tell {other} from {' or '.join(open_ones)}")
        chance = f". {lost} of the {len(runs)} runs ended at chance or diverged, so try more epochs or another rate"
        return opening + "; ".join(clauses) + chance * is_mostly_chance

    def warnings(self) -> list[str]:
        """What could make the table mislead."""
        return list(dict.fromkeys(self._warnings()))

    def _warnings(self) -> Iterator[str]:
        for rates in self._rates():
            best = _best(rates) if self.validation else None
            if len(rates) > 1 and best is None:
                yield "A rate that is picked by test accuracy flatters its norm. With --validation 0.1, compare picks."
            elif len(rates) > 1 and best and len(best.values()) and best.lr in (rates[0].lr, rates[-1].lr):
                side = "lowest" if best is rates[0] else "highest"
                yield f"At {self._label(best, False)}, {best.norm} is best at the {side} rate tried. Extend --lrs."
        for groups in gathered(self._grid(), lambda group: group.model).values():
            sizes = sorted({(group.parameters, group.norm) for group in groups if group.parameters})
            if sizes and sizes[-1][0] > _UNEQUAL_SIZES * sizes[0][0]:
                counts = (f"{count:,} parameters with {norm}" for count, norm in (sizes[0], sizes[-1]))
                yield f"{groups[0].model} has {' and '.join(counts)}, so the norms differ in size too."
        yield from (f"{run.norm} failed: {run.message}" for run in self.runs if run.status == "failed")

    def table(self, every_rate: bool = False) -> list[list[str]]:
        """The headings, and a row for each group of the contests or, with `every_rate`, of the whole sweep."""
        differences = {} if every_rate else self.differences()
        rows = []
        for label, groups in ({"": self._grid()} if every_rate else self.contests()).items():
            for group in groups:
                validation = group.values("validation_accuracy")
                cells = list(zip(HEADINGS, group.cells(), strict=True))
                rows.append(
                    [
                        ("model", group.model * (len(self.models) > 1)),
                        *cells[:3],
                        ("validation %", f"{100 * validation.mean():.2f}" if len(validation) else ""),
                        cells[3],
                        (f"less {self.baseline or 'the leader'}", str(differences.get(label, {}).get(group.norm, ""))),
                        *cells[4:7],
                        ("parameters", f"{group.parameters:,}" if group.parameters else ""),
                        cells[7],
                    ]
                )
        columns = [[each[0][0], *(text for _, text in each)] for each in zip(*rows, strict=True)]
        return [list(row) for row in zip(*(each for each in columns if any(each[1:])), strict=True)] or [[*HEADINGS]]

    def __repr__(self) -> str:
        return "\n".join([*aligned(self.table()), "", *self.verdicts(), *self.warnings()])


def gathered(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    found: dict[Key, list[Item]] = {}
    for item in items:
        found.setdefault(key(item), []).append(item)
    return found


def _best(rates: list[Group]) -> Group:
    return max(rates, key=lambda group: statistics.fmean(group.by_seed("validation_accuracy").values() or [-1]))


def _outlook(difference: Difference, is_mostly_chance: bool) -> str:
    if difference.pairs < LEAST_SEEDS:
        return f"only {difference.pairs} in common"
    gap, needed = f"{100 * abs(difference.mean):.1f} points apart", difference.seeds_needed
    if is_mostly_chance:
        return gap
    is_feasible = needed and needed <= _MOST_SEEDS_ADVISED
    return f"{gap}; about {needed} seeds would" if is_feasible else f"{gap}; nor would {_MOST_SEEDS_ADVISED} seeds"
