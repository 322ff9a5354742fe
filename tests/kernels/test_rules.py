"""`ma.rules()`: right on every shape, wide where that can be proved, and absent where it cannot help."""

import re

import numpy as np
import pytest
import tvm
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax, te, topi
from tvm.s_tir import dlight

import tvm_memaccess as ma
from benchmarks.workloads import dlight_kernels
from benchmarks.workloads.sweep import OPERATORS, SWEEP, Entry
from tests.passes.test_random_kernels import SEEDED
from tests.support.compiled import TARGET, TINY, barriers, cuda, parse, ptx
from tvm_memaccess.core.choices import KEY, VALUES, Choice


def rule_for(func):
    func = TINY.attach(func)
    return next((repr(rule).split()[-1][:-1] for rule in ma.rules() if rule.apply(func, TARGET, False)), None)


def assert_right(entry, options=TINY):
    ma.check(entry.func, TARGET, *entry.inputs(np), reference=entry.operator.reference, options=options)


@settings(max_examples=80, **SEEDED)
@given(
    st.sampled_from([name for name in OPERATORS if "4-bit" not in name]),
    st.sampled_from([1, 3, 37, 64, 200]),
    st.sampled_from([2, 7, 24, 127, 128, 1000, 1028, 5003]),
    st.sampled_from(["float32", "float16"]),
    st.sampled_from(["", "", "m", "n", "mn"]),
    st.sampled_from([TINY, None]),
)
def test_any_shape(name, m, n, dtype, symbolic, options):
    m = min(m, 40_000 // n)  # Many long rows show nothing that a few do not.
    assert_right(Entry(name, m, n, "float32" if "softmax" in name else dtype, symbolic), options)


TAKEN = {
    Entry("add", 37, 127, "int8"): "elementwise",
    Entry("add", 37, 127, "float16", "mn"): "elementwise",
    Entry("widen", 37, 1000, "float16"): "elementwise",
    Entry("bias", 37, 128, "float16", "m"): "elementwise",
    Entry("gather", 37, 768, "float32"): "elementwise",
    Entry("transpose", 200, 136, "float16"): "transpose",
    Entry("softmax", 37, 1000, "float32"): "rows",
    Entry("RMSNorm", 37, 1024, "float16", "n"): "rows",
    Entry("layer norm", 37, 128, "float16"): "rows",
    Entry("row sum", 3, 1 << 16, "float32"): "rows",
    Entry("row sum", 9, 50257, "float16"): "rows",
    Entry("softmax", 5, 5001, "float32"): "rows",
    Entry("RMSNorm", 5, 3, "float16", "n"): "rows",
    Entry("GEMV", 37, 512, "float16"): "rows",
    Entry("GEMV", 37, 2048, "float16"): "gemv",
    Entry("4-bit GEMV", 37, 4096, "float16"): "rows",
    Entry("bias", 37, 128, "float16", "mn"): "elementwise",
    Entry("bias", 370, 3, "float16", "mn"): "elementwise",
    Entry("column sum", 200, 136, "float16"): "rows",
    Entry("column sum", 9001, 8, "float32", "m"): "rows",
    Entry("column softmax", 37, 256, "float32"): "rows",
    Entry("transposed GEMV", 1000, 72, "float16"): "rows",
    Entry("transposed 4-bit GEMV", 1024, 72, "float16"): "rows",
    Entry("softmax", 3, 70001, "float32"): "rows",
    Entry("softmax", 3, 50257, "float32"): "rows",
}


@pytest.mark.anywhere
@pytest.mark.parametrize("entry", TAKEN, ids=str)
def test_values(entry):
    assert_right(entry)


@pytest.mark.parametrize("entry", TAKEN, ids=str)
def test_loads_are_16_bytes_wide(entry):
    assert rule_for(entry.func) == TAKEN[entry]
    text = ptx(entry.func, device=TINY.device)
    assert re.search(r"ld\.global\S*\.v4\.[bfu]32", text)
    assert ".local" not in text


@pytest.mark.parametrize(("rows", "has_barriers"), [(32768, False), (512, True)])
def test_each_of_many_rows_gets_one_warp(rows, has_barriers):
    assert any(barriers(cuda(Entry("GEMV", rows, 2048, "float16").func))) == has_barriers


def test_a_short_row_is_read_once_and_needs_no_barrier():
    func = Entry("softmax", 4096, 128, "float32").func
    source = cuda(func)
    assert (barriers(source), "__shared__" in source) == ((0, 0), False)
    assert (
        source.count("(In0_ptr + ")
        * 4
        * 2
        * max(map(int, re.findall(r"shfl_xor_sync.*, (\d+), 32\)", source)))
        == 128
    )


def odd_jobs():
    x, y = (te.placeholder((48, 5, 64), name=name) for name in "XY")
    a, b = np.random.default_rng(0).standard_normal((2, 48, 5, 64), np.float32)
    total, k = topi.sum(x, (1, 2)), te.reduce_axis((0, 64))
    dot = te.compute((48, 5), lambda i, j: te.sum(x[i, j, k] * y[0, j, k], k))
    return {
        "padding": ([x, topi.nn.pad(x, (0, 1, 3))], [a], np.pad(a, ((0, 0), (1, 1), (3, 3)))),
        "concatenation": ([x, y, topi.concatenate([x, y], 2)], [a, b], np.concatenate([a, b], 2)),
        "a shifted slice": ([x, topi.strided_slice(x, [0, 0, 1], [48, 5, 61])], [a], a[..., 1:61]),
        "reversed rows": ([x, topi.flip(x, 2)], [a], a[..., ::-1]),
        "a reshape": ([x, topi.reshape(x, (160, 96))], [a], a.reshape(160, 96)),
        "a comparison": ([x, y, topi.greater(x, y)], [a, b], a > b),
        "two outputs": ([x, y, (s := topi.add(x, y)), topi.multiply(s, x)], [a, b], (a + b, (a + b) * a)),
        "a batched transpose": ([x, y, topi.transpose(topi.add(x, y), (2, 1, 0))], [a, b], (a + b).T),
        "two reduced axes": ([x, total, topi.divide(x, topi.reshape(total, (48, 1, 1)))], [a], (t := a.sum((1, 2)), a / t[:, None, None])),
        "two axes of rows": ([x, y, dot], [a, b], (a * b[0]).sum(2)),
        "softmax along a middle axis": ([x, topi.nn.softmax(x, 1)], [a], np.exp(a) / np.exp(a).sum(1, keepdims=True)),
    }  # fmt: skip


@pytest.mark.anywhere
@pytest.mark.parametrize("name", odd_jobs())
def test_other_access_patterns(name):
    tensors, inputs, wanted = odd_jobs()[name]
    ma.check(te.create_prim_func(tensors), TARGET, *inputs, reference=lambda *_: wanted, options=TINY)


def test_what_is_declined():
    x = te.placeholder((64, 64), name="X")
    funcs = [dlight_kernels.matmul(64, "int32").func, te.create_prim_func([x, topi.cumsum(x, 1)])]
    assert [rule_for(func) for func in funcs] == [None] * 2


SPLIT = {
    Entry("row sum", 2, 1 << 17, "float32"): 2,
    Entry("softmax", 1, 400_001, "float32"): 2,
    Entry("row sum", 2, 1 << 17, "float16", "n"): 4,
    Entry("column sum", 5003, 24, "float32"): 2,
    Entry("column softmax", 5003, 37, "float32", "mn"): 3,
}


@pytest.mark.anywhere
@pytest.mark.parametrize("entry", SPLIT, ids=str)
def test_few_long_rows_are_split_among_blocks(entry):
    assert_right(entry, None)
    assert cuda(entry.func).count("__launch_bounds__") == 2 * SPLIT[entry]


@settings(max_examples=25, **SEEDED)
@given(
    st.sampled_from([name for name in OPERATORS if "4-bit" not in name]),
    st.sampled_from([3, 64, 200]),
    st.sampled_from([7, 128, 1028, 5003]),
    st.sampled_from(["", "", "m", "n"]),
    st.builds(
        Choice, **{k: st.sampled_from([None, *VALUES[k]]) for k in ("width", "threads", "parts", "streams")}
    ),
)
def test_any_choice(name, m, n, symbolic, choice):
    entry = Entry(name, m, n, "float32", symbolic)
    func = entry.func.with_attr(KEY, choice.encode())
    ma.check(func, TARGET, *entry.inputs(np), reference=entry.operator.reference, options=TINY)


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("m", "n", "dtype", "symbolic"),
    [(127, 257, "float32", ""), (300, 131, "float16", "mn"), (5003, 3, "int8", ""), (2, 999, "float64", "")],
)
def test_ragged_transposes_go_through_a_tile(m, n, dtype, symbolic):
    entry = Entry("transpose", m, n, dtype, symbolic)
    assert rule_for(entry.func) == "transpose"
    assert_right(entry)


