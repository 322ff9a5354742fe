"""Every kernel that we schedule can launch at every size, and the simulator refuses what a GPU would."""

import numpy as np
import pytest
from tvm import relax, te, topi

import tvm_memaccess as ma
from tests.support.compiled import TARGET, codes, kernel, parse, simulated
from tests.support.tensors import assert_gives, function, graph, normal, over, tensor
from tvm_memaccess.core.arch import cuda_target
from tvm_memaccess.runtime import gpu
from tvm_memaccess.simulator.arguments import Arguments
from tvm_memaccess.simulator.function import Simulator


def test_the_simulator_runs_one_block_for_an_empty_grid():
    x = tensor(("n", 64))
    with pytest.raises(ma.SimulationError, match="out of bounds"):
        ma.simulate(function(x, topi.sum(x, 1)), TARGET, normal(0, 64), stock=True)


@pytest.mark.anywhere
@pytest.mark.parametrize("rules", [True, False])
@pytest.mark.parametrize(
    ("declared", "shape"), [(("m", 64), (0, 64)), (("m", "n"), (4, 0)), ((0, 64), (0, 64)), ((4, 0), (4, 0))]
)
def test_empty_tensors(declared, shape, rules):
    x, data, options = tensor(declared), normal(*shape), ma.Options(rules=rules)
    assert_gives(function(x, topi.sum(x, 1)), [data], data.sum(1), options=options)
    bias = te.placeholder(x.shape[1:], name="B")
    assert_gives(function(x, bias, topi.add(x, bias)), [data, normal(shape[1])], data, options=options)


def test_a_batch_beyond_the_grids_y_and_z():
    a = normal(66000, 4, 4)
    got = ma.simulate(graph(relax.op.matmul, *[(a.shape, "float32")] * 2), TARGET, a, a, blocks="corners")
    np.testing.assert_allclose(got[[0, -1], [0, -1], [0, -1]], (a @ a)[[0, -1], [0, -1], [0, -1]], atol=1e-4)


@pytest.mark.gpu
def test_such_a_batch_on_the_gpu():
    a = normal(140001, 4, 4)
    assert_gives(graph(relax.op.matmul, *[((*over("n"), 4, 4), "float32")] * 2), [a, a], a @ a)


def test_more_rows_than_a_grid_has_blocks():
    x, rows = tensor(("m", "n")), (1 << 31) + 5
    mod = simulated(function(x, topi.sum(x, 1)), TARGET, None)[0]
    args = [np.broadcast_to(np.zeros((), "float32"), shape) for shape in ((rows, 1), rows)]
    jobs = Simulator(mod, "corners").jobs("main", Arguments(mod["main"], args))
    assert [job.grid for job in jobs] == [((1 << 31) - 1, 1, 1), (6, 1, 1)]


@pytest.mark.anywhere
def test_several_column_reductions_fit_in_shared_memory():
    x, data = tensor((2048, 256), "float16"), normal(2048, 256, dtype="float16")
    wide, values = topi.cast(x, "float32"), data.astype("float32")
    func = function(x, topi.sum(wide, 0), topi.max(wide, 0), topi.min(wide, 0))
    assert codes(func, "schedule") == ["scheduled"]
    assert_gives(func, [data], (values.sum(0), values.max(0), values.min(0)))


@pytest.mark.parametrize(("limit", "rules"), [(256, True), (64, True), (64, False)])
@pytest.mark.parametrize("operator", [topi.nn.softmax, topi.transpose, topi.negative])
def test_the_targets_thread_limit_is_heeded(operator, limit, rules):
    target = {"kind": "cuda", "arch": "sm_90", "max_threads_per_block": limit, "max_num_threads": limit}
    x = tensor((4, 16384))
    report = ma.explain(function(x, operator(x)), target, options=ma.Options(rules=rules))
    assert max(kernel.threads for kernel in report.kernels) <= limit


def in_place_jobs():
    x, a = tensor((37, 37)), normal(37, 37)
    w, e = tensor((37, 37), name="W"), np.exp(a)
    return {
        "softmax": ([x, topi.nn.softmax(x)], [], e / e.sum(1, keepdims=True), False),
        "a staged flip": ([x, topi.negative(topi.flip(x, 0))], [], -a[::-1], True),
        "a matmul and its epilogue": ([x, w, topi.negative(topi.matmul(x, w))], [a.copy()], -a @ a, True),
        "rows scaled by column sums": ([x, x * topi.reshape(topi.sum(x, 0), (37, 1))], [], a * a.sum(0)[:, None], True),
    }  # fmt: skip


