"""dlib's multiply, add and affine families, and its small tensor tools."""

from minidl.layers import functional as F
from minidl.tensor import Tensor
from minidl.tensor.places import Shape


def multiply(dest: Tensor, a: Tensor, b: Tensor, add_to: bool = False) -> Tensor:
    """a * b, where only the sample axis broadcasts. If `dest` has one sample, the products are summed over samples."""
    samples, sample = max(len(dest), len(a), len(b)), dest.shape[1:]
    for name, operand in (("dest", dest), ("a", a), ("b", b)):
        check_shape(name, operand, (samples, *sample), (1, *sample))
    return stored((a * b).expand(samples, *sample).sum_to_size(dest.shape), dest, add_to)


def multiply_conv(dest: Tensor, a: Tensor, b: Tensor, add_to: bool = False) -> Tensor:
    """a * b with b (1, C, 1, 1) if `dest` is shaped like a; summed over N, H and W if `dest` is (1, C, 1, 1)."""
    check_shape("dest", dest, a.shape, per_channel_shape(a))
    check_shape("b", b, per_channel_shape(a) if dest.shape == a.shape else a.shape)
    return stored((a * b).sum_to_size(dest.shape), dest, add_to)


def multiply_zero_padded(dest: Tensor, a: Tensor, b: Tensor, add_to: bool = False) -> Tensor:
    """a * b, each cropped or extended with zeros to the shape of `dest`, at the high end of every axis."""
    return stored(_fitted(a, dest) * _fitted(b, dest), dest, add_to)


