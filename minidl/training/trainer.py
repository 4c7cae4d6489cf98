"""The training loop."""

import math
import statistics
import time
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minidl import optim
from minidl.backend import seam
from minidl.backend.random import default_generator, manual_seed
from minidl.data import ImageData
from minidl.layers import functional as F
from minidl.layers.surgery import norms_in
from minidl.layers.utils import clip_grad_norm_
from minidl.ops.distributed import Communicator
from minidl.ops.shapes import stack
from minidl.speed import capture
from minidl.tensor import Tensor
from minidl.training.batches import DROPOUT, Batches, limited, load_data, stream
from minidl.training.classifier import Classifier
from minidl.training.finetuning import freeze_all_but, load_weights
from minidl.training.origins import fingerprint, source_checksums
from minidl.training.parallel import DataParallel, all_reduce, gather, shard
from minidl.training.plots import NotebookCurves
from minidl.training.settings import Settings

_GPU_STEPS_A_READING = 50  # reading the loss makes the host wait for the GPU


class Diverged(RuntimeError):
    """The loss, a weight or the model's output is no longer a finite number."""


class Epoch(NamedTuple):
    """One line of metrics.jsonl."""

    epoch: int  # from 1
    train_loss: float  # this and the next are means over the epoch's batches, in training mode
    train_accuracy: float
    test_loss: float
    test_accuracy: float  # from 0 to 1
    seconds: float  # with the test
    seconds_per_step: float  # the median, which leaves out compilation


@dataclass
class Tally:
    """Sums over the steps of the epoch so far."""

    loss: float = 0.0
    correct: float = 0.0
    images: float = 0.0
    seconds: float = 0.0


