"""Milliseconds for a training step on the GPU, beside PyTorch's: python -m benchmarks.gpu [workload ...]

PyTorch gets channels_last, cuDNN autotuning and fused Adam. Both sides use TF32 in float32 convolutions, and autocast
without loss scaling for float16. minidl's captured time includes copying the batch in and the loss out. The columns
"compiled" and "torch compile" are in a graph too. `cnn-own-batch` has a batch norm written in plain tensor ops.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks import variants, workloads

INPUT_SHAPES = workloads.INPUT_SHAPES | {"cnn-own-batch": workloads.INPUT_SHAPES["cnn"]}
DTYPES = ("float32", "float16")
COLUMNS = ("first step (s)", "uncaptured", "torch eager", "captured", "torch graph", "compiled", "torch compile")
RATIOS = (("uncaptured", "torch eager"), ("captured", "torch graph"), ("compiled", "torch compile"))


def build(library, name):
    if name == "cnn-own-batch":
        return variants.cnn_class(library, variants.own_batch_norm)
    return workloads.build(library.nn, name)


def milliseconds(step, wait, calls=20, rounds=5):
    """The median over `rounds`, the first of which warms up and is left out."""
    times = []
    for _ in range(1 + rounds):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        wait()
        times.append((time.perf_counter() - start) / calls * 1e3)
    return statistics.median(times[1:])


def time_minidl(name, dtype):
    import minidl

    model, x = build(minidl, name).cuda(), minidl.randn(INPUT_SHAPES[name]).cuda()
    labels, optimizer = minidl.randint(10, (len(x),)).cuda(), minidl.optim.Adam(model.parameters())

    def step(x, labels, model=model):
        optimizer.zero_grad()
        with minidl.autocast(enabled=dtype == "float16"):
            loss = minidl.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss

    start = time.perf_counter()
    step(x, labels).item()
    first_step, captured = time.perf_counter() - start, minidl.capture(step)
    compiled = minidl.capture(partial(step, model=minidl.compile(model)))
    return {
        "first step (s)": first_step,
        "uncaptured": milliseconds(lambda: step(x, labels), minidl.cuda.synchronize, calls=5),
        "captured": milliseconds(lambda: captured(x, labels), minidl.cuda.synchronize),
        "compiled": milliseconds(lambda: compiled(x, labels), minidl.cuda.synchronize),
    }


def time_torch(name, dtype, only_compile=False):
    import torch

    torch.backends.cudnn.benchmark = True
    torch.cuda.set_stream(torch.cuda.Stream())
    model = build(torch, name).cuda().to(memory_format=torch.channels_last)
    x = torch.randn(INPUT_SHAPES[name], device="cuda").contiguous(memory_format=torch.channels_last)
    labels = torch.randint(10, (len(x),), device="cuda")
    optimizer = torch.optim.Adam(model.parameters(), fused=True, capturable=True)

    def forward():
        with torch.autocast("cuda", torch.float16, enabled=dtype == "float16", cache_enabled=False):
            return torch.nn.functional.cross_entropy(model(x), labels)

    def step(loss=forward):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    def replay_of(loss):
        for _ in range(3):
            step(loss)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            step(loss)
        return graph.replay

    if only_compile:
        step(torch.compile(forward))
        return {}
    steps = {"torch eager": step, "torch graph": replay_of(forward), "torch compile": replay_of(torch.compile(forward))}
    return {column: milliseconds(run, torch.cuda.synchronize) for column, run in steps.items()}


def in_own_process(side, case):
    """A worker's times. One that fails has printed why, and leaves its cells empty."""
    command = [sys.executable, "-m", "benchmarks.gpu", case[0], "--worker", side, case[1]]
    worker = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    return {} if worker.returncode else json.loads(worker.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(INPUT_SHAPES))
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.workloads) - INPUT_SHAPES.keys():
        parser.error(f"there is no workload {min(unknown)}; choose from {', '.join(INPUT_SHAPES)}")
    if options.worker:
        side, dtype = options.worker
        case = options.workloads[0], dtype
        print(json.dumps(time_minidl(*case) if side == "minidl" else time_torch(*case, only_compile=side == "compile")))
        return

    from minidl import cuda

    print(*(f"{part}: {value}" for part, value in cuda.describe().items()), sep="\n")
    if not cuda.is_available():
        sys.exit(1)
    rows = {(name, dtype): {} for name in options.workloads for dtype in DTYPES}
    for case, row in rows.items():
        row.update(in_own_process("minidl", case))
    if importlib.util.find_spec("torch"):
        with ThreadPoolExecutor(os.cpu_count()) as pool:  # side by side, to fill torch.compile's cache
            list(pool.map(partial(in_own_process, "compile"), rows))
        for case, row in rows.items():
            row.update(in_own_process("torch", case))

    headings = ["workload", "dtype", *COLUMNS, *(f"{ours} / {theirs}" for ours, theirs in RATIOS)]
    print("|", " | ".join(headings), "|\n" + "|---" * len(headings) + "|")
    for case, row in rows.items():
        times = [f"{row[column]:.3g}" if column in row else "" for column in COLUMNS]
        ratios = [f"{row[ours] / row[theirs]:.2f}" if {ours, theirs} <= row.keys() else "" for ours, theirs in RATIOS]
        print("|", " | ".join([*case, *times, *ratios]), "|")
    if not all("captured" in row for row in rows.values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
