"""Check a norm for faults, and list its properties.

The exit status is 1 for a fault, such as a wrong gradient or state that a checkpoint misses, and 0 otherwise.
A norm that stops a gradient on purpose says so with `stops_gradient = True`.
"""

import argparse

from minidl.lab import check_norm


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("norm", metavar="NORM", help="a name such as group, group:groups=8, or file.py:MyNorm")
    parser.add_argument(
        "--shape", type=int, nargs="+", metavar="N", help="the input's, batch first (default: 32 64 4 4, then 32 64)"
    )
    parser.add_argument(
        "--feature-axis", type=int, choices=[1, -1], default=1, help="-1 for tokens (N, T, D) or heads (default: 1)"
    )


def run(args: argparse.Namespace) -> int:
    report = check_norm(args.norm, args.shape, feature_axis=args.feature_axis)
    print(report)
    return 1 if report.faults else 0
