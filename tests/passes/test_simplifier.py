"""Expressions that TVM's simplifier gets wrong."""

from types import SimpleNamespace

import numpy as np
import pytest
from tvm import te, tirx

import tvm_memaccess as ma
from tests.support.compiled import TARGET, parse
from tvm_memaccess.ir.build import mapped
from tvm_memaccess.passes.context import Context
from tvm_memaccess.passes.workarounds.float_identities import block_float_identities

INDICES = {
    "remainder": lambda i: (47 - i) % 16,
    "remainder with an offset": lambda i: (50 - i) % 16,
    "quotient": lambda i: (47 - i) // 4,
    "both": lambda i: (95 - 2 * i) // 3 % 16,
}


@pytest.mark.anywhere
@pytest.mark.parametrize("rules", [True, False])
@pytest.mark.parametrize("index", INDICES.values(), ids=INDICES)
def test_an_index_that_runs_backwards(index, rules):
    x = te.placeholder((16,))
    func = te.create_prim_func([x, te.compute((48,), lambda i: x[index(i)])])
    data, options = np.arange(16, dtype="float32"), ma.Options(rules=rules)
    ma.check(func, TARGET, data, reference=lambda a: a[index(np.arange(48))], options=options)


@pytest.mark.anywhere
@pytest.mark.parametrize("rules", [True, False])
@pytest.mark.parametrize("index", [lambda j: (j + 3) % 72, lambda j: (j + 1) // 2], ids=["rolled", "halved"])
def test_a_shifted_index_of_a_fused_loop(index, rules):
    x, data = te.placeholder((2, 72)), np.arange(144, dtype="float32").reshape(2, 72)
    func = te.create_prim_func([x, te.compute((2, 72, 4), lambda i, j, _: x[i, index(j)])])
    wanted = data[:, index(np.arange(72)), None].repeat(4, 2)
    ma.check(func, TARGET, data, reference=lambda _: wanted, options=ma.Options(rules=rules))


@pytest.mark.parametrize("rules", [True, False])
def test_a_shifted_digit_beside_another(rules):
    x, data, i = te.placeholder((8, 8)), np.arange(64, dtype="float32").reshape(8, 8), np.arange(64)
    func = te.create_prim_func([x, te.compute((64,), lambda i: x[(i + 4) % 8, i % 8])])
    ma.check(
        func, TARGET, data, reference=lambda _: data[(i + 4) % 8, i % 8], options=ma.Options(rules=rules)
    )


@pytest.mark.anywhere
@pytest.mark.parametrize("rules", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_fused_terms_do_not_cancel(dtype, rules):
    x, y = (te.placeholder((8,), dtype, name) for name in "xy")
    total = te.compute((8,), lambda i: x[i] + y[i])
    func = te.create_prim_func([x, y, te.compute((8,), lambda i: total[i] - x[i])])
    large = 2.0 ** (np.finfo(dtype).nmant + 3)  # Adding 1 to it changes nothing.
    a, b = np.array([large, np.inf, 2, -3] * 2, dtype), np.ones(8, dtype)
    wanted = np.array([0, np.nan, 1, 1] * 2, dtype)
    ma.check(func, TARGET, a, b, reference=lambda *_: wanted, options=ma.Options(rules=rules))


def identities(ops, x, y, i):
    """Written once, for TensorIR and for NumPy."""
    padded, flag = ops.where(i < 8, ops.number(0), x), lambda c: ops.where(c, ops.number(1), ops.number(2))
    return {
        "x - x": x - x,
        "a choice less its arm": ops.where(y < x, y, x) - x,
        "a sum with padding": (x + y + padded) - x,
        "padding times x": padded * x,
        "padding over x": padded / y,
        "x over padding": x / padded,
        "the complement of a mask": (ops.number(1) - flag(i < 8)) * x,
        "a condition as a factor": (i >= 8).astype(ops.dtype) * x,
        "x == x": flag(ops.equal(x, x)),
        "x != x": flag(ops.not_equal(x, x)),
        "not less": flag(ops.logical_not(x < y)),
        "less or not": flag(ops.logical_or(x < y, x >= y)),
        "less or greater": flag(ops.logical_or(x < y, x > y)),
    }


@pytest.mark.anywhere
@pytest.mark.parametrize("rules", [True, False])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_identities_of_real_numbers_are_not_applied(dtype, rules):
    ops = SimpleNamespace(where=tirx.Select, equal=tirx.EQ, not_equal=tirx.NE, logical_not=tirx.Not)
    ops.logical_or, ops.dtype, ops.number = tirx.Or, dtype, lambda n: tirx.const(n, dtype)
    x, y = (te.placeholder((8,), dtype, name) for name in "xy")

    def with_identities(store):
        """`create_prim_func` would simplify them."""
        (row, i), (left, right) = store.indices, (store.value.a, store.value.b)
        *others, value = identities(ops, left, right, i).values()
        for number, other in enumerate(others):
            value = tirx.if_then_else(row == number, other, value)
        return tirx.BufferStore(store.buffer, value, store.indices)

    a = np.array([np.nan, np.inf, -np.inf, 2.0 ** (np.finfo(dtype).nmant + 3), 1, 2, 2, -3], dtype)
    b = np.array([1, np.nan, np.inf, 1, 0, 2, np.nan, 4], dtype)
    in_numpy = SimpleNamespace(**vars(np) | {"dtype": dtype, "number": np.dtype(dtype).type})
    with np.errstate(all="ignore"):
        wanted = np.stack(list(identities(in_numpy, a, b, np.arange(8)).values()))
    func = te.create_prim_func([x, y, te.compute(wanted.shape, lambda _, i: x[i] + y[i])])
    func = mapped(func, (tirx.BufferStore, with_identities))
    ma.check(func, TARGET, a, b, reference=lambda *_: wanted, options=ma.Options(rules=rules))


def test_floats_without_such_a_pattern_are_left_alone():
    n = te.var("n")
    x, y = (te.placeholder((n,), name=name) for name in "xy")
    z = te.compute((n,), lambda i: tirx.max(x[i], 0) * (x[i] - tirx.floor(x[i])) - y[i] / n.astype("float32"))
    func = te.create_prim_func([x, y, z])
    assert block_float_identities(func, Context("main", TARGET, ma.Options())).body.same_as(func.body)


@pytest.mark.anywhere
def test_an_unsigned_index_into_a_reversed_tensor():
    x, ids = te.placeholder((14,)), te.placeholder((3,), "uint32")
    turned = te.compute((14,), lambda i: x[13 - i])
    func = te.create_prim_func([x, ids, te.compute((3,), lambda i: turned[ids[i]])])
    args = np.arange(14, dtype="float32"), np.array([0, 13, 4], "uint32")
    ma.check(func, TARGET, *args, reference=lambda a, at: a[::-1][at], options=ma.Options(rules=False))


NAN = float("nan")
# A statement of a scheduled kernel, and what it stores for A = [1, NaN, -0.0, 4], u = NaN and v = 1.
SCHEDULED = {
    "x == x": ("B[t] = T.if_then_else(A[t] == A[t], A[t], T.float32(7))", [1, 7, 0, 4]),
    "not less": ("B[t] = T.Select(T.Not(A[t] < 2), T.float32(1), T.float32(0))", [0, 1, 0, 1]),
    "else": ("B[t] = T.if_then_else(u < v, T.float32(1), T.Select(v <= u, T.float32(2), T.float32(3)))", [3] * 4),
    "x + 0": ("B[t] = 1 / T.Add(A[t], T.float32(0))", [1, NAN, np.inf, 0.25]),
    "a constant": ("B[t] = T.Cast('float32', T.Cast('float16', T.int32(2049)))", [2048] * 4),
    "a counter": ("for i in T.unroll(2049, 2050):\n            B[t] = T.Cast('float32', T.Cast('float16', i))", [2048] * 4),
    "a 16-bit maximum": ("B[t] = T.max(T.float16(2), T.Cast('float16', A[t]))", [2, 2, 2, 4]),
    "a small integer": ("B[t] = T.Cast('float32', T.Cast('int8', t) * T.int8(100))", [0, 100, -56, 44]),
}  # fmt: skip


@pytest.mark.anywhere
@pytest.mark.parametrize("name", SCHEDULED)
def test_a_kernel_that_you_scheduled_keeps_its_arithmetic(name):
    statement, wanted = SCHEDULED[name]
    func = parse(f"""
@T.prim_func(s_tir=True)
def main(A: T.Buffer((4,), "float32"), u: T.float32, v: T.float32, B: T.Buffer((4,), "float32")):
    for t in T.thread_binding(4, "threadIdx.x"):
        {statement}
""")
    a = np.array([1, NAN, -0.0, 4], "float32")
    ma.check(func, TARGET, a, NAN, 1.0, reference=lambda *_: np.array(wanted, "float32"))
