"""The ops as methods of Tensor: x.f(...) is f(x, ...), and x.f_(...) writes that result into x."""

# Tensor and its ops import each other, so mypy meets some ops before their types.
# mypy: disable-error-code="has-type"

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from minidl.tensor import composites, elementwise, indexing, matrices, ordering, products, reductions, shapes, stepwise
from minidl.tensor.storage import update

if TYPE_CHECKING:
    from minidl.tensor.core import Tensor


def _reflected(op: Callable[..., Tensor]) -> Callable[[Tensor, Any], Tensor]:
    return lambda self, other: op(other, self)


def _in_place(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda self, *operands, **settings: update(self, op, *operands, **settings)


class OpMethods:
    """The part of Tensor that is only a table."""

    add = __add__ = elementwise.add
    sub = __sub__ = elementwise.sub
    mul = __mul__ = elementwise.mul
    div = __truediv__ = elementwise.div
    pow = __pow__ = elementwise.pow
    neg = __neg__ = elementwise.neg
    abs = __abs__ = elementwise.abs
    floor_divide = __floordiv__ = stepwise.floor_divide
    remainder = __mod__ = stepwise.remainder
    matmul = __matmul__ = products.matmul
    dot = products.dot
    __radd__ = _reflected(elementwise.add)
    __rsub__ = _reflected(elementwise.sub)
    __rmul__ = _reflected(elementwise.mul)
    __rtruediv__ = _reflected(elementwise.div)
    __rpow__ = _reflected(elementwise.pow)
    __rfloordiv__ = _reflected(stepwise.floor_divide)
    __rmod__ = _reflected(stepwise.remainder)
    __rmatmul__ = _reflected(products.matmul)

    eq = stepwise.eq
    ne = stepwise.ne
    lt = __lt__ = stepwise.lt
    le = __le__ = stepwise.le
    gt = __gt__ = stepwise.gt
    ge = __ge__ = stepwise.ge
    __and__ = __rand__ = stepwise.bitwise_and
    __or__ = __ror__ = stepwise.bitwise_or
    __xor__ = __rxor__ = stepwise.bitwise_xor
    isnan = stepwise.isnan
    isfinite = stepwise.isfinite

    exp = elementwise.exp
    log = elementwise.log
    expm1 = elementwise.expm1
    log1p = elementwise.log1p
    sqrt = elementwise.sqrt
    rsqrt = elementwise.rsqrt
    square = elementwise.square
    sin = elementwise.sin
    cos = elementwise.cos
    tanh = elementwise.tanh
    sigmoid = elementwise.sigmoid
    erf = elementwise.erf
    sign = stepwise.sign
    floor = stepwise.floor
    ceil = stepwise.ceil
    round = stepwise.round
    relu = elementwise.relu
    clamp = clip = elementwise.clamp
    maximum = elementwise.maximum
    minimum = elementwise.minimum
    masked_fill = elementwise.masked_fill

    sum = reductions.sum
    sum_to_size = reductions.sum_to_size
    mean = reductions.mean
    var = reductions.var
    std = reductions.std
    norm = reductions.norm
    amax = reductions.amax
    amin = reductions.amin
    softmax = reductions.softmax
    log_softmax = reductions.log_softmax
    logsumexp = reductions.logsumexp
    any = reductions.any
    all = reductions.all
    max = ordering.max
    min = ordering.min
    median = ordering.median
    argmax = ordering.argmax
    argmin = ordering.argmin
    argsort = ordering.argsort
    sort = ordering.sort
    topk = ordering.topk

    clone = shapes.clone
    is_contiguous = shapes.is_contiguous
    contiguous = shapes.contiguous
    view = shapes.view
    view_as = shapes.view_as
    reshape = shapes.reshape
    flatten = shapes.flatten
    squeeze = shapes.squeeze
    unsqueeze = shapes.unsqueeze
    permute = shapes.permute
    transpose = shapes.transpose
    expand = shapes.expand
    expand_as = shapes.expand_as
    flip = shapes.flip
    split = shapes.split
    chunk = shapes.chunk
    tril = shapes.tril
    gather = indexing.gather
    scatter = indexing.scatter
    scatter_add = indexing.scatter_add
    index_add = indexing.index_add
    __getitem__ = indexing.getitem

    reciprocal = composites.reciprocal
    log2 = composites.log2
    log10 = composites.log10
    clamp_min = composites.clamp_min
    clamp_max = composites.clamp_max
    lerp = composites.lerp
    addcmul = composites.addcmul
    addcdiv = composites.addcdiv
    logical_and = composites.logical_and
    logical_or = composites.logical_or
    logical_not = composites.logical_not
    isinf = composites.isinf
    isclose = composites.isclose
    allclose = composites.allclose
    equal = composites.equal
    cumsum = composites.cumsum
    cumprod = composites.cumprod
    prod = composites.prod
    narrow = composites.narrow
    unbind = composites.unbind
    index_select = composites.index_select
    roll = composites.roll
    repeat = composites.repeat
    repeat_interleave = composites.repeat_interleave
    unflatten = composites.unflatten
    nonzero = composites.nonzero
    t = matrices.t
    mm = matrices.mm
    bmm = matrices.bmm
    outer = matrices.outer
    triu = matrices.triu
    diag = matrices.diag
    trace = matrices.trace

    # In-place writes: storage.py has the rule

    add_ = __iadd__ = _in_place(elementwise.add)
    sub_ = __isub__ = _in_place(elementwise.sub)
    mul_ = __imul__ = _in_place(elementwise.mul)
    div_ = __itruediv__ = _in_place(elementwise.div)
    pow_ = __ipow__ = _in_place(elementwise.pow)
    __ifloordiv__ = _in_place(stepwise.floor_divide)
    __imod__ = _in_place(stepwise.remainder)
    __iand__ = _in_place(stepwise.bitwise_and)
    __ior__ = _in_place(stepwise.bitwise_or)
    __ixor__ = _in_place(stepwise.bitwise_xor)
    neg_ = _in_place(elementwise.neg)
    abs_ = _in_place(elementwise.abs)
    exp_ = _in_place(elementwise.exp)
    log_ = _in_place(elementwise.log)
    sqrt_ = _in_place(elementwise.sqrt)
    tanh_ = _in_place(elementwise.tanh)
    sigmoid_ = _in_place(elementwise.sigmoid)
    sign_ = _in_place(stepwise.sign)
    round_ = _in_place(stepwise.round)
    clamp_min_ = _in_place(composites.clamp_min)
    clamp_max_ = _in_place(composites.clamp_max)
    lerp_ = _in_place(composites.lerp)
    addcmul_ = _in_place(composites.addcmul)
    addcdiv_ = _in_place(composites.addcdiv)
    scatter_ = _in_place(indexing.scatter)
    scatter_add_ = _in_place(indexing.scatter_add)
    index_add_ = _in_place(indexing.index_add)
    relu_ = _in_place(elementwise.relu)
    clamp_ = clip_ = _in_place(elementwise.clamp)
    masked_fill_ = _in_place(elementwise.masked_fill)
    __setitem__ = indexing.setitem
