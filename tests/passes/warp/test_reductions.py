"""Cross-thread reductions, and barriers among some of a block's warps."""

import re

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm import te

import tvm_memaccess as ma
from tests.support.compiled import (
    TARGET,
    arguments,
    assert_keeps_meaning,
    assert_keeps_meaning_on_the_gpu,
    barriers,
    codes,
    cuda,
    kernel,
    parse,
    ptx,
)
from tests.support.generator import SYNC


def reduce(axes="x", combiner="p + q"):
    return (
        'total = T.alloc_buffer((1,), acc.dtype, scope="local")\n'
        f'with T.attr(T.comm_reducer(lambda p, q: {combiner}, [T.Cast(acc.dtype, 0)]), "reduce_scope", 0):\n'
        f"    T.tvm_thread_allreduce(T.uint32(1), A[b, t], T.bool(True), total[0], {axes})\n"
    )


def indented(text):
    return "".join(f"    {line}\n" for line in text.splitlines())


def teams(func):
    """The size in warps of each team of each named barrier."""
    found = (re.findall(r"\[[\d, ]+\]", d.message) for d in ma.explain(func, TARGET).decisions if d.applied)
    return [[team.count(",") + 1 for team in barrier] for barrier in found if barrier]


USE = "B[b, t] = total[0]"
BY_ONE = "if x == 0:\n    S[y] = total[0]\nB[b, t] = S[y]"

# name: (body, threads, dtype, barriers wider than a warp)
REDUCTIONS = {
    "a warp": (reduce() + USE, 32, "float32", 0),
    "sub-warp rows": (reduce() + USE, (8, 6, 1), "float32", 0),
    "columns of a warp": (reduce("y") + USE, (4, 8, 2), "float32", 0),
    "eight warps": (reduce() + USE, 256, "float32", 1),
    "twelve warps": (reduce() + USE, 384, "float32", 1),
    "thirty-two warps": (reduce() + USE, 1024, "float16", 1),
    "two axes": (reduce("x, y") + USE, (16, 6, 1), "float64", 1),
    "100 threads": (reduce() + USE, 100, "float32", 1),
    "columns of a block": (reduce("y") + USE, (16, 16, 1), "float32", 1),
    "bfloat16": (reduce() + USE, 256, "bfloat16", 1),
    "int8": (reduce("x", "T.max(p, q)") + USE, 64, "int8", 1),
    "rows of two warps": (reduce() + USE, (64, 4, 1), "float32", 1),
    "one thread stores the result": (reduce() + BY_ONE, 256, "float32", 1),
    "one thread of each row does": (reduce() + BY_ONE, (32, 4, 1), "float32", 0),
    "in a loop": ("for k in range(n):\n" + indented(reduce() + BY_ONE), 256, "float32", 1),
    "in some sub-warp rows": ("if y < n:\n" + indented(reduce() + BY_ONE), (8, 8, 1), "float32", 0),
    "another row reads the result": (
        reduce() + BY_ONE.replace("= S[y]", "= S[3 - y]"),
        (32, 4, 1),
        "float32",
        1,
    ),
    "the last thread stores it": (reduce() + BY_ONE.replace("x == 0", "x == 255"), 256, "float32", 2),
    "it stores a value of its own": (
        reduce() + BY_ONE.replace("= total[0]", "= total[0] + A[b, t]"),
        256,
        "float32",
        2,
    ),
}


def build(name):
    body, threads, dtype, *_ = REDUCTIONS[name]
    func = kernel(body, threads, dtype)
    a = np.random.default_rng(0).uniform(0, 9, (2, 4096)).astype(getattr(ml_dtypes, dtype, dtype))
    return func, [a, 5, np.zeros_like(a)]


@pytest.mark.parametrize("name", REDUCTIONS)
def test_one_barrier_and_the_very_bits_that_stock_gives(name):
    func, args = build(name)
    assert_keeps_meaning(func, args)
    source = cuda(func)
    assert barriers(source)[0] == REDUCTIONS[name][3]
    assert "__activemask" not in source


@pytest.mark.gpu
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_on_the_gpu(name):
    assert_keeps_meaning_on_the_gpu(*build(name))


