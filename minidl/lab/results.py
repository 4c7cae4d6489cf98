"""The outcome of a comparison: its runs, their spread over seeds, and what may be concluded."""

import csv
import io
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from minidl.explain.table import aligned
from minidl.training import Epoch

_SEEDS_FOR_A_WINNER = (
    3  # two norms that are equal still separate one time in three with two seeds, one in ten with three
)
_CSV_COLUMNS = (
    *("norm", "batch_size", "lr", "seed", "status", "test_accuracy", "test_loss", "train_accuracy", "train_loss"),
    *("train_eval_gap", "seconds_per_step", "epochs_done", "message"),
)
HEADINGS = "norm", "batch", "lr", "accuracy %", "range", "gap", "ms/step", "seeds"


@dataclass(frozen=True)
class Run:
    """One training run. If its `status` is "diverged" or "failed", `message` says why and it has no accuracy.

    `train_eval_gap` is the test accuracy with the norms in training mode, at the run's batch size, less that in eval.
    """

    norm: str
    batch_size: int
    lr: float
    seed: int
    status: Literal["ok", "diverged", "failed"]
    message: str = ""
    history: list[Epoch] = field(default_factory=list)
    train_eval_gap: float | None = None
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def test_accuracy(self) -> float | None:
        """After the last epoch, from 0 to 1. The best epoch's would be a choice made on the test set."""
        return self.history[-1].test_accuracy if self.status == "ok" else None

    @property
    def seconds_per_step(self) -> float | None:
        return float(np.median([epoch.seconds_per_step for epoch in self.history])) if self.history else None

    @property
    def label(self) -> str:
        return f"{self.norm}, {condition_label(self.batch_size, self.lr)}, seed {self.seed}"


class Group(NamedTuple):
    """The runs that differ only in their seed."""

    norm: str
    batch_size: int
    lr: float
    runs: list[Run]

    def values(self, quantity: str = "test_accuracy") -> np.ndarray:
        """An attribute of `Run`, for each seed that finished."""
        found = (getattr(run, quantity) for run in self.runs if run.status == "ok")
        return np.array([value for value in found if value is not None])

    @property
    def mishaps(self) -> str:
        statuses = [run.status for run in self.runs]
        return ", ".join(f"{statuses.count(kind)} {kind}" for kind in ("diverged", "failed") if kind in statuses)

    def cells(self) -> list[str]:
        """Its row under HEADINGS."""
        accuracy, gap, seconds = (self.values(name) for name in ("test_accuracy", "train_eval_gap", "seconds_per_step"))
        spread = f" ± {100 * accuracy.std(ddof=1):.2f}" if len(accuracy) > 1 else ""
        return [
            self.norm,
            str(self.batch_size),
            f"{self.lr:g}",
            f"{100 * accuracy.mean():.2f}{spread}" if len(accuracy) else "-",
            f"{100 * accuracy.min():.2f} to {100 * accuracy.max():.2f}" if len(accuracy) > 1 else "-",
            f"{100 * gap.mean():+z.2f}" if len(gap) else "-",
            f"{1e3 * np.median(seconds):.1f}" if len(seconds) else "-",
            f"{len(accuracy)} ({self.mishaps})" if self.mishaps else str(len(accuracy)),
        ]


@dataclass(frozen=True, repr=False)
class Comparison:
    """The `runs` of a sweep, the `settings` that they share, and the `command` that repeats it.

    `print` shows the table.
    """

    runs: list[Run]
    settings: dict[str, Any]
    command: str

    @property
    def norms(self) -> list[str]:
        return list(dict.fromkeys(run.norm for run in self.runs))

    def groups(self) -> dict[tuple[int, float], list[Group]]:
        """For each pair of batch size and learning rate, each norm's runs."""
        runs: dict[tuple[int, float], dict[str, list[Run]]] = {}
        for run in self.runs:
            runs.setdefault((run.batch_size, run.lr), {}).setdefault(run.norm, []).append(run)
        return {key: [Group(norm, *key, seeds) for norm, seeds in runs[key].items()] for key in sorted(runs)}

    def verdicts(self) -> list[str]:
        """A sentence for each batch size and learning rate. A winner's worst seed beats every other norm's best."""
        return [f"At {condition_label(*key)}: {_verdict(groups)}." for key, groups in self.groups().items()]

    def __repr__(self) -> str:
        rows = [list(HEADINGS), *(group.cells() for groups in self.groups().values() for group in groups)]
        errors = dict.fromkeys(f"{run.norm} failed: {run.message}" for run in self.runs if run.status == "failed")
        return "\n".join([*aligned(rows), "", *self.verdicts(), *errors])


def condition_label(batch_size: int, lr: float) -> str:
    return f"batch size {batch_size}, lr {lr:g}"


def _verdict(groups: list[Group]) -> str:
    ranked = sorted((group for group in groups if len(group.values())), key=lambda group: -group.values().mean())
    if not ranked:
        return "no run finished"
    leader, *rivals = ranked
    if not rivals:
        return f"only {leader.norm} has results"
    if overlapping := [rival.norm for rival in rivals if rival.values().max() >= leader.values().min()]:
        return f"no winner, as the seeds of {leader.norm} overlap those of {', '.join(overlapping)}"
    if leader.mishaps:
        return f"no winner, as {leader.norm} leads but not all of its seeds finished"
    if min(len(group.runs) for group in ranked) < _SEEDS_FOR_A_WINNER:
        return f"no winner, as that takes {_SEEDS_FOR_A_WINNER} seeds or more"
    return f"{leader.norm} wins, as its worst seed beats every other norm's best"


def as_csv(comparison: Comparison) -> str:
    """A row a run. Accuracies are from 0 to 1."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_CSV_COLUMNS)
    for run in comparison.runs:
        last = run.history[-1]._asdict() if run.status == "ok" else {}
        cells = last | vars(run) | {"seconds_per_step": run.seconds_per_step, "epochs_done": len(run.history)}
        writer.writerow(_never_a_formula(cells.get(column)) for column in _CSV_COLUMNS)
    return text.getvalue()


def _never_a_formula(cell: Any) -> Any:
    """A spreadsheet computes text that starts with one of these signs, unless an apostrophe comes first."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
