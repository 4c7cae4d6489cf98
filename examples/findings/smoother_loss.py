"""Does batch norm tolerate larger learning rates, and smooth the loss? (Santurkar et al., arXiv:1805.11604)

They trained a VGG network on CIFAR-10. This trains `cnn` on the bundled sample, with batch norm and with none, using
SGD at a constant rate. First it sweeps the rate. Then, at one that suits both, it looks ahead along the gradient
every few steps: the less the loss and the gradient change on the way, the smoother the loss.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from minidl import lab
from minidl.training import Settings, Trainer

NORMS = ("batch", "none")
LR = 0.03
LOOK_AHEAD = LR * np.array([0.5, 1, 2, 4, 8])
MEASURES = ("range of the loss", "largest gradient change", "gradient change / distance")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", type=Path, default=Path("findings/smoother-loss"), help="where to write")
parser.add_argument("--small", action="store_true", help="a few steps only, to see that it runs")
args = parser.parse_args()
recipe = {"optimizer": "sgd", "schedule": "constant"}
if args.small:
    seeds, lrs, probe_every = 1, [0.01, 1.0], 1
    recipe |= {"epochs": 1, "limit": 256, "image_size": 4}
else:
    seeds, lrs, probe_every = 3, [0.003, 0.01, 0.03, 0.1, 0.3, 1.0], 4
    recipe |= {"epochs": 4}


def landscape(norm, seed):
    """MEASURES at every few steps of one run, and the top Hessian eigenvalue at its end."""
    trainer, rows = Trainer(Settings(norm=norm, lr=LR, seed=seed, **recipe)), []
    for _ in trainer.steps():
        if trainer.steps_done % probe_every == 0:
            batch = next(trainer.batches.starting_at(trainer.steps_done))  # the one that the next step will see
            path = lab.along_gradient(trainer.model.train(), *batch, LOOK_AHEAD)
            per_distance = path.gradient_changes / (path.steps * path.gradient_norm)
            rows.append([np.ptp(path.losses), path.gradient_changes.max(), per_distance.max()])
    return rows, lab.top_hessian_eigenvalue(trainer.model.train(), *batch, tolerance=0.01)


comparison = lab.compare(NORMS, lrs=lrs, seeds=seeds, out=args.out, **recipe)
print(comparison, end="\n\n")

figure = Figure(figsize=(8, 5.6), layout="constrained")
accuracy_axes, *measure_axes = figure.subplots(2, 2).flat
for colour, norm in zip(("C0", "C1"), NORMS, strict=True):
    # A run that diverged is drawn at 0.
    accuracy = np.reshape([100 * (run.test_accuracy or 0) for run in comparison.runs if run.norm == norm], (-1, seeds))
    accuracy_axes.plot(lrs, accuracy.mean(1), "o-", color=colour, label=f"norm: {norm}")
    accuracy_axes.fill_between(lrs, accuracy.min(1), accuracy.max(1), color=colour, alpha=0.2)

    rows, eigenvalues = zip(*(landscape(norm, seed) for seed in range(seeds)), strict=True)
    for name, axes, values in zip(MEASURES, measure_axes, np.moveaxis(rows, 2, 0), strict=True):
        print(f"norm {norm}: {name}, each seed's median: {', '.join(f'{v:.3g}' for v in np.median(values, axis=1))}")
        axes.plot(probe_every * np.arange(1, values.shape[1] + 1), values.T, color=colour, alpha=0.7, linewidth=1)
        axes.set(xlabel=f"step, at learning rate {LR}", ylabel=name, yscale="log")
    print(f"norm {norm}: top Hessian eigenvalue at the end: {', '.join(f'{value:.3g}' for value in eigenvalues)}")
accuracy_axes.set(xscale="log", xlabel="learning rate", ylabel="test accuracy, % (0 if diverged)")
accuracy_axes.legend()
figure.savefig(args.out / "smoother-loss.png")
print(f"The plot is {args.out / 'smoother-loss.png'}")
