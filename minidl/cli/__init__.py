"""The `minidl` command. A subcommand is a module with a docstring, `add_arguments(parser)` and `run(args)`."""

import argparse
import contextlib
import inspect
import io
import logging
import os
import sys
import time
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

from minidl import __version__
from minidl.cli import check_norm, compare, demo, evaluate, export, info, predict, run, train
from minidl.compat.torch_names import torch_means_minidl
from minidl.ops.distributed import Communicator
from minidl.support.loading import place_of
from minidl.training.parallel import is_first, world

__all__ = ["main"]

_COMMANDS = {
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "demo": demo,
    "export": export,
    "compare": compare,
    "check-norm": check_norm,
    "run": run,
    "info": info,
}
_FIRST_RANKS_HEAD_START = 2.0  # seconds


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand and return the exit status: 0, 1 for an error, 2 for bad usage, 130 after Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, redirected output cannot hold every class name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            return _run(_parser().parse_args(argv))
        finally:
            sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's own last flush would complain
        return 141


def _run(args: argparse.Namespace) -> int:
    comm, log, lines = None, logging.getLogger("minidl"), logging.StreamHandler()
    try:
        comm = world()
        if is_first(comm):
            log.setLevel(logging.INFO)
            log.addHandler(lines)
        with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stdout if is_first(comm) else io.StringIO()):
            warnings.showwarning = _print_note if is_first(comm) else lambda *_: None  # type: ignore[assignment]
            with contextlib.nullcontext() if args.command == "run" else torch_means_minidl():  # also for late imports
                return _COMMANDS[args.command].run(args) or 0
    except BrokenPipeError:
        if comm is not None:
            comm.Abort(141)
        raise
    except KeyboardInterrupt:
        return _fail("minidl: interrupted", 130, comm)
    except Exception as error:  # users' own models and norms can raise anything
        return _fail(traceback.format_exc() if args.traceback else f"minidl: error: {_describe(error)}", 1, comm)
    finally:
        log.removeHandler(lines)
        log.setLevel(logging.NOTSET)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="minidl", description="Train image classifiers and compare their norms.")
    parser.add_argument("--version", action="version", version=f"minidl {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        text = inspect.getdoc(module) or name
        command = commands.add_parser(
            name, help=text.splitlines()[0], description=text, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        module.add_arguments(command)
        command.add_argument("--traceback", action="store_true", help="on an error, show where it was raised")
    return parser


def _print_note(message: Warning | str, *_: Any) -> None:
    print(f"note: {message}", file=sys.stderr)


def _describe(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"out of memory. Try a smaller --batch-size or --image-size. {error}"
    place = place_of(error)
    if isinstance(error, ValueError | TypeError | IndexError | RuntimeError | OSError):
        return f"{error}\nThe cause is{place}." if place and place not in str(error) else str(error)
    last = traceback.extract_tb(error.__traceback__)[-1]
    place = place or f" in {last.filename}, line {last.lineno}"
    return f"{type(error).__name__}{place}: {error} (--traceback shows more)"


def _fail(message: str, status: int, comm: Communicator) -> int:
    if not is_first(comm):
        time.sleep(_FIRST_RANKS_HEAD_START)  # most errors strike all ranks, and are then told once
        message = f"rank {comm.rank}: {message}"
    sys.stdout.flush()
    print(message, file=sys.stderr, flush=True)
    if comm is not None:
        comm.Abort(status)  # the other ranks may be waiting for this one
    return status
