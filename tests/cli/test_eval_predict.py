import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import minidl
from minidl.training import load_classifier, plots
from tests.data.forms import tinted_clothes, write_idx
from tests.training.jobs import ENVIRONMENT, MINIDL, stripes

# Sorted, as folders are. Windows allows neither a backslash nor an angle bracket in a name.
NAMES = ["$x_^$", "&amp;", "a_b^c"] if os.name == "nt" else ["$\\nonsense$", "<b>", "a_b^c"]


def write_folders(root, names=NAMES):
    data = stripes()
    for part, split in (("train", data.train), ("test", data.test)):
        for number, (image, label) in enumerate(zip(split.images, split.labels, strict=True)):
            if names[label]:
                (root / part / names[label]).mkdir(parents=True, exist_ok=True)
                Image.fromarray(image[0]).save(root / part / names[label] / f"{number}.png")


@pytest.fixture
def trained(cli, no_curves):
    write_folders(Path("images"))
    cli("train", "--data", "images", "--model", "mlp", "--batch-size", 8, "--out", "run")


def table(printed):
    return [line.split() for line in printed.splitlines()[1:-1]]


def test_eval_counts_by_class_and_draws_names_as_typed(cli, trained, monkeypatch):
    shutil.move(f"images/test/{NAMES[0]}/0.png", f"images/test/{NAMES[1]}")
    monkeypatch.chdir("run")
    expected = [[NAMES[0], "3", "100.00%"], [NAMES[1], "5", "80.00%"], [NAMES[2], "4", "100.00%"]]
    printed, note = cli("eval", ".").split("note: ")
    assert table(printed) == [*expected, ["all", "12", "91.67%"]]
    assert "has changed since the model was trained" in note
    assert all(Image.open(name).width > 300 for name in ("confusion.png", "mistakes.png"))


def test_eval_matches_other_datas_classes_by_name(cli, trained):
    write_folders(Path("fewer"), [None, *NAMES[1:]])
    assert table(cli("eval", "run", "--data", "fewer"))[-1] == ["all", "8", "100.00%"]
    write_folders(Path("foreign"), ["cat", "dog", "eel"])
    assert "'cat', which the model was not trained on" in cli("eval", "run", "--data", "foreign", status=1)


def test_thousands_of_classes_give_a_picture_of_ordinary_size(tmp_path):
    labels = np.arange(50_000)
    plots.plot_confusion(labels, labels[::-1], list(map(str, labels)), tmp_path / "confusion.png")
    assert Image.open(tmp_path / "confusion.png").width < 2000


def test_predict_takes_any_size_and_mode_and_needs_no_data(cli, trained):
    shutil.rmtree("images")
    image = stripes().test.images[1, 0]
    Image.fromarray(image).resize((300, 200), Image.NEAREST).convert("RGB").save("photo.jpg")
    Image.fromarray(255 - image).save("ink.png")
    assert cli("predict", "run/checkpoint.safetensors", "photo.jpg").startswith(f"photo.jpg: {NAMES[1]} (")
    assert "Try --invert" in cli("predict", "run", "ink.png")
    printed = cli("predict", "run", "ink.png", "--invert", "--top", 3)
    assert printed.startswith(f"ink.png: {NAMES[1]} (")
    assert (printed.count("%"), "note" in printed) == (3, False)


def test_predict_answers_for_the_good_files_and_names_the_bad(cli, trained):
    Path("broken.png").write_text("no picture")
    printed = cli("predict", "run", "broken.png", "gone.png", f"images/test/{NAMES[1]}/1.png", status=1)
    assert all(text in printed for text in ("broken.png is damaged", "gone.png", f"1.png: {NAMES[1]}"))


def test_what_is_not_a_run_is_explained(cli, trained):
    assert "no run at nowhere" in cli("eval", "nowhere", status=1)
    assert "holds no checkpoint" in cli("eval", "images", status=1)
    assert "not from `minidl train`" in cli("eval", "run/weights.safetensors", status=1)
    assert "trained with --norm" in cli("eval", "run", "--norm", "group", status=1)
    path = Path("run/checkpoint.safetensors")
    path.write_bytes(path.read_bytes()[:-100])
    assert "cut off" in cli("eval", "run", status=1)


def test_eval_refuses_a_held_out_split_that_has_moved(cli, no_curves):
    write_folders(Path("images"))
    cli("train", "--data", "images/train", "--model", "mlp", "--epochs", 1, "--out", "run")
    shutil.copytree("images/train", "copy")
    assert "too high" not in cli("eval", "run") + cli("eval", "run", "--data", "copy")
    for folder in ("images/train", "copy"):
        shutil.copy(f"images/test/{NAMES[0]}/0.png", f"{folder}/{NAMES[0]}/new.png")
    for more in ([], ["--data", "images/train"]):
        assert "would include training images" in cli("eval", "run", *more, status=1)
    assert "too high" in cli("eval", "run", "--data", "copy")


