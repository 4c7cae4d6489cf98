"""Step times of minidl and of the fastest PyTorch on the CPU.

python -m benchmarks.cpu [ROW ...] [--all] [--rounds N] [--alone]

PyTorch runs both eagerly and under torch.compile, with channels_last, fused Adam and a fair allocator, and the faster
of the two counts. Each contender has its own process, and they take turns.
"""

import argparse
import importlib
import math
import platform
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

import minidl
from benchmarks import variants
from benchmarks.contenders import contender
from benchmarks.workloads import INPUT_SHAPES, build
from minidl.backend import seam

MNIST, FEATURE_MAPS = INPUT_SHAPES["cnn"], (64, 3, 32, 32)


class Case(NamedTuple):
    model: Callable  # from torch or minidl to a model
    shape: tuple
    inference: bool = False
    one_label: bool = False  # for each row of characters, and not for each character


def workload(name):
    return Case(lambda lib: build(lib.nn, name), INPUT_SHAPES[name])


def written(norm):
    return Case(lambda lib: variants.cnn_class(lib, norm), MNIST)


def swapped(norm):
    return Case(lambda lib: variants.cnn_with(lib, norm), MNIST)


def stack(*arguments, **options):
    return Case(lambda lib: variants.stack(lib, *arguments, **options), FEATURE_MAPS)


MAIN = {
    "cnn": workload("cnn"),
    "cnn-class": written(variants.built_in_batch_norm),
    "cnn-own-batch": written(variants.own_batch_norm),
    "cnn-own-l1": written(variants.own_l1_norm),
    "resnet20": workload("resnet20"),
    "mlp": workload("mlp"),
    "chars": Case(variants.characters, (32, 3), one_label=True),
    "gpt": Case(lambda lib: variants.transformer(lib, variants.built_in_layer_norm, text=True), (12, 64)),
    "vit": Case(lambda lib: variants.transformer(lib, variants.built_in_layer_norm, text=False), FEATURE_MAPS),
    "vit-own-dyt": Case(lambda lib: variants.transformer(lib, variants.own_dyt, text=False), FEATURE_MAPS),
}
CASES = MAIN | {
    "llama": Case(variants.llama, (9, 75)),
    "unet": Case(variants.unet, (23, 3, 30, 38)),
    "wavenet": Case(variants.wavenet, (21, 2, 205)),
    "resnet9": workload("resnet9"),
    "cnn-group": swapped(lambda nn, shape: nn.GroupNorm(8, shape[0])),
    "cnn-layer": swapped(lambda nn, shape: nn.LayerNorm(shape)),
    "cnn-instance": swapped(lambda nn, shape: nn.InstanceNorm2d(shape[0], affine=True)),
    "cnn-inference": workload("cnn")._replace(inference=True),
    "cnn-frozen-statistics": Case(lambda lib: build(lib.nn, "cnn").eval(), MNIST),
    "cnn-batch-8": workload("cnn")._replace(shape=(8, *MNIST[1:])),
    **{f"stack-{width}-channels": stack(width) for width in (6, 10, 24)},
    "stack-5x5": stack(32, size=5),
    "stack-1x1": stack(64, size=1),
    "stack-stride-2": stack(64, stride=2),
    "stack-depthwise": stack(64, groups=64),
}
NORMS = {name: swapped(lambda nn, shape, name=name: nn.make_norm(name, shape)) for name in minidl.nn.norm_names()}
# The library, and whether the model and its loss are compiled.
CONTENDERS = {
    "minidl": ("minidl", False),
    "compiled": ("minidl", True),
    "PyTorch": ("torch", False),
    "torch.compile": ("torch", True),
}