@pytest.mark.anywhere
@pytest.mark.parametrize("name", in_place_jobs())
def test_a_call_in_place(name):
    (tensors, others, wanted, needs_a_branch), a = in_place_jobs()[name], normal(37, 37)
    func = function(*tensors).without_attr("tirx.noalias")
    assert ("in-place" in codes(func, "schedule")) == needs_a_branch
    assert_gives(func, [a, *others, a], wanted)
    assert_gives(func, [a, *others], wanted)


def test_kernels_do_not_overwrite_a_workspace_that_they_read_through_a_view():
    x, a = tensor((40, 33)), normal(40, 33)
    y = topi.sum(topi.flip(topi.negative(topi.transpose(topi.sum(topi.stack([x, x]), 0))), 1), 0)
    assert_gives(function(x, topi.nn.pad(y, (1,))), [a], np.pad(-2 * a.sum(1)[::-1], 1))


def through_shared(*buffers):
    """Each is a scope and its kibibytes. Indices depend on data, so that TVM cannot shrink them."""
    lines = (
        f'S{i} = T.alloc_buffer(({size * 256},), "int32", scope="{scope}")\nS{i}[A[b, t]] = t'
        for i, (scope, size) in enumerate(buffers)
    )
    total = " + ".join(f"S{i}[A[b, 31 - t]]" for i in range(len(buffers)))
    return kernel("\n".join(lines) + f"\nB[b, t] = {total}", 32, size=32)


@pytest.mark.parametrize(
    ("arch", "buffers", "launches"),
    [
        ("sm_90", [("shared", 49)], False),
        ("sm_90", [("shared.dyn", 227)], True),
        ("sm_90", [("shared.dyn", 228)], False),
        ("sm_120", [("shared.dyn", 100)], False),
        ("sm_90", [("shared", 16), ("shared.dyn", 40)], False),  # TVM does not opt in for these.
    ],
)
def test_the_simulator_knows_how_much_shared_memory_a_block_can_have(arch, buffers, launches):
    call = through_shared(*buffers), cuda_target(arch), np.tile(np.arange(32, dtype="int32"), (2, 1)), 0
    if launches:
        assert ma.simulate(*call)[0, 0] == 31
    else:
        with pytest.raises(ma.MemaccessError, match=r"CUDA cannot launch main_kernel.*shared memory"):
            ma.simulate(*call)


@pytest.mark.gpu
def test_hopper_takes_as_much_static_shared_memory_as_under_stock_tvm():
    import cupy

    if not gpu.architecture().startswith("sm_90"):
        pytest.skip("only sm_90 cards allow it")
    a, b = cupy.tile(cupy.arange(32, dtype="int32"), (2, 1)), cupy.zeros((2, 32), "int32")
    ma.compile(through_shared(("shared", 49)), TARGET)(a, 0, b)
    assert b[0, 0] == 31


def test_the_simulator_refuses_a_block_deeper_than_64():
    with pytest.raises(ma.MemaccessError, match=r"\(1, 1, 128\) threads"):
        ma.simulate(kernel("B[b, t] = t", (1, 1, 128)), TARGET, np.zeros((2, 4096), "int32"), 0)


def test_clusters_do_not_multiply_the_grid():
    func = parse("""
@T.prim_func(s_tir=True)
def main(B: T.Buffer((256,), "int32")):
    b = T.launch_thread("blockIdx.x", 8)
    c = T.launch_thread("clusterCtaIdx.x", 2)
    t = T.launch_thread("threadIdx.x", 32)
    B[b * 32 + t] = c
""")
    assert ma.explain(func, TARGET).kernels[0].blocks == 8


@pytest.mark.parametrize(
    ("arch", "func"),
    [
        ("sm_110", kernel("B[b, t] = t", 1024)),
        ("sm_120", kernel("B[b, t] = t", 1024)),
        ("sm_120", through_shared(("shared.dyn", 70))),
    ],
    ids=["sm_110", "sm_120", "shared memory"],
)
def test_the_smaller_blackwells_hold_one_such_block(arch, func):
    assert ma.explain(func, cuda_target(arch)).kernels[0].resources.blocks_per_sm == 1
