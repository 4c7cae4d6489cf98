"""One run of a comparison, and the group of runs that differ only in their seed."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from minidl.lab.adaptation import Shift
from minidl.training import Epoch


class Probe(NamedTuple):
    """The model after `step` steps: `lab.sizes_by_depth`, and the top Hessian eigenvalue if it could be found."""

    step: int
    layers: list[str]
    activations: list[float]
    gradients: list[float]
    eigenvalue: float | None


@dataclass(frozen=True)
class Run:
    """One training run. If its `status` is "diverged" or "failed", `message` says why and it has no accuracy.

    `train_eval_gap` is the test accuracy with the norms in training mode, at the run's batch size, less that in eval.
    `chance` is the accuracy of always naming the test set's commonest class. `weights` is a path inside the folder.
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
    model: str = ""
    parameters: int | None = None
    validation_accuracy: float | None = None
    test_images: int | None = None
    chance: float = 0.0
    losses: list[float] = field(default_factory=list, repr=False)  # of each step
    probes: list[Probe] = field(default_factory=list, repr=False)
    weights: str | None = None
    shifts: list[Shift] = field(default_factory=list, repr=False)

    @property
    def test_accuracy(self) -> float | None:
        """After the last epoch, from 0 to 1. The best epoch's would be a choice made on the test set."""
        return self.history[-1].test_accuracy if self.status == "ok" else None

    @property
    def at_chance(self) -> bool:
        """Whether it finished within two standard errors of `chance`, or below."""
        if self.test_accuracy is None or not self.test_images:
            return False
        return self.test_accuracy <= self.chance + 2 * math.sqrt(self.chance * (1 - self.chance) / self.test_images)

    @property
    def seconds_per_step(self) -> float | None:
        return float(np.median([epoch.seconds_per_step for epoch in self.history])) if self.history else None

    @property
    def label(self) -> str:
        return f"{self.norm}, batch size {self.batch_size}, lr {self.lr:g}, seed {self.seed}"

    def record(self) -> dict[str, Any]:
        """Its row of results.csv. Accuracies are from 0 to 1."""
        last = self.history[-1]._asdict() if self.status == "ok" else {}
        cells = last | {"epochs_done": len(self.history)}
        return {column: cells.get(column, getattr(self, column, None)) for column in COLUMNS}


COLUMNS = (
    *("norm", "batch_size", "lr", "seed", "status", "test_accuracy", "test_loss", "train_accuracy", "train_loss"),
    *("train_eval_gap", "seconds_per_step", "epochs_done", "message"),
    *("model", "parameters", "validation_accuracy", "at_chance", "weights"),
)


class Group(NamedTuple):
    """The runs that differ only in their seed."""

    norm: str
    batch_size: int
    lr: float
    runs: list[Run]

    @property
    def model(self) -> str:
        return self.runs[0].model

    @property
    def parameters(self) -> int | None:
        return next((run.parameters for run in self.runs if run.parameters), None)

    def values(self, quantity: str = "test_accuracy") -> np.ndarray:
        """An attribute of `Run`, for each seed that finished."""
        found = (getattr(run, quantity) for run in self.runs if run.status == "ok")
        return np.array([value for value in found if value is not None])

    def by_seed(self, accuracy: str = "test_accuracy") -> dict[int, float]:
        """A run that diverged counts as chance, since leaving it out would flatter its norm."""
        runs = (run for run in self.runs if run.status != "failed")
        return {run.seed: getattr(run, accuracy) if run.status == "ok" else run.chance for run in runs}

    @property
    def mishaps(self) -> str:
        outcomes = ["at chance" if run.at_chance else run.status for run in self.runs]
        kinds = ("diverged", "failed", "at chance")
        return ", ".join(f"{outcomes.count(kind)} {kind}" for kind in kinds if kind in outcomes)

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


HEADINGS = "norm", "batch size", "lr", "accuracy %", "range", "gap", "ms/step", "seeds"
