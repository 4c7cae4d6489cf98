import csv
import json
import os
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import minidl
from minidl import lab, nn
from minidl.cli import main
from minidl.lab import report, sweep
from minidl.layers.norm import registry
from minidl.training import Settings, build_model, train

pytestmark = pytest.mark.usefixtures("plain_kernels")

HERE = Path(__file__).parent
PLANTED = HERE / "planted.py"
SCALE = """
import minidl
from minidl import nn
{}

class Scale(nn.Module):
    def __init__(self, shape):
        minidl.randn(5)

    def forward(self, x):
        minidl.rand(3)
        return x * FACTOR
"""


def write_data(path, seed=0):
    """Three classes of 4 by 4 images that differ in brightness, sorted by class."""
    rng = np.random.default_rng(seed)
    arrays = {}
    for split, count in (("train", 8), ("test", 20)):
        labels = np.repeat(np.arange(3), count)
        images = rng.integers(180, size=(len(labels), 4, 4)) + 30 * labels[:, None, None]
        arrays |= {f"x_{split}": images.astype(np.uint8), f"y_{split}": labels}
    np.savez(path, **arrays)


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """The arguments of a quick sweep in an empty folder. Plots are slow, and tested elsewhere."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, "figures", lambda comparison: [])
    write_data("data.npz")
    return {"data": "data.npz", "model": "mlp", "epochs": 1, "batch_sizes": [8], "seeds": 1, "out": "out"}


@pytest.fixture
def trained(monkeypatch):
    """The settings of the runs that were really made."""
    made, run_trial = [], sweep.run_trial
    monkeypatch.setattr(sweep, "run_trial", lambda settings, *rest: made.append(settings) or run_trial(settings, *rest))
    return made


def scores(run):
    return [epoch[:5] for epoch in run.history]


def test_each_run_is_what_train_gives(tiny):
    runs = lab.compare(["batch", "group:groups=2"], **tiny | {"lrs": [0.01, 0.02], "seeds": 2, "epochs": 2}).runs
    assert len({(run.norm, run.lr, run.seed) for run in runs}) == len(runs) == 8
    settings = Settings(data="data.npz", model="mlp", epochs=2, batch_size=8, norm="group:groups=2", lr=0.02, seed=1)
    assert scores(runs[-1]) == scores(train(settings))
    with open("out/results.csv", newline="") as file:
        assert [float(row["test_accuracy"]) for row in csv.DictReader(file)] == [run.test_accuracy for run in runs]


def test_a_norm_that_draws_random_numbers_meets_the_same_weights_and_batches(tiny):
    Path("mine.py").write_text(SCALE.format("FACTOR = 1"))
    runs = lab.compare(["none", "mine.py:Scale"], **tiny | {"seeds": 2, "flip": True, "crop": 1}).runs
    assert scores(runs[0]) == scores(runs[1]) != scores(runs[2]) == scores(runs[3])


def test_the_gap_is_what_batch_statistics_gain_over_running_ones(tiny):
    tiny |= {"batch_sizes": [60], "epochs": 3}  # the whole test set is then one batch
    frozen, never_running, layer = lab.compare(
        ["batch:momentum=0", "batch:track_running_stats=False", "layer"], **tiny
    ).runs
    assert frozen.train_eval_gap == pytest.approx(never_running.test_accuracy - frozen.test_accuracy)
    assert frozen.train_eval_gap != 0 == layer.train_eval_gap


def test_the_device_does_not_matter(tiny, cuda_device):
    tiny |= {"capture": False}  # the reference kernels cannot be captured
    on_cpu, on_gpu = (lab.compare(["batch"], **tiny, device=device).runs[0] for device in ("cpu", cuda_device))
    assert on_gpu.status == "ok", on_gpu.message
    assert on_gpu.history[0].train_loss == pytest.approx(on_cpu.history[0].train_loss, rel=1e-2)
    assert on_gpu.train_eval_gap == pytest.approx(on_cpu.train_eval_gap, abs=0.05)


def test_a_model_of_ones_own_gets_each_norm_and_the_same_weights(tiny):
    Path("mine.py").write_text(SCALE.format("FACTOR = 1"))
    Path("net.py").write_text(
        "from minidl import nn\n\ndef Net():\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Dropout(0), nn.Linear(8, 3))\n"
    )
    runs = lab.compare(["none", "mine.py:Scale", "batch"], **tiny | {"model": "net.py:Net"}).runs
    assert [run.message for run in runs] == [""] * 3
    assert scores(runs[0]) == scores(runs[1]) != scores(runs[2])


def test_a_norm_without_a_source_file_is_never_reused(tiny, trained, monkeypatch):
    monkeypatch.setattr(registry, "_builders", dict(registry._builders))
    exec("nn.register_norm('typed')(lambda shape: nn.Identity())", {"nn": nn, "__name__": "a notebook"})
    assert [lab.compare(["typed"], **tiny).runs[0].status for _ in range(2)] == ["ok", "ok"]
    assert len(trained) == 2


def test_a_run_that_diverges_or_raises_is_a_row(tiny, trained):
    norms = [f"{PLANTED}:Explodes", f"{PLANTED}:Raises", "batch"]
    comparison = lab.compare(norms, **tiny | {"model": "cnn"})
    assert [run.status for run in comparison.runs] == ["diverged", "failed", "ok"]
    assert "no such luck" in str(comparison)
    assert "&lt;b&gt;no such luck" in Path("out/report.html").read_text(encoding="utf-8")
    lab.compare(norms, **tiny | {"model": "cnn"})
    assert [settings.norm for settings in trained[3:]] == [norms[1]]


def test_an_interrupted_sweep_goes_on(tiny, trained, monkeypatch):
    run_trial = sweep.run_trial

    def interrupt_third(*arguments):
        if len(trained) == 2:
            raise KeyboardInterrupt
        return run_trial(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(sweep, "run_trial", interrupt_third)
        lab.compare(**tiny)
    first_two = lab.load_comparison("out").runs
    assert lab.compare(**tiny).runs[:2] == first_two
    assert [settings.norm for settings in trained] == ["batch", "group", "layer", "none"]


CHANGES = {
    "a setting": lambda tiny: tiny.update(weight_decay=0.1),
    "the data": lambda tiny: write_data("data.npz", seed=1),
    "the norm's file": lambda tiny: Path("mine.py").write_text(SCALE.format("FACTOR = 2")),
    "a file that it imports": lambda tiny: Path("lab_neighbour.py").write_text("def helper(): return 2"),
    "a damaged run": lambda tiny: next(Path("out/runs").iterdir()).write_text('{"norm": '),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_run_is_reused_only_while_nothing_has_changed(change, tiny, trained, monkeypatch):
    monkeypatch.delitem(sys.modules, "lab_neighbour", raising=False)
    monkeypatch.syspath_prepend(Path.cwd())
    Path("lab_neighbour.py").write_text("def helper(): return 1")
    Path("mine.py").write_text(SCALE.format("from lab_neighbour import helper\nFACTOR = helper()"))
    assert lab.compare(["mine.py:Scale"], **tiny) == lab.compare(["mine.py:Scale"], **tiny)
    assert len(trained) == 1
    change(tiny)
    assert lab.compare(["mine.py:Scale"], **tiny).runs[0].status == "ok"
    assert len(trained) == 2


def test_an_edit_during_the_sweep_is_not_filed_under_the_old_code(tiny, monkeypatch):
    Path("mine.py").write_text(SCALE.format("FACTOR = 1"))
    run_trial = sweep.run_trial

    def edit_first(*arguments):
        Path("mine.py").write_text(SCALE.format("FACTOR = 2"))
        return run_trial(*arguments)

    monkeypatch.setattr(sweep, "run_trial", edit_first)
    (run,) = lab.compare(["mine.py:Scale"], **tiny).runs
    assert run.status == "failed"
    assert "changed during the sweep" in run.message


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_folder_opens_and_its_command_runs_again(version, tiny):
    shutil.copytree(HERE / f"sweep-v{version}", f"sweep-v{version}")
    before = lab.load_comparison(f"sweep-v{version}")
    (run,) = before.runs
    assert (run.model, run.norm, run.status, run.test_accuracy) == ("mlp", "batch", "ok", 0.583)
    assert "58.30" in str(before)
    assert main(shlex.split(before.command)[1:]) == 0
    assert lab.load_comparison(f"sweep-v{version}").runs[0].test_accuracy == pytest.approx(0.583, abs=0.01)


def test_validation_images_are_never_trained_on(tiny):
    data = minidl.data.load("data.npz")
    rest, held = sweep._held_out(data, 0.25)
    assert len(held) == 6
    assert sorted(map(bytes, [*rest.train.images, *held.images])) == sorted(map(bytes, data.train.images))
    (run,) = lab.compare(["layer"], **tiny, validation=0.25).runs
    alone = train(Settings(data=rest, model="mlp", norm="layer", epochs=1, batch_size=8))
    assert scores(run) == scores(alone) and run.losses == pytest.approx(alone.losses, rel=1e-4)
    assert run.validation_accuracy == np.mean(alone.classifier.probabilities(held.images).argmax(1) == held.labels)
    assert (run.chance, run.test_images) == (1 / 3, 60)


def test_nor_are_their_copies(tiny):
    data = minidl.data.load("data.npz")
    twice = minidl.data.Split(data.train.images.repeat(2, 0), data.train.labels.repeat(2))
    rest, held = sweep._held_out(minidl.data.ImageData(twice, data.test, data.classes), 0.25)
    assert len(held) == 12 and not set(map(bytes, rest.train.images)) & set(map(bytes, held.images))


def test_models_are_an_axis_and_their_weights_can_be_kept(tiny, trained):
    models = [f"vit:depth={depth},width=8,heads=1" for depth in (1, 2)]
    del tiny["model"]
    lab.compare(["layer"], models=models, **tiny)
    comparison = lab.compare(["layer"], models=models, keep_weights=True, **tiny)
    assert lab.compare(["layer"], models=models, keep_weights=True, **tiny) == comparison and len(trained) == 4
    for name, record in zip(models, comparison.records(), strict=True):
        model, state = build_model(name, (1, 4, 4), 3), minidl.load(Path("out", record["weights"]))
        assert (record["model"], record["parameters"]) == (name, sum(p.numel() for p in model.parameters()))
    expected = train(trained[-1]).model.state_dict()
    assert all(minidl.equal(state[key], expected[key]) for key in expected)


def test_probing_does_not_change_a_run(tiny):
    plain, probed = (lab.compare(["batch"], **tiny | {"epochs": 2}, probes=count).runs[0] for count in (0, 3))
    assert scores(plain) == scores(probed)
    assert [probe.step for probe in probed.probes] == [0, 3, 6]
    assert all(probe.layers == ["1", "4", "7"] and probe.eigenvalue > 0 for probe in probed.probes)
    assert lab.load_comparison("out").runs == [probed]


def test_objects_stand_for_names(tiny, trained):
    def net(num_classes):
        return nn.Sequential(nn.Flatten(), nn.Linear(16, 8), nn.LayerNorm(8), nn.Linear(8, num_classes))

    tiny |= {"data": minidl.data.load("data.npz"), "model": net}
    norms = ["batch", nn.BatchNorm1d, nn.BatchNorm1d(8), partial(nn.BatchNorm1d, eps=1.0)]
    comparison = lab.compare(norms, **tiny, baseline=norms[2])
    assert comparison.norms == ["batch", "BatchNorm1d", "BatchNorm1d (3)", "BatchNorm1d(eps=1.0)"]
    assert comparison.baseline == "BatchNorm1d (3)" and norms[2].num_batches_tracked == 0
    named, by_class, by_instance, other = map(scores, comparison.runs)
    assert named == by_class == by_instance != other
    assert lab.load_comparison("out") == comparison

    model = net(3)
    before = model[1].weight.clone()
    assert lab.compare(["rms"], **tiny | {"model": model}).runs[0].parameters == 16 * 8 + 8 + 8 + 8 * 3 + 3
    assert minidl.equal(model[1].weight, before)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("sweep.json", json.dumps({"format_version": 4}), "upgrade minidl"),
        ("sweep.json", "[]", "not minidl's"),
        ("results.csv", "mine", "no comparison wrote"),
        ("table.tex", "mine", "no comparison wrote"),
    ],
)
def test_another_programs_files_are_left_alone(name, text, message, tiny):
    Path("out").mkdir()
    Path("out", name).write_text(text)
    with pytest.raises((ValueError, FileExistsError), match=message):
        lab.compare(**tiny)
    assert [path.read_text() for path in Path("out").iterdir()] == [text]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"norms": ["batch", "grup"]}, "Did you mean 'group'"),
        ({"norms": ["missing.py:Norm"]}, "no file"),
        ({"model": "cn"}, "unknown model"),
        ({"norms": "batch"}, "takes a list"),
        ({"norms": []}, "empty"),
        ({"lrs": [0.1, -1]}, "above 0"),
        ({"lr": 0.1}, "pass lrs"),
        ({"seeds": 0}, "from 1"),
        ({"seeds": [1, -1]}, "from 0"),
        ({"validation": 10}, "such as 0.1"),
        ({"validation": 0.001}, "24 training images"),
        ({"baseline": "rms"}, "one of the norms"),
        ({"models": ["cnn"]}, "pass models"),
        ({"norms": [3]}, "a name, a class or an instance"),
        ({"keep_weights": True, "out": None}, "needs a folder"),
        ({"seeds": 10**9}, "the most is"),
    ],
)
def test_a_mistake_is_refused_before_any_run(arguments, message, tiny, trained):
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        lab.compare(**tiny | arguments)
    assert not trained
    assert not Path("out").exists()


def test_the_reports_command_repeats_the_sweep(tiny, trained, capsys):
    Path("my norm's.py").write_text(SCALE.format("FACTOR = 1"))
    tiny |= {"seeds": [7], "validation": 0.25, "baseline": "my norm's.py:Scale", "decay_gains": False, "clip": 1.0}
    comparison = lab.compare(["my norm's.py:Scale"], **tiny | {"flip": True, "capture": False, "optimizer": "sgd"})
    assert "[1/1] my norm's.py:Scale, batch size 8, lr 0.1, seed 7" in capsys.readouterr().err
    shutil.rmtree("out")
    assert main(shlex.split(comparison.command)[1:]) == 0
    assert trained[0] == trained[1]
    assert f"{100 * comparison.runs[0].test_accuracy:.2f}" in capsys.readouterr().out


def test_the_command_fails_if_every_run_does(tiny, capsys):
    assert main(["compare", "--norms", "group:groups=7", "--seeds", "1", "--data", "data.npz"]) == 1
    assert "7 groups" in capsys.readouterr().out


def test_ranks_share_the_runs(tiny):
    pytest.importorskip("mpi4py")
    mpiexec = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    if mpiexec is None:
        pytest.skip("needs mpiexec")
    Path("who.py").write_text(
        "import os\nfrom minidl import nn\n\ndef Who(shape):\n    raise ValueError(f'process {os.getpid()}')\n"
    )
    norms = ["sync", "batch", "who.py:Who", "who.py:Who:", "layer"]
    options = ["--data", "data.npz", "--model", "mlp", "--epochs", "1", "--batch-sizes", "8", "--seeds", "1"]
    command = [mpiexec, "-n", "2", sys.executable, "-m", "minidl", "compare", "--norms", *norms, *options]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=300, env=os.environ | {"MINIDL_KERNELS": "reference"}
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("The report is") == 1
    sync, batch, first, second, layer = lab.load_comparison("comparison").runs
    assert first.message != second.message
    alone = lab.compare(["batch", "layer"], **tiny).runs
    for run, expected in zip((sync, batch, layer), (alone[0], *alone), strict=True):
        np.testing.assert_allclose(scores(run), scores(expected), rtol=1e-4)


def test_rates_scale_with_the_batch_size(tiny):
    found = lab.compare(["none"], **tiny | {"batch_sizes": [2, 8]}, lrs=[0.1], scale_lr=4)
    assert [(run.batch_size, run.lr) for run in found.runs] == [(2, 0.05), (8, 0.2)]
    assert "--lrs 0.1" in found.command and "--scale-lr 4" in found.command


def test_compare_and_eval_agree_on_shifted_data(tiny, capsys):
    shifts = ["--corruptions", "contrast", "noise:2", "--adapt", "none", "entropy"]
    common = ["--data", "data.npz", "--model", "mlp", "--epochs", "2"]
    assert main(["compare", *common, "--norms", "batch", "--batch-sizes", "8", "--seeds", "1", *shifts]) == 0
    with open("comparison/shifts.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 12 and len({row["accuracy"] for row in rows}) > 2
    assert not main(["train", *common, "--norm", "batch", "--batch-size", "8", "--out", "run"])
    capsys.readouterr()
    assert not main(["eval", "run", *shifts])
    printed = [line.split() for line in capsys.readouterr().out.splitlines()]
    for plain, adapted in zip(rows[::2], rows[1::2], strict=True):
        accuracies = (f"{float(row['accuracy']):.2%}" for row in (plain, adapted))
        assert [plain["corruption"], plain["severity"], *accuracies] in printed


@pytest.mark.parametrize(
    ("options", "message"), [({"corruptions": ["fog"]}, "unknown corruption"), ({"adapt": ["entropy"]}, "needs --corr")]
)
def test_bad_shifts_are_refused_before_any_training(options, message, tiny, trained):
    with pytest.raises(ValueError, match=message):
        lab.compare(["batch"], **tiny, **options)
    assert not trained and not Path("out").exists()
