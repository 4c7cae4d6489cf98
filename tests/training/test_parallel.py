"""Each test starts real ranks on this machine."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import minidl
from tests.training.jobs import MINIDL, NET, finish, metrics, outcome, start, wait_for, write_job

MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
pytestmark = pytest.mark.skipif(not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpiexec and mpi4py")

# The second rank writes down its process id, or raises, while the first waits for it in an all-reduce.
FRAGILE = """
from minidl.training.parallel import world

class Fragile(Net):
    def forward(self, x):
        if self.training:
            world().Barrier()
        if world().rank == 1:
            if os.path.exists(__file__ + ".fail"):
                raise ValueError("only this rank is unwell")
            if not os.path.exists(__file__ + ".pid"):
                with open(__file__ + ".pid", "w") as file:
                    file.write(str(os.getpid()))
        return super().forward(x)
"""


def on(ranks, command):
    return [MPIEXEC, "-n", str(ranks), *command] if ranks > 1 else command


def succeed(command):
    status, output, errors = finish(start(command))
    assert status == 0, errors
    return output


@pytest.fixture
def fragile(tmp_path):
    options = write_job(tmp_path)
    (tmp_path / "net.py").write_text(NET + FRAGILE)
    return on(2, [*MINIDL, "train", *options, "--model", f"{tmp_path}/net.py:Fragile", "--epochs", "3", "--resume"])


def test_with_sync_two_and_three_ranks_match_one_process(tmp_path):
    options = [*write_job(tmp_path, train=37), "--model", "cnn", "--dtype", "float64", "--epochs", "2", "--crop", "1"]
    for ranks, norm in [(1, "batch"), (2, "sync"), (3, "sync")]:  # batches of 8 and 5, so shards are uneven
        output = succeed(on(ranks, [*MINIDL, "train", *options, "--norm", norm, "--out", str(tmp_path / str(ranks))]))
        assert output.count("epoch 2/2") == 1
    alone, *spread = (minidl.load(tmp_path / name / "checkpoint.safetensors") for name in "123")
    assert alone["steps_done"] == 10
    for state, name in zip(spread, "23", strict=True):
        for key, value in alone["model"].items():
            np.testing.assert_allclose(state["model"][key].numpy(), value.numpy(), rtol=0, atol=1e-9, err_msg=key)
        for key in ("train_loss", "test_loss", "test_accuracy"):
            assert metrics(tmp_path / name)[-1][key] == pytest.approx(metrics(tmp_path / "1")[-1][key], abs=1e-9)


def test_a_killed_rank_or_ctrl_c_ends_the_job_and_resume_continues_it(tmp_path, fragile):
    command = [*fragile, "--norm", "renorm:warmup_steps=0"]  # it trains on its buffers, so they must be in step too
    broken = [*command, "--out", str(tmp_path / "broken")]
    job = start([*broken, "--save-every", "0"], delay=0.2)
    wait_for(tmp_path / "broken/checkpoint.safetensors", job)
    os.kill(int((tmp_path / "net.py.pid").read_text()), signal.SIGKILL)
    assert finish(job)[0] != 0

    (tmp_path / "net.py.pid").unlink()
    job = start(broken, delay=0.2)
    wait_for(tmp_path / "net.py.pid", job)
    job.send_signal(signal.SIGINT)
    assert "Saved at step" in finish(job)[1]

    assert "Resuming" in succeed(broken)
    succeed([*command, "--out", str(tmp_path / "whole")])
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


def test_an_error_on_one_rank_ends_all(tmp_path, fragile):
    (tmp_path / "net.py.fail").touch()
    status, _, errors = finish(start([*fragile, "--out", str(tmp_path / "run")]))
    assert status != 0
    assert "rank 1: minidl: error: only this rank is unwell" in errors
    assert "Traceback" not in errors


def test_the_pieces_for_a_loop_of_your_own():
    status, output, errors = finish(start(on(2, [sys.executable, str(Path(__file__).with_name("on_two_ranks.py"))])))
    assert "all checks passed" in output, errors
    assert status != 0
    assert "the second rank fails on purpose" in errors


def test_the_example_gives_one_result_alone_and_on_two_ranks():
    command = [sys.executable, str(Path(__file__).parents[2] / "examples/data_parallel.py")]
    alone = succeed(command)
    assert float(alone.split()[-1]) < 1.5
    assert succeed(on(2, command)) == alone


def test_a_launcher_that_gives_no_size_is_noticed():
    if b"HYDRA" not in subprocess.run([MPIEXEC, "--version"], capture_output=True).stdout:
        pytest.skip("needs MPICH's launcher")
    code = "from minidl.training.parallel import world; print(world().size, end='')"
    assert succeed([MPIEXEC, "-pmi-port", "-n", "2", sys.executable, "-c", code]) == "22"
