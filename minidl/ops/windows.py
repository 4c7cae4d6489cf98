"""Sliding windows over the last two axes of an array, which convolution and pooling are both built on."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from minidl.backend.device import Array, array_module, concatenate
from minidl.tensor.places import Shape


class Window(NamedTuple):
    """How a window slides. Each field is (rows, columns)."""

    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int] = (0, 0)
    dilation: tuple[int, int] = (1, 1)

    def output_size(self, shape: Shape) -> tuple[int, int]:
        """How many places the window takes on an input of this shape."""
        rows, columns = (
            (length + 2 * padding - dilation * (size - 1) - 1) // stride + 1
            for length, size, stride, padding, dilation in zip(shape[-2:], *self, strict=True)
        )
        if rows < 1 or columns < 1:
            raise ValueError(
                f"a {self.size[0]}x{self.size[1]} window does not fit a {shape[-2]}x{shape[-1]} input with padding "
                f"{self.padding} and dilation {self.dilation}. Use a larger input, more padding or less pooling."
            )
        return rows, columns


def unfold(x: Array, window: Window, fill: float = 0) -> Array:
    """(..., H, W) -> (taps, ..., rows, columns): what each cell of the window sees at each place."""
    padded = x
    if any(window.padding):
        padded, inside = _canvas(x, x.shape, window, fill)
        inside[...] = x
    return concatenate([padded[tap][None] for tap in _taps(x.shape, window)])


def fold(cells: Array, window: Window, shape: Shape) -> Array:
    """The transpose of `unfold`: add every cell back to where it came from, in an array of `shape`."""
    padded, inside = _canvas(cells, shape, window, 0)
    for tap, cell in zip(_taps(shape, window), cells, strict=True):
        padded[tap] += cell
    return inside


def _canvas(like: Array, shape: Shape, window: Window, fill: float) -> tuple[Array, Array]:
    """An array with room for `shape` and its padding, and the view of it without the padding."""
    (*leading, height, width), (top, left) = shape, window.padding
    padded = array_module(like).full((*leading, height + 2 * top, width + 2 * left), fill, like.dtype)
    return padded, padded[..., top : top + height, left : left + width]


def _taps(shape: Shape, window: Window) -> Iterator[tuple[Any, slice, slice]]:
    """For each cell of the window, in reading order, the index of all that it visits in the padded input."""
    (rows, columns), (down, across) = window.output_size(shape), window.stride
    for top in range(0, window.size[0] * window.dilation[0], window.dilation[0]):
        for left in range(0, window.size[1] * window.dilation[1], window.dilation[1]):
            yield ..., slice(top, top + rows * down, down), slice(left, left + columns * across, across)
