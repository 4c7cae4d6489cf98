"""Label every pixel with a small U-Net (arXiv:1505.04597): background, garment, shoe or bag.

The scenes are made from the bundled sample, two items on a noisy ground, so nothing is downloaded.

    python examples/segmentation.py
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

import minidl
from minidl import nn, optim
from minidl.compat.dlib import loss_multiclass_log_per_pixel
from minidl.layers import functional as F

KINDS = ["background", "garment", "shoe", "bag"]
KIND_OF_CLASS = [1, 1, 1, 1, 1, 2, 1, 2, 3, 2]
ITEM, HEIGHT, WIDTH = 14, 18, 34


def scenes(split, count, rng):
    """Images (count, 1, HEIGHT, WIDTH) and the kind of each pixel, (count, HEIGHT, WIDTH)."""
    images = rng.normal(0, 0.1, (count, 1, HEIGHT, WIDTH)).astype(np.float32)
    kinds = np.zeros((count, HEIGHT, WIDTH), np.int64)
    for image, kind in zip(images, kinds, strict=True):
        for half in (0, WIDTH // 2):
            index, top, left = rng.integers([len(split), HEIGHT - ITEM + 1, WIDTH // 2 - ITEM + 1])
            item = split.images[index, 0].reshape(ITEM, 2, ITEM, 2).mean((1, 3)) / 255
            place = np.s_[top : top + ITEM, half + left : half + left + ITEM]
            image[0][place] += item
            kind[place] = (item > 0.1) * KIND_OF_CLASS[split.labels[index]]
    return minidl.tensor(images), minidl.tensor(kinds)


def block(channels_in, channels):
    conv = nn.Conv2d(channels_in, channels, 3, padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(channels), nn.ReLU())


class UNet(nn.Module):
    def __init__(self):
        self.down = nn.ModuleList([block(1, 8), block(8, 16)])
        self.bottom = nn.Sequential(block(16, 32), block(32, 32))
        self.up = nn.ModuleList([block(32 + 16, 16), block(16 + 8, 8)])
        self.head = nn.Conv2d(8, len(KINDS), 1)

    def forward(self, x):
        skips = []
        for layer in self.down:
            skips.append(layer(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.bottom(x)
        for layer, skip in zip(self.up, reversed(skips), strict=True):
            x = F.interpolate(x, size=skip.shape[2:], mode="bilinear")  # to the skip's size, so odd sides fit too
            x = layer(minidl.cat([x, skip], dim=1))
        return self.head(x)


def draw(images, truth, guesses, path):
    figure = Figure(figsize=(9, 4), layout="constrained")
    rows = {"image": images[:, 0], "truth": truth, "U-Net": guesses}
    for row, (name, pictures) in zip(figure.subplots(3, 4), rows.items(), strict=True):
        style = {"cmap": "gray"} if name == "image" else {"vmin": 0, "vmax": len(KINDS) - 1}
        for axes, picture in zip(row, pictures.numpy(), strict=False):
            axes.imshow(picture, **style)
            axes.set(xticks=[], yticks=[])
        row[0].set_ylabel(name)
    figure.savefig(path)


parser = argparse.ArgumentParser(description="Train a small U-Net on scenes made from the bundled sample.")
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--out", default="segmentation.png")
args = parser.parse_args()

minidl.manual_seed(0)
data, rng, model = minidl.data.load("sample"), np.random.default_rng(0), UNet()
optimizer = optim.Adam(model.parameters())
schedule = optim.lr_scheduler.OneCycleLR(optimizer, max_lr=3e-2, total_steps=args.steps)
for step in range(1, args.steps + 1):
    images, truth = scenes(data.train, 16, rng)
    optimizer.zero_grad()
    loss = loss_multiclass_log_per_pixel(model(images), truth)
    loss.backward()
    optimizer.step()
    schedule.step()
    if step % 100 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

images, truth = scenes(data.test, 128, rng)
with minidl.no_grad():
    guesses = model.eval()(images).argmax(1)
for number, kind in enumerate(KINDS):
    both, either = (guesses == number) & (truth == number), (guesses == number) | (truth == number)
    print(f"{kind}: intersection over union {both.sum().item() / either.sum().item():.2f}")
draw(images, truth, guesses, args.out)
print(f"Drew {args.out}")
