"""Choosing which values go to memory, and which of them share a nest of loops.

Memory is slower than arithmetic, so a large value is computed again wherever it is needed. These are stored:
what the caller wants, reductions, small values that are broadcast into large ones, and a function of a function.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

from minidl.fast.compiler.loops import MustBeStored, NestWriter, can_share_loops, domain
from minidl.fast.compiler.nests import C_FUNCTIONS, Buffer, Nest
from minidl.fast.compiler.values import MOVES, REDUCTIONS, Value, beneath

_LONGEST_FORMULA = 120  # steps; a longer one is stored, so that a deep chain is not computed over and over


def schedule(wanted: Sequence[Value], given: dict[Value, Buffer]) -> tuple[list[Nest], dict[Value, Buffer]]:
    """The nests that compute `wanted` from `given`, in order, and the buffer of every value that is then in memory."""
    values = beneath(wanted, given)
    stored = _worth_storing(values, given)
    while True:
        buffers = dict(given)
        try:
            groups = _groups(values, stored, wanted, given)
            return [NestWriter(buffers, math.prod(domain(group[0]))).write(group) for group in groups], buffers
        except MustBeStored as need:
            assert need.value not in stored
            stored.add(need.value)


def _worth_storing(values: list[Value], given: dict[Value, Buffer]) -> set[Value]:
    stored = {value for value in values if value.name in REDUCTIONS}
    for value in values:
        if value not in given and value.name != "pad":
            stored |= {x.unmoved() for x in value.operands if x.size < value.size and x.unmoved().operands}
    formulas: dict[Value, set[Value]] = defaultdict(set)
    for value in values:
        if value not in given and value not in stored:
            formula = {value}.union(*(formulas[x] for x in value.operands))
            is_costly = value.name in C_FUNCTIONS and sum(x.name in C_FUNCTIONS for x in formula) > 1
            if is_costly or sum(x.name not in MOVES for x in formula) > _LONGEST_FORMULA:
                stored.add(value)
            else:
                formulas[value] = formula
    return stored.intersection(values).difference(given)


def _groups(
    values: list[Value], stored: set[Value], wanted: Sequence[Value], given: dict[Value, Buffer]
) -> list[list[Value]]:
    """The values to compute, a list for each nest. Each goes into the earliest nest that has what it needs.

    A turn is (passes over large arrays so far, small nests since the last of them).
    """
    largest = max((math.prod(domain(value)) for value in values if value not in given), default=1)
    ready: dict[Value, tuple[int, int]] = {}  # the turn after which a value can be used
    nests: dict[tuple[tuple[int, int], int], list[list[Value]]] = defaultdict(list)
    for value in values:
        if value in given:
            ready[value] = 0, 0
            continue
        passes, small = ready[value] = max((ready[x] for x in value.operands), default=(0, 0))
        if value in stored or value in wanted:
            size = math.prod(domain(value))
            turn = (passes + 1, 0) if 8 * size >= largest else (passes, small + 1)
            ready[value] = turn if value in stored else ready[value]
            groups = nests[turn, size]
            group = next((each for each in groups if can_share_loops([domain(x) for x in [*each, value]])), None)
            if group is None:
                groups.append(group := [])
            group.append(value)
    return [group for _, groups in sorted(nests.items(), key=lambda item: item[0]) for group in groups]
