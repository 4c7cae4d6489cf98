"""Views: tensors that look at the same memory share a Storage, and know of each other through it.

A fast kernel may keep its result in any order in memory, and that must never show. So whether a tensor is contiguous,
and whether a reshape is a view, goes by its `_place`, which says where the tensor would lie in PyTorch.
"""

import functools
from collections.abc import Callable
from typing import Any

from minidl.backend import seam
from minidl.backend.device import Array
from minidl.tensor.core import Tensor
from minidl.tensor.places import NeedsCopy, Place, Shape, dense, without_gaps
from minidl.tensor.storage import Crowd


def link(view: Tensor, base: Tensor, *, detached: bool = False) -> None:
    """Make `view` a sharer of the storage of `base`. A `detached` one has the place of `base` but not its node."""
    storage = view._storage = base._storage
    if storage.sharers is None:
        storage.whole, storage.sharers = (base._array, base._place), Crowd()
    storage.sharers.add(base)
    storage.sharers.add(view)
    if detached:
        view._place, view._tape_group = base._place, object()
    else:
        view._tape_group = base._tape_group


def link_copy(copy: Tensor, base: Tensor) -> None:
    """For a view that had to copy. The sharers of the two storages form a family, and none may be written to."""
    link(base, base)
    link(copy, copy)
    family: list[Any] = base._storage.family or [base._storage.sharers]
    family[:] = [sharers for sharers in family if any(True for _ in sharers.alive())] + [copy._storage.sharers]
    base._storage.family = copy._storage.family = family


def other_sharers(tensor: Tensor) -> list[Tensor]:
    """The live tensors, other than this one, that have its storage."""
    storage = tensor._storage
    sharers = storage.sharers.alive() if storage.sharers else ()
    return [other for other in sharers if other is not tensor and other._storage is storage]


def is_shared(tensor: Tensor) -> bool:
    """Whether anything but the tape could see a write to this tensor."""
    return bool(other_sharers(tensor) or tensor._storage.family or tensor._storage.is_exposed())


@functools.lru_cache(4096)
def place_of_view(view: Callable[..., Any], shape: Shape, place: Place | None, *settings: tuple[str, Any]) -> Any:
    """The `_place` of what the function `view` makes of a tensor; or False if it needs a copy."""
    try:
        place = view(place or dense(shape), **dict(settings))
    except NeedsCopy:
        return False
    return None if place.start == 0 and place.is_row_major() else place


def place_of_elementwise(shape: Shape, inputs: Any) -> Place | None:
    """As in PyTorch, a result follows the order of the first operand that has all its elements."""
    for x in inputs:
        if x.shape == shape and (x._place is None or 0 not in x._place.steps):
            return without_gaps(x._place)
    return None


def is_in_place(x: Tensor) -> bool:
    """Whether the order of x in memory is the one that its `_place` says."""
    return x._array.flags.c_contiguous if x._place is None else x._place.has_steps_of(Place.of(x._array))


def put_in_place(x: Tensor) -> None:
    """Move x and its sharers to new memory, in which each lies at its `_place`."""
    storage = x._storage
    whole, place = storage.whole if storage.sharers else (x._array, x._place)
    memory = row_major_copy(whole.transpose(place.order()) if place else whole).reshape(-1)

    def moved(array: Array, place: Place | None) -> Array:
        return place.within(memory) if place else memory[: array.size].reshape(array.shape)

    for tensor in [x, *other_sharers(x)]:
        tensor._array = moved(tensor._array, tensor._place)
    storage.whole = moved(whole, place), place


def prepare_exposure(x: Tensor) -> None:
    """Before NumPy gets the memory of x. If the tape holds it, the tape keeps it, and x and its sharers move."""
    storage = x._storage
    if not storage.is_exposed() and (storage.is_saved or not is_in_place(x)):
        put_in_place(x)
        storage.is_saved = False


@seam.kernel
def row_major_copy(x: Array) -> Array:
    return x.copy()
