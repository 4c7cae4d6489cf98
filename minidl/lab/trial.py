"""One run of a comparison. Whatever goes wrong in it becomes its result."""

import itertools
import math
import platform
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any

import numpy as np

import minidl
from minidl import layers as nn
from minidl.backend.seam import why_not_fast
from minidl.data import ImageData, Split
from minidl.lab.adaptation import ShiftedTests
from minidl.lab.borrowing import kept_random_state
from minidl.lab.probes import sizes_by_depth, top_hessian_eigenvalue
from minidl.lab.runs import Probe, Run
from minidl.support.nesting import map_leaves
from minidl.tensor import Tensor
from minidl.tensor.core import wrap
from minidl.tensor.modes import enable_grad, no_grad
from minidl.training import Diverged, Settings, Trainer
from minidl.training.batches import batch_sizes, limited

_PROBED_IMAGES = 64


@dataclass(frozen=True)
class Trial:
    """What all runs share: the data, the `validation` images that it lacks, and what to record."""

    data: ImageData
    validation: Split | None
    probes: int
    keep_weights: bool
    shifted: ShiftedTests


def run_trial(settings: Settings, trial: Trial, after_step: Callable[[float], None]) -> tuple[Run, dict[str, Any]]:
    """Train, calling `after_step` with the share of the run that each step makes up. Gives the weights too, if kept."""
    trainer, test, weights = None, trial.data.test, {}
    run = Run(
        *(str(settings.norm), settings.batch_size, settings.peak_lr, settings.seed, "ok"),
        versions=_versions(settings),
        model=str(settings.model),
        test_images=len(test),
        chance=float(np.bincount(test.labels).max() / len(test)),
        shifts=trial.shifted.unmeasured(),
    )
    try:
        with kept_random_state(), enable_grad(), np.errstate(all="ignore"):
            np.random.seed(settings.seed)  # for a norm that draws from NumPy's global stream
            trainer = Trainer(settings, trial.data)
            run = replace(run, parameters=sum(parameter.numel() for parameter in trainer.model.parameters()))
            probed = set(np.linspace(trainer.total_steps, 0, min(trial.probes, trainer.total_steps + 1)).round())
            for _ in itertools.chain([None], trainer.steps()):
                if trainer.steps_done in probed:
                    run.probes.append(_probe(trainer))
                after_step(1 / (trainer.total_steps + 1))
            if trial.validation:
                guesses = trainer.classifier.log_probabilities(trial.validation.images).argmax(1)
                run = replace(run, validation_accuracy=float(np.mean(guesses == trial.validation.labels)))
            run = replace(run, shifts=list(trial.shifted.measure(trainer.classifier, test)))
            if trial.keep_weights:
                weights = map_leaves(_on_the_cpu, dict(trainer.model.state_dict()))
            with suppress(Exception):  # a norm may refuse the test set's last batch; the run itself is still good
                run = replace(run, train_eval_gap=_train_eval_gap(trainer))
    except Diverged as error:
        run = replace(run, status="diverged", message=str(error))
    except Exception as error:  # users' own norms can raise anything
        run = replace(run, status="failed", message=" ".join(f"{type(error).__name__}: {error}".split()))
    if trainer:
        losses = [float(f"{loss:.5g}") for loss in itertools.takewhile(math.isfinite, trainer.losses)]
        run = replace(run, history=trainer.history, losses=losses)
    return run, weights


def _on_the_cpu(value: Any) -> Any:
    """A layer's extra state need not be a tensor."""
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value


def _probe(trainer: Trainer) -> Probe:
    """In training mode, and on the same training images in every run."""
    batch = limited(limited(trainer.data.train, trainer.settings.limit), _PROBED_IMAGES)
    images = wrap(trainer.classifier.inputs.scale(batch.images, trainer.settings))
    arguments, eigenvalue = (trainer.model.train(), images, wrap(batch.labels).to(images.device)), None
    sizes = [row for row in sizes_by_depth(*arguments) if math.isfinite(row.activation + row.gradient)]
    with suppress(RuntimeError):  # a norm may have no second derivative, and a run may be about to diverge
        eigenvalue = top_hessian_eigenvalue(*arguments, tolerance=0.05)
    layers, activations, gradients = ([row[i] for row in sizes] for i in range(3))
    return Probe(trainer.steps_done, layers, activations, gradients, eigenvalue)  # type: ignore[arg-type]


def _train_eval_gap(trainer: Trainer) -> float | None:
    classifier, settings, test = trainer.classifier, trainer.settings, trainer.data.test
    if len(test) < min(trainer.batches.sizes):
        return None
    for layer in trainer.model.train().modules():
        if isinstance(layer, nn.Dropout | nn.Dropout2d):
            layer.eval()
    order = np.random.default_rng(0).permutation(len(test))  # a batch of one class would have statistics of its own
    correct = 0
    with no_grad(), nn.hold_statistics(trainer.model):
        for chosen in np.split(order, np.cumsum(batch_sizes(len(test), settings.batch_size))[:-1]):
            scores = classifier.scores(wrap(classifier.inputs.scale(test.images[chosen], settings)))
            correct += int((scores.argmax(1).cpu().numpy() == test.labels[chosen]).sum())
    return correct / len(test) - trainer.history[-1].test_accuracy


def _versions(settings: Settings) -> dict[str, str]:
    obstacle = why_not_fast(settings.device)
    versions = {"minidl": minidl.__version__, "Python": platform.python_version(), "NumPy": np.__version__}
    if settings.device == "cuda":
        versions["CuPy"] = minidl.device("cuda").xp.__version__
    elif not obstacle:
        versions["llvmlite"] = metadata.version("llvmlite")
    return versions | {
        "kernels": f"reference, as {obstacle}" if obstacle else "fast",
        "threads": str(minidl.get_num_threads()),
        "system": f"{platform.system()} on {platform.machine()}",
    }
