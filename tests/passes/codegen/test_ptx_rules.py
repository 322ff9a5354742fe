"""What the PTX manual requires of the generated code."""

import re

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import te

import tvm_memaccess as ma
from tests.support.compiled import TARGET, cuda, kernel, ptx
from tests.support.tensors import assert_gives, function
from tvm_memaccess.core.arch import cuda_target


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("dtype", "mask", "width"),
    [("float32", 0xFFFFF, 32), ("int32", 0xFFFFF, 32), ("float32", 0x9A5500C6, 8), ("int64", 0x80000101, 32)],
)
def test_a_reduction_over_some_lanes_uses_no_others(dtype, mask, width):
    """shfl.sync is undefined for a source that is not in the mask."""
    body = f'if T.uint32({mask}) >> T.Cast("uint32", t) & T.uint32(1) != T.uint32(0):\n    B[b, t] = ma.warp_reduce(A[b, t], "sum", width={width}, mask={mask})'
    func, a, inside = (
        kernel(body, 32, dtype, size=32),
        np.arange(64).reshape(2, 32).astype(dtype),
        mask >> np.arange(32) & 1,
    )
    assert "shfl.sync.bfly" not in ptx(func)
    sums = (a * inside).reshape(2, -1, width).sum(2).repeat(width, 1)
    assert_gives(func, [a, 0, np.zeros_like(a)], sums * inside)


@pytest.mark.parametrize("load", ["A[b, t]", "ma.load(A[b, t], ma.STREAM)"])
def test_no_nc_load_follows_a_wait_for_the_previous_grid(load):
    """ptxas would move it above the wait."""
    text = ptx(kernel(f"old = B[b, t]\nT.ptx.griddepcontrol.wait()\nB[b, t] = {load} + old"))
    assert "griddepcontrol.wait" in text and ".nc" not in text


def test_insisting_on_nc_across_that_wait_raises():
    with pytest.raises(ma.MemaccessError, match="waits for the previous grid"):
        cuda(kernel("T.ptx.griddepcontrol.wait()\nB[b, t] = ma.load(A[b, t], ma.Policy(nc=True))"))


def test_a_bulk_copy_follows_a_proxy_fence_and_names_its_own_block():
    """A barrier does not order reads before the async proxy. On sm_120, shared::cluster costs a system call."""
    a, k = te.placeholder((16, 128), name="A"), te.reduce_axis((0, 16), "k")
    sch = tvm.s_tir.Schedule(function(a, te.compute((128,), lambda i: te.sum(a[k, 127 - i], k), "B")))
    thread, tile = sch.get_loops("B")
    sch.bind(thread, "threadIdx.x")
    sch.compute_at(copy := sch.cache_read("B", 0, "shared"), tile)
    sch.bind(sch.get_loops(copy)[-1], "threadIdx.x")
    sch.decompose_reduction("B", tile)
    ma.pipeline(sch, tile, 3, via="bulk")
    text = ptx(sch.mod, "sm_120")
    assert "fence.proxy.async;" in text and "fence.proxy.async.shared::cta;" in text
    assert set(re.findall(r"cp\.async\.bulk\.(shared::\w+)", text)) == {"shared::cta"}


@pytest.mark.parametrize(
    ("load", "store"), [("acquire", "release"), ("relaxed", "relaxed"), ("volatile", "volatile")]
)
def test_an_ordered_64_bit_access_is_one_scalar(load, store):
    """The elements of a vector are ordered one by one, so its halves may tear."""
    value = f'ma.load(A[b, t], ma.Policy(order="{load}"))'
    text = ptx(kernel(f'ma.store(B[b, t], {value}, ma.Policy(order="{store}"))', dtype="int64"))
    assert re.findall(rf"(?:ld\.{load}|st\.{store})\S*?global\.(\S+)", text) == ["b64", "b64"]


def test_a_tiny_fraction_stays_above_zero():
    source = cuda(kernel('B[b, t] = ma.load(A[b, t], ma.Policy(l2="evict_last", fraction=1e-10))'))
    assert float(re.search(r"createpolicy\S* %0, ([\d.]+);", source)[1]) > 0


@pytest.mark.parametrize("build", [ma.compile, lambda *args: ma.explain(*args).problem])
def test_nvrtc_compiles_for_the_target_that_was_passed(build):
    """TVM's callback reads Target.current(), and else asks GPU 0."""
    seen = []

    @tvm_ffi.register_global_func("tvm_callback_cuda_postproc")
    def just_before_nvrtc(code, _):
        seen.append(str(tvm.target.Target.current().attrs["arch"]))
        return code

    try:
        with TARGET:
            build(kernel("B[b, t] = A[b, t]"), cuda_target("sm_80"))
    finally:
        tvm_ffi.remove_global_func("tvm_callback_cuda_postproc")
    assert seen == ["sm_80"]
