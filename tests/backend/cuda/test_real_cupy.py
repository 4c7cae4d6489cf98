"""Runs on_mock.py with real CuPy, in a process of its own. MINIDL_TEST_CUPY names its folder; see .ci/run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE, FOLDER = Path(__file__).parent, os.environ.get("MINIDL_TEST_CUPY")
pytestmark = pytest.mark.skipif(not FOLDER, reason="MINIDL_TEST_CUPY does not name a folder with CuPy; see .ci/run")


def on_mock(architecture, *arguments):
    command = [sys.executable, "-m", "tests.backend.cuda.mock_driver", architecture, "-q", "--tb=short", *arguments]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment["PYTHONPATH"] = str(Path(FOLDER).resolve())
    return subprocess.run(command, cwd=HERE.parents[2], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_the_cuda_path(architecture):
    result = on_mock(architecture, HERE / "on_mock.py")
    assert result.returncode == 0, result.stdout + result.stderr


def test_cupy_refuses_what_its_stand_in_refuses():
    result = on_mock("sm_75", HERE / "test_strict_cupy.py", "-k", "gpu and (mix_in or host_traffic)")
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("body", "status"), [("pass", 0), ("assert False", 1), ("driver.violations.append('a wait')", 1)]
)
def test_a_failure_or_a_violation_reaches_the_exit_status(body, status, tmp_path):
    (path := tmp_path / "test_one.py").write_text(f"def test_one(driver):\n    {body}\n")
    assert on_mock("sm_75", path).returncode == status
