"""The CIFAR-10 speed run: Keller Jordan's airbench recipe with Muon (arXiv:2404.00498), and a narrower one for a CPU.

python examples/cifar10_speedrun.py                   # downloads the data once; or give --data PATH
python examples/cifar10_speedrun.py --preset gpu

The clock covers the whitening, augmentation, training and the test, but not reading the data or a warm-up.
"""

import argparse
import itertools
import math
import time
from dataclasses import dataclass, replace

import numpy as np
from minidl.nn import functional as F
from tqdm import tqdm

import minidl
from minidl import nn, optim

MEAN, STD = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
SHIFT = 2  # pixels, each way
WHITENING_IMAGES = 5000
WHITENING_SHARE = 3 / 8  # of the steps, after which the whitening's bias is frozen


@dataclass(frozen=True)
class Recipe:
    widths: tuple[int, int, int] = (64, 256, 256)
    batch_size: int = 2000
    epochs: float = 8
    muon_lr: float = 0.24
    head_lr: float = 0.67  # this and the next are for a loss that is summed over the batch
    bias_lr: float = 0.053
    device: str = "cuda"
    dtype: str = "float16"

    @property
    def decay(self):
        """The share of a bias or of the head that a step at the full rate takes away."""
        return 2e-6 * self.batch_size

    def steps(self, images):
        return math.ceil(self.epochs * (images // self.batch_size))


PRESETS = {
    "gpu": Recipe(),
    "cpu": Recipe(widths=(32, 96, 128), batch_size=250, epochs=7, muon_lr=0.1, device="cpu", dtype="float32"),
}


class Net(nn.Module):
    """Pixels from 0 to 255, (N, 3, 32, 32) -> scores (N, classes)."""

    def __init__(self, widths, classes):
        self.register_buffer("mean", 255 * minidl.tensor(MEAN).view(3, 1, 1))
        self.register_buffer("std", 255 * minidl.tensor(STD).view(3, 1, 1))
        self.whiten = nn.Conv2d(3, 24, 2)
        self.whiten.weight.requires_grad = False
        self.blocks = nn.Sequential(*(block(*pair) for pair in itertools.pairwise((24, *widths))))
        self.head = nn.Linear(widths[-1], classes, bias=False)
        self.head.weight.data /= self.head.weight.data.std()

    def normalized(self, images):
        return (images.to(self.mean.dtype) - self.mean) / self.std

    def forward(self, images):
        x = self.blocks(F.gelu(self.whiten(self.normalized(images))))
        return self.head(F.max_pool2d(x, 3).flatten(1)) / self.head.in_features

    def fit_whitening(self, images):
        """The filters become the principal directions of the 2x2 patches at unit variance, and their negatives."""
        x = self.normalized(images).transpose(0, 1)
        corners = [x[:, :, i : i + 31, j : j + 31] for i in range(2) for j in range(2)]
        patches = minidl.stack(corners, 1).reshape(12, -1)
        variances, directions = np.linalg.eigh((patches @ patches.T).cpu().numpy() / patches.shape[1])
        filters = minidl.tensor(directions / np.sqrt(variances + 5e-4)).T.reshape(12, 3, 2, 2)
        self.whiten.weight.data.copy_(minidl.cat([filters, -filters]))


def block(inputs, width):
    first, second = convolution(inputs, width), convolution(width, width)
    return nn.Sequential(first, nn.MaxPool2d(2), norm(width), nn.GELU(), second, norm(width), nn.GELU())


def convolution(inputs, width):
    """Its first filters start by passing the input on unchanged."""
    layer = nn.Conv2d(inputs, width, 3, padding=1, bias=False)
    layer.weight.data[:inputs] = 0
    layer.weight.data[:inputs, :, 1, 1] = minidl.eye(inputs)
    return layer


def norm(width):
    layer = nn.BatchNorm2d(width, eps=1e-12, momentum=0.4)
    layer.weight.requires_grad = False
    return layer


def batches(images, labels, size, rng):
    """Shuffled and shifted batches without end. Each image is mirrored in every second epoch."""
    mirrored = minidl.tensor(rng.random((len(images), 1, 1, 1)) < 0.5, device=images.device)
    padded = F.pad(minidl.where(mirrored, images.flip(3), images), [SHIFT] * 4, "reflect")
    offsets = list(itertools.product(range(2 * SHIFT + 1), repeat=2))
    while True:
        order, shifts = rng.permutation(len(images)), rng.integers(len(offsets), size=len(images))
        shifted, targets = minidl.empty_like(images), labels[order]
        for number, (top, left) in enumerate(offsets):
            places = np.flatnonzero(shifts == number)
            shifted[places] = padded[order[places], :, top : top + 32, left : left + 32]
        for start in range(0, len(images) - size + 1, size):
            yield shifted[start : start + size], targets[start : start + size]
        padded = padded.flip(3)


def train(model, recipe, data, steps):
    """Take `steps` batches from `data`, and yield the loss of each."""
    filters = [p for p in model.blocks.parameters() if p.ndim == 4]
    biases = [p for p in model.blocks.parameters() if p.ndim == 1 and p.requires_grad]
    rates = [([model.whiten.bias], recipe.bias_lr), (biases, recipe.bias_lr), ([model.head.weight], recipe.head_lr)]
    groups = [{"params": params, "lr": lr, "weight_decay": recipe.decay / lr} for params, lr in rates]
    sgd = optim.SGD(groups, momentum=0.85, nesterov=True)
    muon = optim.Muon(filters, recipe.muon_lr, weight_decay=0, momentum=0.6, ns_steps=3)
    whitening_steps = math.ceil(WHITENING_SHARE * steps)
    falls = [lambda t, end=end: max(1 - t / end, 0) for end in (whitening_steps, steps, steps)]
    schedules = optim.lr_scheduler.LambdaLR(sgd, falls), optim.lr_scheduler.LambdaLR(muon, falls[-1])
    scores = minidl.compile(model)

    @minidl.capture
    def step(images, labels):
        model.zero_grad()
        with minidl.autocast(recipe.dtype == "float16"):
            loss = F.cross_entropy(scores(images), labels, label_smoothing=0.2, reduction="sum")
        loss.backward()  # a sum's gradients are large enough for float16 without a GradScaler
        with minidl.no_grad():
            for w in filters:  # at a fixed length, the rate alone sets how far a step turns the filters
                w *= math.sqrt(len(w)) / w.norm()
        sgd.step()
        muon.step()
        return loss.detach()

    model.train()
    for number in range(steps):
        model.whiten.bias.requires_grad = number < whitening_steps
        yield step(*next(data))
        for schedule in schedules:
            schedule.step()


@minidl.no_grad()
def predict(model, recipe, images):
    """The mean scores of six views: the image, two shifts of it at half the weight, and the mirror image of each."""
    scores, results = minidl.compile(model.eval()), []
    for part in images.split(recipe.batch_size):
        padded = F.pad(part, [1] * 4, "reflect")
        views = [(part, 1 / 4), (padded[:, :, :-2, :-2], 1 / 8), (padded[:, :, 2:, 2:], 1 / 8)]
        with minidl.autocast(recipe.dtype == "float16"):
            results.append(sum(share * (scores(view) + scores(view.flip(3))) for view, share in views))
    return minidl.cat(results)


def prepare(recipe, data, seed):
    """An untrained model with its whitening fitted, and its batches."""
    minidl.manual_seed(seed)
    images, labels = (minidl.tensor(array, device=recipe.device) for array in (data.train.images, data.train.labels))
    model = Net(recipe.widths, len(data.classes)).to(recipe.device, np.promote_types(recipe.dtype, np.float32))
    rng = np.random.default_rng(seed)
    model.fit_whitening(images[rng.permutation(len(images))[:WHITENING_IMAGES]])  # a folder's files are sorted by class
    return model, batches(images, labels, recipe.batch_size, rng)


def run(recipe, data, seed=0, steps=None):
    """Train a model, and return its accuracy on the test images."""
    steps = steps or recipe.steps(len(data.train))
    model, training_batches = prepare(recipe, data, seed)
    for _ in tqdm(train(model, recipe, training_batches, steps), total=steps, unit="step", leave=False, disable=None):
        pass
    guesses = predict(model, recipe, minidl.tensor(data.test.images, device=recipe.device)).argmax(1)
    return np.mean(guesses.cpu().numpy() == data.test.labels)


def timed(run, recipe, data, seed):
    """The accuracy and the seconds of `run`, after a few steps on one batch have compiled all its kernels."""
    size = recipe.batch_size
    few = [minidl.data.Split(split.images[:size], split.labels[:size]) for split in (data.train, data.test)]
    run(recipe, replace(data, train=few[0], test=few[1]), seed, steps=4)
    start = time.perf_counter()
    return run(recipe, data, seed), time.perf_counter() - start


def read_options(description):
    """The recipe, the data and the seed that the command line asks for."""
    parser = argparse.ArgumentParser(description=description, argument_default=argparse.SUPPRESS)
    parser.add_argument("--preset", choices=PRESETS, default="cpu")
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=float)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--device", choices=["cpu", "cuda"])
    parser.add_argument("--dtype", choices=["float16", "float32", "float64"])
    options = vars(parser.parse_args())
    preset, source, seed = (options.pop(name) for name in ("preset", "data", "seed"))
    recipe = replace(PRESETS[preset], **options)
    if not 0 < recipe.epochs < math.inf or seed < 0:
        parser.error("--epochs must be above 0, and --seed 0 or more")
    if recipe.device == "cuda" and not minidl.cuda.is_available():
        parser.error(f"this needs a GPU, and found {minidl.cuda.describe()['GPU']}")
    try:
        data = minidl.data.load(source)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if (shape := data.train.images.shape[1:]) != (3, 32, 32):
        parser.error(f"the network takes colour images of 32x32, but those of {source} have shape {shape}")
    if not 0 < recipe.batch_size <= len(data.train):
        parser.error(f"--batch-size must be from 1 to {len(data.train)}, the number of training images")
    return recipe, data, seed


if __name__ == "__main__":
    accuracy, seconds = timed(run, *read_options("The CIFAR-10 speed run."))
    print(f"test accuracy {accuracy:.2%} in {seconds:.2f} s")
