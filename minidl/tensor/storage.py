"""What the tensors that look at one piece of memory have in common. Only `version` matters on a first reading."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from minidl.backend.device import Array
from minidl.tensor.places import Place, copy_with_same_steps


class Crowd(dict[int, weakref.ref[Any]]):
    """Weak references. Dead ones are swept out when their number has doubled, which is cheaper than callbacks."""

    sweep_at = 16

    def add(self, member: object) -> None:
        self[id(member)] = weakref.ref(member)
        if len(self) > self.sweep_at:
            for key, reference in list(self.items()):
                if reference() is None and self.get(key) is reference:
                    self.pop(key, None)
            self.sweep_at = 16 + 2 * len(self)

    def alive(self) -> Iterator[Any]:
        return (member for reference in list(self.values()) if (member := reference()) is not None)


class Storage:
    version = 0  # counts the writes
    is_saved = False  # whether a node may hold this memory for its backward pass
    read_only: str | None = None  # why a write to this memory would be lost
    is_spare = False  # true of a gradient that a kernel made for one leaf, which can keep it without a copy

    # Most memory has one tensor, so the rest is filled in on first need. views.py explains these three.
    sharers: Crowd | None = None
    whole: tuple[Array, Place | None]
    family: list[Crowd] | None = None

    loans: set[weakref.ref[Loan]] | None = None
    _aliases: Crowd | None = None
    may_be_exposed = _is_exposed_for_good = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Storage, ()

    def expose(self, alias: Array = None) -> None:
        """Note that code outside minidl can write to the memory: while `alias` lives or, without one, for good."""
        self.recall_loans()
        self.may_be_exposed = True
        if alias is None:
            self._is_exposed_for_good = True
        else:
            self._aliases = self._aliases or Crowd()
            self._aliases.add(alias)

    def is_exposed(self) -> bool:
        return self._is_exposed_for_good or (self._aliases is not None and any(True for _ in self._aliases.alive()))

    def recall_loans(self) -> None:
        """Before a write: whoever has borrowed the memory gets a copy in its place."""
        while self.loans:
            loan = self.loans.pop()()
            for i, storage in enumerate(loan.storages) if loan else ():
                if storage is self:
                    loan.arrays[i], loan.storages[i] = copy_with_same_steps(loan.arrays[i]), None  # type: ignore[union-attr]


class Loan:
    """Arrays that keep the values that they had when they were borrowed, and are copied only if a write comes."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []
        self.storages: list[Storage | None] = []

    def borrow(self, array: Array, storage: Storage) -> None:
        if storage.may_be_exposed and storage.is_exposed():  # its writes cannot be seen coming
            self.arrays.append(copy_with_same_steps(array))
            self.storages.append(None)
            return
        self.arrays.append(array)
        self.storages.append(storage)
        if (loans := storage.loans) is None:
            loans = vars(storage).setdefault("loans", set())
        loans.add(weakref.ref(self))
        if not len(loans) % 64:  # memory that is never written to is never recalled
            loans -= {loan for loan in list(loans) if loan() is None}