def add_zero_padded(dest: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """a + b, each fitted to the shape of `dest` as in `multiply_zero_padded`."""
    return _fitted(a, dest) + _fitted(b, dest)


def scale_channels(dest: Tensor, x: Tensor, scales: Tensor, add_to: bool = False) -> Tensor:
    """x * scales, with scales (N, C, 1, 1)."""
    check_shape("scales", scales, (*x.shape[:2], 1, 1))
    return stored(x * scales, dest, add_to)


def add(dest: Tensor, x: Tensor, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    """beta * dest + alpha * x, with x (N, C, H, W), (1, C, H, W), (1, C, 1, 1), (1, 1, H, W) or (N, 1, 1, 1)."""
    N, C, H, W = dest.shape
    check_shape("x", x, (N, C, H, W), (1, C, H, W), (1, C, 1, 1), (1, 1, H, W), (N, 1, 1, 1))
    return (beta * dest if beta else dest.new_zeros(dest.shape)) + alpha * x  # with beta 0, dest may hold anything


def assign_bias_gradient(dy: Tensor) -> Tensor:
    """dy summed over N: (1, C, H, W)."""
    return dy.sum(0, keepdim=True)


def assign_conv_bias_gradient(dy: Tensor) -> Tensor:
    """dy summed over N, H and W: (1, C, 1, 1)."""
    return dy.sum((0, 2, 3), keepdim=True)


def affine_transform(
    x1: Tensor,
    x2: Tensor | None = None,
    x3: Tensor | None = None,
    *,
    A: float,
    B: float | None = None,
    C: float | None = None,
    D: float | None = None,
) -> Tensor:
    """A * x1 + B, or A * x1 + B * x2 + C, or A * x1 + B * x2 + C * x3 + D. The constant may be left out."""
    inputs = [x for x in (x1, x2, x3) if x is not None]
    count = len(inputs)
    factors, (constant, *unused) = [A, B, C][:count], [B, C, D][count - 1 :]
    if None in factors or any(value is not None for value in unused) or (x2 is None and x3 is not None):
        raise TypeError(
            f"{count} inputs take the factors {', '.join('ABC'[:count])} and the constant {'BCD'[count - 1]}"
        )
    for number, x in enumerate(inputs, start=1):
        check_shape(f"x{number}", x, x1.shape)
    terms = [x * factor for x, factor in zip(inputs, factors, strict=True)]
    return sum(terms[1:], terms[0]) + (constant or 0)


def affine_transform_range(
    dest: Tensor, x1: Tensor, x2: Tensor, x3: Tensor, *, begin: int, end: int, A: float, B: float, C: float
) -> Tensor:
    """`dest` with A * x1 + B * x2 + C * x3 at the flat indices begin <= i < end."""
    check_shape("dest", dest, x1.shape)
    part = span("the range", begin, end, dest.numel())
    values = affine_transform(x1, x2, x3, A=A, B=B, C=C).flatten()
    return _with_part(dest.flatten(), (part,), values[part]).view(dest.shape)


def affine_transform_rect(
    dest: Tensor,
    x1: Tensor,
    x2: Tensor,
    x3: Tensor,
    *,
    left: int,
    top: int,
    right: int,
    bottom: int,
    A: float,
    B: float,
    C: float,
) -> Tensor:
    """`dest` with A * x1 + B * x2 + C * x3 in a rectangle of its (N, C * H * W) view, both ends included."""
    check_shape("dest", dest, x1.shape)
    values = affine_transform(x1, x2, x3, A=A, B=B, C=C).flatten(1)
    rows, columns = values.shape
    part = span("the rows", top, bottom + 1, rows), span("the columns", left, right + 1, columns)
    return _with_part(dest.flatten(1), part, values[part]).view(dest.shape)


def affine_transform_elementwise(x: Tensor, A: Tensor, B: Tensor) -> Tensor:
    """A * x + B, with A and B both (1, C, H, W) or both (N, C, H, W)."""
    check_shape("A", A, x.shape, (1, *x.shape[1:]))
    check_shape("B", B, A.shape)
    return A * x + B


def affine_transform_conv(x: Tensor, A: Tensor, B: Tensor) -> Tensor:
    """A * x + B, with A and B (1, C, 1, 1)."""
    check_shape("A", A, per_channel_shape(x))
    check_shape("B", B, A.shape)
    return A * x + B


def threshold(x: Tensor, thresh: float) -> Tensor:
    """1 where x > thresh, otherwise 0. Its gradient is 0."""
    above = x > thresh
    return x.masked_fill(above, 1).masked_fill(~above, 0)


def dot(dest: Tensor, a: Tensor, b: Tensor, idx: int) -> Tensor:
    """`dest` with sum(a * b) added at the flat index `idx`."""
    flat, part = dest.flatten(), span("idx", idx, idx + 1, dest.numel())
    return _with_part(flat, (part,), flat[part] + a.flatten().dot(b.flatten())).view(dest.shape)


def copy_tensor(
    dest: Tensor, x: Tensor, *, dest_k_offset: int, src_k_offset: int, count_k: int, add_to: bool = False
) -> Tensor:
    """`dest` with `count_k` channels of x, from `src_k_offset` on, copied or added in at `dest_k_offset`."""
    source = slice(None), span("the channels of x", src_k_offset, src_k_offset + count_k, x.size(1))
    target = slice(None), span("the channels of dest", dest_k_offset, dest_k_offset + count_k, dest.size(1))
    return _with_part(dest, target, stored(x[source], dest[target], add_to))


def stored(result: Tensor, dest: Tensor, add_to: bool) -> Tensor:
    """What dlib would leave in `dest`."""
    check_shape("dest", dest, result.shape)
    return dest + result if add_to else result


def check_shape(name: str, tensor: Tensor, *allowed: Shape) -> None:
    """dlib names the shapes that each op takes, and does not broadcast others."""
    if tensor.shape not in allowed:
        raise ValueError(
            f"{name} has shape {tensor.shape}, but must be {' or '.join(map(str, dict.fromkeys(allowed)))}"
        )


def per_channel_shape(x: Tensor) -> Shape:
    return (1, x.size(1), 1, 1)


def span(name: str, begin: int, end: int, length: int) -> slice:
    """begin:end, refused if it does not fit, where Python would wrap or clip it."""
    if not 0 <= begin <= end <= length:
        raise IndexError(f"{name}, {begin} to {end - 1}, must lie within 0 to {length - 1}")
    return slice(begin, end)


def _with_part(dest: Tensor, part: tuple[slice, ...], values: Tensor) -> Tensor:
    result = dest.clone()
    result[part] = values
    return result


def _fitted(x: Tensor, dest: Tensor) -> Tensor:
    if x.ndim != dest.ndim:
        raise ValueError(f"an operand of shape {x.shape} needs as many axes as dest, {dest.shape}")
    growth = [wanted - length for wanted, length in zip(dest.shape, x.shape, strict=True)]
    return F.pad(x, [amount for at_end in reversed(growth) for amount in (0, at_end)])
