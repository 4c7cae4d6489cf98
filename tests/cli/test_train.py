import errno
import json
import os
import random
import shutil
import signal
import sys
import time
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import minidl
from benchmarks import workloads
from minidl.backend.seam import why_not_fast
from minidl.cli import main
from minidl.training import Settings, Trainer, load_classifier
from minidl.training.settings import OF_OLD_RUNS
from tests.training.jobs import MINIDL, finish, metrics, outcome, start, wait_for, write_job

KILLS = int(os.environ.get("MINIDL_TEST_KILLS", 4))


@pytest.fixture
def train(tmp_path, no_curves):
    return ["train", *write_job(tmp_path), "--epochs", "2", "--crop", "1"]


@pytest.fixture
def at_step(monkeypatch):
    """Arrange for `action(trainer)` to happen once, after the given step."""
    steps, actions = Trainer.steps, {}

    def watched(trainer):
        for _ in steps(trainer):
            actions.pop(trainer.steps_done, lambda _: None)(trainer)
            yield

    monkeypatch.setattr(Trainer, "steps", watched)
    return actions.__setitem__


def press_ctrl_c(_):
    signal.raise_signal(signal.SIGINT)


def test_a_run_on_the_sample_learns_and_fills_its_folder(cli):
    assert "epoch 2/2" in cli("train", "--model", "mlp", "--epochs", 2)
    folder = Path("runs/mlp-sample-1")
    lines = metrics(folder)
    assert [line["epoch"] for line in lines] == [1, 2]
    assert 0.8 < lines[1]["test_accuracy"] < 1
    assert lines[1]["train_loss"] < lines[0]["train_loss"]
    assert lines[1]["seconds"] > 0
    assert (folder / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert f"{lines[1]['test_accuracy']:.2%}" in cli("eval", folder).splitlines()[11]


@pytest.mark.slow
def test_the_default_run_reaches_85_percent(tmp_path, no_curves):
    if reason := why_not_fast("cpu"):
        pytest.skip(f"slow without the fast kernels: {reason}")
    assert main(["train", "--out", str(tmp_path)]) == 0
    assert metrics(tmp_path)[-1]["test_accuracy"] >= 0.85


def test_every_setting_has_an_option(cli, capsys):
    with pytest.raises(SystemExit):
        cli("train", "--help")
    text = capsys.readouterr().out
    names = {field.name for field in fields(Settings)} - set(OF_OLD_RUNS)
    assert all(f"--{name.replace('_', '-')}" in text for name in names)


@pytest.mark.parametrize("more", [[], ["--optimizer", "sgd", "--schedule", "constant"], ["--dtype", "float16"]])
def test_ctrl_c_saves_and_resume_ends_with_the_same_bits(cli, train, at_step, more, tmp_path, monkeypatch):
    cli(*train, *more, "--out", "whole")
    for step in (2, 6):  # within an epoch, and at its end
        at_step(step, press_ctrl_c)
        assert f"Saved at step {step} of 12" in cli(*train, *more, "--out", "broken", "--resume", status=130)
    monkeypatch.chdir("whole")
    assert "after step 6 of 12" in cli("train", "--resume", "--out", "../broken")
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")
    assert "already finished" in cli("train", "--resume", "--out", "../broken")


@pytest.mark.parametrize("name", [name for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)])
def test_being_stopped_saves_as_ctrl_c_does(cli, train, at_step, name):
    number = getattr(signal, name)
    earlier = signal.signal(number, lambda *_: pytest.fail("the signal was not taken"))
    try:
        at_step(2, lambda _: [signal.raise_signal(number) for _ in range(2)])
        assert "Saved at step 2 of 12" in cli(*train, "--out", "run", status=128 + number)
        signal.signal(number, signal.SIG_IGN)  # as under nohup
        at_step(4, lambda _: signal.raise_signal(number))
        assert "Test accuracy" in cli(*train, "--out", "run", "--resume")
    finally:
        signal.signal(number, earlier)


def test_the_fast_kernels_resume_with_the_same_bits(train, at_step, tmp_path):
    command = [*train, "--model", "cnn", "--resume", "--out"]
    assert main([*command, str(tmp_path / "whole")]) == 0
    at_step(4, press_ctrl_c)
    assert [main([*command, str(tmp_path / "broken")]) for _ in range(2)] == [130, 0]
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


