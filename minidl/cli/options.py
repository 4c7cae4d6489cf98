"""The command-line options that stand for the fields of `Settings`."""

import argparse
from collections.abc import Collection
from dataclasses import fields
from typing import Any

from minidl.data.corruptions import CORRUPTIONS
from minidl.lab.adaptation import WAYS
from minidl.training.models import MODELS
from minidl.training.settings import CHOICES, Settings

_GROUPS: dict[str, dict[str, dict[str, Any]]] = {
    "data": {
        "data": {"metavar": "NAME|PATH", "help": "sample, mnist, fashion-mnist, cifar10, cifar100, or your own data"},
        "image_size": {"type": int, "metavar": "N", "help": "resize the images to N by N"},
        "limit": {"type": int, "metavar": "N", "help": "train on N of the images only"},
        "flip": {"action": "store_true", "help": "mirror half the images"},
        "crop": {"type": int, "metavar": "N", "help": "shift each image by up to N pixels"},
        "cutout": {"type": int, "metavar": "N", "help": "blank an N by N square in each image"},
    },
    "model": {
        "model": {"help": f"{', '.join(MODELS)}; with options, as vit:depth=6; or your own as file.py:Net"},
        "norm": {"help": "a name such as group, group:groups=8, or file.py:MyNorm (default: the model's own)"},
        "weights": {"metavar": "FILE", "help": "start from a saved state_dict, which may have another head or norm"},
        "train_only": {"help": "freeze all other parameters"},
    },
    "training": {
        "epochs": {"type": int, "metavar": "N", "help": "passes over the data"},
        "batch_size": {"type": int, "metavar": "N", "help": "images a step, over all MPI ranks together"},
        "lr": {"type": float, "help": "the peak learning rate (default: 0.003; 0.01 for resnet20; 0.1 with sgd)"},
        "optimizer": {"help": "adam decays weights as AdamW does; sgd has momentum"},
        "schedule": {"help": "how the learning rate changes"},
        "warmup": {"type": int, "metavar": "STEPS", "help": "reach the peak rate after this many steps"},
        "clip": {"type": float, "metavar": "X", "help": "scale the whole gradient down to this norm at most"},
        "weight_decay": {"type": float, "metavar": "X", "help": "pull the parameters toward 0"},
        "decay_gains": {"action": argparse.BooleanOptionalAction, "help": "also decay biases and the norms' gains"},
        "label_smoothing": {"type": float, "metavar": "X", "help": "the share of a label spread over all classes"},
        "seed": {"type": int, "metavar": "N", "help": "decides the first weights, the order and the augmentation"},
    },
    "device": {
        "device": {"help": "cpu or cuda"},
        "dtype": {"help": "float16 keeps float32 weights, and is fast only on a GPU"},
        "capture": {"action": argparse.BooleanOptionalAction, "help": "on a GPU, replay each step as a CUDA graph"},
        "compile": {"action": argparse.BooleanOptionalAction, "help": "fuse the model's ops with minidl.compile"},
    },
}


def add_settings(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    """Add an option for each field of `Settings` but those in `without`."""
    for title, options in _GROUPS.items():
        group = parser.add_argument_group(title)
        for name, option in options.items():
            if name in without:
                continue
            default = getattr(Settings, name)
            details = dict(option)
            if default:
                details["help"] += f" (default: {default})"
            if name in CHOICES:
                details["choices"] = CHOICES[name]
            group.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, **details)


def given_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of `Settings` that the user typed, and no others."""
    return {field.name: getattr(args, field.name) for field in fields(Settings) if hasattr(args, field.name)}


def add_shifts(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("shifted test data")
    group.add_argument(
        "--corruptions",
        nargs="+",
        action="extend",
        metavar="NAME[:SEVERITY]",
        help=f"{', '.join(CORRUPTIONS)}, or a folder of CIFAR-10-C or MNIST-C; at severity 1 to 5 (default: all five)",
    )
    group.add_argument("--adapt", nargs="+", action="extend", choices=WAYS, help="how the norms adapt (default: none)")


def add_run(parser: argparse.ArgumentParser) -> None:
    """Add what names a trained run, and the options for opening it."""
    parser.add_argument("run", metavar="RUN", help="a folder that `minidl train` wrote, or its checkpoint")
    parser.add_argument("--device", default="cpu", help="cpu or cuda (default: cpu)")
    parser.add_argument("--model", metavar="FILE.py:Net", help="the run's own model, if it has moved or to trust it")
    parser.add_argument("--norm", metavar="FILE.py:MyNorm", help="likewise for its own norm")
