"""What data-parallel training costs a step: the bare all-reduce, and a step beside one process on one rank's share.

    mpiexec -n 2 python benchmarks/all_reduce.py

The ranks run the lone steps at the same time, so that both columns see an equally busy machine.
"""

import itertools
import statistics
import time
from dataclasses import replace

import numpy as np
from workloads import INPUT_SHAPES

import minidl
from minidl.data import ImageData, Split
from minidl.training import Settings, Trainer
from minidl.training.parallel import all_reduce, world

WARM_UP, REPEATS, SHARE = 3, 15, 64


def milliseconds(calls, comm):
    """The median time of each call, taken in turns."""
    times = [[] for _ in calls]
    for _, (call, seen) in itertools.product(range(WARM_UP + REPEATS), zip(calls, times, strict=True)):
        comm.Barrier()
        start = time.perf_counter()
        call()
        seen.append(comm.allreduce(time.perf_counter() - start, op=max))
    return [1e3 * statistics.median(seen[WARM_UP:]) for seen in times]


def row(model, comm):
    rng, count = np.random.default_rng(0), SHARE * comm.size * (WARM_UP + REPEATS + 1)
    split = Split(rng.integers(256, size=(count, *INPUT_SHAPES[model][1:]), dtype=np.uint8), np.arange(count) % 10)
    data = ImageData(split, split, list("0123456789"))
    whole = Settings(model=model, batch_size=SHARE * comm.size)
    trainers = [
        Trainer(replace(whole, batch_size=SHARE), data),
        Trainer(whole, data, comm),
        Trainer(replace(whole, norm="sync"), data, comm),
    ]
    flat = minidl.zeros(sum(p.numel() for p in trainers[0].model.parameters()))
    calls = [lambda: all_reduce(flat, comm), *(trainer.steps().__next__ for trainer in trainers)]
    bare, alone, together, synced = milliseconds(calls, comm)
    cells = [f"{4e-6 * flat.numel():.1f} MB", *(f"{ms:.2f} ms" for ms in (bare, alone, together, synced))]
    return f"| {model} | {' | '.join(cells)} | {comm.size * alone / together:.2f} |"


def main():
    comm = world()
    if comm is None:
        raise SystemExit("run this under mpiexec, with 2 ranks or more")
    rows = [row(model, comm) for model in ("mlp", "cnn", "resnet20")]
    if comm.rank == 0:
        print(f"{comm.size} ranks of {minidl.get_num_threads()} threads, {SHARE} images a rank\n")
        print("| model | gradients | all-reduce | step alone | step together | with `sync` | speed-up over one rank |")
        print("|---" * 7 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
