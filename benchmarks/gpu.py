"""Milliseconds for a training step on the GPU, beside PyTorch's: python benchmarks/gpu.py [workload ...]

PyTorch gets channels_last, cuDNN autotuning and fused Adam. Both sides use TF32 in float32 convolutions, and autocast
without loss scaling for float16. minidl's captured time includes copying the batch in and the loss out.
"""

import argparse
import importlib.util
import json
import statistics
import subprocess
import sys
import time

from workloads import INPUT_SHAPES, build

DTYPES = ("float32", "float16")
COLUMNS = ("first step (s)", "uncaptured", "torch eager", "captured", "torch graph", "torch compile")
RATIOS = (("uncaptured", "torch eager"), ("captured", "torch graph"), ("captured", "torch compile"))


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

    model, x = build(minidl.nn, name).cuda(), minidl.randn(INPUT_SHAPES[name]).cuda()
    labels, optimizer = minidl.randint(10, (len(x),)).cuda(), minidl.optim.Adam(model.parameters())

    def step(x, labels):
        optimizer.zero_grad()
        with minidl.autocast(enabled=dtype == "float16"):
            loss = minidl.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss

    start = time.perf_counter()
    step(x, labels).item()
    first_step, captured = time.perf_counter() - start, minidl.capture(step)
    return {
        "first step (s)": first_step,
        "uncaptured": milliseconds(lambda: step(x, labels), minidl.cuda.synchronize, calls=5),
        "captured": milliseconds(lambda: captured(x, labels), minidl.cuda.synchronize),
    }


def time_torch(name, dtype, only_compile=False):
    import torch

    torch.backends.cudnn.benchmark = True
    torch.cuda.set_stream(torch.cuda.Stream())
    model = build(torch.nn, name).cuda().to(memory_format=torch.channels_last)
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


def start_worker(side, name, dtype):
    command = [sys.executable, __file__, name, "--worker", side, dtype]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def result_of(worker):
    """A worker's times. One that fails has printed why, and leaves its cells empty."""
    output = worker.communicate()[0]
    return {} if worker.returncode else json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(INPUT_SHAPES))
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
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
        row.update(result_of(start_worker("minidl", *case)))
    if importlib.util.find_spec("torch"):
        for worker in [start_worker("compile", *case) for case in rows]:  # all at once, to fill torch.compile's cache
            result_of(worker)
        for case, row in rows.items():
            row.update(result_of(start_worker("torch", *case)))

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
