import pytest
import torch

from tvm_memaccess.runtime import gpu


@pytest.fixture(autouse=True)
def fresh(request):
    """Tensors are on the GPU in a test that has one, and otherwise the back end simulates."""
    if "machine" in request.fixturenames:
        request.getfixturevalue("machine")
    has_gpu = request.node.get_closest_marker("gpu") and not gpu.why_no_gpu()
    torch.manual_seed(0)
    torch.compiler.reset()
    torch.set_default_device("cuda" if has_gpu else None)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
    torch.set_default_device(None)
