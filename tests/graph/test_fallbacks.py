"""A schedule that fails, or may be wrong, gives way to the next. The last is right for anything."""

import dataclasses
import signal

import numpy as np
import pytest
import tvm
from tvm import relax, te, tirx, topi
from tvm.relax.frontend.nn.llm import kv_cache
from tvm.s_tir import dlight

import tvm_memaccess as ma
from tests.support.compiled import TARGET, TINY, barriers, codes, cuda, kernel, parse, ptx
from tests.support.tensors import assert_gives, column_sum, function, graph, normal, over, tensor
from tvm_memaccess import kernels as our_rules
from tvm_memaccess.build import driver, toolchain
from tvm_memaccess.ir.build import sequence
from tvm_memaccess.passes import order

DLIGHT = ma.Options(rules=False)


def crash(*_, **__):
    raise ZeroDivisionError("planted")


def test_a_rule_that_crashes_gives_way_to_dlight(monkeypatch):
    monkeypatch.setattr(our_rules.Rule, "rewritten", crash)
    mod = graph(lambda x: x + x, ((64, 64), "float32"))
    with pytest.warns(ma.MemaccessWarning, match="add: the .* rule failed.*planted"):
        assert codes(mod, "schedule") == ["schedule-failed"] * len(ma.rules())
        assert_gives(mod, [data := normal(64, 64)], data * 2)


def test_a_rule_whose_cuda_does_not_assemble_gives_way(monkeypatch):
    def elementwise(computation):
        plan = real(computation)
        wrong = tirx.Evaluate(tirx.call_extern("int32", "no_such_function"))
        return dataclasses.replace(plan, write=lambda: loop_with(plan.write(), wrong))

    def loop_with(loop, stmt):
        inner = loop_with(loop.body, stmt) if isinstance(loop.body, tirx.For) else sequence([stmt, loop.body])
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, inner, loop.thread_binding)

    real = our_rules.elementwise
    monkeypatch.setattr(our_rules, "elementwise", elementwise)
    func = function(x := tensor((64,)), topi.negative(x))
    with pytest.warns(ma.MemaccessWarning, match="the (elementwise|general) rule failed"):
        assert "no_such_function" not in driver.cuda_source(ma.compile(func, TARGET))


def test_a_pass_that_fails_never_costs_a_rules_kernel_its_barriers(monkeypatch):
    monkeypatch.setattr(order, "choose_hints", lambda func, context: func if context.untouched else crash())
    with pytest.warns(ma.MemaccessWarning):
        assert_gives(column_sum(), [data := normal(40, 96)], data.sum(0))


def test_a_kernel_that_nothing_can_order_raises(monkeypatch):
    monkeypatch.setattr(order, "choose_hints", lambda func, context: func if context.untouched else crash())
    with pytest.raises(ma.MemaccessError, match=r"Cannot order the shared memory of main.*planted"):
        cuda(kernel("if n > 3:\n    S[t] = A[b, t]\n    B[b, t] = S[127 - t]"))


def test_an_interrupt_stops_the_compile():
    passes = []

    @tvm.instrument.pass_instrument
    class Interrupt:
        def run_before_pass(self, mod, info):
            if info.name.endswith("UnrollLoop"):
                passes.append(info.name)
                signal.default_int_handler(signal.SIGINT, None)

    with pytest.raises(KeyboardInterrupt), tvm.transform.PassContext(instruments=[Interrupt()]):
        ma.compile(column_sum(), TARGET)
    assert len(passes) == 1


@pytest.mark.filterwarnings("ignore::tvm_memaccess.MemaccessWarning")
def test_a_deep_expression():
    func, data = column_sum(depth=300).without_attr("tirx.noalias"), normal(9, 96)
    assert_gives(func, [data], np.maximum(-np.maximum(-data, -2), -2).sum(0))


def test_plain_tvm_compile_takes_a_rules_kernels_under_a_branch():
    with TARGET:
        mod = dlight.ApplyDefaultSchedule(*ma.rules())(tvm.IRModule({"main": column_sum()}))
    assert barriers(driver.cuda_source(tvm.compile(mod, TARGET)))[0]
    np.testing.assert_allclose(
        ma.simulate(mod, TARGET, data := normal(40, 96), stock=True), data.sum(0), atol=1e-4
    )