def test_a_gpu_run_resumes_on_either_device_and_is_used_on_the_cpu(train, at_step, cuda_device, tmp_path):
    command = [*train, "--dtype", "float16", "--lr", "0.05", "--resume", "--out", str(tmp_path / "run")]
    for step, device in [(3, cuda_device), (5, "cpu")]:
        at_step(step, press_ctrl_c)
        assert main([*command, "--device", device]) == 130
    assert main([*command, "--device", cuda_device]) == 0
    classifier = load_classifier(command[-1])
    test = classifier.test_split()
    assert (classifier.probabilities(test.images).argmax(1) == test.labels).mean() > 0.9


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.slow
def test_sigkill_at_random_moments_changes_no_bit(cli, train):
    train, rng, folder = [*train, "--epochs", str(4 * KILLS)], random.Random(0), Path("broken")
    cli(*train, "--out", "whole")
    for kill in range(KILLS):
        job = start([*MINIDL, *train, "--out", "broken", "--resume", "--save-every", "0"], delay=0.01)
        wait_for(folder / "settings.json", job)
        if kill:  # the first comes before any checkpoint
            job.stdout.readline()
            time.sleep(rng.uniform(0, 0.2))
        job.kill()
        assert finish(job)[0] == -signal.SIGKILL
    cli(*train, "--out", folder, "--resume")
    assert outcome(folder) == outcome(Path("whole"))
    assert not list(folder.glob(".*"))


def test_without_out_each_run_gets_a_folder_and_resume_finds_its_own(cli, train, at_step):
    at_step(3, press_ctrl_c)
    cli(*train, status=130)
    cli(*train, "--seed", 1)
    assert sorted(os.listdir("runs")) == ["net-py-Net-stripes-npz-1", "net-py-Net-stripes-npz-2"]
    assert "npz-1 after step 3" in cli(*train, "--resume")
    assert "Found no checkpoint" in cli(*train, "--seed", 2, "--resume")
    assert "npz-3 has already finished" in cli("train", "--resume")


