"""The gradient of each of 128 samples for `cnn` with group norm: by `vmap(grad(...))`, by a loop, and by torch.func.

python -m benchmarks.per_sample
"""

import importlib
import statistics
import time
from contextlib import ExitStack

import numpy as np

import minidl
from benchmarks.contenders import contender
from benchmarks.cpu import CASES, seconds

CONTENDERS = {"vmap": ("minidl", False), "a loop": ("minidl", True), "torch.func": ("torch", False)}


def serve(pipe, library_name, loops):
    lib, case, rng = importlib.import_module(library_name), CASES["cnn-group"], np.random.default_rng(0)
    lib.set_num_threads(minidl.get_num_threads())
    model, images = case.model(lib), lib.tensor(rng.standard_normal(case.shape, np.float32))
    labels, weights = lib.tensor(rng.integers(0, 10, len(images))), dict(model.named_parameters())
    weights = weights if loops else {name: weight.detach() for name, weight in weights.items()}

    def loss(weights, image, label):
        return lib.nn.functional.cross_entropy(lib.func.functional_call(model, weights, image[None]), label[None])

    def work():
        if not loops:
            return lib.func.vmap(lib.func.grad(loss), (None, 0, 0))(weights, images, labels)
        losses = (
            lib.nn.functional.cross_entropy(model(x), y) for x, y in zip(images.split(1), labels.split(1), strict=True)
        )
        return [lib.stack(each) for each in zip(*(lib.autograd.grad(y, weights.values()) for y in losses), strict=True)]

    while pipe.recv():
        pipe.send([seconds(work) for _ in range(4)][1:])


def main():
    with ExitStack() as running:
        pipes = {
            label: running.enter_context(contender(serve, *how, is_peer=how[0] == "torch"))
            for label, how in CONTENDERS.items()
        }
        times = {label: [] for label in pipes}
        for _ in range(5):
            for label, pipe in pipes.items():
                time.sleep(0.15)  # the last contender's threads must stop spinning
                pipe.send(True)
                times[label] += pipe.recv()
    for label, each in times.items():
        print(f"{label}: {1e3 * statistics.median(each):.0f} ms")


if __name__ == "__main__":
    main()
