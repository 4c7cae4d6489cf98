"""Ready-made classifiers, the loop behind `minidl train`, run folders, and data-parallel training."""

from minidl.training import parallel
from minidl.training.batches import load_data
from minidl.training.checkpoint import load_classifier
from minidl.training.classifier import Classifier
from minidl.training.models import build_model
from minidl.training.settings import Settings
from minidl.training.trainer import Diverged, Epoch, Trainer, train

__all__ = [
    "Classifier",
    "Diverged",
    "Epoch",
    "Settings",
    "Trainer",
    "build_model",
    "load_classifier",
    "load_data",
    "parallel",
    "train",
]