def make_step(case, library_name, compiled):
    lib, rng = importlib.import_module(library_name), np.random.default_rng(0)
    lib.manual_seed(0)
    model, options = case.model(lib), {}
    images, labels = (
        lib.tensor(rng.standard_normal(case.shape, np.float32)),
        lib.tensor(rng.integers(0, 10, case.shape[0])),
    )
    if len(case.shape) == 2:  # characters, each with the next one as its label
        count = case.shape[0] if case.one_label else math.prod(case.shape)
        images, labels = (lib.tensor(rng.integers(0, 65, shape)) for shape in (case.shape, count))
    if lib is not minidl:
        lib.set_num_threads(minidl.get_num_threads())
        if images.ndim == 4:
            model, images = (each.to(memory_format=lib.channels_last) for each in (model, images))
        options = {"fused": True}
    optimizer = lib.optim.Adam(model.parameters(), lr=1e-3, **options)

    def loss(images, labels):
        return lib.nn.functional.cross_entropy(model(images), labels)

    forward = model.eval() if case.inference else loss
    forward = lib.compile(forward) if compiled else forward

    def train():
        optimizer.zero_grad()
        forward(images, labels).backward()
        optimizer.step()

    def infer():
        with lib.no_grad():
            forward(images)

    return infer if case.inference else train


def seconds(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def serve(pipe, name, library_name, compiled):
    """Warm up, then time a turn of steps whenever asked."""
    step = make_step(CASES[name], library_name, compiled)
    repeats = max(1, min(200, int(0.4 / min(seconds(step) for _ in range(3)))))
    pipe.send([])
    while pipe.recv():
        pipe.send([seconds(step) for _ in range(1 + repeats)][1:])


def measure(name, contenders, rounds):
    """Each contender's median step time. They take turns, so that a noisy spell falls on all of them."""
    with ExitStack() as running:
        pipes, times = {}, {}
        for label in contenders:
            library_name, compiled = CONTENDERS[label]
            process = contender(serve, name, library_name, compiled, is_peer=library_name == "torch")
            pipes[label] = running.enter_context(process)
            times[label] = pipes[label].recv()
        for _ in range(rounds):
            for label, pipe in pipes.items():
                time.sleep(0.15)  # the last contender's threads must stop spinning
                pipe.send(True)
                times[label] += pipe.recv()
    return {label: statistics.median(each) for label, each in times.items()}


def compare_norms(rounds):
    """The compiled step of `cnn` with each built-in norm. They take turns in this process."""
    steps, times = {name: make_step(case, "minidl", True) for name, case in NORMS.items()}, defaultdict(list)
    for _ in range(2 * rounds):
        for name, step in steps.items():
            times[name] += [seconds(step) for _ in range(4)][1:]
    print("\n| compiled cnn with | ms | over batch |\n|---|--:|--:|")
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, median in medians.items():
        print(f"| {name} | {1e3 * median:.1f} | {median / medians['batch']:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(CASES))
    parser.add_argument("--all", action="store_true", help="also other norms, modes and kinds of convolution")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--alone", action="store_true", help="leave PyTorch out")
    options = parser.parse_args()
    if reason := seam.why_not_fast("cpu"):
        parser.error(f"the fast kernels are off: {reason}")
    if unknown := set(options.rows) - set(CASES):
        parser.error(f"there is no row {unknown.pop()}")

    labels = [label for label, (library, _) in CONTENDERS.items() if library == "minidl" or not options.alone]
    print(
        f"{platform.machine()}, {minidl.get_num_threads()} threads. Ratios: plain to eager, compiled to the faster.\n"
    )
    print(f"| step | {' | '.join(f'{label}, ms' for label in labels)} | plain ratio | compiled ratio |")
    print(f"|---|{'--:|' * (len(labels) + 2)}")
    for name in options.rows or (CASES if options.all else MAIN):
        times = measure(name, labels, options.rounds)
        peers = [time for label, time in times.items() if CONTENDERS[label][0] == "torch"]
        ratio = f"{times['minidl'] / times['PyTorch']:.2f} | {times['compiled'] / min(peers):.2f}" if peers else " | "
        print(f"| {name} | {' | '.join(f'{1e3 * each:.4g}' for each in times.values())} | {ratio} |", flush=True)
    if not options.rows:
        compare_norms(options.rounds)


if __name__ == "__main__":
    main()
