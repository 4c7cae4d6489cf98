"""Runs on_mock.py with real CuPy, in a process of its own. MINIDL_TEST_CUPY names its folder; see .ci/run."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

HERE, FOLDER = Path(__file__).parent, os.environ.get("MINIDL_TEST_CUPY")
pytestmark = pytest.mark.skipif(not FOLDER, reason="MINIDL_TEST_CUPY does not name a folder with CuPy; see .ci/run")


def on_mock(architecture, *arguments):
    command = [sys.executable, "-m", "tests.fast.cuda.mock_driver", architecture, "-q", "--tb=short", *arguments]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment["PYTHONPATH"] = str(Path(FOLDER).resolve())
    return subprocess.run(command, cwd=HERE.parents[2], env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_the_cuda_path_on_two_architectures():
    with ThreadPoolExecutor() as pool:
        for result in pool.map(lambda architecture: on_mock(architecture, HERE / "on_mock.py"), ["sm_75", "sm_90"]):
            assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
def test_cupy_refuses_what_its_stand_in_refuses():
    chosen = "gpu and (mix_in or host_traffic) and not product"  # CuPy's own @ needs the real cuBLAS
    result = on_mock("sm_75", HERE / "test_strict_cupy.py", "-k", chosen)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("body", "status"), [("pass", 0), ("assert False", 1), ("driver.violations.append('a wait')", 1)]
)
@pytest.mark.slow
def test_a_failure_or_a_violation_reaches_the_exit_status(body, status, tmp_path):
    (path := tmp_path / "test_one.py").write_text(f"def test_one(driver):\n    {body}\n")
    assert on_mock("sm_75", path).returncode == status
