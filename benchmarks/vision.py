"""Seconds to open a training set and pass over it once, with minidl.vision and with torchvision, without workers.

The two take turns, and the best of three rounds counts. ROOT holds MNIST and CIFAR-10 in torchvision's folders.
FOLDER, if given, has a folder of images a class.

    python benchmarks/vision.py ROOT [FOLDER]
"""

import argparse
import os
import sys
import time
import types

import torch

import minidl

sys.modules["torchvision._meta_registrations"] = types.ModuleType("unused")  # its compiled operators are not needed
import torchvision.transforms.v2  # noqa: E402

# This lets a repacked CIFAR-10 through, and spares torchvision the time of its checksums.
torchvision.datasets.cifar.check_integrity = lambda path, md5=None: os.path.isfile(path)


def cases(library, vision, args):
    sets, T, v2 = vision.datasets, vision.transforms, vision.transforms.v2
    normalize = T.Normalize([0.5] * 3, [0.25] * 3)
    augment = T.Compose([T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), T.ToTensor(), normalize])
    on_tensors = [v2.ToImage(), v2.RandomCrop(32, 4), v2.RandomHorizontalFlip(), v2.ToDtype(library.float32, True)]
    found = {
        "MNIST, ToTensor": lambda: sets.MNIST(args.root, transform=T.ToTensor()),
        "MNIST, ToTensor and Normalize": lambda: sets.MNIST(
            args.root, transform=T.Compose([T.ToTensor(), T.Normalize([0.1], [0.3])])
        ),
        "CIFAR10, crop, flip, ToTensor and Normalize": lambda: sets.CIFAR10(args.root, transform=augment),
        "CIFAR10, v2's crop and flip of tensors": lambda: sets.CIFAR10(args.root, transform=v2.Compose(on_tensors)),
    }
    return found | (
        {"ImageFolder, ToTensor": lambda: sets.ImageFolder(args.folder, T.ToTensor())} if args.folder else {}
    )


def seconds(library, open_dataset):
    start = time.perf_counter()
    for _ in library.utils.data.DataLoader(open_dataset(), 128, shuffle=True):
        pass
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", metavar="ROOT")
    parser.add_argument("folder", metavar="FOLDER", nargs="?")
    args = parser.parse_args()
    ours, theirs = cases(minidl, minidl.vision, args), cases(torch, torchvision, args)
    print("| data | minidl | torchvision |\n|---|--:|--:|")
    for name in ours:
        rounds = [(seconds(minidl, ours[name]), seconds(torch, theirs[name])) for _ in range(3)]
        print(f"| {name} |", *(f"{min(times):.1f} s |" for times in zip(*rounds, strict=True)), flush=True)


if __name__ == "__main__":
    main()
