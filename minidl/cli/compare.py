"""Compare norms over batch sizes, learning rates and seeds.

For one seed, every norm gets the same initial weights, data order and augmentation. The folder gets results.csv and
report.html. After an interruption, the same command goes on from the last finished run. Under mpiexec, the runs are
spread over the ranks.
"""

import argparse
from pathlib import Path

from minidl.cli.options import add_settings, given_settings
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
        "--batch-sizes", type=int, nargs="+", action="extend", metavar="N", help=f"(default: {Settings.batch_size})"
    )
    group.add_argument(
        "--lrs", type=float, nargs="+", action="extend", metavar="LR", help="peak learning rates (default: train's)"
    )
    group.add_argument("--seeds", type=int, default=3, metavar="N", help="how many seeds to run (default: 3)")
    group.add_argument("--out", default="comparison", metavar="DIR", help="where to write (default: comparison)")
    add_settings(parser, without=SWEPT)


def run(args: argparse.Namespace) -> int:
    comm = world()
    sweep = {"batch_sizes": args.batch_sizes, "lrs": args.lrs, "seeds": args.seeds}
    comparison = compare(args.norms or DEFAULT_NORMS, **sweep, out=args.out, comm=comm, **given_settings(args))
    print(f"{comparison}\n\nThe report is {Path(args.out, 'report.html')}")
    return int(is_first(comm) and all(run.status == "failed" for run in comparison.runs))
