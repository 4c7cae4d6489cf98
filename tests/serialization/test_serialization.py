"""Checkpoints come back as they were saved, and a failed save loses nothing."""

import errno
import math
import os
import pickle
import stat
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import minidl
from minidl import tensor

VERSION_1 = Path(__file__).with_name("checkpoint-v1.safetensors")


def sample():
    weight = minidl.arange(6.0).view(2, 3)
    return {
        "model": {"a.weight": weight, "tied": weight, "strided": weight.T, "count": tensor(7), "mask": weight > 2},
        "model.tied": weight.half()[:0],
        "state": {0: {"betas": (0.9, math.inf), "w": tensor(1.0, requires_grad=True)}, "0": [None, True, "é", 2**100]},
        "__metadata__": np.arange(3, dtype=np.uint8)[::-1],
    }


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def test_a_nested_state_comes_back(path):
    minidl.save(sample(), path)
    assert repr(minidl.load(path, weights_only=False)) == repr(sample())


def test_version_1_still_opens():
    assert repr(minidl.load(VERSION_1)) == repr(sample())


def test_a_channels_last_tensor_moves_between_devices(path, device):
    image = minidl.arange(24.0, device=device).view(1, 2, 3, 4).permute(0, 3, 1, 2)
    minidl.save(image, path)
    assert minidl.load(path).device == "cpu"
    assert minidl.load(path, map_location=device).add_(1).equal(image + 1)


def test_flat_files_pass_to_and_from_pytorch(path):
    pytest.importorskip("torch")
    from safetensors.torch import load_file, save_file

    state = sample()["model"]
    minidl.save(state, path)
    theirs = load_file(path)
    assert {key: value.tolist() for key, value in theirs.items()} == {key: t.tolist() for key, t in state.items()}
    save_file({"w": theirs["strided"].clone()}, foreign := path.with_name("foreign"))
    assert minidl.load(foreign)["w"].equal(state["strided"])
    save_file({"w": theirs["strided"].bfloat16()}, foreign)
    with pytest.raises(ValueError, match="float32"):
        minidl.load(foreign)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (VERSION_1.read_bytes()[:-3], "cut off"),
        (b"", "cut off"),
        (pickle.dumps({"a": 1}), "never unpickles"),
        (b"PK\x03\x04" + bytes(30), "cut off"),
        (safetensors.numpy.save({}, {"minidl_version": "2"}), "upgrade"),
        (safetensors.numpy.save({}, {"minidl_version": "1", "minidl_structure": '{"array": "x"}'}), "damaged"),
    ],
    ids=["cut", "empty", "pickle", "zip", "newer", "inconsistent"],
)
def test_a_bad_file_is_named(path, contents, message):
    path.write_bytes(contents)
    with pytest.raises(ValueError, match=f"state.safetensors.*{message}"):
        minidl.load(path)


def test_a_failed_save_leaves_the_old_file_whole(path, monkeypatch):
    def disk_full(_):
        assert minidl.load(path) == "old"  # what a process that died here would leave
        raise OSError(errno.ENOSPC, "No space left on device")

    minidl.save("old", path)
    with pytest.raises(TypeError, match=r"'model'.*state_dict"):
        minidl.save({"model": minidl.nn.ReLU()}, path)
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match=r"state\.safetensors: No space"):
        minidl.save("new", path)
    assert minidl.load(path) == "old" and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("damage", ["zeroed tensors", "one bit", "a digit of the description"])
def test_a_file_whose_contents_changed_is_called_damaged(damage, tmp_path):
    minidl.save({"w": minidl.ones(4), "epoch": 1234}, path := tmp_path / "state")
    data = path.read_bytes()
    changed = {"zeroed tensors": data[:-16] + bytes(16), "one bit": data[:-1] + b"\x3e"}
    path.write_bytes(changed.get(damage, data.replace(b"1234]", b"1235]")))
    with pytest.raises(ValueError, match="damaged"):
        minidl.load(path)


def test_a_mount_that_cannot_sync_a_folder_still_saves(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    minidl.save([1], tmp_path / "state")
    assert minidl.load(tmp_path / "state") == [1]