def test_small_devices_do_not_make_a_pass_fail():
    x, table = tensor(("m", "n")), tensor((32768,), name="W")
    y = topi.sum(x, 0)
    assert "__global__" in cuda(
        function(x, table, te.compute(y.shape, lambda j: y[j] * table[j % 32768])), device=TINY.device
    )
    x, data = tensor(("m", "n", 8)), normal(3, 40, 8)
    assert_gives(function(x, topi.sum(x, 1)), [data], data.sum(1), options=TINY)


def wrong_in_dlight():
    x, w, a, b = tensor((30, 153)), tensor((153, 16), name="W"), normal(30, 153), normal(153, 16)
    product, row, bias = topi.matmul(x, w), tensor((1, 153)), tensor((153,), name="B")
    cube, c = tensor((12, 65, 9)), normal(12, 65, 9)
    ragged = tensor((30, "n"), "float16")
    e = topi.exp(topi.cast(ragged, "float32") - topi.cast(topi.max(ragged, [0, 1], keepdims=True), "float32"))
    half = a[:, :5].astype("float16")
    powers = np.exp(half.astype("float32"))
    return {
        "a sum of one term": ([row, bias, topi.sum(row, 0) + bias], [a[:1], a[1]], a[0] + a[1]),
        "rotated columns": ([x, w, te.compute(over(30, 16), lambda i, j: product[i, (j + 3) % 16])], [a, b], np.roll(a @ b, -3, 1)),
        "a padded matmul": ([x, w, topi.nn.pad(product, (1, 1))], [a, b], np.pad(a @ b, 1)),
        "a padded sum": ([cube, topi.nn.pad(topi.sum(cube, 1), [1, 0])], [c], np.pad(c.sum(1), [(1, 1), (0, 0)])),
        "a softmax over all axes": ([ragged, e / topi.sum(e, [0, 1], keepdims=True)], [half], powers / powers.sum()),
        "a copy after a transpose": ([x, topi.identity(topi.transpose(topi.negative(x)))], [a], -a.T),
    }  # fmt: skip


@pytest.mark.anywhere
@pytest.mark.parametrize("options", [None, DLIGHT], ids=["rules", "dlight"])
@pytest.mark.parametrize("name", wrong_in_dlight())
def test_what_dlight_gets_wrong(name, options):
    tensors, inputs, wanted = wrong_in_dlight()[name]
    assert_gives(function(*tensors), inputs, wanted, options=options)


def test_the_report_says_why_dlight_is_not_used():
    func = function(*wrong_in_dlight()["rotated columns"][0])
    assert codes(func, "schedule", rules=False)[:2] == ["not-dlight", "unfused"]


