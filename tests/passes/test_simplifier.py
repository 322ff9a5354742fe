"""Expressions that TVM's simplifier gets wrong."""

import numpy as np
import pytest
from tvm import te

import tvm_memaccess as ma
from tests.support.compiled import TARGET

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
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_fused_terms_do_not_cancel(dtype, rules):
    x, y = (te.placeholder((8,), dtype, name) for name in "xy")
    total = te.compute((8,), lambda i: x[i] + y[i])
    func = te.create_prim_func([x, y, te.compute((8,), lambda i: total[i] - x[i])])
    large = 2.0 ** (np.finfo(dtype).nmant + 3)  # Adding 1 to it changes nothing.
    a, b = np.array([large, np.inf, 2, -3] * 2, dtype), np.ones(8, dtype)
    wanted = np.array([0, np.nan, 1, 1] * 2, dtype)
    ma.check(func, TARGET, a, b, reference=lambda *_: wanted, options=ma.Options(rules=rules))
