"""`compare`: every model and norm at every batch size, learning rate and seed."""

import itertools
import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from minidl.data import ImageData, Split
from minidl.data.splits import first_copies
from minidl.lab.adaptation import ShiftedTests
from minidl.lab.fingerprints import data_digest, files_digest, run_key, shifts_digest
from minidl.lab.folder import SweepFolder
from minidl.lab.results import Comparison
from minidl.lab.runs import Run
from minidl.lab.trial import Trial, run_trial
from minidl.layers import Module
from minidl.layers.norm.base import check_number
from minidl.ops.distributed import Communicator
from minidl.support.specs import Given, as_name
from minidl.support.system import command_line
from minidl.training import Settings, load_data
from minidl.training.parallel import gather, is_first
from minidl.training.settings import OF_OLD_RUNS

DEFAULT_NORMS = ("batch", "group", "layer", "none")
SWEPT = ("norm", "batch_size", "lr", "seed")
_MAX_RUNS = 10_000
Digests = dict[tuple[str, str | None], str | None]  # of the source files, by model and norm


def compare(
    norms: Iterable[Any] = DEFAULT_NORMS,
    *,
    models: Iterable[Any] | None = None,
    batch_sizes: Iterable[int] | None = None,
    lrs: Iterable[float] | None = None,
    scale_lr: int | None = None,
    seeds: int | Iterable[int] = 3,
    validation: float = 0.0,
    baseline: Any = None,
    probes: int = 0,
    corruptions: Iterable[str] | None = None,
    adapt: Iterable[str] | None = None,
    keep_weights: bool = False,
    jobs: int = 1,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    comm: Communicator = None,
    **settings: Any,
) -> Comparison:
    """Train each model with each norm, batch size, learning rate and seed. `seeds` is a count or a list.

    A norm or a model is a name, a class or an instance. `settings` are the other fields of `minidl.training.Settings`,
    such as `data` and `epochs`. For one seed, every norm gets the same initial weights, data order and augmentation.
    A run that diverges or raises says so in its `status`, and the sweep goes on.

    `validation` is the share of the training images to hold out, by which each norm's rate is chosen. `baseline` is
    the norm that the others are set against. `probes` is how many times to probe each run, from its start to its end.
    With `scale_lr`, the rates are those for that batch size, and each run's is in proportion to its own. Each run is
    also tested on the `corruptions`, such as "noise" or "contrast:5", with each way to `adapt`.

    The folder `out` gets the tables, figures and report, and each run as it ends. A later call reuses those whose
    settings, data and source files are still the same, but not those that raised.
    `jobs` processes share the runs and the cores. With an MPI communicator `comm`, the ranks do; rank 0 writes, and all
    get the result.
    """
    if misplaced := [name for name in SWEPT + ("model",) * (models is not None) if name in settings]:
        raise TypeError(f"compare sweeps over {misplaced[0]}, so pass {misplaced[0]}s instead")
    base = Settings(**{name: os.fspath(v) if isinstance(v, os.PathLike) else v for name, v in settings.items()})
    if isinstance(seeds, int) and seeds < 1:
        raise ValueError(f"seeds is how many to run, a whole number from 1, not {seeds!r}")
    if not isinstance(probes, int) or probes < 0:
        raise ValueError(f"probes is how many times to probe each run, a whole number from 0, not {probes!r}")
    for name, number in {"jobs": jobs, "scale_lr": 1 if scale_lr is None else scale_lr}.items():
        check_number(name, number, least=1, whole=True)
    if jobs > 1 and comm is not None:
        raise ValueError("under mpiexec, the ranks share the runs, so leave out --jobs")
    corruptions, adapt = (list(each) if isinstance(each, Iterator) else each for each in (corruptions, adapt))
    shifted = ShiftedTests.parse(corruptions, adapt)
    if keep_weights and out is None:
        raise ValueError("keep_weights needs a folder to keep them in; pass out=")
    axes: dict[str, Any] = {  # norms vary fastest, so that all meet the same load, and ranks get runs of like length
        "model": [base.model] if models is None else _names("models", models),
        "batch_size": [base.batch_size]
        if batch_sizes is None
        else _distinct("batch_sizes", batch_sizes, operator.index),
        "lr": [None] if lrs is None else _distinct("lrs", lrs, float),
        "seed": range(seeds) if isinstance(seeds, int) else _distinct("seeds", seeds, operator.index),
        "norm": _names("norms", norms),
    }
    if (count := math.prod(map(len, axes.values()))) > _MAX_RUNS:
        raise ValueError(f"this sweep has {count:,} runs, and the most is {_MAX_RUNS:,}. Split it up.")
    baseline = None if baseline is None else _name_among(axes["norm"], baseline)

    grid = [replace(base, **dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values())]
    if scale_lr:
        grid = [replace(each, lr=float(f"{each.peak_lr * each.batch_size / scale_lr:.12g}")) for each in grid]
    pairs = itertools.product(axes["model"], axes["norm"])
    files = {(model, norm): files_digest(replace(base, model=model, norm=norm)) for model, norm in pairs}
    trial = Trial(*_held_out(load_data(base), validation), probes, keep_weights, shifted)
    for corruption in {each.files: each for each in shifted.corruptions if each.files}.values():
        corruption.applied_to(trial.data.test)  # so that files that do not fit are refused before any training
    common = data_digest(trial.data), probes, shifts_digest(shifted)
    plan = {run_key(replace(s, lr=s.peak_lr), files[s.model, s.norm], *common): s for s in grid}

    shared = asdict(base) | {"data": str(base.data), "model": ", ".join(axes["model"])}
    shared = {name: value for name, value in shared.items() if name not in (*SWEPT, *OF_OLD_RUNS)}
    options = {"validation": validation, "baseline": baseline, "probes": probes, "keep_weights": keep_weights}
    options |= {"scale_lr": scale_lr, "corruptions": [*(corruptions or ())], "adapt": [*(adapt or ())], "out": out}
    sweep = Comparison([], shared, _command(axes, shared, options), validation, baseline, scale_lr)

    folder = SweepFolder(out) if out is not None and is_first(comm) else None
    finished: dict[str, Run] = {}
    if folder:
        folder.begin(list(plan), sweep)
        for key, entry in plan.items():
            run = folder.read_run(key) if files[entry.model, entry.norm] else None
            if run and run.status != "failed" and (run.status != "ok" or not keep_weights or folder.has_weights(run)):
                finished[key] = run
    finished = gather(finished, comm)[0]
    _run_the_rest(plan, finished, trial, files, folder, progress and is_first(comm), comm, jobs)

    comparison = replace(sweep, runs=[finished[key] for key in plan])
    if folder:
        folder.write_reports(comparison)
    return comparison


