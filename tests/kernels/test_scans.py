"""Running sums and products, and top-k."""

import numpy as np
import pytest
from tvm import te, topi
from tvm.relax import op

import tvm_memaccess as ma
from tests.support.compiled import TARGET, TINY, cuda, ptx
from tests.support.relax_graphs import assert_right, calls, graph, normal, rules_of

FEW_SMS = ma.Options(device=ma.Device(sm_count=4, l2_bytes=1 << 20, shared_bytes_per_sm=1 << 17))


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "symbolic"),
    [
        ((37, 24), 1, "float32", ()),
        ((5, 4099), 1, "float16", ()),
        ((3, 1001), -1, "float32", (3, 1001)),
        ((300, 40), 0, "bfloat16", ()),
        ((2, 70, 33), 1, "int8", (70,)),
        ((9, 31), None, "int64", ()),
    ],
)
def test_a_running_sum(shape, axis, dtype, symbolic):
    x = (normal(*shape) * 3).astype(dtype)
    assert_right(lambda x: op.cumsum(x, axis), lambda x: x.cumsum(axis, x.dtype), x, symbolic=symbolic)


@pytest.mark.anywhere
@pytest.mark.parametrize(("shape", "symbolic"), [((140_001,), ()), ((9000, 8), (9000,))])
def test_few_long_rows_are_split_among_blocks(shape, symbolic):
    x = (normal(*shape) * 9).astype("int32")
    mod = assert_right(
        lambda x: op.cumsum(x, 0), lambda x: x.cumsum(0), x, symbolic=symbolic, options=FEW_SMS
    )
    assert "_parts" in cuda(mod, device=FEW_SMS.device)


@pytest.mark.anywhere
@pytest.mark.parametrize("axis", [0, 1])
def test_an_exclusive_product_in_another_type(axis):
    def reference(x):
        return np.delete(np.insert(x, 0, 1, axis).cumprod(axis), -1, axis)

    x = (1 + normal(50, 72) / 16).astype("float16")
    assert_right(lambda x: op.cumprod(x, axis, "float32", exclusive=True), reference, x)


def test_a_scan_takes_in_the_work_around_it():
    def function(x):
        return op.add(op.log(op.cumsum(op.exp(x), 1)), x)

    mod = assert_right(function, lambda x: np.log(np.exp(x).cumsum(1)) + x, normal(6, 512))
    assert (calls(mod), rules_of(mod)) == (1, {"scan"})
    assert "st.global.v4" in ptx(mod)


@pytest.mark.parametrize(("axis", "rows"), [(1, 9), (None, 9), (0, te.var("m", "int64"))])
def test_tvms_own_loops_for_a_scan_are_recognised(axis, rows):
    x, data = te.placeholder((rows, 40), "int32"), (normal(9, 40) * 9).astype("int32")
    func = te.create_prim_func([x, topi.cumsum(x, axis, "int64")])
    ma.check(func, TARGET, data, reference=lambda x: x.cumsum(axis))
    assert rules_of(func) == {"scan"}
    assert "stock TVM has" not in str(ma.explain(func, TARGET))  # dlight raises on it.


def test_a_mask_is_counted():
    mod = assert_right(lambda x: op.cumsum(x, 1, "int32"), lambda x: x.cumsum(1), normal(3, 700) > 0)
    assert rules_of(mod) == {"scan"}


def test_a_long_16_bit_sum_does_not_stall():
    assert_right(lambda x: op.cumsum(x, 0), lambda x: x.cumsum(), np.ones(3000, "bfloat16"))


def test_without_rules_a_scan_is_tvms():
    assert "scan" not in rules_of(graph(lambda x: op.cumsum(x, 1), normal(4, 64)), ma.Options(rules=False))


def top(k, axis=-1, largest=True):
    def reference(x):
        keys = np.where(np.isnan(x), np.inf, np.clip(x.astype("float64"), -1e300, 1e300))
        order = np.argsort(-keys if largest else keys, axis, kind="stable").take(range(k), axis)
        return np.take_along_axis(x, order, axis), order

    return lambda x: op.topk(x, k, axis, "both", largest, "int64"), reference


@pytest.mark.anywhere
@pytest.mark.parametrize(
    ("shape", "settings", "dtype", "symbolic"),
    [
        ((2, 21_001), (50,), "float32", ()),
        ((3, 700), (8, -1, False), "float16", (3, 700)),
        ((40, 6), (40, 0), "bfloat16", ()),
        ((5, 300), (3,), "uint8", ()),
        ((9, 130, 5), (1, 1), "bfloat16", ()),
        ((9, 1000), (1, 1, False), "float32", ()),
    ],
)
def test_top_k_is_stable_and_takes_nan_for_the_largest(shape, settings, dtype, symbolic):
    x = np.abs(normal(*shape) * 8).round() if "int" in dtype else (normal(*shape) * 8).round()
    if "float" in dtype:
        x.flat[[3, 77, 78, 201]] = np.nan, np.inf, -np.inf, np.nan
        x[-1] = -np.inf
    mod = assert_right(*top(*settings), x.astype(dtype), symbolic=symbolic, tolerance=0)
    assert rules_of(mod) <= {"top-k", "rows", "window"}


def test_top_k_of_a_sorted_row():
    assert_right(*top(20), np.arange(5000, dtype="int32")[None], options=TINY)


def test_top_k_gives_only_what_is_asked_for():
    x = normal(3, 100)
    assert_right(lambda x: op.topk(x, 4, ret_type="indices", dtype="int32"), lambda x: top(4)[1](x)[1], x)
    assert_right(lambda x: op.topk(x, 1, ret_type="values"), lambda x: x.max(1, keepdims=True), x)


@pytest.mark.gpu
def test_two_runs_give_the_same_bits():
    import tvm

    from tvm_memaccess.core.arch import cuda_target
    from tvm_memaccess.runtime import gpu

    x = normal(3, 1 << 20)
    mod = graph(lambda x: (op.cumsum(x, 1), op.nn.softmax(x), op.sum(x, 1)), x)
    main = tvm.relax.VirtualMachine(ma.compile(mod, cuda_target(gpu.architecture())), tvm.cuda())["main"]
    runs = [[y.numpy().tobytes() for y in main(tvm.runtime.tensor(x, tvm.cuda()))] for _ in range(3)]
    assert runs[0] == runs[1] == runs[2]
