"""Putting an object's attributes back after a block that changes them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


@contextmanager
def restoring(owners: Iterable[object], *names: str) -> Iterator[None]:
    """Afterwards each owner's named attributes are the objects that they were. Without names, all of them are."""
    before = [(vars(owner), {name: vars(owner)[name] for name in names or vars(owner)}) for owner in owners]
    try:
        yield
    finally:
        for attributes, kept in before:
            if not names:
                attributes.clear()
            attributes.update(kept)
