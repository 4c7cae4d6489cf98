"""What could make compiled code slow to start: depth, long loops, many pools, and a new length. Each has no cache.

python -m benchmarks.cliffs
"""

import os
import statistics
import subprocess
import sys
import tempfile

import minidl
from benchmarks.cpu import seconds
from minidl import nn
from minidl.backend import seam
from minidl.layers import functional as F


def blocks(count):
    layers = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, "gelu", batch_first=True) for _ in range(count)]
    return nn.Sequential(*layers), minidl.randn(2, 64, 128)


def loop(with_product):
    weight = nn.Parameter(0.05 * minidl.randn(128, 128))

    def function(x):
        h = x
        for _ in range(300):
            h = ((h @ weight if with_product else h * weight[0]) + x).tanh()
        return h

    return function, minidl.randn(64, 128)


def pools(x):
    for _ in range(5):
        x = F.max_pool2d((x * 1.5).relu(), 2)
    return x


CASES = {
    "4 blocks": lambda: blocks(4),
    "48 blocks": lambda: blocks(48),
    "a loop of 300 steps": lambda: loop(False),
    "the same with a product": lambda: loop(True),
    "a stack of 300": lambda: (lambda x: minidl.stack([x * i for i in range(300)]).tanh(), minidl.randn(64, 128)),
    "five pools": lambda: (pools, minidl.randn(16, 16, 64, 64)),
}


def row(name):
    function, x = CASES[name]()
    assert not seam.why_not_fast("cpu")
    compiled, x = minidl.compile(function), x.requires_grad_()
    steps = [lambda each=each: each(x).sum().backward() for each in (compiled, function)]
    first = seconds(steps[0])
    turns = [[seconds(step) for step in steps] for _ in range(15)]
    compiled, plain = (1e3 * statistics.median(times) for times in zip(*turns, strict=True))
    print(f"| {name} | {first:.2f} | {compiled:.1f} | {plain:.1f} |")


def new_lengths():
    layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)

    def step(length):
        return seconds(lambda: layer(minidl.randn(16, length, 128)).sum().backward())

    step(64), step(63)
    ratios = [step(length) / statistics.median(step(length) for _ in range(3)) for length in range(33, 63)]
    print(f"\nA plain TransformerEncoderLayer at a new length, over a known one: {statistics.median(ratios):.2f}")
    print(f"The worst of {len(ratios)} lengths: {max(ratios):.2f}")


if __name__ == "__main__":
    if sys.argv[1:]:
        row(sys.argv[1]) if sys.argv[1] in CASES else new_lengths()
    else:
        print("| forward and backward | first call, s | compiled, ms | plain, ms |\n|---|--:|--:|--:|", flush=True)
        for name in [*CASES, "new lengths"]:
            with tempfile.TemporaryDirectory() as cache:
                command = [sys.executable, "-m", "benchmarks.cliffs", name]
                subprocess.run(command, env=os.environ | {"MINIDL_CACHE_DIR": cache}, check=True)
