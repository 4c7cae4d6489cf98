"""Run a PyTorch script on minidl.

In the script and in all that it imports, `torch` and `torchvision` mean minidl, even where PyTorch is installed.
Everything after SCRIPT goes to the script. In a notebook, call minidl.as_torch() before the first import of torch.
"""

import argparse
import runpy
import sys
import traceback
from pathlib import Path

from minidl.compat.torch_names import as_torch
from minidl.compat.torch_names.absent import MANUAL
from minidl.layers import Module
from minidl.speed import traced
from minidl.tensor import Tensor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--traceback] [--compile] SCRIPT [ARGS ...]"
    parser.add_argument("--compile", action="store_true", help="compile the outermost modules that the script calls")
    # As one argument, since argparse would drop a `--` that follows a separate SCRIPT.
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]", help="a .py file, and its arguments"
    )


def run(args: argparse.Namespace) -> int:
    if not args.words:
        raise ValueError("name the script to run, as in: minidl run main.py --epochs 1")
    script = Path(args.words[0]).expanduser().absolute()
    if not script.is_file():
        raise FileNotFoundError(f"there is no script {script}")
    if script.suffix == ".ipynb":
        raise ValueError(f"{script.name} is a notebook. Give it a first cell with: import minidl; minidl.as_torch()")
    as_torch()
    if args.compile:
        call, sightings = Module.__call__, dict[int, int]()
        Module.__call__ = lambda *args, **kwargs: traced(call, args, kwargs, sightings)  # type: ignore[method-assign]
    sys.argv = list(args.words)
    sys.path.insert(0, str(script.resolve().parent))  # as `python SCRIPT` does
    try:
        runpy.run_path(str(script), run_name="__main__")
    except BrokenPipeError:
        raise
    except Exception as error:
        _print_as_python_does(error, script)
        return 1
    return 0


def _print_as_python_does(error: Exception, script: Path) -> None:
    """The traceback starts in the script. A method or an argument that minidl may lack gets a pointer to the manual."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != str(script):
        frames = frames.tb_next
    lacks_method = isinstance(error, AttributeError) and isinstance(error.obj, Tensor)
    if lacks_method or (isinstance(error, TypeError) and "unexpected keyword" in str(error)):
        error.add_note(f"minidl stands in for PyTorch here. {MANUAL}")
    sys.stdout.flush()
    traceback.print_exception(type(error), error, frames)
