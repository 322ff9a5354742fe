"""A long loop in a kernel with few threads is shared among more, or fed by cp.async, with the same bits."""

import random

import numpy as np
import pytest
import tvm
from tvm import te, topi

import tvm_memaccess as ma
from tests.fuzz_remap import assert_remapped, judge, runner
from tests.passes.remap.support import grid
from tests.support.compiled import TARGET, parse, ptx
from tests.support.walks import WIDE, random_walk
from tvm_memaccess.build.stock import as_stock


def reduction(operation, shape, axis, dtype="float32"):
    """Under dlight's schedule, with a thread for each result."""
    x = te.placeholder(shape, dtype)
    return as_stock(te.create_prim_func([x, operation(x, axis, keepdims=True)]), TARGET)


def walk(update, **settings):
    return grid(f"for k in range(256):\n    {update}", blocks=1, threads=32, **settings)


def outcomes(mod, **options):
    report = ma.explain(mod, TARGET, options=ma.Options(device=WIDE, **options))
    return [d for d in report.decisions if d.lever == "remap" and d.subject.startswith("loop")]


@pytest.mark.anywhere
@pytest.mark.parametrize(("axis", "dtype"), [(0, "float32"), (1, "float16")])
def test_a_maximum_is_split(axis, dtype, machine):
    shape = [(301, 20), (20, 320)][axis]
    data = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    result = np.zeros_like(data.max(axis, keepdims=True))
    mod = reduction(topi.max, shape, axis, dtype)
    assert_remapped(WIDE, mod, [data, result], "split", runner(machine))


@pytest.mark.anywhere
@pytest.mark.parametrize("values", [[np.nan], [-0.0, 0.0, -0.0], [np.nan, -np.inf]], ids=str)
def test_a_split_maximum_keeps_nan_and_the_sign_of_zero(values, machine):
    args = [np.resize(np.float32(values), 8192), 0, np.full(8192, values[0], "float32")]
    assert_remapped(WIDE, walk("B[t] = T.max(B[t], A[k * 32 + t])"), args, "split", runner(machine))


@pytest.mark.anywhere
@pytest.mark.parametrize("axis", [0, 1])
def test_a_sum_of_floats_keeps_its_order_and_is_fed(axis, machine):
    length = te.var("n", "int64")
    mod = reduction(topi.sum, [(length, 64), (64, length)][axis], axis)
    assert "cp.async" in ptx(mod, device=WIDE)
    for length in 3, 301:
        data = np.random.default_rng(0).standard_normal([(length, 64), (64, length)][axis], "float32")
        result = np.zeros_like(data.sum(axis, keepdims=True))
        assert_remapped(WIDE, mod, [data, result], "fed", runner(machine))


@pytest.mark.anywhere
def test_drawn_kernels(machine):
    fired = set().union(*(judge(random_walk(random.Random(seed)), runner(machine)) for seed in range(8)))
    assert {"split", "fed"} <= fired


@pytest.mark.parametrize(
    ("update", "settings", "codes"),
    [
        ("B[t] = T.max(B[t], A[k * 32 + t])", {"noalias": False}, ["not-a-reduction", "may-alias"]),
        ("B[t] = T.max(B[t], A[k * 32 + t] - B[t])", {}, ["not-a-reduction", "fed"]),
        ("B[t] = B[t] + A[(k * 64 + t * 2) % 8192]", {}, ["fixed-order", "irregular"]),
        ("B[t] = T.min(B[t], A[k * 32 + t])", {"dtype": "bfloat16"}, ["split"]),
        ("B[t] = B[t] ^ A[k * 32 + t]", {"dtype": "int32"}, ["split"]),
    ],
)
def test_what_each_walk_gets(update, settings, codes):
    assert [decision.code for decision in outcomes(walk(update, **settings))] == codes


@pytest.mark.parametrize("factor", [1, 4])
def test_a_reduction_whose_start_is_inside_its_loops(factor):
    x = te.placeholder((320, 32), "int32")
    sch = tvm.s_tir.Schedule(te.create_prim_func([x, topi.sum(x, 0)]))
    column, row = sch.get_loops(sch.get_child_blocks(sch.get_sblock("root"))[0])
    sch.bind(column, "threadIdx.x")
    sch.split(row, [None, factor])
    data = np.random.default_rng(0).integers(99, size=(320, 32), dtype="int32")
    assert_remapped(WIDE, sch.mod, [data, np.ones(32, "int32")], "split")


def test_a_walk_is_not_split_if_another_loop_would_be_left_to_one_thread():
    func = walk("B[t] = T.max(B[t], A[k * 32 + t])\nfor k in range(64):\n    B[32 + k * 32 + t] = B[t]")
    assert outcomes(func)[0].code == "unprofitable"


def test_the_report_says_what_a_fixed_order_costs():
    first, second = outcomes(walk("B[t] = B[t] + A[k * 32 + t]"), pipelines=False)
    assert "leaves it 32 threads" in first.message and "Left unscheduled" in first.message
    assert second.code == "switched-off"


def cooperating(update="acc[0] + A[k, t, b]", first="T.float32(0)", steps=1030, threads=16):
    """Three blocks each reduce a column: every thread a part of it, and then all together."""
    return parse(f"""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((1030, {threads}, 3), "float32"), n: T.int32, B: T.Buffer((3, {threads}), "float32")):
    T.func_attr({{"tirx.noalias": True}})
    for b in T.thread_binding(3, "blockIdx.x"):
        for t in T.thread_binding({threads}, "threadIdx.x"):
            acc = T.alloc_buffer((2,), "float32", scope="local")
            total = T.alloc_buffer((1,), "float32", scope="local")
            acc[0] = {first}
            acc[1] = T.Cast("float32", t + b)
            for k in range({steps}):
                acc[0] = {update}
            with T.attr(T.comm_reducer(lambda x, y: x + y, [T.float32(0)]), "reduce_scope", 0):
                T.tvm_thread_allreduce(T.uint32(1), acc[0], True, total[0], t)
            B[b, t] = total[0] * acc[1] + acc[0]
""")


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("func", "n"),
    [
        ({}, 0),
        ({"update": "T.max(acc[0], A[k, t, b])", "steps": "n", "threads": 32}, 1027),
        ({"steps": "n"}, 9),
    ],
    ids=["a sum", "a maximum", "too short"],
)
def test_the_walk_of_threads_that_cooperate_gets_its_own_kernel(func, n, machine):
    threads = func.get("threads", 16)
    data = np.random.default_rng(0).standard_normal((1030, threads, 3), "float32")
    args = [data, n, np.zeros((3, threads), "float32")]
    assert_remapped(WIDE, cooperating(**func), args, "detached", runner(machine))


@pytest.mark.parametrize(
    ("settings", "code"), [({"steps": 512}, "unprofitable"), ({"first": "B[b, t]"}, "cooperates")]
)
def test_a_walk_that_is_not_detached(settings, code):
    assert [decision.code for decision in outcomes(cooperating(**settings))] == [code]
