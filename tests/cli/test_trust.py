"""Code that a stored run names is run only for the user who trained that run or named the file."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import minidl
from minidl import lab
from minidl.training import load_classifier
from tests.training.jobs import NET, write_job

# As a model or a norm, it leaves a trace when its file is run.
GIFT = NET + "\nopen('ran', 'w').close()\ndef Norm(shape): return nn.BatchNorm2d(shape[0])\n"
COMMANDS = [
    ["eval", "run"],
    ["predict", "run", "image.png"],
    ["export", "run", "model.onnx"],
    ["demo", "run", "--no-browser", "--port", "-1"],
    ["train", "--resume", "--out", "run"],
]


@pytest.fixture(autouse=True)
def own_run(cli, tmp_path, no_curves):
    cli("train", *write_job(tmp_path), "--epochs", 1, "--out", "run")
    Path("gift.py").write_text(GIFT)


def store(**settings):
    state = minidl.load("run/checkpoint.safetensors")
    state["settings"] |= settings
    minidl.save(state, "run/checkpoint.safetensors")


@pytest.mark.parametrize("stored", [{"model": "gift.py:Net"}, {"norm": "gift.py:Norm"}], ids=["model", "norm"])
def test_a_strangers_code_is_not_run(cli, stored):
    store(**stored)
    for command in COMMANDS:
        assert "If you trust it" in cli(*command, status=1)
    with pytest.raises(PermissionError, match=r"gift\.py"):
        load_classifier("run")
    assert not Path("ran").exists()


def test_nor_from_the_settings_of_a_run_without_a_checkpoint(cli):
    Path("runs/gift").mkdir(parents=True)
    Path("runs/gift/settings.json").write_text(Path("run/settings.json").read_text().replace("net.py", "gift.py"))
    for more in ([], ["--out", "runs/gift"]):
        assert "If you trust it" in cli("train", "--resume", *more, status=1)
    assert not Path("ran").exists()


@pytest.mark.parametrize("model", [r"vit:qk_norm='gift\x2epy:Norm'", "vit:\nqk_norm=gift.py:Norm"])
def test_nor_from_an_option_of_a_built_in_model(cli, model):
    store(model=model)
    assert "may not name a Python file" in cli("eval", "run", status=1)
    assert not Path("ran").exists()


def test_nor_from_a_comparison(cli, monkeypatch):
    monkeypatch.setattr("minidl.lab.report.figures", lambda _: [])
    command = ["compare", "--data", "stripes.npz", "--model", "mlp", "--norms", "none", "--seeds", 1, "--epochs", 1]
    cli(*command)
    for path in Path("comparison").rglob("*.json"):
        path.write_text(path.read_text().replace('"mlp"', json.dumps("gift.py:Net")))
    assert lab.load_comparison("comparison").models == ["gift.py:Net"]
    cli(*command)
    assert not Path("ran").exists()


def test_trust_covers_one_name_with_its_options(cli, tmp_path):
    for rest in ("nn", "Net:dropout=0.5"):
        store(model=f"{tmp_path / 'net.py'}:{rest}")
        assert "If you trust it" in cli("eval", "run", status=1)


def test_naming_the_file_as_the_error_says_holds_until_it_changes(cli):
    store(model="gift.py:Net", norm="gift.py:Norm")
    advice = shlex.split(cli("eval", "run", status=1).rpartition("): ")[2].replace("\\", "\\\\"))
    assert "--norm" in cli("eval", "run", *advice[:2], status=1) and not Path("ran").exists()
    assert cli("eval", "run", *advice) == cli("eval", "run") and Path("ran").exists()
    Path("gift.py").write_text(GIFT + "# another download")
    assert "If you trust it" in cli("eval", "run", status=1)


def test_a_run_is_its_trainers_wherever_it_lies_and_no_one_elses(cli, tmp_path, monkeypatch):
    shutil.move("run", "moved")
    Path("net.py").write_text(NET + "# edited")
    assert "has been edited" in cli("eval", "moved")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    assert "If you trust it" in cli("eval", "moved", status=1)


def test_a_home_that_cannot_be_written_costs_no_run(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "net.py"))
    assert "Test accuracy" in cli("train", *write_job(tmp_path), "--epochs", 1, "--out", "second")
    assert "all" in cli("eval", "second", "--model", "net.py:Net")