class Trainer:
    """A run in progress: its `model`, the `history` of finished epochs, and `steps_done` out of `total_steps`.

    `losses` has the training loss of each step so far.
    `data` saves loading `settings.data` again. With `comm`, each batch is split over its ranks.
    It seeds the global random stream, and goes on with that stream at each step, whatever is seeded meanwhile.
    """

    def __init__(self, settings: Settings, data: ImageData | None = None, comm: Communicator = None) -> None:
        self.settings, self.comm, self.data = settings, comm, data or load_data(settings)
        self.batches = Batches(limited(self.data.train, settings.limit), settings)
        if comm is not None and (smallest := min(self.batches.sizes)) < comm.size:
            raise ValueError(f"a batch of {smallest} cannot be split over {comm.size} ranks: raise the batch size")
        self.steps_done, self.total_steps = 0, settings.epochs * len(self.batches)
        self.history: list[Epoch] = []
        self.losses: list[float] = []
        self.tally = Tally()

        manual_seed(settings.seed)
        self.classifier = Classifier.untrained(settings, self.batches.inputs, self.data.classes)
        self.classifier._origin.update(
            data_fingerprint=fingerprint(self.data), white=self.data.white, sources=source_checksums(settings)
        )
        self.model = self.classifier.model
        if settings.weights:
            load_weights(self.model, settings.weights)
        if settings.train_only:
            freeze_all_but(self.model, settings.train_only)
        self._parallel = DataParallel(self.model, comm)
        manual_seed(int(stream(settings.seed, DROPOUT, 0 if comm is None else comm.rank).integers(2**63)))
        self._random = default_generator._host

        self.optimizer = _optimizer(self.classifier)
        self.schedule = _schedule(settings, self.optimizer, self.total_steps)
        self.scaler = optim.GradScaler(settings.device, enabled=settings.dtype == "float16")
        # A graph can hold neither the all-reduce, which goes through the host, nor CuPy's own matrix product.
        can_capture = comm is None and not seam.why_not_fast(settings.device)
        can_capture = can_capture and not any(hasattr(layer, "_needs_the_host") for layer in self.model.modules())
        step = partial(type(self)._plain_step, weakref.proxy(self))  # no cycle, so a dropped run is freed at once
        self._step = capture(step) if settings.capture and can_capture else step
        self._unread: list[Tensor] = []
        self._unread_seconds = 0.0
        self._step_seconds: list[float] = []

    def _plain_step(self, images: Tensor, labels: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        scores = self.classifier.scores(images)
        loss = F.cross_entropy(scores, labels, label_smoothing=self.settings.label_smoothing)
        self._parallel.backward(self.scaler.scale(loss), len(labels))
        if self.settings.clip:
            self.scaler.unscale_(self.optimizer)
            clip_grad_norm_(self.model.parameters(), self.settings.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        correct = (scores.argmax(1) == labels).double().sum()
        return stack([loss.detach().double() * len(labels), correct, correct.new_full((), len(labels))])

    def steps(self) -> Iterator[None]:
        """Train to the end, yielding after each step. The last step of an epoch includes its test."""
        while self.steps_done < self.total_steps:
            start = time.perf_counter()
            for images, labels in self.batches.starting_at(self.steps_done):
                default_generator._host = self._random
                if not self.model.training:
                    self.model.train()
                self._unread.append(self._step(shard(images, self.comm), shard(labels, self.comm)))
                self.schedule.step()
                self.steps_done += 1
                self._unread_seconds += time.perf_counter() - start
                if self.steps_done % len(self.batches) == 0:
                    self._finish_epoch()
                elif self.settings.device == "cpu" or len(self._unread) >= _GPU_STEPS_A_READING:
                    self._read_losses()
                yield
                start = time.perf_counter()

    def _read_losses(self) -> None:
        if not self._unread:
            return
        start = time.perf_counter()
        steps = all_reduce(stack(self._unread), self.comm).cpu().numpy()
        loss, correct, images = steps.sum(0).tolist()
        self.losses += (steps[:, 0] / steps[:, 2]).tolist()
        seconds, tally = self._unread_seconds + time.perf_counter() - start, self.tally
        self.tally = Tally(tally.loss + loss, tally.correct + correct, tally.images + images, tally.seconds + seconds)
        self._step_seconds.append(seconds / len(self._unread))
        self._unread, self._unread_seconds = [], 0.0
        if not math.isfinite(loss):
            raise self._diverged(f"the loss is {loss}")

    def check(self) -> None:
        """Bring `tally` up to date, and raise Diverged unless the loss and all weights are finite."""
        self._read_losses()
        for name, parameter in self.model.named_parameters():
            if not parameter.isfinite().all():
                raise self._diverged(f"the parameter {name} holds NaN or inf")

    def _diverged(self, sign: str) -> Diverged:
        return Diverged(
            f"training diverged: {sign} after step {self.steps_done} of {self.total_steps}. "
            f"Try a learning rate below {self.settings.peak_lr:g}, or test your own norm with `minidl check-norm`."
        )

    def _finish_epoch(self) -> None:
        self.check()
        start, test = time.perf_counter(), self.data.test
        own = self.classifier.log_probabilities(shard(test.images, self.comm))
        scores = np.concatenate(gather(own, self.comm))
        if np.isnan(scores).any() or not math.isfinite(loss := -scores[np.arange(len(test)), test.labels].mean()):
            raise self._diverged("the output for the test images holds NaN or inf")
        record = Epoch(
            epoch=len(self.history) + 1,
            train_loss=self.tally.loss / self.tally.images,
            train_accuracy=self.tally.correct / self.tally.images,
            test_loss=float(loss),
            test_accuracy=float(np.mean(scores.argmax(1) == test.labels)),
            seconds=self.tally.seconds + time.perf_counter() - start,
            seconds_per_step=statistics.median(self._step_seconds),
        )
        self.history.append(record)
        self.tally, self._step_seconds = Tally(), []


def _optimizer(classifier: Classifier) -> optim.Optimizer:
    settings, parameters = classifier.settings, list[Any](classifier.model.parameters())
    if not settings.decay_gains:  # a norm's gain may have as many axes as a sample
        of_norms = {id(p) for norm in norms_in(classifier.model) for p in norm.parameters()}
        weights = [p for p in parameters if p.ndim > 1 and id(p) not in of_norms]
        gains = [p for p in parameters if p.ndim <= 1 or id(p) in of_norms]
        parameters = [group for group in ({"params": weights}, {"params": gains, "weight_decay": 0}) if group["params"]]
    if settings.optimizer == "sgd":
        return optim.SGD(parameters, settings.peak_lr, momentum=0.9, weight_decay=settings.weight_decay)
    return optim.AdamW(parameters, settings.peak_lr, weight_decay=settings.weight_decay)


def _schedule(settings: Settings, optimizer: optim.Optimizer, steps: int) -> optim.lr_scheduler.LRScheduler:
    warmup = settings.warmup
    if warmup and warmup + 1 >= steps:
        raise ValueError(
            f"a warm-up of {warmup} steps leaves nothing of this run's {steps}. Shorten it, or add epochs."
        )
    if settings.schedule == "constant":
        return optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / (warmup + 1)))
    rise = (warmup + 1) / steps if warmup else 0.3
    return optim.lr_scheduler.OneCycleLR(optimizer, settings.peak_lr, total_steps=steps, pct_start=rise)


def train(
    settings: Settings, data: ImageData | None = None, comm: Communicator = None, *, plot: bool = False
) -> Trainer:
    """Make a `Trainer` and run it to the end, printing and writing nothing. `plot` shows live curves in a notebook."""
    trainer = Trainer(settings, data, comm)
    curves = NotebookCurves() if plot else None
    for _ in trainer.steps():
        if curves:
            curves.update(trainer)
    return trainer
