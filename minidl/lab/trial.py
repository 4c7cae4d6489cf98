"""One run of a comparison. Whatever goes wrong in it becomes its result."""

import platform
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib import metadata

import numpy as np

import minidl
from minidl import layers as nn
from minidl.backend.seam import why_not_fast
from minidl.data import ImageData
from minidl.lab.borrowing import kept_random_state
from minidl.lab.results import Run
from minidl.tensor import Tensor
from minidl.tensor.modes import enable_grad, no_grad
from minidl.training import Diverged, Settings, Trainer
from minidl.training.batches import batch_sizes


def run_trial(settings: Settings, data: ImageData, after_step: Callable[[float], None]) -> Run:
    """Train, calling `after_step` with the share of the run that each step makes up."""
    trainer = None
    run = Run(
        settings.norm or "", settings.batch_size, settings.peak_lr, settings.seed, "ok", versions=_versions(settings)
    )
    try:
        with kept_random_state(), enable_grad(), np.errstate(all="ignore"):
            np.random.seed(settings.seed)  # for a norm that draws from NumPy's global stream
            trainer = Trainer(settings, data)
            for _ in trainer.steps():
                after_step(1 / trainer.total_steps)
            with suppress(Exception):  # a norm may refuse the test set's last batch; the run itself is still good
                run = replace(run, train_eval_gap=_train_eval_gap(trainer))
    except Diverged as error:
        run = replace(run, status="diverged", message=str(error))
    except Exception as error:  # users' own norms can raise anything
        run = replace(run, status="failed", message=" ".join(f"{type(error).__name__}: {error}".split()))
    return replace(run, history=trainer.history if trainer else [])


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
            scores = classifier.scores(Tensor(classifier.inputs.scale(test.images[chosen], settings)))
            correct += int((scores.argmax(1).cpu().numpy() == test.labels[chosen]).sum())
    return correct / len(test) - trainer.history[-1].test_accuracy


def _versions(settings: Settings) -> dict[str, str]:
    obstacle = why_not_fast(settings.device)
    versions = {"minidl": minidl.__version__, "Python": platform.python_version(), "NumPy": np.__version__}
    if settings.device == "cuda":
        versions["CuPy"] = minidl.device("cuda").xp.__version__
    elif not obstacle:
        versions["Numba"] = metadata.version("numba")
    return versions | {
        "kernels": f"reference, as {obstacle}" if obstacle else "fast",
        "threads": str(minidl.get_num_threads()),
        "system": f"{platform.system()} on {platform.machine()}",
    }