def test_the_sweep_is_varied():
    assert {entry.operator.family for entry in SWEEP} == {operator.family for operator in OPERATORS.values()}
    assert sum(bool(e.symbolic) or e.m * e.n % 2 or e.n % 16 > 0 for e in SWEEP) >= len(SWEEP) / 3
    assert sum(e.m * e.n * np.dtype(e.dtype).itemsize < 1 << 20 for e in SWEEP) >= len(SWEEP) / 4


@pytest.mark.anywhere
def test_relax_gets_them_and_keeps_its_views():
    x, builder = relax.Var("x", relax.TensorType((64, 4, 32), "float32")), relax.BlockBuilder()
    with builder.function("main", [x]):
        with builder.dataflow():
            y = builder.emit_output(relax.op.nn.softmax(relax.op.reshape(relax.op.nn.softmax(x), (64, 128))))
        builder.emit_func_output(y)
    source, softmax = cuda(mod := builder.get()), OPERATORS["softmax"].reference
    assert "__syncthreads" not in source and "vm.builtin.reshape" in ma.compile(mod, TARGET).as_text()
    data = np.random.default_rng(0).standard_normal((64, 4, 32), np.float32)
    ma.check(mod, TARGET, data, reference=lambda x: softmax(softmax(x.reshape(-1, 32)).reshape(64, 128)))


