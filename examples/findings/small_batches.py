"""Does batch norm fall off at tiny batches while group norm holds? (Wu and He, arXiv:1803.08494)

They trained ResNet-50 on ImageNet. This trains `cnn` and `mlp` on the bundled sample, with SGD and a learning rate in
proportion to the batch size. In `cnn` a channel's statistics pool hundreds of pixels even at batch size 2; in `mlp`
they rest on the batch alone.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from minidl import lab

NORMS = ("batch", "group")
LR_AT_BATCH_32 = 0.02

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("findings/small-batches"), help="where to write")
parser.add_argument("--small", action="store_true", help="a few steps only, to see that it runs")
args = parser.parse_args()
if args.small:
    models, batch_sizes, size = ["mlp"], [2, 32], {"seeds": 1, "epochs": 1, "limit": 128, "image_size": 8}
else:
    models, batch_sizes, size = ["cnn", "mlp"], [2, 4, 8, 32], {"seeds": 3, "epochs": 2}


def errors(model, batch_size):
    """For each norm, the test error of each seed, in percent. NaN stands for a run that did not finish."""
    lr, out = LR_AT_BATCH_32 * batch_size / 32, args.out / f"{model}-{batch_size}"
    runs = lab.compare(NORMS, batch_sizes=[batch_size], lrs=[lr], model=model, optimizer="sgd", out=out, **size).runs
    return [100 - 100 * np.array([run.test_accuracy for run in runs if run.norm == norm], float) for norm in NORMS]


results = {model: np.array([errors(model, batch_size) for batch_size in batch_sizes]) for model in models}

figure = Figure(figsize=(4 * len(models), 3.2), layout="constrained")
print("test error in %: the mean over seeds (lowest to highest)")
for model, axes in zip(models, figure.subplots(1, len(models), squeeze=False)[0], strict=True):
    for norm, error in zip(NORMS, results[model].swapaxes(0, 1), strict=True):
        for batch_size, seeds in zip(batch_sizes, error, strict=True):
            spread = f"({seeds.min():.1f} to {seeds.max():.1f})"
            print(f"{model}  {norm} norm  batch size {batch_size:2}  {seeds.mean():4.1f} {spread}")
        axes.plot(batch_sizes, error.mean(1), "o-", label=f"{norm} norm")
        axes.fill_between(batch_sizes, error.min(1), error.max(1), alpha=0.2)
    axes.set(title=model, xscale="log", xlabel="batch size", ylabel="test error, %")
    axes.set_xticks(batch_sizes, batch_sizes)
    axes.minorticks_off()
    axes.legend()
figure.savefig(args.out / "small-batches.png")
print(f"The plot is {args.out / 'small-batches.png'}")
