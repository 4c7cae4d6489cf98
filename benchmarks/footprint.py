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
from benchmarks import variants
from benchmarks.workloads import INPUT_SHAPES, build
is_text = "{workload}" == "gpt"
norm = variants.built_in_layer_norm
model = variants.transformer(library, norm, True) if is_text else build(library.nn, "{workload}")
model = library.compile(model) if {compiled} else model
optimizer = library.optim.Adam(model.parameters())
for step, batch in enumerate({batches}):
    images = library.randint(65, (batch, 64)) if is_text else library.randn(batch, *INPUT_SHAPES["{workload}"][1:])
    labels = library.randint(10, (64 * batch if is_text else batch,))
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
    print("\n| first step, s | no cache | cached | compiled, no cache | compiled, cached |\n|---|--:|--:|--:|--:|")
    for workload, batch in ("cnn", 128), ("resnet20", 128), ("gpt", 12):
        times = []
        for compiled in (False, True):
            with tempfile.TemporaryDirectory() as cache:
                times += [train("minidl", workload, [batch], compiled, MINIDL_CACHE_DIR=cache)[0][1] for _ in range(2)]
        print(f"| {workload} | {' | '.join(f'{each:.1f}' for each in times)} |", flush=True)

    print("\n| peak memory of the process, MiB | minidl | compiled | PyTorch |\n|---|--:|--:|--:|")
    for workload, batch in [
        ("mlp", 128),
        ("cnn", 128),
        ("cnn", 1280),
        ("resnet20", 128),
        ("resnet20", 1280),
        ("resnet9", 512),
        ("gpt", 128),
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
