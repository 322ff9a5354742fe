"""Each feature of `ma.tile`, against the same Python run in NumPy."""

import math

import numpy as np
import pytest
import tvm

import tvm_memaccess as ma
from tiles import attention, linear_attention, matmul, softmax
from tvm_memaccess import tile

from ..fuzz_tiles import judge
from ..support.compiled import codes, cuda
from ..support.hopper import assert_close, draws
from ..support.tiles import assert_like_numpy, run

WGMMA, MMA, TMA, CP_ASYNC = "wgmma.mma_async", "mma.sync", "cp.async.bulk.tensor", "cp.async.c"
pytestmark = pytest.mark.anywhere


def small(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(dtype) for shape in shapes]


def test_softmax():
    (x,) = draws("float16", (5, 1000))
    run(softmax.softmax(x, out := np.zeros_like(x), 1024), [x, out])
    assert_close(out, softmax.reference(np, x))


@pytest.mark.parametrize(
    ("arch", "wanted"), [("sm_90a", {WGMMA, TMA, "stmatrix", "multicast"}), ("sm_80", {MMA, CP_ASYNC})]
)
def test_matmul(arch, wanted):
    inputs = draws("float16", (200, 520), (264, 520), (264,))
    out = np.zeros((200, 264), "float16")
    assert run(matmul.linear(*inputs, out), [*inputs, out], arch) == wanted
    assert_close(out, matmul.reference(np, *inputs))


@pytest.mark.parametrize(("arch", "wanted"), [("sm_90a", {WGMMA, TMA}), ("sm_80", {MMA, CP_ASYNC})])
@pytest.mark.parametrize("tokens", [200, "tokens"])
def test_attention(arch, wanted, tokens):
    inputs = draws("float16", (1, 2, 200, 64), *[(1, 1, 200, 64)] * 2)
    q, k = (tile.array((1, heads, tokens, 64), "float16") for heads in (2, 1))
    out = np.zeros_like(inputs[0])
    assert run(attention.attention(q, k, k, q), [*inputs, out], arch) == wanted
    assert_close(out, attention.reference(np, *inputs))


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_linear_attention(arch):
    inputs = [*draws("float16", *[(1, 2, 150, 64)] * 3), -abs(*draws("float32", (1, 2, 150))) / 10]
    out = np.zeros_like(inputs[0])
    run(linear_attention.linear_attention(*inputs, out), [*inputs, out], arch)
    assert_close(out, linear_attention.reference(np, *inputs))


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_masked_loads_places_of_extremes_exclusive_scans_and_bits(arch):
    def write(tile):
        def kernel(x, out):
            for _ in tile.walk(1, 1):
                rows, columns = tile.arange(64)[:, None], tile.arange(64)
                a = tile.load(x, (0, 0), (64, 64), where=(columns < 40) & (rows % 3 > 0))
                total = tile.dot(a, tile.load(x, (0, 0), (64, 64), where=columns < 7))
                tile.store(out[0], (0, 0), tile.scan(total, "sum", 0, exclusive=True).view("int32"))
                places = tile.reduce(total, "argmax", keepdims=True) * 64 + tile.reduce(total, "argmin", 0)
                tile.store(out[1], (0, 0), places)

        return kernel

    assert_like_numpy(write, [*small("float16", (64, 64)), np.zeros((2, 64, 64), "int32")], arch)


def product(tile, **settings):
    def kernel(a, b, out):
        for task in tile.walk(out.shape, (64, 64), **settings):
            total = tile.zeros((64, 64), out.dtype)
            for k in tile.loop(0, a.shape[1], 64):
                left, right = (
                    tile.load(x, (at, k), (64, 64)) for x, at in zip((a, b), task.corner, strict=True)
                )
                total = tile.dot(left, right.T, total)
            tile.store(out, task.corner, total)

    return kernel


