"""dlib's activations, pooling, convolution and resizing. Pairs are (rows, columns)."""

from collections.abc import Sequence

from minidl.compat.dlib.arithmetic import stored
from minidl.layers import functional as F
from minidl.tensor import Tensor
from minidl.tensor.arguments import Pair


def sigmoid(x: Tensor) -> Tensor:
    """1 / (1 + e^-x)"""
    return F.sigmoid(x)


def tanh(x: Tensor) -> Tensor:
    """(e^x - e^-x) / (e^x + e^-x)"""
    return F.tanh(x)


def relu(x: Tensor) -> Tensor:
    """max(x, 0), with slope 0 at 0."""
    return F.relu(x)


def leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    """x if x > 0, otherwise alpha * x."""
    return F.leaky_relu(x, alpha)


def prelu(x: Tensor, p: Tensor | float = 0.25) -> Tensor:
    """x if x > 0, otherwise p * x. p is one number; as a tensor it gets its gradient."""
    return F.prelu(x, p) if isinstance(p, Tensor) else F.leaky_relu(x, p)


def gelu(x: Tensor) -> Tensor:
    """x * (1 + erf(x / sqrt(2))) / 2"""
    return F.gelu(x)


def mish(x: Tensor) -> Tensor:
    """x * tanh(log(1 + e^x)). Unlike dlib's, its slope is exact beyond -8 and 8."""
    return F.mish(x)


def softmax(x: Tensor) -> Tensor:
    """Softmax over the channels, at each pixel."""
    return x.softmax(1)


def softmax_all(x: Tensor) -> Tensor:
    """Softmax over C, H and W of each sample."""
    return x.flatten(1).softmax(1).view(x.shape)


def max_pool(x: Tensor, window: Pair, stride: Pair | None = None, padding: Pair = 0) -> Tensor:
    """The first largest value in each window. Any padding below the window's size is allowed, and it never wins."""
    return F.max_pool2d(x, window, stride, padding)


def avg_pool(x: Tensor, window: Pair, stride: Pair | None = None, padding: Pair = 0) -> Tensor:
    """The mean of each window's real cells: padding does not count."""
    return F.avg_pool2d(x, window, stride, padding, count_include_pad=False)


def tensor_conv(
    x: Tensor, w: Tensor, stride: Pair = 1, padding: Pair = 0, add_to: bool = False, dest: Tensor | None = None
) -> Tensor:
    """Cross-correlation of x with w (out, in, rows, columns), with no bias; added to `dest` if `add_to`."""
    if add_to and dest is None:
        raise ValueError("add_to=True needs the `dest` to add to")
    y = F.conv2d(x, w, None, stride, padding)
    return y if dest is None else stored(y, dest, add_to)


def resize_bilinear(x: Tensor, size: Sequence[int]) -> Tensor:
    """Resize to `size` with the corners aligned: output i reads position i * (in - 1) / max(out - 1, 1)."""
    return F.interpolate(x, size, mode="bilinear", align_corners=True)
