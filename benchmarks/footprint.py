"""Peak memory, import time and compilation time, each in a fresh process. Linux only.

python -m benchmarks.footprint
"""

import os
import subprocess
import sys
import tempfile

TRAIN = """
import resource, sys, time
import {library} as library
from benchmarks.workloads import INPUT_SHAPES, build
model = build(library.nn, "{workload}")
model = library.compile(model) if {compiled} else model
optimizer = library.optim.Adam(model.parameters())
for step, batch in enumerate({batches}):
    images, labels = library.randn(batch, *INPUT_SHAPES["{workload}"][1:]), library.randint(10, (batch,))
    start = time.perf_counter()
    optimizer.zero_grad()
    library.nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, time.perf_counter() - start)
"""
SHAPES = """
import resource, minidl
norm = minidl.compile(lambda x: x / (x.abs().mean(1, keepdim=True) + 1e-5))
for width in range(1200, 200, -1):
    norm(minidl.randn(32, width, requires_grad=True)).sum().backward()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""
IMPORT = "import time; start = time.perf_counter(); import minidl; print(time.perf_counter() - start)"


def python(code, **environment):
    """The numbers that a program prints, line by line."""
    result = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, check=True)
    return [[float(word) for word in line.split()] for line in result.stdout.splitlines()]


def train(library, workload, batches, compiled=False, **environment):
    """Peak MiB so far and seconds, for each step."""
    return python(TRAIN.format(library=library, workload=workload, batches=batches, compiled=compiled), **environment)


def main():
    print(f"import minidl: {sorted(python(IMPORT)[0][0] for _ in range(5))[2]:.2f} s")
    for workload in ("cnn", "resnet20"):
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (train("minidl", workload, [128], NUMBA_CACHE_DIR=cache)[0][1] for _ in range(2))
        train("minidl", workload, [128])  # fills the usual cache, so that no row below includes Numba's compiler
        compiled = train("minidl", workload, [128], compiled=True)[0][1]
        print(f"first {workload} step: {cold:.1f} s; {warm:.1f} s with cached kernels; {compiled:.1f} s if compiled")

    print("\n| peak memory of the process, MiB | minidl | compiled | PyTorch |\n|---|--:|--:|--:|")
    for workload, batch in [
        ("mlp", 128),
        ("cnn", 128),
        ("cnn", 1280),
        ("resnet20", 128),
        ("resnet20", 1280),
        ("resnet9", 512),
    ]:
        contenders = ("minidl", False), ("minidl", True), ("torch", False)
        peaks = [train(library, workload, [batch] * 3, compiled)[-1][0] for library, compiled in contenders]
        print(f"| {workload}, batch {batch} | {' | '.join(f'{peak:.0f}' for peak in peaks)} |", flush=True)

    steady = train("minidl", "cnn", "[128] * 1000", compiled=True)
    varying = train("minidl", "cnn", "[128] + [2 + step * 37 % 127 for step in range(999)]", compiled=True)
    runs = {"cnn, batch 128": steady, "cnn, batches from 2 to 128": varying, "a new shape each step": python(SHAPES)}
    for name, steps in runs.items():
        print(f"\n{name}: " + ", ".join(f"{steps[n - 1][0]:.0f} MiB by step {n}" for n in (10, 500, 1000)), end="")
    print()


if __name__ == "__main__":
    main()
