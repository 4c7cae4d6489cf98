import pytest

import minidl
from minidl import autocast, float16, float32


def product_type(device):
    return minidl.nn.Linear(2, 2).to(device)(minidl.ones(1, 2, device=device)).dtype


@pytest.mark.parametrize(
    ("block", "on_cpu", "on_cuda"),
    [
        ("autocast()", float16, float16),
        ("autocast(True)", float16, float16),
        ("autocast(False)", float32, float32),
        ("autocast(enabled=False)", float32, float32),
        ("autocast('cuda')", float32, float16),
        ("autocast('cuda', float16, False)", float32, float32),
        ("autocast('cuda', dtype=float32)", float32, float32),
        ("autocast(device_type='cpu', dtype=float16, cache_enabled=False)", float16, float32),
        ("autocast('cpu', enabled=False)", float32, float32),
    ],
)
def test_the_arguments_choose_the_device_and_the_type(block, on_cpu, on_cuda, cuda_device):
    with eval(block, {"autocast": autocast, "float16": float16, "float32": float32}):
        assert (product_type("cpu"), product_type(cuda_device)) == (on_cpu, on_cuda)


def test_turning_it_off_for_one_device_leaves_the_other(cuda_device):
    with autocast(), autocast("cpu", enabled=False):
        assert (product_type("cpu"), product_type(cuda_device)) == (float32, float16)


def test_bfloat16_is_not_silently_taken_for_float16():
    with pytest.warns(UserWarning, match="bfloat16"), autocast("cpu"):
        assert product_type("cpu") == float32
    with pytest.raises(TypeError, match="float16"), autocast("cpu", minidl.int64):
        pass