def test_a_run_that_learned_emnist_sideways_goes_on_seeing_it_so(cli, no_curves):
    write_idx(Path("data"))
    cli("train", "--data", "data", "--model", "mlp", "--epochs", 3, "--out", "run")
    before = cli("eval", "run")
    for path in list(Path("data").iterdir()):
        path.rename(path.with_name(f"emnist-digits-{path.name}"))
    assert cli("eval", "run") == before
    assert "already finished" in cli("train", "--resume", "--out", "run")


def test_a_run_that_learned_scrambled_colours_and_a_leaky_split_keeps_both(cli, no_curves):
    rows = tinted_clothes().train.images.transpose(0, 2, 3, 1).reshape(30, -1)[np.arange(51) % 30]
    labels, scrambled = np.repeat([0, 1, 2], [30, 20, 1]), rows.reshape(51, 3, 28, 28)
    held = np.isin(np.arange(51), [10, 11, 29, 32, 45])  # what both releases chose for these labels
    np.savez("data.npz", x=scrambled[~held], y=labels[~held], x_test=scrambled[held], y_test=labels[held])
    cli("train", "--data", "data.npz", "--model", "mlp", "--epochs", 1, "--out", "run")
    np.savez("data.npz", x=rows, y=labels)
    with pytest.warns(UserWarning):
        np.testing.assert_array_equal(load_classifier("run").test_split().images, scrambled[held])
    assert "already finished" in cli("train", "--resume", "--out", "run")


def write_deep_folders(scale):
    write_folders(Path("images"))
    for path in Path("images").rglob("*.png"):
        scale(np.asarray(Image.open(path))).save(path)


def test_predict_scales_a_dark_file_of_12_bits_as_the_training_images_were(cli, no_curves):
    write_deep_folders(lambda pixels: Image.fromarray(pixels * np.uint16(16)))
    cli("train", "--data", "images", "--model", "mlp", "--epochs", 1, "--out", "run")
    answers = set()
    for dark in (np.eye(6, dtype=np.uint8) * 9, np.eye(6, dtype=np.uint16) * 9 * 16):
        Image.fromarray(dark).save("dark.png")
        answers.add(cli("predict", "run", "dark.png", "--top", 3))
    assert len(answers) == 1


def test_a_run_that_took_12_bits_for_16_goes_on_doing_so(cli, no_curves):
    write_deep_folders(lambda pixels: Image.fromarray(pixels // 16))
    cli("train", "--data", "images", "--model", "mlp", "--epochs", 1, "--out", "run")
    state = minidl.load("run/checkpoint.safetensors")
    del state["white"]
    minidl.save(state, "run/checkpoint.safetensors")
    commands = [["eval", "run"], ["predict", "run", f"images/test/{NAMES[0]}/0.png"]]
    before = [cli(*command) for command in commands]
    write_deep_folders(lambda pixels: Image.fromarray(pixels // 16 * np.uint16(257)))
    assert [cli(*command) for command in commands] == before


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such names")
def test_names_in_latin_1_are_drawn(cli):
    name = os.fsdecode(b"caf\xe9")
    write_folders(Path(name), ["a", "b", name])
    cli("train", "--data", name, "--model", "mlp", "--epochs", 1, "--out", "run")
    assert table(cli("eval", "run"))[2][:2] == ["café", "4"]
    shutil.copy(f"{name}/test/a/0.png", f"{name}.png")
    cli("predict", "run", f"{name}.png", "--plot", "run/seen.png")
    assert len(list(Path("run").glob("*.png"))) == 4


def test_predict_expands_a_pattern_that_the_shell_left(cli, trained):
    assert len(cli("predict", "run", "images/test/a*/*.png").splitlines()) == 4
    assert "No such file" in cli("predict", "run", "*.png", status=1)


def test_a_class_name_that_the_output_cannot_hold_is_escaped(cli, no_curves):
    write_folders(Path("images"), ["a", "b", "猫"])
    cli("train", "--data", "images", "--model", "mlp", "--epochs", 1, "--out", "run")
    result = subprocess.run(
        [*MINIDL, "eval", "run"], env=ENVIRONMENT | {"PYTHONIOENCODING": "cp1252"}, capture_output=True
    )
    assert result.returncode == 0 and b"\\u732b" in result.stdout and Path("run/mistakes.png").exists()
