"""`Tensor(...)` itself, which older PyTorch code uses to make room for a parameter."""

import numpy as np
import pytest

import minidl


@pytest.mark.parametrize("make", [minidl.Tensor, minidl.FloatTensor])
@pytest.mark.parametrize(("sizes", "shape"), [((3,), (3,)), ((2, 3), (2, 3)), ((minidl.Size([4, 1]),), (4, 1))])
def test_whole_numbers_are_sizes(make, sizes, shape):
    assert (make(*sizes).shape, make(*sizes).dtype) == (shape, minidl.float32)


def test_a_list_holds_values():
    assert minidl.Tensor([2, 3]).tolist() == [2.0, 3.0]


def test_requires_grad_is_not_taken_for_a_size():
    with pytest.raises(TypeError, match="by keyword"):
        minidl.Tensor(np.ones(2), True)
