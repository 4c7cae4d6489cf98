"""Step times of minidl and PyTorch on the CPU, interleaved in one process.

python -m benchmarks.cpu [WORD ...] [--rounds N] [--plot FILE]

Words choose the rows whose names contain them. "Tuned" PyTorch has channels_last and fused Adam.
"""

import argparse
import contextlib
import copy
import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

import minidl
from benchmarks import variants
from benchmarks.flops import peak_flops, step_flops
from benchmarks.workloads import INPUT_SHAPES, build
from minidl.backend import seam

MNIST, FEATURE_MAPS = INPUT_SHAPES["cnn"], (64, 3, 32, 32)


@dataclass
class Case:
    name: str
    model: Callable  # from torch.nn or minidl.nn to a model
    shape: tuple
    limit: float  # of minidl's time over tuned PyTorch's, or over default PyTorch's for the reference
    inference: bool = False
    reference: bool = False


def workload(name):
    return lambda nn: build(nn, name)


CASES = [
    Case("cnn", workload("cnn"), MNIST, 0.65),
    Case("resnet9", workload("resnet9"), INPUT_SHAPES["resnet9"], 0.65),
    Case("resnet20", workload("resnet20"), INPUT_SHAPES["resnet20"], 0.8),
    Case("mlp", workload("mlp"), MNIST, 0.9),
    Case("cnn as a class, unfused", variants.unfused_cnn, MNIST, 0.85),
    Case("cnn, group norm", variants.cnn_with(lambda nn, shape: nn.GroupNorm(8, shape[0])), MNIST, 0.9),
    Case("cnn, layer norm", variants.cnn_with(lambda nn, shape: nn.LayerNorm(shape)), MNIST, 0.9),
    Case("cnn, instance norm", variants.cnn_with(lambda nn, s: nn.InstanceNorm2d(s[0], affine=True)), MNIST, 0.9),
    Case("cnn, eval mode, forward", workload("cnn"), MNIST, 0.9, inference=True),
    Case("cnn, eval mode, training", lambda nn: build(nn, "cnn").eval(), MNIST, 0.9),
    Case("cnn, batch 8", workload("cnn"), (8, *MNIST[1:]), 0.9),
    Case("cnn, reference kernels", workload("cnn"), MNIST, 2.5, reference=True),
    *(Case(f"stack, {width} channels", variants.stack(width), FEATURE_MAPS, 1.5) for width in (6, 10, 24)),
    Case("stack, 5x5", variants.stack(32, size=5), FEATURE_MAPS, 1.5),
    Case("stack, 1x1", variants.stack(64, size=1), FEATURE_MAPS, 1.5),
    Case("stack, stride 2", variants.stack(64, stride=2), FEATURE_MAPS, 1.5),
    Case("stack, depthwise", variants.stack(64, groups=64), FEATURE_MAPS, 1.5),
]


def make_step(library, model, images, labels, case, **adam_options):
    optimizer = library.optim.Adam(model.parameters(), lr=1e-3, **adam_options)

    def train():
        optimizer.zero_grad()
        library.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    def infer():
        with library.no_grad():
            model(images)

    if case.inference:
        model.eval()
    return infer if case.inference else train


def make_steps(case):
    """The same model, weights and batch in minidl, tuned PyTorch and default PyTorch."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    batch = rng.standard_normal(case.shape, np.float32), rng.integers(0, 10, case.shape[0])
    theirs, ours = case.model(torch.nn), case.model(minidl.nn)
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    images, labels = map(torch.tensor, batch)
    layout = {"memory_format": torch.channels_last}
    return {
        "minidl": make_step(minidl, ours, *map(minidl.tensor, batch), case),
        "tuned": make_step(torch, copy.deepcopy(theirs).to(**layout), images.to(**layout), labels, case, fused=True),
        "default": make_step(torch, theirs, images, labels, case),
    }


def seconds(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def measure(case, rounds):
    """Each runner's median step time. They take turns, so that a noisy spell falls on all of them."""
    steps, times = make_steps(case), {}
    with seam.reference_kernels() if case.reference else contextlib.nullcontext():
        for step in steps.values():
            step()
        repeats = min(100, int(0.3 / seconds(steps["minidl"])))
        for _ in range(rounds if repeats else (rounds + 1) // 2):
            for name, step in steps.items():
                time.sleep(0.15)  # the last runner's threads must stop spinning
                if repeats:
                    step()
                times.setdefault(name, []).extend(seconds(step) for _ in range(max(repeats, 1)))
    return {name: statistics.median(each) for name, each in times.items()}


def plot(ratios, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 1 + 0.27 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(ratios), list(ratios.values()), color="#2b6590")
    axes.bar_label(bars, fmt="%.2f", padding=-26, color="white")
    axes.axvline(1, color="black", linewidth=1, zorder=0)
    axes.set(
        xlabel="minidl's step time over tuned PyTorch's (lower is faster)", xlim=(0, 1.05 * max(1, *ratios.values()))
    )
    axes.invert_yaxis()
    axes.margins(y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot")
    options = parser.parse_args()
    if reason := seam.why_not_fast("cpu"):
        parser.error(f"the fast kernels are off: {reason}")

    torch.set_num_threads(minidl.get_num_threads())
    peak, ratios = peak_flops(), {}
    print(f"{platform.machine()}, {minidl.get_num_threads()} threads, torch {torch.__version__}", end=", ")
    print(f"peak {peak / 1e9:.0f} GFLOP/s\n")
    print("| step | minidl, ms | tuned, ms | default, ms | over tuned | over default | at most | share of peak |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for case in CASES:
        if options.words and not any(word in case.name for word in options.words):
            continue
        ours, tuned, default = measure(case, options.rounds).values()
        judged = ours / (default if case.reference else tuned)
        limit = f"{case.limit}{' of default' * case.reference}{', MISSED' * (judged > case.limit)}"
        share = step_flops(case.model(minidl.nn), case.shape, case.inference) / ours / peak
        times = " | ".join(
            f"{1e3 * each:.{2 if each < 0.01 else 1 if each < 0.1 else 0}f}" for each in (ours, tuned, default)
        )
        print(
            f"| {case.name} | {times} | {ours / tuned:.2f} | {ours / default:.2f} | {limit} | {share:.0%} |", flush=True
        )
        if not case.reference:
            ratios[case.name] = ours / tuned
    if options.plot:
        plot(ratios, options.plot)


if __name__ == "__main__":
    main()