def test_a_buffer_that_is_less_aligned_gets_narrower_accesses():
    func = parse("""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((65536,), "float32", align=8), B: T.Buffer((65536,), "float32")):
    for i in range(65536):
        with T.sblock("B"):
            v = T.axis.spatial(65536, i)
            B[v] = A[v]
""")
    assert re.findall(r"(?:ld|st)\.global\.(v\d)", ptx(func, device=TINY.device)) == ["v2", "v2", "v4"]


def test_they_work_under_plain_tvm():
    entry = Entry("RMSNorm", 37, 1000, "float32")
    with TARGET:
        mod = dlight.ApplyDefaultSchedule(*ma.rules())(tvm.IRModule({"main": entry.func}))
    inputs = entry.inputs(np)
    ma.simulate(mod, TARGET, *inputs, result := np.empty_like(inputs[0]), stock=True)
    np.testing.assert_allclose(result, entry.operator.reference(*inputs), 1e-4, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bias", "row max"])
def test_more_elements_than_an_int32_counts(name):
    import cupy

    entry, rng = Entry(name, (1 << 21) + 3, 1024, "int8"), cupy.random.default_rng(0)
    inputs = [rng.integers(0, 60, shape, dtype="int8") for shape in ((entry.m, entry.n), entry.n)]
    inputs[0][-1, -1] = 63
    ma.check(entry.func, TARGET, *inputs[: 2 if name == "bias" else 1], reference=entry.operator.reference)
