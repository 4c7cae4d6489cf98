"""The rounding error of 3x3 convolution in float32: the largest error over the largest value, against float64.

python -m benchmarks.winograd_error
"""

import os

import numpy as np
import torch

import minidl


def results(library, arrays, dtype):
    x, w, dy = (library.tensor(array, dtype=dtype, requires_grad=True) for array in arrays)
    y = library.nn.functional.conv2d(x, w, padding=1)
    return [each.detach().numpy() for each in (y, *library.autograd.grad(y, (x, w), dy))]


def main():
    rng = np.random.default_rng(0)
    shapes = (32, 64, 16, 16), (64, 64, 3, 3), (32, 64, 16, 16)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    exact = results(torch, arrays, torch.float64)
    print("| | output | input gradient | weight gradient |\n|---|--:|--:|--:|")
    for name, library, winograd in [("Winograd", minidl, "1"), ("direct", minidl, "0"), ("PyTorch", torch, "0")]:
        os.environ["MINIDL_WINOGRAD"] = winograd
        pairs = zip(results(library, arrays, library.float32), exact, strict=True)
        print(f"| {name} |", *(f"{np.abs(got - want).max() / np.abs(want).max():.0e} |" for got, want in pairs))


if __name__ == "__main__":
    main()
