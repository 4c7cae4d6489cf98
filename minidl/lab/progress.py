"""How far a sweep has come: a line for each run that ends and, in a terminal, a bar."""

import sys
import time

from tqdm import tqdm

from minidl.lab.runs import Run
from minidl.training import Settings

_STEP_OVERHEAD = 16  # a step costs about this many images' time, whatever its batch size


class Progress:
    """`own` are the runs that this process will make, out of the `total` less the `done`."""

    def __init__(self, own: list[Settings], done: int, total: int, shown: bool) -> None:
        self.done, self.total, self.shown = done, total, shown
        self.work_done, self.work = 0.0, sum(map(_cost, own))
        self.names_model = len({settings.model for settings in own}) > 1
        self.start = time.monotonic()
        if shown and done:
            print(f"{done} of {total} runs are finished already", file=sys.stderr)
        layout = "{percentage:3.0f}%|{bar}| {elapsed} so far, {remaining} left"
        hidden = None if shown and own else True  # None hides it outside a terminal
        self.bar = tqdm(total=self.work, bar_format=layout, smoothing=0, leave=False, disable=hidden)

    def step(self, settings: Settings, share: float) -> None:
        self.bar.update(min(share * _cost(settings), self.work - self.bar.n))

    def end_round(self, own: Settings, runs: list[Run]) -> None:
        self.work_done += _cost(own)
        self.bar.n = min(self.work_done, self.work)  # a run may have ended early
        left = (time.monotonic() - self.start) * max(self.work / self.work_done - 1, 0)
        for run in runs:
            self.done += 1
            outcome = f"{run.test_accuracy:.2%}" if run.status == "ok" else run.status
            outcome += ", which is chance" if run.at_chance else ""
            outcome += f" with {run.message}" if run.status == "failed" else ""
            if self.shown:
                label = f"{run.model}, {run.label}" if self.names_model else run.label
                line = f"[{self.done}/{self.total}] {label}: {outcome} ({tqdm.format_interval(left)} left)"
                tqdm.write(line, file=sys.stderr)

    def close(self) -> None:
        self.bar.close()


def _cost(settings: Settings) -> float:
    return 1 + _STEP_OVERHEAD / settings.batch_size
