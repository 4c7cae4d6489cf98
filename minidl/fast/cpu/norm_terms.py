"""The arithmetic by channel between a norm's passes over x, in float64.

`sums` comes from a pass in norm_loops, as (sets, blocks, 2, wide). `numbers` holds eps and M / (M - correction).
`exact` is (sets, 2, C): what float32 could not hold of the mean, and 1 / sqrt(var + eps).
"""

from __future__ import annotations

import math

from minidl.fast.cpu.compiler import Doubles, Floats, Ints, Loop, inline


@inline
def _unpack(sizes: Ints) -> tuple[int, ...]:
    return sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5], sizes[6], sizes[7]


@inline
def _sums_of(sums: Doubles, n: int, c: int, blocks: int, wide: int) -> tuple[float, float]:
    first = second = 0.0
    for block in range(n * blocks, (n + 1) * blocks):
        first, second = first + sums[2 * block * wide + c], second + sums[(2 * block + 1) * wide + c]
    return first, second


@Loop
def forward_terms(
    part: int,
    parts: int,
    sizes: Ints,
    numbers: Doubles,
    sums: Doubles,
    terms: Floats,
    exact: Doubles,
    x: Floats,
    weight: Floats,
    bias: Floats,
    means: Floats,
    variances: Floats,
) -> None:
    """Fill `terms` and `exact`. The statistics, (sets, groups), are read if they are given and otherwise written."""
    sets, pixels, channels, group, blocks, wide, center, given = _unpack(sizes)
    for n in range(sets):
        for first in range(0, channels, group):
            place, pivots = (n * channels + first) // group, n * pixels * channels
            mean = var = 0.0
            if given:
                mean, var = means[place], variances[place]
            else:
                for c in range(first, first + group * center):
                    mean += x[pivots + c] + _sums_of(sums, n, c, blocks, wide)[0] / pixels
                mean /= group
                for c in range(first, first + group):
                    total, squares = _sums_of(sums, n, c, blocks, wide)
                    within, apart = (squares - total * total / pixels) / pixels, x[pivots + c] + total / pixels - mean
                    var += ((0.0 if within < 0 else within) + apart * apart) * numbers[1] / group
                means[place], variances[place] = mean, var
            residue, inverse_std = mean - means[place], 1 / math.sqrt(var + numbers[0])
            for c in range(first, first + group):
                row, scale = 3 * n * channels + c, inverse_std * weight[c]
                terms[row], terms[row + channels] = means[place], scale
                terms[row + 2 * channels] = bias[c] - residue * scale
                exact[2 * n * channels + c], exact[(2 * n + 1) * channels + c] = residue, inverse_std


@Loop
def backward_terms(
    part: int,
    parts: int,
    sizes: Ints,
    numbers: Doubles,
    sums: Doubles,
    terms: Floats,
    exact: Doubles,
    slopes: Floats,
    gradients: Floats,
) -> None:
    """Fill `slopes`, and add the gradients of weight and bias to `gradients`, (2, C)."""
    sets, pixels, channels, group, blocks, wide, center, given = _unpack(sizes)
    for n in range(sets):
        for first in range(0, channels, group):
            residue, inverse_std = exact[2 * n * channels + first], exact[(2 * n + 1) * channels + first]
            through_mean = through_var = 0.0
            for c in range(first, first + group):
                total, products = _sums_of(sums, n, c, blocks, wide)
                products, scale = products - residue * total, terms[(3 * n + 1) * channels + c]
                gradients[c] += products * inverse_std
                gradients[channels + c] += total
                through_mean, through_var = through_mean + scale * total, through_var + scale * products
            spread = 0.0 if given else -through_var * inverse_std * inverse_std * numbers[1] / (pixels * group)
            offset = -through_mean / (pixels * group) if center and not given else 0.0
            for c in range(first, first + group):
                row = 3 * n * channels + c
                slopes[row], slopes[row + channels] = terms[row + channels], spread
                slopes[row + 2 * channels] = offset - residue * spread


@Loop
def move_running(
    part: int,
    parts: int,
    running_mean: Floats,
    running_var: Floats,
    mean: Floats,
    var: Floats,
    size: int,
    numbers: Doubles,
    batches: Ints,
) -> None:
    """`numbers` holds the momentum and the variance's factor. `batches` counts the batch, unless it is skipped."""
    for c in range(size):
        if not (math.isfinite(mean[c]) and math.isfinite(var[c])):
            return
    for c in range(size):
        running_mean[c] += numbers[0] * (mean[c] - running_mean[c])
        running_var[c] += numbers[0] * (var[c] * numbers[1] - running_var[c])
    batches[0] += 1
