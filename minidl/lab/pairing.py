"""Whether two norms differ. Runs with the same seed share their weights and batches, so they are compared in pairs."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

LEVEL = 0.95  # the chance that all the intervals of a report hold at once
LEAST_SEEDS, _MOST_SEEDS, _POWER = 3, 1000, 0.8


class Difference(NamedTuple):
    """The `mean` over `pairs` of seeds of one norm's accuracy less another's, and its interval from `low` to `high`.

    `seeds_needed` would show a true difference of this size four times in five. It is None if 1,000 would not.
    """

    pairs: int
    mean: float
    low: float = -math.inf
    high: float = math.inf
    seeds_needed: int | None = None

    @property
    def is_clear(self) -> bool:
        return self.low > 0 or self.high < 0

    def __str__(self) -> str:
        interval = f" [{100 * self.low:+z.2f}, {100 * self.high:+z.2f}]" if self.pairs >= LEAST_SEEDS else ""
        return f"{100 * self.mean:+z.2f}{interval}" if self.pairs else "-"


def paired(ours: Mapping[int, float], theirs: Mapping[int, float], comparisons: int, resolution: float) -> Difference:
    """Student's interval for accuracies by seed, widened by Bonferroni's rule for the number of `comparisons`.

    Accuracy moves in steps of `resolution`, so a few seeds may agree exactly. The spread counts as one step or more.
    """
    from scipy import stats

    gaps = np.array([ours[seed] - theirs[seed] for seed in ours if seed in theirs])
    if len(gaps) < LEAST_SEEDS:
        return Difference(len(gaps), float(gaps.mean()) if len(gaps) else math.nan)
    mean, spread = float(gaps.mean()), max(float(gaps.std(ddof=1)), resolution)
    seeds = np.arange(len(gaps), max(len(gaps), _MOST_SEEDS) + 1)
    critical = stats.t.isf((1 - LEVEL) / (2 * comparisons), seeds - 1)
    margin = float(critical[0]) * spread / math.sqrt(len(gaps))
    enough = seeds[(critical + stats.t.ppf(_POWER, seeds - 1)) * spread / np.sqrt(seeds) < abs(mean)]
    return Difference(len(gaps), mean, mean - margin, mean + margin, int(enough[0]) if len(enough) else None)
