"""`torch` and `torchvision` as names for minidl, with the spellings that exist only for other people's code.

`importing` makes the modules, and `table` says what is in each. Nothing in the core depends on this package.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from minidl.compat.torch_names.importing import PACKAGES, Finder
from minidl.compat.torch_names.spellings import extend_classes

__all__ = ["as_torch", "torch_means_minidl"]

_BUILT_ON_TORCH = tuple(f"{name}." for name in (*PACKAGES, "timm", "safetensors.torch"))
_finder, _lock = Finder(), threading.Lock()
_set_aside: dict[str, ModuleType] = {}  # those modules for the meaning of `torch` that does not hold now
_open_blocks = 0


def as_torch() -> None:
    """From now on, `import torch` and `import torchvision` give minidl in this process, even beside PyTorch."""
    if any(isinstance(finder, Finder) and finder is not _finder for finder in sys.meta_path):
        return
    if not _open_blocks and (loaded := [name for name in PACKAGES if sys.modules.get(name)]):
        raise RuntimeError(
            f"The real {loaded[0]} is already imported, and the two cannot be mixed. Call minidl.as_torch() before "
            "that import. In a notebook, restart the kernel first."
        )
    sys.meta_path.insert(0, Finder())
    extend_classes()


@contextmanager
def torch_means_minidl() -> Iterator[None]:
    """As `as_torch`, but for one block. The real PyTorch, if it has been imported, is set aside meanwhile."""
    _count_block(1)
    try:
        yield
    finally:
        _count_block(-1)


def _count_block(change: int) -> None:
    global _open_blocks
    with _lock:
        _open_blocks += change
        is_for_good = any(isinstance(finder, Finder) and finder is not _finder for finder in sys.meta_path)
        if is_for_good or bool(_open_blocks) == (_finder in sys.meta_path):
            return
        sys.meta_path.insert(0, _finder) if _open_blocks else sys.meta_path.remove(_finder)
        extend_classes()
        leaving = {name: sys.modules.pop(name) for name in list(sys.modules) if f"{name}.".startswith(_BUILT_ON_TORCH)}
        sys.modules.update(_set_aside)
        if "safetensors.torch" in _set_aside:
            vars(sys.modules["safetensors"])["torch"] = _set_aside["safetensors.torch"]
        _set_aside.clear()
        _set_aside.update(leaving)
