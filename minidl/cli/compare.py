"""Compare norms over models, batch sizes, learning rates and seeds.

For one seed, every norm gets the same initial weights, data order and augmentation. The folder gets report.html,
results.csv, and tables and figures for a paper. After an interruption, the same command goes on from the last finished
run. Under mpiexec, the runs are spread over the ranks.
"""

import argparse
from pathlib import Path

from minidl.cli.options import add_settings, add_shifts, given_settings
from minidl.explain.table import aligned
from minidl.lab import shifts
from minidl.lab.sweep import DEFAULT_NORMS, SWEPT, compare
from minidl.training import Settings
from minidl.training.parallel import is_first, world


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sweep")
    group.add_argument(
        "--norms",
        nargs="+",
        action="extend",
        metavar="NORM",
        help=f"names such as group, group:groups=8, or file.py:MyNorm (default: {' '.join(DEFAULT_NORMS)})",
    )
    group.add_argument(
        "--models", nargs="+", action="extend", metavar="MODEL", help="several in place of --model, as vit:depth=2"
    )
    group.add_argument(
        "--batch-sizes", type=int, nargs="+", action="extend", metavar="N", help=f"(default: {Settings.batch_size})"
    )
    group.add_argument(
        "--lrs", type=float, nargs="+", action="extend", metavar="LR", help="peak learning rates (default: train's)"
    )
    group.add_argument(
        "--scale-lr", type=int, metavar="N", help="the rates are for batch size N, and scale in proportion to it"
    )
    group.add_argument(
        "--seeds", type=int, nargs="+", default=[3], metavar="N", help="how many, or a list of two or more (default: 3)"
    )
    group.add_argument(
        "--validation", type=float, default=0.0, metavar="FRACTION", help="hold out this share, and choose rates by it"
    )
    group.add_argument("--baseline", metavar="NORM", help="give each norm's paired difference from this one")
    group.add_argument("--probes", type=int, default=0, metavar="N", help="probe each run N times as it trains")
    group.add_argument("--keep-weights", action="store_true", help="save each run's last weights")
    group.add_argument("--out", default="comparison", metavar="DIR", help="where to write (default: comparison)")
    group.add_argument("--jobs", type=int, default=1, metavar="N", help="share the runs and cores among N processes")
    add_shifts(parser)
    add_settings(parser, without=SWEPT)


def run(args: argparse.Namespace) -> int:
    comm = world()
    names = "models batch_sizes lrs scale_lr validation baseline probes corruptions adapt keep_weights jobs"
    sweep = {name: getattr(args, name) for name in names.split()}
    sweep["seeds"] = args.seeds if len(args.seeds) > 1 else args.seeds[0]
    comparison = compare(args.norms or DEFAULT_NORMS, **sweep, out=args.out, comm=comm, **given_settings(args))
    shifted = "".join(f"{line}\n" for line in aligned(rows)) + "\n" if (rows := shifts.table(comparison)) else ""
    print(f"{comparison}\n\n{shifted}The report is {Path(args.out, 'report.html')}")
    return int(is_first(comm) and all(run.status == "failed" for run in comparison.runs))
