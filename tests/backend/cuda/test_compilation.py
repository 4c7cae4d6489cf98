"""Every build of every .cu file passes NVIDIA's compiler, which needs no GPU."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import minidl

FILES = sorted(path.stem for path in (Path(minidl.__file__).parent / "backend" / "cuda").glob("*.cu"))


def builds(file):
    """(dtype, width, pool) for each way in which the launch code may ask for the file."""
    for dtype in map(np.dtype, ["float32", "float64"] if file == "updates" else ["float16", "float32", "float64"]):
        for width in [1] if file in ("updates", "losses") else [1, 16 // dtype.itemsize]:
            for pool in [1, 2] if file == "normalization" else [1]:
                yield dtype, width, pool


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
@pytest.mark.parametrize("file", FILES)
def test_nvcc_compiles_without_a_warning(file, standin, tmp_path):
    from minidl.backend.cuda.launch import source

    sources = [source(file, *build).replace('extern "C" ', "") for build in builds(file)]
    unit = tmp_path / "all.cu"  # one unit, because starting nvcc is what takes the time
    unit.write_text("".join(f"namespace build{i} {{\n{text}}}\n#undef KERNEL\n" for i, text in enumerate(sources)))
    command = ["nvcc", "-std=c++17", "-arch=sm_75", "-ptx", "-Werror=all-warnings", "-diag-suppress=177", unit]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = len(re.findall("^KERNEL", sources[0], re.MULTILINE))
    assert (tmp_path / "all.ptx").read_text().count(".entry ") == kernels * len(sources) > 0
