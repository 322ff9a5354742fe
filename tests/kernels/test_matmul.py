"""The matmul rule."""

import re

import ml_dtypes  # noqa: F401  # It gives NumPy bfloat16.
import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import te, topi
from tvm.s_tir import dlight

import tvm_memaccess as ma
from benchmarks.workloads.products import Matmul
from benchmarks.workloads.sweep import nibble, unpacked
from schedules import convolution
from tests.kernels.test_rules import rule_for
from tests.passes.test_random_kernels import SEEDED
from tests.support.compiled import TARGET, barriers, codes, cuda, ptx, simulated
from tvm_memaccess.build import driver, toolchain
from tvm_memaccess.core.choices import KEY, MMA_TILES, Choice
from tvm_memaccess.simulator import access
from tvm_memaccess.simulator.function import Simulator


def assert_right(work, choice=None):
    func = work.func.with_attr(KEY, choice.encode()) if choice else work.func
    ma.check(func, TARGET, *work.inputs(np), reference=work.reference)


@settings(max_examples=20, **SEEDED)
@given(
    st.builds(
        Matmul,
        st.sampled_from([9, 64, 130]),
        st.sampled_from([33, 72, 136]),
        st.sampled_from([17, 64, 100, 136]),
        st.sampled_from(["float16", "float16", "float32"]),
        st.sampled_from(["kk", "kt", "tk", "tt"]),
        st.sampled_from(["", "", "", "m", "k", "nk"]),
        st.booleans(),
    ),
    st.builds(Choice, tile=st.sampled_from([None, *range(MMA_TILES)]), parts=st.sampled_from([None, 1, 2])),
)
def test_any_shape_with_any_tile(work, choice):
    assert_right(work, choice)


WORKS = [
    Matmul(128, 256, 256),
    Matmul(72, 136, 200, "float16", "tt", fused=True),
    Matmul(72, 136, 200, "bfloat16", "kt"),
    Matmul(130, 70, 100, "float32"),
    Matmul(132, 72, 101, "float32", "tt"),
    Matmul(33, 35, 137),
    Matmul(257, 259, 137),
    Matmul(8, 64, 2048, symbolic="m"),
]


@pytest.mark.anywhere
@pytest.mark.parametrize("work", WORKS, ids=str)
def test_values(work, machine):
    if work.dtype == "bfloat16":  # CuPy draws none.
        inputs = work.inputs(np)
        wanted = work.reference(*inputs)
        ma.check(work.func, TARGET, *(tvm.runtime.tensor(x) for x in inputs), reference=lambda *_: wanted)
    else:
        assert_right(work)


@pytest.mark.gpu
@pytest.mark.parametrize("tile", range(MMA_TILES))
@pytest.mark.parametrize(
    "work",
    [Matmul(200, 328, 520), Matmul(200, 328, 520, layout="tt"), Matmul(200, 328, 520, "float32", "kt")],
    ids=str,
)
def test_every_tile_on_the_gpu(work, tile):
    assert_right(work, Choice(tile=tile))


@pytest.mark.parametrize(
    ("dtype", "arch"), [("float16", "sm_90"), ("bfloat16", "sm_86"), ("float32", "sm_90")]
)
def test_a_large_one_has_one_barrier_wide_copies_and_no_spills(dtype, arch):
    source = cuda(Matmul(4096, 4096, 4096, dtype, "tt" if dtype == "float32" else "kk").func, arch)
    sass = toolchain.to_sass(source, arch)
    assert barriers(source) == (1, 0) and "STL" not in sass
    assert set(re.findall(r"LDG\S*", sass.replace(".LTC128B", ""))) == {"LDGDEPBAR", "LDGSTS.E.BYPASS.128"}
    assert ("HMMA" in sass, "LDSM" in sass) == (dtype != "float32",) * 2


@pytest.mark.anywhere
def test_large_float32_operands_that_lie_along_k_are_transposed_first():
    work = Matmul(900, 904, 20, "float32")
    ma.check(work.func, TARGET, *work.inputs(np), reference=work.reference)
    assert cuda(work.func).count("__launch_bounds__") == 2 * 3
    assert cuda(Matmul(128, 904, 20, "float32").func).count("__launch_bounds__") == 2


