import pytest

from minidl.backend.seam import reference_kernels


@pytest.fixture
def plain_kernels():
    """The lab's tests are about the lab, and need not wait for fast kernels to compile."""
    with reference_kernels():
        yield
