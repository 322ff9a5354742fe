import pytest

import tvm_memaccess as ma
from tvm_memaccess.build import toolchain

from .stock import arrays, cuda, kernel


@pytest.mark.parametrize("name", ["this", "größe"])
def test_a_variables_name_is_written_as_it_is(name):
    source = cuda(kernel(f"{arrays()}, {name}: T.int32", f"B[t] = {name}"))
    assert f"int {name}" in source
    with pytest.raises(ma.MemaccessError, match="NVRTC cannot compile"):
        toolchain.to_ptx(source, "sm_90")


def test_a_functions_name_is_written_as_it_is():
    assert " a-b_kernel(" in cuda(kernel(arrays(), "B[t] = 1").with_attr("global_symbol", "a-b"))