def test_skinny_ones_are_split_and_the_second_kernel_has_the_epilogue():
    first, second = sorted(
        cuda(Matmul(16, 4096, 4096, fused=True).func).split('extern "C"')[-2:], key=lambda s: "Bias" in s
    )
    assert "parts" in first and "Bias" not in first and "Bias" in second


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("layout", ["kk", "tt"])
@pytest.mark.parametrize("tile", [0, 2, 6])
def test_no_bank_conflicts(dtype, layout, tile, monkeypatch):
    """A 16-byte access is served eight lanes at a time. Those must name different banks, or the same bytes."""
    worst, locate = [], access.locate

    def spy(threads, at, width, site, alignment=1):
        offsets = at.offset.spread(threads.count).data
        if at.memory.scope == "shared" and width * offsets.shape[1] == 16:
            groups = [set(group) for group in offsets[:, 0].reshape(-1, 8).tolist()]
            worst.append(max(len(group) - len({offset % 128 for offset in group}) for group in groups))
        return locate(threads, at, width, site, alignment)

    work = Matmul(128, 128, 128, dtype, layout)
    mod = simulated(work.func.with_attr(KEY, Choice(tile=tile, parts=1).encode()), TARGET, None)[0]
    monkeypatch.setattr(access, "locate", spy)
    Simulator(mod).run("main", [*work.inputs(np), np.zeros((1, 128, 128), dtype)])
    assert set(worst) == {0}


def odd_jobs():
    rng = np.random.default_rng(0)
    a, b = (te.placeholder((3, 40, 48), "float16", name=name) for name in "AB")
    x, y = rng.standard_normal((2, 3, 40, 48), np.float32).astype("float16")
    w, k = te.placeholder((24, 6), "uint32", name="W"), te.reduce_axis((0, 48))
    packed = rng.integers(0, 1 << 32, (24, 6), np.uint32)
    quantised = te.compute(
        (3, 40, 24), lambda z, i, j: te.sum(a[z, i, k] * nibble(w[j, k // 8], k).astype("float16"), k)
    )
    image, window = te.placeholder((2, 5, 9, 9), name="X"), te.placeholder((20, 5, 3, 3), name="W")
    pixels, weights = (rng.standard_normal(shape, np.float32) for shape in ((2, 9, 9, 5), (3, 3, 5, 20)))
    nchw = [np.ascontiguousarray(v) for v in (pixels.transpose(0, 3, 1, 2), weights.transpose(3, 2, 0, 1))]
    nhwc = convolution.inputs((1, 7, 9, 24))
    return {
        "batched, summed in float16": (te.create_prim_func([a, b, topi.nn.batch_matmul(a, b)]), [x, y], x.astype("float32") @ y.swapaxes(1, 2)),
        "4-bit weights": (te.create_prim_func([a, w, quantised]), [x, packed], x @ unpacked(packed).T),
        "a convolution": (convolution.convolution((1, 7, 9, 24)), nhwc, convolution.reference(*nhwc)),
        "one with channels first and a stride": (
            te.create_prim_func([image, window, topi.nn.conv2d_nchw(image, window, 2, 1, 1)]),
            nchw,
            convolution.reference(pixels, weights)[:, ::2, ::2].transpose(0, 3, 1, 2),
        ),
    }  # fmt: skip


@pytest.mark.anywhere
@pytest.mark.parametrize("name", odd_jobs())
def test_what_can_be_written_as_one(name):
    func, inputs, wanted = odd_jobs()[name]
    assert rule_for(func) == "matmul"
    ma.check(func, TARGET, *inputs, reference=lambda *_: wanted)


def test_it_works_under_plain_tvm():
    work = Matmul(64, 64, 128)
    with TARGET:
        mod = dlight.ApplyDefaultSchedule(*ma.rules())(tvm.IRModule({"main": work.func}))
    assert "mma.sync" in toolchain.to_ptx(driver.cuda_source(tvm.compile(mod, TARGET)), "sm_90")
    ma.simulate(
        mod, TARGET, *(inputs := work.inputs(np)), result := np.empty((1, 64, 64), "float16"), stock=True
    )
    np.testing.assert_allclose(result, work.reference(*inputs), 1e-2, 1e-2)


def test_its_pipeline_is_no_request():
    func = Matmul(256, 256, 256).func
    assert codes(func, "pipeline", pipelines=False) == ["switched-off"]
    assert "mma.sync" not in ptx(Matmul(64, 64, 64, "float32").func, "sm_75")
