"""`compare`: every norm at every batch size, learning rate and seed."""

import itertools
import math
import operator
import os
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from minidl.data import ImageData
from minidl.lab.fingerprints import data_digest, files_digest, run_key
from minidl.lab.folder import SweepFolder
from minidl.lab.results import Comparison, Run
from minidl.lab.trial import run_trial
from minidl.ops.distributed import Communicator
from minidl.system import command_line
from minidl.training import Settings, load_data
from minidl.training.parallel import gather, is_first

DEFAULT_NORMS = ("batch", "group", "layer", "none")
SWEPT = ("norm", "batch_size", "lr", "seed")
_MAX_RUNS = 10_000


def compare(
    norms: Iterable[str] = DEFAULT_NORMS,
    *,
    batch_sizes: Iterable[int] | None = None,
    lrs: Iterable[float] | None = None,
    seeds: int = 3,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    comm: Communicator = None,
    **settings: Any,
) -> Comparison:
    """Train with each norm, batch size and learning rate, on the seeds 0 to `seeds` - 1.

    `settings` are the other fields of `minidl.training.Settings`, such as `data`, `model` and `epochs`. For one seed,
    every norm gets the same initial weights, data order and augmentation. A run that diverges or raises says so in
    its `status`, and the sweep goes on.

    The folder `out` gets results.csv, report.html, and each run as it ends. A later call reuses those whose settings,
    data and source files are still the same, but not those that raised.
    With an MPI communicator `comm`, each run is made on one rank; rank 0 writes, and all get the result.
    """
    if misplaced := [name for name in SWEPT if name in settings]:
        raise TypeError(f"compare sweeps over {misplaced[0]}, so pass {misplaced[0]}s instead")
    base = Settings(**{name: os.fspath(v) if isinstance(v, os.PathLike) else v for name, v in settings.items()})
    axes = {
        "batch_sizes": _distinct(
            "batch_sizes", [base.batch_size] if batch_sizes is None else batch_sizes, operator.index
        ),
        "lrs": _distinct("lrs", [base.peak_lr] if lrs is None else lrs, float),
        "norms": _distinct("norms", norms, str),
    }
    if not isinstance(seeds, int) or seeds < 1:
        raise ValueError(f"seeds is how many to run, a whole number from 1, not {seeds!r}")
    if (count := seeds * math.prod(map(len, axes.values()))) > _MAX_RUNS:
        raise ValueError(f"this sweep has {count:,} runs, and the most is {_MAX_RUNS:,}. Split it up.")

    # Norms vary fastest, so that all meet the same load on the machine, and ranks get runs of like length.
    grid = [
        replace(base, batch_size=batch_size, lr=lr, seed=seed, norm=norm)
        for batch_size, lr, seed, norm in itertools.product(
            axes["batch_sizes"], axes["lrs"], range(seeds), axes["norms"]
        )
    ]
    files = {norm: files_digest(replace(base, norm=norm)) for norm in axes["norms"]}
    data = load_data(base)
    images = data_digest(data)
    plan = {run_key(entry, images, files[entry.norm]): entry for entry in grid}
    shared = {name: value for name, value in asdict(base).items() if name not in SWEPT}
    command = _command(axes, seeds, shared, out)

    folder = SweepFolder(out) if out is not None and is_first(comm) else None
    finished: dict[str, Run] = {}
    if folder:
        folder.begin(list(plan), shared, command)
        stored = {key: folder.read_run(key) for key, entry in plan.items() if files[entry.norm]}
        finished = {key: run for key, run in stored.items() if run and run.status != "failed"}
    finished = gather(finished, comm)[0]
    _run_the_rest(plan, finished, data, files, folder, progress and is_first(comm), comm)

    comparison = Comparison([finished[key] for key in plan], shared, command)
    if folder:
        folder.write_reports(comparison)
    return comparison


def _run_the_rest(
    plan: dict[str, Settings],
    finished: dict[str, Run],
    data: ImageData,
    files: dict[str | None, str | None],
    folder: SweepFolder | None,
    show_progress: bool,
    comm: Communicator,
) -> None:
    """Add the missing runs to `finished`, in rounds of one a rank."""
    from minidl.lab.progress import Progress

    rank, ranks = (0, 1) if comm is None else (comm.rank, comm.size)
    waiting = [key for key in plan if key not in finished]
    own = [plan[key] for key in waiting[rank::ranks]]
    with closing(Progress(own, len(finished), len(plan), show_progress)) as progress:
        for start in range(0, len(waiting), ranks):
            keys, run = waiting[start : start + ranks], None
            if rank < len(keys):  # the last round may leave ranks idle
                settings = plan[keys[rank]]
                run = _unless_edited(run_trial(settings, data, partial(progress.step, settings)), settings, files)
            runs = gather(run, comm)[: len(keys)]
            finished.update(zip(keys, runs, strict=True))
            if folder:
                for key in keys:
                    folder.write_run(key, finished[key])
            if run:
                progress.end_round(settings, runs)


def _unless_edited(run: Run, settings: Settings, files: dict[str | None, str | None]) -> Run:
    """Each run loads its norm's file anew, so after an edit it would be filed under code that it did not use."""
    try:
        if files_digest(settings) == files[settings.norm]:
            return run
    except (OSError, ValueError):  # removed, or saved half-written
        pass
    return replace(run, status="failed", message="a source file changed during the sweep; run the same command again")


def _distinct(name: str, values: Iterable[Any], convert: Callable[[Any], Any]) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} takes a list, as in {name}=[{values!r}]")
    if not (found := list(dict.fromkeys(map(convert, values)))):
        raise ValueError(f"{name} is empty; give at least one")
    return found


def _command(axes: dict[str, list[Any]], seeds: int, shared: dict[str, Any], out: str | os.PathLike[str] | None) -> str:
    words = ["minidl", "compare"]
    for name in ("norms", "batch_sizes", "lrs"):
        words += [f"--{name.replace('_', '-')}", *map(str, axes[name])]
    changed = {name: value for name, value in shared.items() if value != getattr(Settings, name)}
    for name, value in {"seeds": seeds, **changed, "out": out}.items():
        option = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{option}" if value else f"--no-{option}")
        elif value is not None:
            words += [f"--{option}={value}"] if str(value).startswith("-") else [f"--{option}", str(value)]
    return command_line(words)
