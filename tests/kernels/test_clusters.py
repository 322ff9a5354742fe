"""Long rows are held across a cluster, and the simulator checks what its blocks read of each other."""

import numpy as np
import pytest
import tvm
from tvm import ir, te, tirx, topi
from tvm.relax import op
from tvm.s_tir import dlight

import tvm_memaccess as ma
from benchmarks.workloads.sweep import Entry
from tests.support.compiled import TARGET, TINY, cuda, ptx
from tests.support.relax_graphs import assert_right, normal
from tvm_memaccess.build import driver
from tvm_memaccess.ir import ops
from tvm_memaccess.ir.build import launch, new_buffer, sequence, sync_block, when


@pytest.mark.anywhere
@pytest.mark.parametrize(
    "entry",
    [
        Entry("softmax", 3, 20_001, "float32"),
        Entry("layer norm", 2, 24_576, "float16"),
        Entry("RMSNorm", 2, 70_000, "float32", "n"),
    ],
    ids=str,
)
def test_a_long_row_in_a_cluster(entry):
    options = ma.Options(device=ma.Device(sm_count=1, l2_bytes=1 << 20, shared_bytes_per_sm=1 << 17))
    ma.check(entry.func, TARGET, *entry.inputs(np), reference=entry.operator.reference, options=options)
    assert "barrier.cluster.wait" in ptx(entry.func, device=options.device)


@pytest.mark.anywhere
def test_bools_are_reduced_across_a_cluster():
    x = te.placeholder((3, te.var("n", "int64")), name="x")
    large = te.compute(x.shape, lambda i, j: x[i, j] > 0, "large")
    func, values = te.create_prim_func([x, large, topi.any(large, 1)]), np.zeros((3, 70_000), "float32")
    values[0, 69_999] = values[2, 4321] = 1
    ma.check(func, TARGET, values, reference=lambda x: (x > 0, (x > 0).any(1)), options=TINY)
    assert "cluster" in cuda(func, device=TINY.device)


def test_it_is_read_once_on_hopper_and_split_before():
    func = Entry("softmax", 2, 1 << 17, "float32").func
    assert ptx(func).count("ld.global") == (1 << 17) // (8 * 512 * 4)
    assert "cluster" not in (source := cuda(func, "sm_80"))
    assert source.count("__global__") == 2 * 2  # Each of two kernels is declared and defined.


def test_an_argmax_that_its_row_uses():
    def function(x):
        return op.add(x, op.astype(op.argmax(x, 1, keepdims=True), "float32"))

    mod = assert_right(function, lambda x: x + x.argmax(1, keepdims=True), normal(2, 17_000))
    assert "cluster" in cuda(mod)


def test_there_is_no_cluster_where_tvm_lowers_the_reductions():
    with TARGET:
        mod = tvm.IRModule({"main": Entry("softmax", 2, 1 << 15, "float32").func})
        mod = dlight.ApplyDefaultSchedule(*ma.rules())(mod)
    assert "cluster" not in driver.cuda_source(tvm.compile(mod, TARGET))
    assert "cluster" not in cuda(Entry("softmax", 2, 1 << 15, "float32").func, barriers=False)


def exchange(steps, blocks=4):
    """Pairs of blocks, each of which may read what the other stores."""
    b, rank, t = (ir.Var(name, "int32") for name in ("b", "rank", "t"))
    source, result = (
        new_buffer("A", blocks, "int32", "global"),
        new_buffer("B", blocks * 64, "int32", "global"),
    )
    own = tirx.address_of((shared := new_buffer("S", 1, "int32", "shared"))[0])
    arrive, wait = ops.statement(ops.CLUSTER_ARRIVE), ops.statement(ops.CLUSTER_WAIT, own)
    stmts = {
        "store": when(t.equal(0), tirx.BufferStore(shared, source[b], [0])),
        "meet": sequence([arrive, wait]),
        "arrive": arrive,
        "wait": wait,
        "read": tirx.BufferStore(result, ops.call(ops.REMOTE_LOAD, own, (b + 1) % 2), [b * 64 + t]),
        "read far": tirx.BufferStore(result, ops.call(ops.REMOTE_LOAD, own, 2), [b * 64 + t]),
        "sync": sync_block(),
        "one arrives": when(b < 1, arrive),
    }
    body = sequence([tirx.AllocBuffer(shared), *(stmts[step] for step in steps.split(", "))])
    body = launch({"blockIdx.x": (b, blocks), "clusterCtaIdx.x": (rank, 2), "threadIdx.x": (t, 64)}, body)
    func = tirx.PrimFunc([source, result], body).with_attr({"global_symbol": "main", "s_tir": True})
    return func, np.arange(blocks, dtype="int32"), np.zeros(blocks * 64, "int32")


def test_a_chosen_block_runs_with_its_cluster():
    func, a, b = exchange("store, meet, read, meet")
    ma.simulate(func, TARGET, a, b, blocks=[3])
    assert b[5::64].tolist() == [0, 0, 3, 2]


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ("store, sync, read, meet", "race on shared memory"),
        ("store, arrive, read, wait", "race on shared memory"),
        ("arrive, store, wait, read, meet", "race on shared memory"),
        ("store, meet, read, sync, store, meet", "race on shared memory"),
        ("store, meet, read", "may end while"),
        ("store, meet, arrive, read, wait", "may end while"),
        ("store, wait, read, meet", "no arrival"),
        ("store, arrive, meet, read, meet", "second arrival"),
        ("store, one arrives, wait, read, meet", "divergent cluster barrier"),
        ("store, meet, read far, meet", "outside the cluster"),
    ],
)
def test_a_broken_exchange_is_caught(steps, words):
    func, *args = exchange(steps)
    with pytest.raises(ma.SimulationError, match=words):
        ma.simulate(func, TARGET, *args)


def test_a_grid_must_be_whole_clusters():
    func, *args = exchange("store, meet, read, meet", blocks=3)
    with pytest.raises(ma.MemaccessError, match="must divide the grid"):
        ma.simulate(func, TARGET, *args)
