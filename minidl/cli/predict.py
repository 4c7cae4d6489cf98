"""Classify image files with a trained run.

Images of any size and colour mode are resized as a whole to what the model was trained on, so crop a photo to its
subject first. MNIST and Fashion-MNIST are light on black: for a dark digit on white paper, pass --invert.
"""

import argparse
import glob
import os
import sys
import warnings

import numpy as np

from minidl.cli.options import add_run
from minidl.data import read_image
from minidl.training import load_classifier

_DARK, _LIGHT = 0.35, 0.5  # mean brightness, from 0 to 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("images", nargs="+", metavar="IMAGE", help="PNG, JPEG or other image files")
    parser.add_argument("--invert", action="store_true", help="swap dark and light, as for ink on paper")
    parser.add_argument("--top", type=int, default=1, metavar="K", help="show the K likeliest classes (default: 1)")


def run(args: argparse.Namespace) -> int:
    if args.top < 1:
        raise ValueError(f"--top must be 1 or more, not {args.top}")
    classifier = load_classifier(args.run, device=args.device, model=args.model, norm=args.norm)
    inputs, status = classifier.inputs, 0
    for path in (path for pattern in args.images for path in _expanded(pattern)):
        try:
            image = read_image(path, inputs.shape)
        except (ValueError, OSError) as error:  # one bad file does not cost the others their answers
            print(f"minidl: error: {error}", file=sys.stderr)
            status = 1
            continue
        image = 255 - image if args.invert else image
        if np.mean(inputs.mean) < _DARK and _border(image).mean() / 255 > _LIGHT:
            remedy = "Try it without --invert." if args.invert else "Try --invert."
            warnings.warn(
                f"{path} reaches the model on a light ground, but it learned dark ones. {remedy}", stacklevel=1
            )
        (probabilities,) = classifier.probabilities(image[None])
        best = np.argsort(-probabilities, kind="stable")[: args.top]
        print(f"{path}: {', '.join(f'{classifier.classes[i]} ({probabilities[i]:.1%})' for i in best)}")
    return status


def _expanded(pattern: str) -> list[str]:
    """Windows' shells leave `*.png` to the program."""
    return [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern)) or [pattern]


def _border(image: np.ndarray) -> np.ndarray:
    return np.concatenate([image[:, [0, -1]], image[:, :, [0, -1]]], axis=None)
