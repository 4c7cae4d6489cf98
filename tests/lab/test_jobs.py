from dataclasses import replace

import pytest

from minidl import lab, nn
from minidl.lab import report, sweep

pytestmark = pytest.mark.slow

SWEEP = {"model": "cnn", "image_size": 12, "limit": 256, "epochs": 1, "seeds": 2, "corruptions": ["noise:1"]}


def untimed(comparison):
    return [replace(run, history=[epoch[:5] for epoch in run.history]) for run in comparison.runs]


def test_jobs_give_the_same_runs_and_a_restart_reuses_them(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "figures", lambda comparison: [])
    alone = lab.compare(["batch", "layer"], **SWEEP)
    monkeypatch.delattr(sweep, "run_trial")  # this process trains no more
    shared = lab.compare(["batch", "layer"], **SWEEP, jobs=2, out=tmp_path)
    assert {run.status for run in shared.runs} == {"ok"} and untimed(shared) == untimed(alone)
    assert lab.compare(["batch", "layer"], **SWEEP, out=tmp_path).runs == shared.runs


def test_a_norm_that_cannot_be_sent_is_refused():
    with pytest.raises(ValueError, match=r"file\.py:Name"):
        lab.compare([lambda shape: nn.Identity()], **SWEEP, jobs=2)
