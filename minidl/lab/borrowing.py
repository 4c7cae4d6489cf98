"""Running a model without leaving a trace on it."""

import copy
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from minidl.backend.device import is_array
from minidl.backend.random import Generator, default_generator
from minidl.layers import Module
from minidl.support.nesting import map_leaves
from minidl.support.restoring import restoring
from minidl.tensor import Tensor
from minidl.tensor.core import Storage


@contextmanager
def kept_random_state() -> Iterator[None]:
    """Afterwards, the global streams of minidl, NumPy and Python are where they were."""
    with ExitStack() as undo:
        undo.callback(default_generator.set_state, default_generator.get_state())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(random.setstate, random.getstate())
        yield


@contextmanager
def borrowed(model: Module) -> Iterator[None]:
    """Whatever this block does to the model's attributes, tensors, arrays, hooks and random state is undone.

    Modules and tensors stay the same objects, and get copies of their contents for a while. A deep copy would not do:
    a loss or a hook that refers to the model would go on using the original. Nor would writing the values back,
    which a graph that awaits its backward pass takes for a change.
    """
    lent: set[int] = set()

    def lend(value: Any) -> Any:
        if isinstance(value, Module | Tensor | Generator) and id(value) not in lent:
            lent.add(id(value))
            if isinstance(value, Generator):
                undo.callback(value.set_state, value.get_state())
                return value
            undo.enter_context(restoring([value]))
            if isinstance(value, Tensor):
                vars(value).update(_array=value._read().copy(order="K"), _storage=Storage(), _grad=None)
            else:
                vars(value).update(map_leaves(lend, vars(value)))
        elif is_array(value) or isinstance(value, np.random.Generator | np.random.RandomState):
            return copy.deepcopy(value)
        elif type(value) is set:
            return set(map(lend, value))
        return value

    with kept_random_state(), ExitStack() as undo:
        lend(model)
        yield
