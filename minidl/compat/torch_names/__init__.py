"""`torch` and `torchvision` as names for minidl, with the spellings that exist only for other people's scripts.

`importing` makes the modules, and `table` says what is in each. Nothing else in minidl depends on this package.
"""

import sys

from minidl.compat.torch_names.importing import PACKAGES, Finder
from minidl.compat.torch_names.tensors import extend_tensor

__all__ = ["as_torch"]


def as_torch() -> None:
    """From now on, `import torch` and `import torchvision` give minidl in this process, even beside PyTorch."""
    if any(isinstance(finder, Finder) for finder in sys.meta_path):
        return
    if loaded := [name for name in PACKAGES if sys.modules.get(name)]:
        raise RuntimeError(
            f"The real {loaded[0]} is already imported, and the two cannot be mixed. Call minidl.as_torch() before "
            "that import. In a notebook, restart the kernel first."
        )
    sys.meta_path.insert(0, Finder())
    extend_tensor()