@pytest.mark.parametrize(
    ("dtype", "total", "arch", "tf32", "unit"),
    [
        ("bfloat16", "float32", "sm_90a", False, {WGMMA}),
        ("float8_e4m3fn", "float32", "sm_90a", False, {WGMMA}),
        ("float8_e4m3fn", "float32", "sm_89", False, {MMA}),
        ("int8", "int32", "sm_90a", False, {MMA}),
        ("float32", "float32", "sm_90a", True, {WGMMA}),
        ("float32", "float32", "sm_80", True, {MMA}),
        ("float32", "float32", "sm_90a", False, set()),
        ("float64", "float64", "sm_80", False, set()),
        ("float16", "float32", "sm_75", False, set()),
    ],
)
def test_each_type_gets_its_unit(dtype, total, arch, tf32, unit):
    arrays = [*small(dtype, (70, 144), (40, 144)), np.zeros((70, 40), total)]
    assert assert_like_numpy(product, arrays, arch, tf32=tf32) & {WGMMA, MMA} == unit


@pytest.mark.parametrize("sizes", [(70, 40, 144), (3, 5, 7), (70, 40, 0)])
def test_symbolic_sizes_take_aligned_unaligned_and_empty_rows(sizes):
    m, n, k = sizes
    described = [
        tile.array(shape, dtype)
        for shape, dtype in zip(("mk", "nk", "mn"), ["float16"] * 2 + ["float32"], strict=True)
        for shape in [tuple(shape)]
    ]
    arrays = [*small("float16", (m, k), (n, k)), np.ones((m, n), "float32")]
    assert assert_like_numpy(product, arrays, described=described) >= {WGMMA, TMA, MMA}


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_segments_of_different_lengths(arch):
    def write(tile):
        def grouped(x, w, cuts, out):
            for task in tile.walk(out.shape, (64, 64), cuts=cuts):
                top, left = task.corner
                total = tile.zeros((64, 64))
                for k in tile.loop(0, x.shape[1], 32):
                    rows = tile.load(x[task.span], (top, k), (64, 32))
                    total = tile.dot(rows, tile.load(w[task.segment], (k, left), (32, 64)), total)
                tile.store(out[task.span], task.corner, total)

        return grouped

    cuts = np.array([70, 70, 75, 210, 210, 274], "int32")
    arrays = [*small("float16", (280, 96), (5, 96, 72)), cuts, np.ones((280, 72), "float16")]
    assert CP_ASYNC in assert_like_numpy(write, arrays, arch)


def test_gathers_scatters_and_atomics():
    def write(tile):
        def kernel(table, picks, order, gathered, counts, sums):
            for task in tile.walk(picks.shape, 32):
                rows = tile.load(picks, task.corner, (32,), other=-1)
                values = tile.load(table, (rows[:, None], tile.arange(16)))
                places = tile.load(order, task.corner, (32,), other=-1)
                tile.store(gathered, (places[:, None], tile.arange(16)), values, unique=True)
                tile.atomic_add(counts, rows, 1)
                tile.atomic_add(
                    sums, (rows[:, None] % 4, tile.arange(16)), values, where=(rows >= 0)[:, None]
                )

        return kernel

    rng = np.random.default_rng(0)
    picks, order = rng.integers(-2, 12, 100), rng.permutation(100)
    outputs = np.zeros((100, 12), "float32"), np.zeros(10, "int32"), np.zeros((4, 12), "float32")
    assert_like_numpy(write, [*small("float32", (10, 12)), picks, order, *outputs])


def test_a_scan_carries_its_total_along_a_row_in_place():
    def write(tile):
        def kernel(x):
            for task in tile.walk(x.shape[0], 2, warps=4):
                before = tile.zeros((2, 1), "int32")
                for k in tile.loop(0, x.shape[1], 512):
                    part = tile.load(x, (task.corner[0], k), (2, 512))
                    tile.store(x, (task.corner[0], k), tile.scan(part) + before)
                    before += tile.reduce(part, "sum", keepdims=True)

        return kernel

    assert_like_numpy(write, small("int32", (5, 1300)))


def test_a_task_reads_what_it_wrote_and_a_second_walk_what_others_did():
    def write(tile):
        def kernel(x, out):
            for task in tile.walk(x.shape, (64, 64)):
                tile.store(x, task.corner, tile.load(x, task.corner, (64, 64)).T)
                tile.store(x, task.corner, tile.load(x, task.corner, (64, 64)) * 2 + tile.arange(64))
            for task in tile.walk(x.shape, (64, 64)):
                tile.store(out, task.corner, tile.load(x, task.corner[::-1], (64, 64)))

        return kernel

    assert_like_numpy(write, small("int32", (128, 128), (128, 128)))


