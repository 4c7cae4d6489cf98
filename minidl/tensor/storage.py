"""Views: tensors that look at the same memory share a Storage, and know of each other through it."""

import weakref

from minidl.backend.device import array_module
from minidl.tensor.core import Storage as Storage
from minidl.tensor.core import Tensor


def note_if_shared(view: Tensor, base: Tensor) -> None:
    """If `view` looks at the memory of `base`, link the two."""
    array, other = view.array, base.array
    if array is other or (array.base is not None and array_module(other).may_share_memory(array, other)):
        link(view, base)


def link(view: Tensor, base: Tensor, *, detached: bool = False, copied: bool = False) -> None:
    """Make `view` a sharer of the storage of `base`.

    A `detached` sharer starts a new tape group: it has the memory of `base`, but not its place on the tape.
    A `copied` one is a view to the user, but needed memory of its own, so it starts a new memory group.
    """
    storage = view._storage = base._storage
    view._tape_group = object() if detached else base._tape_group
    view._memory_group = object() if copied else base._memory_group
    storage.has_copies |= copied
    if storage.sharers is None:
        storage.sharers, storage.row_major = {}, base.array.flags.c_contiguous
    # Dead entries are swept out whenever their number has doubled, which is cheaper than a callback for each.
    if len(storage.sharers) > storage.sweep_at:
        for key, sharer in list(storage.sharers.items()):
            if sharer() is None:
                storage.sharers.pop(key, None)
        storage.sweep_at = 16 + 2 * len(storage.sharers)
    storage.sharers[id(base)], storage.sharers[id(view)] = weakref.ref(base), weakref.ref(view)


def other_sharers(tensor: Tensor) -> list[Tensor]:
    """The live tensors, other than this one, that have its storage."""
    storage = tensor._storage
    sharers = [sharer() for sharer in list(storage.sharers.values())] if storage.sharers else []
    return [other for other in sharers if other is not None and other is not tensor and other._storage is storage]