@pytest.mark.anywhere
@pytest.mark.parametrize("threads", [16, 96, 100])
def test_argmax(threads):
    def combine(p, q):
        first = tvm.tirx.any(p[1] > q[1], tvm.tirx.all(p[1] == q[1], p[0] < q[0]))
        return tvm.tirx.Select(first, p[0], q[0]), tvm.tirx.Select(p[1] > q[1], p[1], q[1])

    argmax = te.comm_reducer(combine, lambda i, v: (tvm.tirx.const(-1, i), tvm.tirx.min_value(v)))
    a, k = te.placeholder((6, 1000), name="A"), te.reduce_axis((0, 1000), "k")
    index, top = te.compute((6,), lambda i: argmax((k.var, a[i, k]), k), name="Top")
    sch = tvm.s_tir.Schedule(te.create_prim_func([a, index, top]))
    row, column = sch.get_loops("Top")
    sch.bind(row, "blockIdx.x")
    sch.bind(sch.split(column, [None, threads])[1], "threadIdx.x")
    data = np.random.default_rng(0).integers(0, 50, (6, 1000)).astype("float32")
    ma.check(sch.mod, TARGET, data, reference=lambda a: (a.argmax(1), a.max(1)))
    assert codes(sch.mod, "reduction") == ["reduced"]


@pytest.mark.parametrize(
    ("body", "threads", "code"),
    [
        (reduce() + USE, 127, "unprofitable"),
        ("if A[b, y] > 4:\n" + indented(reduce() + USE), (8, 4, 1), "divergent"),
    ],
)
def test_other_reductions_are_left_to_tvm(body, threads, code):
    func = kernel(body, threads)
    assert codes(func, "reduction") == [code]
    assert_keeps_meaning(func, arguments(func))


def test_the_switch():
    assert barriers(cuda(build("one thread stores the result")[0], barriers=False))[0] == 3


EXCHANGE = "S[t] = A[b, t]\nB[b, t] = S[{}]"
# name: (body, threads, the teams of each named barrier, block barriers)
TEAMS = {
    "neighbouring warps": (EXCHANGE.format("t ^ 32"), 256, [[2, 2, 2, 2]], 0),
    "warps apart": (EXCHANGE.format("t ^ 64"), 128, [[2, 2]], 0),
    "halves, by data": (EXCHANGE.format("t // 128 * 128 + A[b, t] % 128"), 256, [[4, 4]], 0),
    "the others only shuffle": (EXCHANGE.format("T.Select(t < 64, 63 - t, t ^ 1)"), 128, [[2]], 0),
    "the others stay out": ("if t < 96:\n" + indented(EXCHANGE.format("(t + 1) % 96")), 256, [[3]], 0),
    "the others have a hazard too": (
        "S[128 + t] = t\nif t < 64:\n    S[t] = A[b, t]\n    acc[0] = S[63 - t]\nB[b, t] = acc[0] + S[128 + (t ^ 32)]",
        128,
        [[2], [2, 2]],
        0,
    ),
    "the user's barrier": (f"S[t] = A[b, t]\n{SYNC}\nB[b, t] = S[t ^ 32]", 128, [[2, 2]], 0),
    "it also orders global memory": (
        f"S[t] = A[b, t]\nB[b, 128 + t] = t\n{SYNC}\nB[b, t] = S[t ^ 32] + B[b, 128 + (t ^ 64)]",
        128,
        [],
        1,
    ),
    "a chain of warps": (EXCHANGE.format("T.min(t + 1, 127)"), 128, [], 1),
    "partners that change": (
        "for k in range(n):\n    S[t] = acc[0] + t\n    acc[0] += S[t ^ (32 << k % 2)]\nB[b, t] = acc[0]",
        128,
        [],
        2,
    ),
    "a hazard through two barriers": (
        "S[t] = t\nS[256 + t] = t\nacc[0] = S[t ^ 32]\nS[512 + t] = acc[0]\nB[b, t] = S[512 + (t ^ 32)] + S[511 - t]",
        256,
        [[2, 2, 2, 2], [4, 4]],
        0,
    ),
    "more teams than barriers": (EXCHANGE.format("t ^ 32"), 1024, [], 1),
}


@pytest.mark.parametrize("name", TEAMS)
def test_named_barriers(name):
    body, threads, expected, whole = TEAMS[name]
    func = kernel(body, threads, shared=1024)
    assert_keeps_meaning(func, arguments(func))
    assert (teams(func), cuda(func).count("__syncthreads();")) == (expected, whole)


@pytest.mark.parametrize(("name", "named"), [("neighbouring warps", False), ("the others stay out", True)])
def test_named_barriers_in_a_large_grid(name, named):
    """With many blocks, only a barrier that other warps pass by is worth it."""
    func = parse(kernel(*TEAMS[name][:2]).script().replace("thread_binding(2,", "thread_binding(2000,"))
    assert ("barrier.sync" in ptx(func, "sm_80", remap=False)) == named


@pytest.mark.gpu
@pytest.mark.parametrize("name", TEAMS)
def test_named_barriers_on_the_gpu(name):
    func = kernel(*TEAMS[name][:2], shared=1024)
    assert_keeps_meaning_on_the_gpu(func, arguments(func))
