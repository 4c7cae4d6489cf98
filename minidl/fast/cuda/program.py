"""From loop nests to CUDA source, and running it.

A nest without sums has a thread for each of its points. In one with sums, a thread combines every so-many-th term of
one result, and a second kernel combines those shares. No thread waits for another, and results repeat exactly.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from minidl.backend.device import Array
from minidl.fast.compiler.nests import C_FUNCTIONS, Buffer, Nest, Position, Result, Step, dense_strides, flat_buffer
from minidl.fast.cuda import layout
from minidl.fast.cuda.launch import THREADS, blocks_for, preamble

_STORED = {np.dtype(name): c for name, c in [("f2", "Half"), ("f4", "float"), ("f8", "double"), ("?", "bool")]}
DTYPES = frozenset(_STORED)
OPTIONS = ("--std=c++17", "--fmad=false")  # the backward pass computes values again, and must get the same bits
_ENOUGH_THREADS, _LEAST_TERMS = 2**17, 8
_MOST_SHARES = 1024  # that one thread combines at the end; more take another round
_FEW_TERMS = 64  # a thread's longer sum is carried in float64, which most cards do at 1/32 of the speed or less
_STARTS = {"sum": 0.0, "max": -math.inf, "min": math.inf}
_SYMBOLS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "less": "<", "less_equal": "<="}
_SYMBOLS |= {"equal": "==", "not_equal": "!=", "bitwise_and": "&&", "bitwise_or": "||", "bitwise_xor": "!="}
_FUNCTIONS = C_FUNCTIONS | {"sqrt": "sqrt", "absolute": "fabs", "floor": "floor", "ceil": "ceil", "rint": "rint"}
_FUNCTIONS |= {"trunc": "trunc"}


class _Kernel(NamedTuple):
    nest: Nest
    shares: int = 1  # how many threads work on one result


@functools.lru_cache(256)
def _module(source: str) -> Any:
    return cupy.RawModule(code=source, options=OPTIONS)


class Loops:
    """Call it with an array for each of `given`, to get one for each of `made`. All other buffers are scratch."""

    def __init__(self, nests: Sequence[Nest], given: Sequence[Buffer], made: Sequence[Buffer]) -> None:
        self._kernels = [kernel for nest in nests for kernel in _kernels(nest)]
        self._given, self._made = given, made

    def source(self) -> str:
        kernels = (f"KERNEL fused{i}{_definition(*kernel)}" for i, kernel in enumerate(self._kernels))
        return preamble(np.dtype("f4"), 1, 1) + "\n".join(kernels)

    @functools.cached_property
    def _launches(self) -> list[tuple[Any, int, list[Buffer]]]:
        module = _module(self.source())
        return [
            (module.get_function(f"fused{i}"), blocks_for(nest.span(_kept(nest)) * shares), nest.buffers())
            for i, (nest, shares) in enumerate(self._kernels)
        ]

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        memory = dict(zip(self._given, arrays, strict=True))
        for function, blocks, buffers in self._launches:
            memory |= {b: layout.new(b.shape, b.dtype, b.order()) for b in buffers if b not in memory}
            function((blocks,), (THREADS,), tuple(memory[buffer] for buffer in buffers))
        return [memory[buffer] for buffer in self._made]


def _kept(nest: Nest) -> Position:
    """A position whose strides are 0 for the loops that the nest's results combine along."""
    return next((result for result in nest.results if result.combine), nest.results[0]).position


