"""A model together with what it takes to use it."""

import copy
import json
import math
import os
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from minidl import onnx
from minidl.data import Split
from minidl.data.splits import HeldOut, class_name
from minidl.layers import Module
from minidl.layers.norm.foreign import as_in_old_runs
from minidl.ops.creation import tensor, zeros
from minidl.speed import traced
from minidl.support.specs import Given
from minidl.tensor import Tensor
from minidl.tensor.core import wrap
from minidl.tensor.modes import autocast, no_grad, switched
from minidl.training.batches import Inputs
from minidl.training.models import build_model
from minidl.training.origins import as_trained, white_of
from minidl.training.settings import Settings

_LEAST_BATCH = 64


@dataclass(frozen=True)
class Classifier:
    """A `model`, the `inputs` that it takes, the names of its `classes`, and the `settings` that it was made with."""

    model: Module
    inputs: Inputs
    classes: list[str]
    settings: Settings
    _origin: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)  # see origins.py

    @classmethod
    def untrained(cls, settings: Settings, inputs: Inputs, classes: list[str]) -> "Classifier":
        with switched(as_in_old_runs, settings.norms_get_rows):
            model = build_model(settings.model, inputs.shape, len(classes), settings._norm_spec)
        return cls(model.to(settings.device, np.promote_types(settings.dtype, np.float32)), inputs, classes, settings)

    @property
    def white(self) -> int:
        """For `read_image`, so that a file of more than 8 bits is scaled as the training images were."""
        return white_of(self._origin)

    def scores(self, x: Tensor) -> Tensor:
        """The model's output (N, classes) for scaled images, in whatever mode the model is in."""
        with autocast(self.settings.dtype == "float16"):
            scores = traced(self.model, [x], {}) if self.settings.compile else self.model(x)
        wanted, got = (len(x), len(self.classes)), getattr(scores, "shape", type(scores).__name__)
        if got != wanted:
            raise ValueError(
                f"the model must give one score for each image and class, shape {wanted}, but gave {got}. "
                f"End it with nn.Linear(..., {len(self.classes)}), or add the option num_classes={len(self.classes)}."
            )
        return scores

    @no_grad()
    def log_probabilities(self, images: np.ndarray) -> np.ndarray:
        """(N, classes) for uint8 images (N, C, H, W). It leaves the model in evaluation mode."""
        if images.dtype != np.uint8 or images.shape[1:] != self.inputs.shape:
            raise ValueError(
                f"this model takes uint8 images of shape {self.inputs.shape}, not {images.dtype} {images.shape[1:]}"
            )
        self.model.eval()
        result = np.empty((len(images), len(self.classes)))
        count = math.ceil(len(images) / max(self.settings.batch_size, _LEAST_BATCH))
        for number in range(count):  # even parts, as a norm without running statistics cannot take a leftover of one
            part = slice(len(images) * number // count, len(images) * (number + 1) // count)
            scores = self.scores(wrap(self.inputs.scale(images[part], self.settings)))
            result[part] = scores.double().log_softmax(1).cpu().numpy()
        return result

    def probabilities(self, images: np.ndarray) -> np.ndarray:
        """The exponential of `log_probabilities`."""
        return np.exp(self.log_probabilities(images))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write an ONNX file from float32 pixels (N, C, H, W), 0 to 255, to scores. Its metadata name the classes."""
        model = copy.deepcopy(self.model).float() if self.settings.dtype == "float64" else self.model
        example = zeros(1, *self.inputs.shape, dtype=np.float32, device=self.settings.device)
        facts = {"classes": self.classes, "mean": self.inputs.mean, "std": self.inputs.std}
        metadata = {key: json.dumps(value) for key, value in facts.items()}
        onnx.export(_OnPixels(model, self.inputs, self.settings.device), example, path, metadata=metadata)

    def test_split(self, data: str | None = None) -> Split:
        """The test images of `data`, by default the model's own, at the model's size and labelled in its order."""
        if data is None and isinstance(self.settings.data, Given):
            return self.settings.data.value.test
        source, (_, height, width) = data or self.settings.data, self.inputs.shape
        found, is_unchanged = as_trained(source, (height, width), self._origin)
        if is_unchanged and data is None:  # whatever its classes are called now
            return found.test
        if not is_unchanged and "data_fingerprint" in self._origin:
            self._guard_against_training_images(source, isinstance(found.test, HeldOut))
        label_of = {class_name(name): label for label, name in enumerate(self.classes)}
        if set(found.classes) <= set(label_of):
            relabelled = np.array([label_of[name] for name in found.classes])[found.test.labels]
            return found.test if found.classes == self.classes else Split(found.test.images, relabelled)
        if len(found.classes) == len(self.classes) and (_are_numbered(found.classes) or _are_numbered(self.classes)):
            warnings.warn(f"{source} names its classes otherwise, so they are matched by number.", stacklevel=2)
            return found.test
        unknown = next(name for name in found.classes if name not in label_of)
        raise ValueError(f"{source} has the class {unknown!r}, which the model was not trained on")

    def _guard_against_training_images(self, source: str, is_held_out: bool) -> None:
        """For data that is not what the model was trained on."""
        is_own = Path(source).expanduser().resolve() == Path(self.settings.data).expanduser().resolve()
        if is_own and is_held_out:
            raise ValueError(
                f"{source} has changed since the model was trained, and has no test split, so the images held out now "
                "would include training images. Put the data back as it was, train again, or give other data as --data."
            )
        if is_own or is_held_out:
            change = "has changed since" if is_own else "has no test split, and is not the data on which"
            warnings.warn(
                f"{source} {change} the model was trained. If its test images include training images, the accuracy "
                "is too high.",
                stacklevel=3,
            )


class _OnPixels(Module):
    """A model behind its input scaling."""

    def __init__(self, model: Module, inputs: Inputs, device: str) -> None:
        self.model = model
        self.mean, self.std = 255 * tensor([inputs.mean, inputs.std], np.float32, device)[:, :, None, None]

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model((pixels - self.mean) / self.std)


def _are_numbered(classes: list[str]) -> bool:
    return all(name == str(label) for label, name in enumerate(classes))
