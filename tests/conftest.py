import pytest

from tvm_memaccess.runtime.gpu import why_no_gpu


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        pytest.skip(f"needs a GPU: {reason}")
