"""Convolution, as three bilinear ops that are each other's derivatives.

With x unfolded into a matrix X of patches, and the weight as a matrix W:  Y = W X,  dX = W' dY,  dW = dY X'.
Shapes: x (N, C, H, W), w (K, C / groups, kH, kW), y (N, K, rows, columns).
"""

from minidl.backend.device import Array
from minidl.backend.seam import kernel
from minidl.ops.products import matrix_product
from minidl.ops.windows import Window, fold, unfold
from minidl.tensor import Tensor
from minidl.tensor.places import Shape
from minidl.tensor.primitive import Kind, primitive


def _patch_matrix(x: Array, window: Window, groups: int) -> Array:
    """(groups, taps * C / groups, N * rows * columns)"""
    cells = unfold(x.swapaxes(0, 1), window)
    taps, channels, places = len(cells), x.shape[1] // groups, cells[0, 0].size
    return cells.reshape(taps, groups, channels, places).swapaxes(0, 1).reshape(groups, taps * channels, places)


def _weight_matrix(w: Array, groups: int) -> Array:
    """(groups, K / groups, taps * C / groups)"""
    return w.transpose(0, 2, 3, 1).reshape(groups, len(w) // groups, -1)


def _output_matrix(y: Array, groups: int) -> Array:
    """(groups, K / groups, N * rows * columns)"""
    return y.swapaxes(0, 1).reshape(groups, y.shape[1] // groups, y[:, 0].size)


@primitive(kind=Kind.BILINEAR, shape=lambda x, w, window, groups: (x[0], w[0], *window.output_size(x)))
@kernel
def conv2d(x: Array, w: Array, *, window: Window, groups: int) -> Array:
    y = matrix_product(_weight_matrix(w, groups), _patch_matrix(x, window, groups))
    return y.reshape(len(w), len(x), *window.output_size(x.shape)).swapaxes(0, 1).copy()


@primitive(kind=Kind.BILINEAR, shape=lambda g, w, window, groups, shape: shape)
@kernel
def conv2d_input_gradient(g: Array, w: Array, *, window: Window, groups: int, shape: Shape) -> Array:
    """The gradient for an x of `shape`, given the output's gradient g. It is also the transposed convolution."""
    (samples, channels, *size), taps = shape, w[0, 0].size
    patches = matrix_product(_weight_matrix(w, groups).swapaxes(1, 2), _output_matrix(g, groups))
    cells = patches.reshape(groups, taps, channels // groups, patches.shape[2]).swapaxes(0, 1)
    cells = cells.reshape(taps, channels, samples, *g.shape[2:])
    return fold(cells, window, (channels, samples, *size)).swapaxes(0, 1).copy()


@primitive(kind=Kind.BILINEAR, shape=lambda x, g, window, groups: (g[1], x[1] // groups, *window.size))
@kernel
def conv2d_weight_gradient(x: Array, g: Array, *, window: Window, groups: int) -> Array:
    """The gradient for w, given the output's gradient g."""
    dw = matrix_product(_output_matrix(g, groups), _patch_matrix(x, window, groups).swapaxes(1, 2))
    return dw.reshape(g.shape[1], *window.size, x.shape[1] // groups).transpose(0, 3, 1, 2)


@conv2d.gradient("x")
def _(dy: Tensor, w: Tensor, window: Window, groups: int, shapes: list[Shape]) -> Tensor:
    return conv2d_input_gradient(dy, w, window=window, groups=groups, shape=shapes[0])


@conv2d.gradient("w")
def _(dy: Tensor, x: Tensor, window: Window, groups: int) -> Tensor:
    return conv2d_weight_gradient(x, dy, window=window, groups=groups)


@conv2d_input_gradient.gradient("g")
def _(dy: Tensor, w: Tensor, window: Window, groups: int) -> Tensor:
    return conv2d(dy, w, window=window, groups=groups)


@conv2d_input_gradient.gradient("w")
def _(dy: Tensor, g: Tensor, window: Window, groups: int) -> Tensor:
    return conv2d_weight_gradient(dy, g, window=window, groups=groups)


@conv2d_weight_gradient.gradient("x")
def _(dy: Tensor, g: Tensor, window: Window, groups: int, shapes: list[Shape]) -> Tensor:
    return conv2d_input_gradient(g, dy, window=window, groups=groups, shape=shapes[0])


@conv2d_weight_gradient.gradient("g")
def _(dy: Tensor, x: Tensor, window: Window, groups: int) -> Tensor:
    return conv2d(x, dy, window=window, groups=groups)