@pytest.mark.anywhere
def test_a_three_bit_gemv_stays_inside_its_output():
    x, k = te.placeholder((1, 256), "float16"), te.reduce_axis((0, 256))
    w, s = te.placeholder((72, 28), "uint32"), te.placeholder((72, 7), "float16")

    def term(i, j):
        number = (w[j, k // 10] >> (k % 10 * 3).astype("uint32") & tirx.const(7, "uint32")).astype("float16")
        return te.sum(x[i, k] * (number * s[j, k // 40]), k)

    inputs = [np.ones(tuple(map(int, t.shape)), str(t.dtype)) for t in (w, s, x)]
    for options in (None, DLIGHT):
        assert_gives(
            function(w, s, x, te.compute((1, 72), term)), inputs, np.full((1, 72), 26), options=options
        )


def test_bools_are_never_moved_as_vectors():
    x, w = tensor((24, 65), "uint8"), tensor((65, 72), "uint8", "W")
    assert "ushort2*" not in cuda(function(x, w, topi.greater(topi.matmul(x, w), tirx.const(3, "uint8"))))


def test_a_vector_at_a_symbolic_offset_stays_one():
    x = tensor(("m", 2048), "float16")
    last = te.compute(over(2048), lambda j: x[x.shape[0] - 1, j])
    assert "ld.global.nc.v4" in ptx(function(x, last * topi.sum(last)))


def test_a_matmul_under_a_boolean_mask_assembles():
    x, w, mask = tensor((65, 2), "float16"), tensor((2, 256), "float16", "W"), tensor((65, 256), "bool", "M")
    product = topi.matmul(x, w)
    y = te.compute(
        over(65, 256), lambda i, j: tirx.Select(mask[i, j], product[i, j], tirx.const(0, "float16"))
    )
    assert toolchain.to_cubin(driver.cuda_source(ma.compile(function(x, w, mask, y), TARGET)), "sm_90")


@pytest.mark.parametrize(
    ("convolve", "image", "weight"),
    [
        (relax.op.nn.conv2d, (1, 64, 56, 56), (64, 64, 3, 3)),
        (relax.op.nn.conv1d, (1, 80, 3000), (384, 80, 3)),
    ],
)
def test_channels_first_float16_convolutions_get_tensor_cores(convolve, image, weight):
    mod = graph(lambda x, w: convolve(x, w, padding=1), (image, "float16"), (weight, "float16"))
    assert "mma.sync" in ptx(mod)


LOOPS = {
    "independent": ("for i in range(64):\n    B[i] = A[i] * 2", lambda a: a * 2, 64),
    "split": ("for i, j in T.grid(4, 16):\n    B[i * 16 + j] = A[i * 16 + j] + j", lambda a: a + np.arange(64) % 16, 64),
    "a scan": ("B[0] = A[0]\nfor i in range(1, 64):\n    B[i] = B[i - 1] + A[i]", np.cumsum, 1),
    "a histogram": (
        "for i in range(64):\n    B[i] = 0\nfor i in range(64):\n    B[A[i]] += 1",
        lambda a: np.bincount(a, minlength=64),
        1,
    ),
    "scans of rows": (
        "for i, j in T.grid(4, 16):\n    B[i * 16 + j] = A[i * 16 + j] + T.if_then_else(j > 0, B[i * 16 + j - 1], 0)",
        lambda a: a.reshape(4, 16).cumsum(1).ravel(),
        1,
    ),
    "a running scalar": ("x = T.int32(0)\nfor i in range(64):\n    x = T.max(x, A[i])\n    B[i] = x", np.maximum.accumulate, 1),
    "beside a kernel": (
        'for t in T.thread_binding(64, "threadIdx.x"):\n    B[t] = A[t]\nfor i in range(64):\n    B[i] += 1',
        lambda a: a + 1,
        64,
    ),
}  # fmt: skip


def loops(body, style="(s_tir=True)"):
    head = f'@T.prim_func{style}\ndef main(A: T.Buffer((64,), "int32"), B: T.Buffer((64,), "int32")):\n'
    return parse(head + "".join(f"    {line}\n" for line in body.splitlines()))


@pytest.mark.anywhere
@pytest.mark.parametrize("name", LOOPS)
def test_loops_without_blocks_become_kernels(name):
    body, reference, iterations = LOOPS[name]
    data = np.random.default_rng(0).integers(0, 64, 64, "int32")
    assert_gives(loops(body), [data], reference(data))
    assert (ma.explain(loops(body), TARGET).kernels[-1].threads > 1) == (iterations > 1)


def test_a_plain_loop_in_the_default_style_gets_a_kernel_or_a_message():
    func = loops(LOOPS["independent"][0], style="")
    assert_gives(func, [data := np.arange(64, dtype="int32")], data * 2)
    with pytest.raises(ma.MemaccessError, match="main stores to B outside any kernel"):
        tvm.compile(func, TARGET, tir_pipeline="memaccess")


@pytest.mark.anywhere
def test_a_scatter_is_parallel_along_the_axes_that_its_blocks_declare():
    func = kv_cache._kv_cache_transpose_append(2, 64, "float16").with_attr("global_symbol", "main")
    assert "for (" not in cuda(func, remap=False).partition("__launch_bounds__")[2]
    k, pages, places = normal(3, 2, 64, dtype="float16"), np.zeros((2, 2, 2, 16, 64), "float16"), [17, -1, 4]
    wanted = pages.copy()
    wanted[1, :, :, 1], wanted[0, :, :, 4] = (k[0], -k[0]), (k[2], -k[2])
    args = pages, k, -k, np.array(places, "int32")
    ma.check(func, TARGET, *args, reference=lambda _, *rest: (wanted, *rest))