def test_a_run_is_replaced_only_when_asked_and_only_by_one_that_works(cli, train):
    cli(*train, "--out", "run")
    Path("run/notes.txt").write_text("mine")
    before = outcome(Path("run"))
    assert "--overwrite" in cli(*train, "--out", "run", status=1)
    assert "crop must be" in cli(*train, "--out", "run", "--overwrite", "--crop", 99, status=1)
    assert "--epochs 2, not 3" in cli(*train, "--out", "run", "--resume", "--epochs", 3, status=1)
    assert outcome(Path("run")) == before
    cli(*train, "--out", "run", "--overwrite", "--epochs", 1)
    assert len(metrics(Path("run"))) == json.loads(Path("run/settings.json").read_text())["settings"]["epochs"] == 1
    assert Path("run/notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["settings.json", "metrics.jsonl", "checkpoint.safetensors"])
@pytest.mark.parametrize("more", [[], ["--resume"]])
def test_another_programs_files_are_left_alone(cli, train, name, more):
    Path(name).write_text("{}")
    assert name in cli(*train, "--out", ".", *more, status=1)
    assert Path(name).read_text() == "{}"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no lock on a folder")
def test_two_runs_cannot_share_a_folder(cli, train, at_step):
    refusals = []
    at_step(1, lambda _: refusals.append(cli(*train, "--out", "run", status=1)))
    cli(*train, "--out", "run")
    assert "another run is writing" in refusals[0]


def test_resume_takes_moved_files_but_not_changed_data(cli, train, at_step, tmp_path):
    cli(*train, "--out", "first")
    at_step(3, press_ctrl_c)
    cli(*train, "--out", "run", "--weights", "first/weights.safetensors", status=130)
    shutil.rmtree("first")
    Path("moved").mkdir()
    moved = write_job(tmp_path / "moved")
    write_job(tmp_path, train=51)
    assert "is not the data" in cli("train", "--out", "run", "--resume", status=1)
    assert "after step 3" in cli("train", *moved, "--out", "run", "--resume")


@pytest.mark.parametrize("step", [8, 11])
def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(cli, train, at_step, step):
    at_step(step, lambda trainer: next(trainer.model.parameters()).data.fill_(np.nan))
    printed = cli(*train, "--out", "run", "--save-every", 0, status=1)
    assert "diverged" in printed
    assert "learning rate" in printed
    state = minidl.load("run/checkpoint.safetensors")
    assert state["steps_done"] == step - 1
    assert all(value.isfinite().all() for value in state["model"].values())


def test_a_run_that_diverges_before_saving_does_not_claim_the_one_it_was_to_replace(cli, train, at_step):
    cli(*train, "--out", "run")
    at_step(1, lambda trainer: next(trainer.model.parameters()).data.fill_(np.nan))
    printed = cli(*train, "--out", "run", "--overwrite", status=1)
    assert "diverged" in printed and "checkpoint" not in printed


def test_a_checkpoint_with_zeroed_tensors_is_refused(cli, train):
    cli(*train, "--out", "run")
    data = (path := Path("run/checkpoint.safetensors")).read_bytes()
    path.write_bytes(data[: 8 + int.from_bytes(data[:8], "little")].ljust(len(data), b"\0"))
    assert "damaged" in cli("eval", "run", status=1)
    assert "damaged" in cli(*train, "--out", "run", "--resume", status=1)


def test_an_edited_model_file_is_noted(cli, train):
    cli(*train, "--out", "run")
    assert "edited" not in cli("eval", "run")
    Path("net.py").write_text(Path("net.py").read_text().replace("nn.ReLU()", "nn.Tanh()"))
    assert "has been edited" in cli("eval", "run")
    assert "has been edited" in cli(*train, "--out", "run", "--resume")


def test_a_full_disk_keeps_the_last_checkpoint(cli, train, at_step, monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    at_step(7, lambda _: monkeypatch.setattr(os, "fsync", refuse))
    assert "No space left" in cli(*train, "--out", "run", status=1)
    assert minidl.load("run/checkpoint.safetensors")["steps_done"] == 6


def test_weights_go_to_and_from_pytorch(cli, no_curves):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file, save_file

    peer = workloads.build(torch.nn, "mlp").eval()
    save_file(peer.state_dict(), "torch.safetensors")
    cli("train", "--model", "mlp", "--epochs", 1, "--limit", 64, "--lr", 1e-9, "--weights", "torch.safetensors")
    weights = "runs/mlp-sample-1/weights.safetensors"
    np.testing.assert_allclose(safetensors.numpy.load_file(weights)["1.weight"], peer[1].weight.detach(), atol=1e-7)
    peer.load_state_dict(load_file(weights))
    x = np.random.default_rng(0).normal(size=(3, 1, 28, 28)).astype(np.float32)
    ours = load_classifier("runs/mlp-sample-1").model(minidl.tensor(x))
    np.testing.assert_allclose(ours.detach().numpy(), peer(torch.tensor(x)).detach(), atol=1e-5)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_run_folder_still_resumes_and_evaluates(version, cli, train):
    shutil.copytree(Path(__file__).with_name(f"run-format-{version}"), "old")
    assert "after step 8 of 12" in cli(*train, "--lr", 0.05, "--out", "old", "--resume")
    assert [line["epoch"] for line in metrics(Path("old"))] == [1, 2]
    assert metrics(Path("old"))[1]["test_loss"] < metrics(Path("old"))[0]["test_loss"] < 0.06
    shutil.copytree(Path(__file__).with_name(f"run-format-{version}"), "untouched")
    assert cli("eval", "untouched").splitlines()[4].split() == ["all", "12", "100.00%"]


def test_a_run_of_format_1_goes_on_giving_its_norm_a_whole_shape(cli, train):
    source = "import minidl\nclass Gain(minidl.nn.Module):\n    def __init__(self, {0}):\n        self.gain = "
    source += "minidl.nn.Parameter(minidl.ones({0}))\n    def forward(self, x):\n        return x * self.gain\n"
    Path("gain.py").write_text(source.format("shape"))
    cli("train", "--data", "stripes.npz", "--epochs", 1, "--norm", "gain.py:Gain", "--out", "run")
    expected, state = cli("eval", "run"), minidl.load("run/checkpoint.safetensors")
    del state["losses"], state["sources"], state["settings"]["norm_takes_shape"]
    minidl.save(state | {"format_version": 1}, "run/checkpoint.safetensors")
    Path("gain.py").write_text(source.format("dim"))
    assert cli("eval", "run", "--norm", "gain.py:Gain") == expected


def test_the_curves_are_drawn_during_the_run(cli, train, monkeypatch):
    drawn = []
    monkeypatch.setattr("minidl.cli.train._DRAW_EVERY", 0)
    monkeypatch.setattr("minidl.training.plots.curves_png", lambda trainer: drawn.append(len(trainer.losses)) or b"")
    cli(*train, "--out", "run")
    assert drawn[:3] == [1, 2, 3]
    assert len(minidl.load("run/checkpoint.safetensors")["losses"]) == drawn[-1]


def test_a_run_of_a_later_format_is_refused(cli):
    Path("run").mkdir()
    minidl.save({"format_version": 4}, "run/checkpoint.safetensors")
    assert "upgrade minidl" in cli("train", "--out", "run", "--resume", status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "nowhere"], "no file or folder 'nowhere'"),
        (["--model", "vgg"], "choose from mlp, cnn"),
        (["--model", "missing.py:Net"], "no file"),
        (["--model", "net.py"], "net.py:ClassName"),
        (["--model", "odd.py:wide"], "one score for each image and class"),
        (["--model", "odd.py:Typo"], "NameError in"),
        (["--norm", "gruop"], "Did you mean 'group'"),
        (["--epochs", "0"], "epochs must be"),
        (["--lr", "-1"], "lr must be"),
        (["--device", "tpu"], "unknown device"),
        (["--weights", "net.py"], "not a safetensors file"),
        (["--out", "net.py"], "must be a folder"),
        (["--overwrite"], "needs --out"),
        (["--save-every", "nan"], "--save-every"),
    ],
)
def test_a_mistake_gets_a_message(cli, train, arguments, message):
    Path("odd.py").write_text(
        "from minidl import nn\n"
        "def wide(): return nn.Sequential(nn.Flatten(), nn.Linear(36, 10))\n"
        "def Typo(): return n.ReLU()\n"
    )
    printed = cli(*train, *arguments, status=1)
    assert message in printed
    assert "Traceback" not in printed


def test_info_names_the_kernels_and_norms(cli):
    printed = cli("info")
    assert all(text in printed for text in (minidl.__version__, "cpu kernels", "cuda kernels", "resnet9", "sync"))
