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
optimizer = library.optim.Adam(model.parameters())
for step, batch in enumerate({batches}):
    images, labels = library.randn(batch, *INPUT_SHAPES["{workload}"][1:]), library.randint(10, (batch,))
    start = time.perf_counter()
    optimizer.zero_grad()
    library.nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, time.perf_counter() - start)
"""
IMPORT = "import time; start = time.perf_counter(); import minidl; print(time.perf_counter() - start)"


def python(code, **environment):
    """The numbers that a program prints, line by line."""
    result = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, check=True)
    return [[float(word) for word in line.split()] for line in result.stdout.splitlines()]


def train(library, workload, batches, **environment):
    """Peak MiB so far and seconds, for each step."""
    return python(TRAIN.format(library=library, workload=workload, batches=batches), **environment)


def main():
    print(f"import minidl: {sorted(python(IMPORT)[0][0] for _ in range(5))[2]:.2f} s")
    for workload in ("cnn", "resnet20"):
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (train("minidl", workload, [128], NUMBA_CACHE_DIR=cache)[0][1] for _ in range(2))
        print(f"first {workload} step: {cold:.1f} s compiling, {warm:.1f} s from the cache")
        train("minidl", workload, [128])  # fills the usual cache, so that no row below includes the compiler

    print("\n| peak memory of the process, MiB | minidl | PyTorch |\n|---|--:|--:|")
    for workload, batch in [
        ("mlp", 128),
        ("cnn", 128),
        ("cnn", 1280),
        ("resnet20", 128),
        ("resnet20", 1280),
        ("resnet9", 512),
    ]:
        ours, theirs = (train(library, workload, [batch] * 3)[-1][0] for library in ("minidl", "torch"))
        print(f"| {workload}, batch {batch} | {ours:.0f} | {theirs:.0f} |", flush=True)

    steady = train("minidl", "cnn", "[128] * 1000")
    varying = train("minidl", "cnn", "[128] + [2 + step * 37 % 127 for step in range(999)]")
    for name, steps in [("batch 128", steady), ("batches from 2 to 128", varying)]:
        print(f"\ncnn, {name}: " + ", ".join(f"{steps[n - 1][0]:.0f} MiB by step {n}" for n in (10, 100, 1000)), end="")
    print()


if __name__ == "__main__":
    main()