def _kernels(nest: Nest, most_shares: int = _ENOUGH_THREADS) -> Iterator[_Kernel]:
    """A kernel for each set of loops that some results combine along. The first also does the plain stores."""
    groups: dict[tuple[bool, ...], list[Result]] = defaultdict(list)
    for result in sorted(nest.results, key=lambda result: not result.combine):
        groups[
            tuple(map(bool, result.position.strides)) if result.combine or not groups else next(iter(groups))
        ].append(result)
    for is_kept, results in groups.items():
        own = nest._replace(results=tuple(results))
        span = own.span(_kept(own))
        shares = min(math.prod(nest.lengths) // span // _LEAST_TERMS, _ENOUGH_THREADS // span, most_shares)
        if shares <= 1:
            yield _Kernel(own.merged())
            continue
        dense = dense_strides(nest.lengths, is_kept)
        loads, ends = list[Step](), list[Result]()
        for i, result in enumerate(results):
            if result.combine:
                partial = flat_buffer(shares * span, np.promote_types(result.buffer.dtype, np.float32))
                results[i] = result._replace(buffer=partial, position=Position(0, dense))
                target = Position(result.position.offset, (*result.position.strides, 0))
                ends.append(result._replace(step=len(loads), position=target))
                loads.append(Step("load", partial.dtype, buffer=partial, position=Position(0, (*dense, span))))
        yield _Kernel(nest._replace(results=tuple(results)).merged(), shares)
        finish = Nest((*nest.lengths, shares), tuple(loads), tuple(ends))
        finish = finish.picking([loop for loop, used in enumerate((*is_kept, True)) if used]).merged()
        yield from _kernels(finish, _MOST_SHARES) if shares > _MOST_SHARES else [_Kernel(finish)]


def _definition(nest: Nest, shares: int) -> str:
    names = {buffer: f"array{i}" for i, buffer in enumerate(nest.buffers())}
    strides, span = _kept(nest).strides, nest.span(_kept(nest))
    terms = math.prod(nest.lengths) // span
    reductions = {f"total{i}": result for i, result in enumerate(nest.results) if result.combine}

    def counters(number: str, is_kept: bool) -> list[str]:
        dense = dense_strides(nest.lengths, [bool(stride) == is_kept for stride in strides])
        return [
            f"Index i{loop} = {number} / {size}u % {nest.lengths[loop]}u;" for loop, size in enumerate(dense) if size
        ]

    # Neighbouring threads go along the innermost loop, so that they read neighbouring memory.
    is_last_kept = not strides or strides[-1]
    own, share = (f"n % {span}u", f"n / {span}u") if is_last_kept else (f"n / {shares}u", f"n % {shares}u")
    whole = "unsigned" if math.prod(nest.lengths) < 2**31 else "Index"  # dividing 32 bits is much faster
    lines = [f"if (thread_number() >= {span * shares}) return;", f"{whole} n = thread_number();"]
    lines += [f"{whole} own = {own}, share = {share};", *counters("own", True)]
    for name, result in reductions.items():
        is_long_sum = result.combine == "sum" and terms > _FEW_TERMS * shares
        c_type = "double" if is_long_sum or nest.steps[result.step].dtype == np.float64 else "float"
        lines.append(f"{c_type} {name} = {_literal(_STARTS[result.combine or ''], c_type)};")
    lines += [f"for ({whole} term = share; term < {terms}u; term += {shares}u) {{", *counters("term", False)]
    for i, step in enumerate(nest.steps):
        lines.append(f"{_computed(step.dtype)} v{i} = {_expression(step, names)};")
    lines += [f"{names[r.buffer]}[{_index(r.position)}] = v{r.step};" for r in nest.results if not r.combine]
    for name, result in reductions.items():
        value, sign = f"v{result.step}", ">" if result.combine == "max" else "<"
        is_sum = result.combine == "sum"
        lines.append(
            f"{name} += {value};" if is_sum else f"if ({value} {sign} {name} || {value} != {value}) {name} = {value};"
        )
    lines.append("}")
    for name, r in reductions.items():
        lines.append(
            f"{names[r.buffer]}[Index(share) * {span} + {_index(r.position)}] = {_computed(r.buffer.dtype)}({name});"
        )
    parameters = ", ".join(f"{_STORED[buffer.dtype]}* __restrict__ {name}" for buffer, name in names.items())
    return f"({parameters}) {{\n  " + "\n  ".join(lines) + "\n}\n"


def _computed(dtype: np.dtype) -> str:
    return "float" if dtype == np.float16 else _STORED[dtype]


def _index(position: Position) -> str:
    return " + ".join([str(position.offset), *(f"i{loop} * {s}" for loop, s in enumerate(position.strides) if s)])


def _literal(value: Any, c_type: str) -> str:
    if math.isfinite(value):
        return f"{c_type}({float(value)!r})"
    bits = int(np.float32(value).view(np.int32))
    return f"{c_type}(__int_as_float({bits}))"


def _expression(step: Step, names: dict[Buffer, str]) -> str:
    operands, c_type = [f"v{i}" for i in step.operands], _computed(step.dtype)
    if step.name == "constant":
        return _literal(step.constant, c_type)
    if step.name == "load":
        inside = [f"{_index(position)} >= 0 && {_index(position)} < {length}" for position, length in step.guards]
        value = f"{c_type}({names[step.buffer]}[{_index(step.position)}])"
        return f"{' && '.join(inside)} ? {value} : {c_type}(0)" if inside else value
    if step.name == "where":
        return "{} ? {} : {}".format(*operands)
    if step.name in _SYMBOLS:
        value = f" {_SYMBOLS[step.name]} ".join(operands)
    elif step.name in _FUNCTIONS:
        value = f"{_FUNCTIONS[step.name]}{'f' * (c_type == 'float')}({', '.join(operands)})"
    else:
        value = {"negative": "-", "cast": c_type}[step.name] + f"({operands[0]})"
    return f"float(Half({value}))" if step.dtype == np.float16 else value  # rounded after each op, as in plain code
