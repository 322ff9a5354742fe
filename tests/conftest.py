import os

import pytest

from tvm_memaccess.runtime import gpu

os.environ |= {"TVM_MEMACCESS_CACHE": "off", "TVM_MEMACCESS_JOBS": "1"}  # pytest has a process on each core.
os.environ["TVM_FFI_DISABLE_TORCH_C_DLPACK"] = "1"  # Then the tests' own subprocesses do not import torch.


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("anywhere"):
        metafunc.fixturenames.append("machine")
        metafunc.parametrize(
            "machine", ["simulator", pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True
        )


@pytest.fixture
def machine(request, monkeypatch):
    """Where `ma.check` runs."""
    if request.param == "simulator":
        monkeypatch.setattr(gpu, "why_no_gpu", lambda: "the test hides it")
    return request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := gpu.why_no_gpu()):
        pytest.skip(f"needs a GPU: {reason}")
