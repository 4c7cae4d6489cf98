"""Everything that decides the outcome of a training run."""

import math
import os
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from minidl.backend.device import Device
from minidl.data import ImageData
from minidl.data.downloads import SOURCES
from minidl.support.loading import local_file
from minidl.support.specs import Given, as_name, parse_spec
from minidl.training.models import usual_norm

CHOICES = {
    "optimizer": ("adam", "sgd"),
    "schedule": ("one-cycle", "constant"),
    "dtype": ("float32", "float16", "float64"),
    "train_only": ("norms", "norms+head"),
}
OF_OLD_RUNS = ("norm_takes_shape", "norms_get_rows")
_LEAST = {"epochs": 1, "batch_size": 1, "seed": 0, "warmup": 0, "crop": 0, "cutout": 0, "image_size": 1, "limit": 1}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `minidl train`, under the same names. On the CPU, equal settings give equal bits.

    `model` and `norm` may also be a class or an instance, and `data` what `minidl.data.load` returns.
    """

    data: str = "sample"
    image_size: int | None = None
    limit: int | None = None  # train on this many images only
    flip: bool = False
    crop: int = 0
    cutout: int = 0

    model: str = "cnn"
    norm: str | None = None  # None is batch norm, but layer norm in vit, and whatever the user's own model has
    weights: str | None = None  # a safetensors file to start from
    train_only: str | None = None  # "norms" or "norms+head"
    norm_takes_shape: bool = False  # in runs of format 1, a user's norm got a shape whatever its argument was called
    norms_get_rows: bool = False  # in runs of formats 1 and 2, it got each token or pixel as a sample

    epochs: int = 5
    batch_size: int = 128
    lr: float | None = None  # None is `peak_lr`'s choice
    optimizer: str = "adam"
    schedule: str = "one-cycle"
    warmup: int = 0  # steps
    clip: float | None = None
    weight_decay: float = 0.0
    decay_gains: bool = True
    label_smoothing: float = 0.0
    seed: int = 0

    device: str = "cpu"
    dtype: str = "float32"
    capture: bool = True
    compile: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "device", Device(self.device).type)
        for name in ("data", "weights"):
            if isinstance(path := getattr(self, name), os.PathLike):
                object.__setattr__(self, name, os.fspath(path))
        self._require("data", isinstance(self.data, str | ImageData), "a name, a path or a minidl.data.ImageData")
        for name in ("data", "model", "norm"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, as_name(getattr(self, name)))
        if isinstance(self.data, Given) and self.image_size is not None:
            raise ValueError("loaded data is not resized: pass size= to minidl.data.load in place of image_size")
        for name, choices in CHOICES.items():
            self._require(name, getattr(self, name) in (*choices, getattr(Settings, name)), " or ".join(choices))
        for name, least in _LEAST.items():
            value = getattr(self, name)
            is_unset = value is None and name in ("image_size", "limit")
            self._require(name, is_unset or (isinstance(value, int) and value >= least), f"a whole number from {least}")
        self._require("lr", self.lr is None or 0 < self.lr < math.inf, "a number above 0")
        self._require("clip", self.clip is None or 0 < self.clip < math.inf, "a number above 0")
        self._require("weight_decay", 0 <= self.weight_decay < math.inf, "0 or more")
        self._require("label_smoothing", 0 <= self.label_smoothing <= 1, "from 0 to 1")

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ValueError(f"{name.replace('_', '-')} must be {wanted}, not {getattr(self, name)!r}")

    @property
    def peak_lr(self) -> float:
        """`lr`, or else a rate that suits the model and the optimizer."""
        if self.lr is not None:
            return self.lr
        if self.optimizer == "sgd":
            return 0.1
        return 1e-2 if self.model == "resnet20" else 3e-3

    @property
    def _norm_spec(self) -> str | None:
        if not (self.norm and self.norm_takes_shape):
            return self.norm
        return f"{self.norm.rstrip(':, ')}{',' if parse_spec(self.norm).options else ':'}takes_shape=true"

    @property
    def title(self) -> str:
        """Such as "cnn with group norm on mnist"."""
        norm = f" with {Path(self.norm).name} norm" if self.norm else ""
        return f"{Path(self.model).name}{norm} on {Path(self.data).name}"

    def anchored(self) -> "Settings":
        """These settings with absolute paths, so that they mean the same from any folder."""
        paths: dict[str, Any] = {}
        is_name = self.data in ("", "sample", *SOURCES)
        if not is_name and Path(self.data).expanduser().exists():
            paths["data"] = _absolute(self.data)
        if self.weights:
            paths["weights"] = _absolute(self.weights)
        for name in ("model", "norm"):
            text = getattr(self, name) or ""
            if (spec := parse_spec(text)).source and (file := spec.file or local_file(spec.source)):
                paths[name] = text.strip().replace(spec.source, _absolute(str(file)), 1)
        return replace(self, **paths)

    def changes_in(self, other: "Settings") -> list[str]:
        """What makes `other` another run, as "--epochs 5, not 3". Files may move, and the device may change."""
        return [
            f"--{field.name.replace('_', '-')} {getattr(self, field.name)}, not {getattr(other, field.name)}"
            for field in fields(self)
            if field.name not in ("data", "device", "capture", "compile")
            and self._comparable_value(field.name) != other._comparable_value(field.name)
        ]

    def _comparable_value(self, name: str) -> Any:
        value = getattr(self, name)
        if name == "norm" and value is None:
            return usual_norm(self.model)
        return self.peak_lr if name == "lr" else Path(value).name if isinstance(value, str) else value


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
