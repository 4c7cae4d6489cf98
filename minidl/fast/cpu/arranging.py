"""Fitting a loop nest to the CPU: the innermost loop becomes a vector, and each thread gets sums of its own."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from minidl.fast.compiler.nests import Nest, Position, Result, Step, dense_strides, flat_buffer
from minidl.fast.cpu.team import parts_for

_SHORT_VECTOR = 32  # values; an innermost loop up to this length is joined with the next one, if that can be arranged
_FEW_TERMS = 256  # a longer sum is carried in float64


class Job(NamedTuple):
    """A nest for `parts` threads. With 0 parts it is a small helper: scalar loops, of which the last ones combine."""

    nest: Nest
    parts: int


def arranged(nest: Nest) -> list[Job]:
    """The nest, after helpers that copy its small operands into its order, and before those that finish its sums."""
    nest = nest.merged()
    if not nest.lengths:
        nest = nest.with_loops([1], lambda position: Position(position.offset, (0,)))
    size, lengths = math.prod(nest.lengths), nest.lengths

    # Group norm's statistics are the same for a few neighbouring channels. Repeated for each, they fill a vector.
    def is_in_the_way(position: Position) -> bool:
        return (
            len(lengths) > 1 and lengths[-1] <= _SHORT_VECTOR and not position.strides[-1] and position.strides[-2] != 0
        )

    repeats = all(8 * nest.span(p) * lengths[-1] <= size for p in nest.positions() if is_in_the_way(p))

    def dense(position: Position) -> Position:
        is_last_used = position.strides[-1] or (repeats and is_in_the_way(position))
        return Position(0, dense_strides(lengths, [*position.strides[:-1], is_last_used]))

    before, steps = [], list(nest.steps)
    for i, step in enumerate(steps):
        if step.buffer and not step.guards:
            is_scattered = step.position.strides[-1] not in (0, 1) and 4 * nest.span(step.position) <= size
            if is_scattered or (repeats and is_in_the_way(step.position)):
                position = dense(step.position)
                steps[i] = step._replace(buffer=flat_buffer(nest.span(position), step.dtype), position=position)
                copy = Nest(lengths, (step,), (Result(0, steps[i].buffer, position),))
                before.append(copy.picking([loop for loop, stride in enumerate(position.strides) if stride]))

    largest = max((nest.span(dense(result.position)) for result in nest.results if result.combine), default=1)
    parts = parts_for(size * (1 + len(steps) // 8), most=size // largest // 2)
    after, results = [], list(nest.results)
    for i, result in enumerate(results):
        if result.combine:
            position = dense(result.position)
            span = nest.span(position)
            dtype = np.float64 if result.combine == "sum" and size > _FEW_TERMS * span else result.buffer.dtype
            share = -(-span // 16) * 16  # so that no two threads write to one cache line
            results[i] = result._replace(buffer=flat_buffer(parts * share, dtype), position=position)
            after.append(_finishing(lengths, result, results[i], parts))
    if not before and not after:
        return [Job(nest, parts)]
    main = Nest(lengths, tuple(steps), tuple(results)).merged()
    return [*_helpers(before), Job(main, parts), *_helpers(after)]


def _finishing(lengths: tuple[int, ...], result: Result, partial: Result, parts: int) -> Nest:
    """Combines the threads' shares, and any repeats, into the result's own buffer."""
    shares = Position(0, (*partial.position.strides, partial.buffer.shape[0] // parts))
    load = Step("load", partial.buffer.dtype, buffer=partial.buffer, position=shares)
    target = Position(result.position.offset, (*result.position.strides, 0))
    nest = Nest((*lengths, parts), (load,), (Result(0, result.buffer, target, result.combine),))
    used = [loop for loop, stride in enumerate(shares.strides) if stride]
    return nest.picking(sorted(used, key=lambda loop: not target.strides[loop]))


def _helpers(nests: list[Nest]) -> list[Job]:
    """Helpers that have the same loops become one."""
    alike = defaultdict(list)
    for nest in map(Nest.merged, nests):
        alike[nest.lengths, tuple(map(bool, nest.results[0].position.strides))].append(nest)
    jobs = []
    for (lengths, _), group in alike.items():
        results = tuple(nest.results[0]._replace(step=i) for i, nest in enumerate(group))
        jobs.append(Job(Nest(lengths, tuple(nest.steps[0] for nest in group), results), 0))
    return jobs