def _held_out(data: ImageData, share: float) -> tuple[ImageData, Split | None]:
    """The data less a share of its training images, and those, with their copies. They are the same for every seed."""
    if share == 0:
        return data, None
    train = data.train
    originals, original_of = np.unique(first_copies(train.images), return_inverse=True)
    if not 0 < share < 1 or not 0 < (count := round(share * len(originals))) < len(originals):
        raise ValueError(f"validation is a share of the {len(originals):,} training images, such as 0.1, not {share!r}")
    held = (np.random.RandomState(1).permutation(len(originals)) < count)[original_of]
    rest, validation = (Split(train.images[part], train.labels[part]) for part in (~held, held))
    return replace(data, train=rest), validation


def _run_the_rest(
    plan: dict[str, Settings],
    finished: dict[str, Run],
    trial: Trial,
    files: Digests,
    folder: SweepFolder | None,
    show_progress: bool,
    comm: Communicator,
    jobs: int,
) -> None:
    """Add the missing runs to `finished`: as the jobs end them, or else in rounds of one a rank."""
    from minidl.lab.jobs import in_processes
    from minidl.lab.progress import Progress

    def keep(key: str, run: Run, weights: dict[str, Any]) -> Run:
        run = replace(run, weights=f"weights/{key}.safetensors" if weights else None)
        finished[key] = _unless_edited(run, plan[key], files)
        if folder:
            folder.write_run(key, finished[key], weights)
        return finished[key]

    rank, ranks = (0, 1) if comm is None else (comm.rank, comm.size)
    waiting = [key for key in plan if key not in finished]
    own = {key: plan[key] for key in waiting[rank::ranks]}
    with closing(Progress([*own.values()], len(finished), len(plan), show_progress)) as progress:
        if jobs > 1 and len(own) > 1:
            with closing(in_processes(own, trial, jobs)) as outcomes:
                for key, run, weights in outcomes:
                    progress.end_round(plan[key], [keep(key, run, weights)])
            return
        for start in range(0, len(waiting), ranks):
            keys, outcome = waiting[start : start + ranks], None
            if rank < len(keys):  # the last round may leave ranks idle
                outcome = run_trial(plan[keys[rank]], trial, partial(progress.step, plan[keys[rank]]))
            runs = [keep(key, *each) for key, each in zip(keys, gather(outcome, comm), strict=False)]
            if outcome:
                progress.end_round(plan[keys[rank]], runs)


def _unless_edited(run: Run, settings: Settings, files: Digests) -> Run:
    """Each run loads its norm's file anew, so after an edit it would be filed under code that it did not use."""
    try:
        if files_digest(settings) == files[settings.model, settings.norm]:
            return run
    except (OSError, ValueError):  # removed, or saved half-written
        pass
    return replace(run, status="failed", message="a source file changed during the sweep; run the same command again")


def _distinct(name: str, values: Iterable[Any], convert: Callable[[Any], Any]) -> list[Any]:
    if isinstance(values, str | Module) or not isinstance(values, Iterable):
        raise TypeError(f"{name} takes a list, as in {name}=[{values!r}]")
    if not (found := list(dict.fromkeys(map(convert, values)))):
        raise ValueError(f"{name} is empty; give at least one")
    return found


def _names(axis: str, choices: Iterable[Any]) -> list[str]:
    """Objects that would share a name are numbered."""
    names: list[str] = []
    for choice in _distinct(axis, choices, lambda each: os.fspath(each) if isinstance(each, os.PathLike) else each):
        name = as_name(choice)
        names.append(as_name(choice, f"{name} ({len(names) + 1})") if name in names else name)
    return names


def _name_among(norms: list[str], baseline: Any) -> str:
    for norm in norms:
        if norm == baseline or (isinstance(norm, Given) and norm.value is baseline):
            return str(norm)
    raise ValueError(f"the baseline {as_name(baseline)!r} must be one of the norms: {', '.join(norms)}")


def _command(axes: dict[str, Any], shared: dict[str, Any], options: dict[str, Any]) -> str:
    changed = {name: value for name, value in shared.items() if name != "model" and value != getattr(Settings, name)}
    seeds = axes["seed"]
    given = {f"{name}s": axes[name] for name in ("norm", "model", "batch_size", "lr") if axes[name] != [None]}
    given["seeds"] = len(seeds) if isinstance(seeds, range) else seeds * (1 + (len(seeds) == 1))  # one is a count
    words = ["minidl", "compare"]
    for name, value in (given | changed | {name: value for name, value in options.items() if value}).items():
        option = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{option}" if value else f"--no-{option}")
        elif isinstance(value, list):
            words += [f"--{option}", *map(str, value)]
        else:
            words += [f"--{option}={value}"] if str(value).startswith("-") else [f"--{option}", str(value)]
    return command_line(words)
