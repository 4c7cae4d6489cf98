"""The command line under other systems' rules: files that another program holds, quoting, and closed pipes."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

import minidl
from minidl.support.system import command_line, remove_drafts
from tests.data import forms
from tests.training.jobs import ENVIRONMENT, MINIDL, metrics, write_job


@pytest.fixture
def held(monkeypatch):
    """By file name, how many more times replacing or removing it fails as on Windows."""
    refusals = {}

    def guarded(method):
        def call(path, *targets, **options):
            name = Path([path, *targets][-1]).name
            if refusals.get(name):
                refusals[name] -= 1
                error = PermissionError(errno.EACCES, "Access is denied")
                error.winerror = 5
                raise error
            return method(path, *targets, **options)

        return call

    monkeypatch.setattr(Path, "replace", guarded(Path.replace))
    monkeypatch.setattr(Path, "unlink", guarded(Path.unlink))
    monkeypatch.setattr("time.sleep", lambda _: None)
    return refusals


def test_a_save_waits_for_a_reader_and_then_gives_up(held, tmp_path):
    held["state"] = 3
    minidl.save([1], tmp_path / "state")
    held["state"] = 99
    with pytest.raises(PermissionError, match="cannot save"):
        minidl.save([2], tmp_path / "state")
    assert minidl.load(tmp_path / "state") == [1]


@pytest.mark.parametrize(
    ("name", "refusals"), [("metrics.jsonl", 99), ("curves.png", 99), ("checkpoint.safetensors", 8)]
)
def test_a_held_file_does_not_end_a_run(cli, held, name, refusals, tmp_path, no_curves):
    train = ["train", *write_job(tmp_path), "--epochs", 2, "--out", "run"]
    cli(*train, "--epochs", 1)
    held[name] = refusals
    assert "close it in the other program" in cli(*train, "--overwrite")
    held.clear()
    assert "already finished" in cli(*train, "--resume") and len(metrics(Path("run"))) == 2


def test_a_held_table_does_not_cost_a_comparison_its_report(cli, held, tmp_path):
    held["results.csv"] = 99
    printed = cli("compare", *write_job(tmp_path)[:4], "--norms", "none", "--seeds", 1, "--epochs", 1)
    assert "close it in the other program" in printed and Path("comparison/report.html").exists()


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_files_that_are_saved_over_keep_their_modes(cli, tmp_path, no_curves):
    train = ["train", *write_job(tmp_path), "--epochs", 1, "--out", "run"]
    cli(*train)
    for path in Path("run").iterdir():
        path.chmod(0o600)
    cli(*train, "--overwrite")
    assert [path.stat().st_mode & 0o777 for path in Path("run").iterdir()] == [0o600] * 5


def test_the_next_save_removes_what_a_killed_one_left(tmp_path):
    script = "import minidl, os; os.fsync = lambda _: os._exit(9); minidl.save([1], 'state')"
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 9
    assert len(list(tmp_path.glob(".*.partial"))) == 1
    (tmp_path / ".mine.partial").touch()
    minidl.save([2], tmp_path / "state")
    assert sorted(os.listdir(tmp_path)) == [".mine.partial", "state"]


def test_a_restarted_comparison_removes_drafts_from_all_its_folders(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("minidl.lab.report.figures", lambda _: [])
    for part in (".", "runs", "weights", "figures"):
        forms.put(Path("comparison", part, f".{'0a' * 16}.partial"), b"cut")
    cli("compare", *write_job(tmp_path)[:4], "--norms", "none", "--seeds", 1, "--epochs", 1)
    assert list(Path("comparison").rglob(".*")) == []


def test_a_save_whose_draft_another_process_removes_is_not_lost(tmp_path, monkeypatch):
    rivals = [tmp_path]
    monkeypatch.setattr(os, "fsync", lambda _: rivals and remove_drafts(rivals.pop()))
    minidl.save([1], tmp_path / "state")
    assert minidl.load(tmp_path / "state") == [1] and not rivals


def test_commands_are_quoted_for_the_systems_shell(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert command_line(["runs\\mlp-1", "my runs"]) == 'runs\\mlp-1 "my runs"'
    monkeypatch.setattr(sys, "platform", "darwin")
    assert command_line(["my runs"]) == "'my runs'"


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX pipes")
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_closed_pipe_is_quiet(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    environment = ENVIRONMENT | {"PYTHONUNBUFFERED": unbuffered}
    result = subprocess.run([*MINIDL, "info"], stdout=writer, stderr=subprocess.PIPE, env=environment)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_slow_reading_is_announced_before_it_starts(cli, monkeypatch):
    monkeypatch.setattr("minidl.data.files._SLOW_BYTES", 0)
    forms.put(Path("cut.tar.xz"), b"no archive")
    assert cli("train", "--data", "cut.tar.xz", status=1).startswith("Unpacking")
