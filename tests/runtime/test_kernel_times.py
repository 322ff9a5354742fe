from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import tvm
from tvm import relax

import tvm_memaccess as ma
from tvm_memaccess.build.stock import as_stock
from tvm_memaccess.graph import automatic
from tvm_memaccess.ir.nodes import prim_funcs
from tvm_memaccess.report import page, text
from tvm_memaccess.runtime.kernel_times import Card, calls_in_a_run, rated
from tvm_memaccess.runtime.work import Work, flops_per_clock, work_of

from ..support.compiled import TARGET
from ..support.relax_graphs import graph, normal

CARD = Card(90, 132 * 1830, 4000)


def only_work(function, *arrays, result, **how):
    ((_, func),) = prim_funcs(automatic.fused(graph(function, *arrays, **how), TARGET))
    return work_of(func, [*arrays, result])


def layers(rows, table, first, second):
    return relax.op.matmul(relax.op.matmul(relax.op.nn.softmax(relax.op.take(table, rows, 0)), first), second)


@pytest.mark.parametrize(("dtype", "bits"), [("float16", 16), ("float32", 32)])
def test_a_matmul_with_symbolic_rows_is_counted(dtype, bits):
    a, b, c = normal(24, 64, dtype=dtype), normal(64, 32, dtype=dtype), normal(24, 32)
    work = only_work(lambda x, y: relax.op.matmul(x, y, "float32"), a, b, result=c, symbolic=[24])
    assert work == Work(a.nbytes + b.nbytes + c.nbytes, {bits: 2 * 24 * 64 * 32})


def test_a_table_counts_only_for_the_rows_that_are_looked_up():
    rows, result = np.zeros(4, "int32"), normal(4, 64)
    work = only_work(lambda t, i: relax.op.take(t, i, 0), normal(1000, 64), rows, result=result)
    assert work == Work(2 * result.nbytes + rows.nbytes, {})


def test_a_kernel_of_intrinsics_has_bytes_and_no_count_of_operations():
    x = normal(1, 128, 2, 64, dtype="float16")
    assert only_work(relax.op.nn.attention, x, x, x, result=x) == Work(4 * x.nbytes, None)


@pytest.mark.parametrize(
    ("sm", "count", "megahertz", "bits", "teraflops"),
    [(80, 108, 1410, 16, 312), (80, 108, 1410, 32, 19.5), (90, 132, 1830, 16, 989), (90, 132, 1830, 8, 1979)],
)
def test_peaks_are_those_of_the_data_sheets(sm, count, megahertz, bits, teraflops):
    assert flops_per_clock(sm, bits) * count * megahertz / 1e6 == pytest.approx(teraflops, rel=0.01)


@pytest.mark.parametrize(
    ("size", "flops", "micros", "wanted"),
    [
        (160e6, {}, 100, (0.8, 0, "bandwidth")),
        (120e6, {16: 34.6e9}, 100, (0.6, 0.7, "arithmetic")),
        (20e6, {32: 0.62e9}, 100, (0.1, 0.2, "latency")),
        (20e6, None, 100, (0.1, None, "unknown")),
        (1.6e6, {}, 8, (0.1, 0, "launch")),
    ],
)
def test_the_shares_and_the_limit_of_two_calls(size, flops, micros, wanted):
    found = rated("f", [Work(size, flops and Counter(flops))] * 2, micros, CARD)
    assert (round(found.bandwidth, 2), found.arithmetic and round(found.arithmetic, 2), found.limit) == wanted


def test_the_text_and_the_page_have_the_table():
    plain = ma.Benchmark("H200", "warm", ma.Measurement(40, 0.01, 4000), None, 4000)
    kernels = rated("add", [Work(96e6, Counter())], 30, CARD), rated("attention", [Work(4e6, None)], 10, CARD)
    result = replace(plain, kernels=kernels)
    assert str(result).splitlines() == [
        *str(plain).splitlines(),
        "",
        "calls    µs  time  bandwidth  arithmetic  limit      kernel",
        "    1  30.0   75%        80%          0%  bandwidth  add",
        "    1  10.0   25%        10%           ?  unknown    attention",
    ]
    shown = [page.page(text.Contents("sm_90", [], None), each, list, list) for each in (plain, result)]
    assert ["<td>attention</td>" in each for each in shown] == [False, True]


def test_calls_are_kept_with_their_own_weights_and_indices():
    arrays = np.arange(4, dtype="int32"), normal(100, 8), normal(8, 8), normal(8, 8) + 1
    mod = as_stock(graph(layers, *arrays), tvm.target.Target("llvm"))
    executable, tensors = tvm.compile(mod, "llvm", relax_pipeline=None), list(map(tvm.runtime.tensor, arrays))
    calls = calls_in_a_run(executable, tvm.cpu(), "main", tensors, ["take", "matmul"])
    assert [call.args[1].data_ptr() for call in calls["matmul"]] == [x.data_ptr() for x in tensors[2:]]
    tensors[0].copyfrom(arrays[0] + 1)
    ((function, args),) = calls["take"]
    function(*args)
    np.testing.assert_array_equal(np.from_dlpack(args[-1]), arrays[1][:4])


@pytest.mark.gpu
@pytest.mark.parametrize("l2", ["warm", "cold"])
def test_a_models_kernels_add_up_to_about_its_time(l2):
    weights = [normal(4096, 4096, dtype="float16") / 64] * 3
    arrays = np.arange(4096, dtype="int32"), *(each.copy() for each in weights)
    result = ma.benchmark(graph(layers, *arrays), TARGET, *arrays, rounds=3, l2=l2, kernels=True)
    slowest = result.kernels[0]
    assert ("matmul" in slowest.name, slowest.calls) == (True, 2), result
    assert 0.1 < slowest.arithmetic < 1.1, result
    assert sum(kernel.micros for kernel in result.kernels) == pytest.approx(result.ours.micros, rel=0.4), (
        result
    )


@pytest.mark.gpu
def test_a_lone_function_has_one_row():
    x = np.ones(1 << 26, "float32")
    ((_, func),) = prim_funcs(automatic.fused(graph(lambda a: a + a, x), TARGET))
    func = func.with_attr("global_symbol", "main")
    (row,) = ma.benchmark(func, TARGET, *[x] * (len(func.params) - 1), rounds=3, kernels=True).kernels
    assert (row.name, row.calls, row.arithmetic) == ("main", 1, 0) and row.bandwidth > 0
