"""Testing on corrupted images, with norms that may adapt to them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from minidl import optim
from minidl.backend.random import default_generator
from minidl.data import Split
from minidl.data.corruptions import Corruption, parse_corruptions
from minidl.lab.borrowing import borrowed
from minidl.layers import Module, hold_statistics
from minidl.layers.surgery import norms_in, output_features
from minidl.tensor.core import wrap
from minidl.tensor.modes import enable_grad
from minidl.training import Classifier
from minidl.training.batches import batch_sizes

WAYS = ("none", "statistics", "entropy")
_ENTROPY_LR = 1e-3  # the authors' rate for Adam


class Shift(NamedTuple):
    """The accuracy, from 0 to 1, on one corrupted test set with one way to adapt."""

    corruption: str
    severity: int
    adapt: str
    accuracy: float | None


class ShiftedTests(NamedTuple):
    corruptions: Sequence[Corruption]
    ways: Sequence[str]

    @classmethod
    def parse(cls, corruptions: Iterable[str] | None, ways: Iterable[str] | None) -> "ShiftedTests":
        if isinstance(corruptions, str) or isinstance(ways, str):
            raise TypeError('corruptions and adapt take lists, as in corruptions=["noise"]')
        tests = cls(parse_corruptions(corruptions or ()), list(dict.fromkeys(ways or ["none"])))
        for way in tests.ways:
            _check(way)
        if ways and not tests.corruptions:
            raise ValueError("--adapt needs --corruptions, such as contrast, to have something to adapt to")
        return tests

    def unmeasured(self) -> list[Shift]:
        return [Shift(each.name, each.severity, way, None) for each in self.corruptions for way in self.ways]

    def measure(self, classifier: Classifier, test: Split) -> Iterator[Shift]:
        for corruption in self.corruptions:
            shifted = corruption.applied_to(test)
            for way in self.ways:
                scores = adapted_scores(classifier, shifted.images, way)
                is_right = (scores.argmax(1) == shifted.labels) & ~np.isnan(scores).any(1)
                yield Shift(corruption.name, corruption.severity, way, float(is_right.mean()))


def adapted_scores(classifier: Classifier, images: np.ndarray, adapt: str) -> np.ndarray:
    """Log-probabilities (N, classes) for uint8 images (N, C, H, W). The classifier is left as it was.

    With "statistics" (arXiv:2006.16971), the norms work as in training, on shuffled batches of the run's size. With
    "entropy" (arXiv:2006.10726), each batch is also followed by a step of Adam on the norms' parameters, which lowers
    the entropy -sum(p log p) of its predictions.
    """
    _check(adapt)
    model, settings = classifier.model, classifier.settings
    with borrowed(model), hold_statistics(model), enable_grad():
        default_generator.manual_seed(0)  # for a stochastic norm
        if adapt == "none":
            return classifier.log_probabilities(images)
        model.eval().requires_grad_(False)
        for norm in _norms_of(model):
            norm.train().requires_grad_(adapt == "entropy")
        tuned = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = optim.Adam(tuned, _ENTROPY_LR) if tuned else None

        found = np.empty((len(images), len(classifier.classes)))
        order = np.random.RandomState(0).permutation(len(images))  # test sets are often sorted by class
        for chosen in np.split(order, np.cumsum(batch_sizes(len(images), settings.batch_size))[:-1]):
            log_p = classifier.scores(wrap(classifier.inputs.scale(images[chosen], settings))).log_softmax(1)
            found[chosen] = log_p.detach().cpu().numpy()
            if optimizer and log_p.requires_grad:
                optimizer.zero_grad()
                (-(log_p.exp() * log_p).sum(1).mean()).backward()
                optimizer.step()
        return found


def _check(way: str) -> None:
    if way not in WAYS:
        raise ValueError(f"unknown way to adapt {way!r}. Choose from {', '.join(WAYS)}.")


def _norms_of(model: Module) -> list[Module]:
    """A layer of the user's own model counts if it is named as a norm, or keeps running statistics."""
    own = [
        layer
        for layer in model.modules()
        if any(name.startswith("running") for name in layer._buffer_is_saved)
        or ("Norm" in type(layer).__name__ and layer is not model and not any(map(_has_weights, layer.modules())))
    ]
    return [*norms_in(model), *own]


def _has_weights(layer: Module) -> bool:
    return output_features(layer) is not None
