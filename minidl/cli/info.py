"""Show versions, devices, and which fast kernels are in use or why not."""

import argparse
import importlib.metadata
import platform
import shutil
import textwrap

from minidl import __version__, cuda
from minidl.backend import seam
from minidl.backend.threads import get_num_threads
from minidl.layers import norm_names
from minidl.training.models import MODELS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> None:
    facts = {
        "minidl": __version__,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "packages": ", ".join(map(_package, ["numpy", "scipy", "llvmlite", "mpi4py"])),
        "cpu threads": str(get_num_threads()),
        "cpu kernels": _kernels("cpu"),
        **cuda.describe(),
        "cuda kernels": _kernels("cuda") if cuda.is_available() else "none without a GPU",
        "mpiexec": shutil.which("mpiexec") or "not on the PATH",
        "models": ", ".join(MODELS),
        "norms": ", ".join(norm_names()),
    }
    for name, fact in facts.items():
        indents = f"{name:14}", " " * 14
        print(textwrap.TextWrapper(100, *indents, break_long_words=False, break_on_hyphens=False).fill(fact))


def _package(name: str) -> str:
    try:
        return f"{name} {importlib.metadata.version(name)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {name}"


def _kernels(device: str) -> str:
    if reason := seam.why_not_fast(device):
        return f"reference, since {reason}"
    return f"fast for {', '.join(seam.fast_kernel_names(device))}"
