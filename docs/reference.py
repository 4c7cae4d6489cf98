"""Makes the reference from the docstrings, with pdoc: `python docs/reference.py [FOLDER [MODULE...]]`."""

import importlib
import inspect
import sys
from pathlib import Path

import pdoc
import pdoc.render

PARTS = """layers layers.functional layers.init layers.utils autograd autograd.functional optim optim.lr_scheduler
linalg explain data vision.datasets vision.transforms training lab cuda"""
MODULES = ["minidl", *(f"minidl.{part}" for part in PARTS.split())]
GATHERING = ("minidl", "minidl.layers.functional")  # all that they import is public


def document(modules, folder):
    """pdoc goes by `__all__`, and would follow it into submodules, which are not public."""
    for name in MODULES:
        module = importlib.import_module(name)
        if names := getattr(module, "__all__", dir(module) if name in GATHERING else None):
            members = {key: getattr(module, key) for key in names if not key.startswith("_")}
            members = {key: value for key, value in members.items() if not inspect.ismodule(value)}
            vars(module).update(members)  # some load on first use
            module.__all__ = list(members)
    links = "".join(f"\n- `{name}`" for name in MODULES[1:])
    sys.modules[
        "minidl"
    ].__doc__ += f" This page has `Tensor` and its functions. `minidl.nn` is `minidl.layers`.\n{links}"
    pdoc.render.configure(docformat="markdown")
    hidden = ["!minidl.tensor"]  # a package that has the name of a public function
    pdoc.pdoc(*modules, *hidden, output_directory=folder)


if __name__ == "__main__":
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else "build/reference")
    document(sys.argv[2:] or MODULES, folder)
    print(f"Open {folder / 'index.html'}")
