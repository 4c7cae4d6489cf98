"""What a checkpoint holds, and the two ways to use one: to go on training, or to classify."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from minidl.serialization import check_format, load
from minidl.support.specs import parse_spec
from minidl.support.system import readable
from minidl.training.batches import Inputs
from minidl.training.classifier import Classifier
from minidl.training.origins import note_edited_sources
from minidl.training.parallel import gather
from minidl.training.settings import Settings
from minidl.training.trainer import Epoch, Tally, Trainer
from minidl.training.trust import require_trust

FORMAT_VERSION = 3
CHECKPOINT = "checkpoint.safetensors"


def snapshot(trainer: Trainer) -> dict[str, Any]:
    """All that it takes to go on. The schedule, the order and the augmentation follow from `steps_done`."""
    trainer.check()
    return {
        "format_version": FORMAT_VERSION,
        "settings": asdict(trainer.settings),
        "classes": trainer.classifier.classes,
        "inputs": asdict(trainer.classifier.inputs),
        "model": trainer.model.state_dict(),
        "optimizer": trainer.optimizer.state_dict()["state"],
        "scaler": trainer.scaler.state_dict(),
        "random": gather(trainer._random.bit_generator.state, trainer.comm),
        "steps_done": trainer.steps_done,
        "tally": asdict(trainer.tally),
        "history": [record._asdict() for record in trainer.history],
        "losses": np.array(trainer.losses),
        **trainer.classifier._origin,
    }


def restore(trainer: Trainer, state: dict[str, Any]) -> None:
    """Bring a new trainer to the point of a `snapshot`."""
    trainer.model.load_state_dict(state["model"])
    note_edited_sources(trainer.settings, state.get("sources", {}))
    trainer.optimizer.load_state_dict(trainer.optimizer.state_dict() | {"state": state["optimizer"]})
    trainer.scaler.load_state_dict(state["scaler"])
    for _ in range(state["steps_done"]):
        trainer.schedule.step()
    rank = 0 if trainer.comm is None else trainer.comm.rank
    if rank < len(state["random"]):  # a rank that the run did not have before keeps its fresh stream
        trainer._random.bit_generator.state = state["random"][rank]
    trainer.steps_done, trainer.tally = state["steps_done"], Tally(**state["tally"])
    trainer.history = [Epoch(**record) for record in state["history"]]
    trainer.losses = state["losses"].tolist()


def checkpoint_path(run: str | os.PathLike[str]) -> Path:
    """The checkpoint of a run, which is named by its folder or by that file."""
    path = Path(run).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"there is no run at {run}. Give the folder that `minidl train` wrote.")
    if path.is_dir() and not (path / CHECKPOINT).exists():
        raise FileNotFoundError(f"{run} holds no {CHECKPOINT}. Give the folder of a run that has finished an epoch.")
    return path / CHECKPOINT if path.is_dir() else path


def upgraded(contents: Any, path: Path) -> dict[str, Any]:
    """A checkpoint, or a run's settings.json, of any released format in today's."""
    if not isinstance(contents, dict) or "format_version" not in contents:
        raise ValueError(f"{path} is not from `minidl train`. To start a run from bare weights, use --weights.")
    check_format(path, contents["format_version"], FORMAT_VERSION)
    if contents["format_version"] == 1:
        with blaming(path):
            settings = contents["settings"]
            settings["norm_takes_shape"] = bool(parse_spec(settings["norm"] or "").file)
        contents["losses"] = np.full(contents.get("steps_done", 0), np.nan)  # they were not kept
    if contents["format_version"] < 3:
        with blaming(path):
            contents["settings"]["norms_get_rows"] = True
    return contents


def read_checkpoint(path: Path) -> dict[str, Any]:
    return upgraded(load(path), path)


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Name the file when an entry that it should have is missing."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{path} is damaged: it lacks the entry {error}") from error


def load_classifier(
    run: str | os.PathLike[str], *, device: str = "cpu", model: str | None = None, norm: str | None = None
) -> Classifier:
    """The model of a run folder or checkpoint, in evaluation mode, with its class names and input scaling.

    A run of your own model or norm runs that file again. Pass it as `model` or `norm` if it has moved, or to say that
    you trust the file of a run that you did not train.
    """
    path = checkpoint_path(run)
    state = read_checkpoint(path)
    with blaming(path):
        settings, inputs = Settings(**state["settings"]), Inputs(**state["inputs"])
        classes, weights = list(map(readable, state["classes"])), state["model"]
    moved = replace(settings, device=device, model=model or settings.model, norm=norm or settings.norm).anchored()
    if changes := settings.changes_in(moved):
        raise ValueError(f"{run} was trained with {', '.join(changes)}. Only the folder of a file may differ.")
    require_trust(moved, state, [option for option, spec in (("model", model), ("norm", norm)) if spec], path)
    if device == "cpu" and settings.dtype == "float16":
        moved = replace(moved, dtype="float32")  # which the weights are, and which is far faster here
    classifier = Classifier.untrained(moved, inputs, classes)
    classifier.model.load_state_dict(weights)
    classifier.model.eval()
    classifier._origin.update({key: state[key] for key in ("data_fingerprint", "white", "sources") if key in state})
    note_edited_sources(moved, state.get("sources", {}))
    return classifier