def test_loops_carry_tiles_that_swap_and_that_nest():
    def write(tile):
        def kernel(x, out):
            for task in tile.walk(3, 1):
                a, b = tile.load(x, (0, 0), (8,)), tile.load(x, (1, 0), (8,))
                place = tile.zeros((), "int32")
                for i in tile.loop(task.corner[0] * 2):
                    a, b = b + i, a - tile.load(x, (place, 0), (8,))
                    for _ in tile.loop(i):
                        a = a * 2
                    place = (place + 3) % 4
                tile.store(out, (task.corner[0], 0), a * 100 + b)

        return kernel

    assert_like_numpy(write, small("int32", (4, 8), (3, 8)))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "float16", "bfloat16", "float64"])
def test_operators_agree_with_numpy(dtype):
    def write(tile):
        def kernel(x, out):
            for _ in tile.walk(1, 1):
                a, b = (tile.load(x, (i, 0), (64,)) for i in (0, 1))
                results = [
                    a + b,
                    2 - a,
                    a * b,
                    -a,
                    abs(a),
                    a**2,
                    a < b,
                    a != b,
                    (a > 0) ^ ~(b > 1),
                    tile.maximum(a, 1),
                ]
                if "int" in dtype:
                    results += [
                        a // 3,
                        a % 3,
                        a // (abs(b) % 8 + 1),
                        a >> 1,
                        a << 2,
                        a & b,
                        a | 4,
                        ~a,
                        (a + 127) > 5,
                    ]
                for row, result in enumerate(results):
                    tile.store(out, (row, 0), result)

        return kernel

    assert_like_numpy(write, [*small(dtype, (2, 64)), np.zeros((19, 64), "float64")])


def test_functions_keep_nans_and_infinities():
    names = "exp", "exp2", "log", "log2", "sqrt", "tanh", "sin", "cos", "floor"

    @tile.kernel
    def kernel(x, out, scale):
        for _ in tile.walk(1, 1):
            a = tile.load(x, 0, (8,)) * scale
            results = [getattr(tile, name)(a) for name in (*names, "rsqrt", "sigmoid", "erf")]
            results += [
                tile.maximum(a, 0),
                a * 0,
                a - a,
                tile.full((8,), tile.reduce(a, "max")),
                (a != a) + 0,
            ]
            for row, result in enumerate(results):
                tile.store(out, (row, 0), result)

    x = np.array([0.25, -1, 0, 20, np.inf, -np.inf, np.nan, 1e-3], "float32")
    out = np.zeros((17, 8), "float32")
    run(kernel(x, out, tvm.ir.Var("scale", "float32")), [x, out, 2.0])
    with np.errstate(all="ignore"):
        a = x.astype("float64") * 2
        wanted = [*(getattr(np, name)(a) for name in names), 1 / np.sqrt(a), 1 / (1 + np.exp(-a))]
        wanted += [list(map(math.erf, a)), np.maximum(a, 0), a * 0, a - a, [np.nan] * 8, np.isnan(a)]
    np.testing.assert_allclose(out, wanted, 2e-6)


def test_stated_settings_are_applied():
    arrays = [*small("float16", (70, 400), (40, 400)), np.zeros((70, 40), "float32")]
    assert MMA in assert_like_numpy(lambda tile: product(tile, roles=False, warps=(1, 2), stages=5), arrays)
    func = tile.kernel(product(tile, roles=False, warps=(1, 2), stages=5))(*arrays)
    assert "__launch_bounds__(64)" in cuda(func, "sm_90a")
    assert "5 stages" in str(ma.explain(func, {"kind": "cuda", "arch": "sm_90a"}))
    assert "needs-sm_90a" in codes(tile.kernel(product(tile, roles=True))(*arrays), "schedule", "sm_80")


@pytest.mark.parametrize("seed", [6, 7, 8, 10, *range(13, 19), 1025])
def test_drawn_kernels(seed):
    assert not {"too large for a block", "stages refused"} & judge(seed)
