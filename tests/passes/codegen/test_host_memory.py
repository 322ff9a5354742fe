"""Host code touches none of the GPU's memory, and a workspace belongs to its call."""

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import ir, relax, te, tirx, topi

import tvm_memaccess as ma
from tests.support.compiled import TARGET, parse
from tests.support.relax_graphs import graph, normal
from tests.support.tensors import assert_gives, function, tensor
from tvm_memaccess.ir.build import new_buffer, sequence
from tvm_memaccess.passes.codegen.workspaces import _in_their_arms


def repeated(step):
    return parse(f"""
@T.prim_func(s_tir=True)
def main(n: T.int32, A: T.Buffer((32,), "int32")):
    i = 0
    while i < n:
        turn: T.let = i
        for t in T.thread_binding(32, "threadIdx.x"):
            A[t] = A[t] + {step}
        i = i + 1
""")


@pytest.mark.anywhere
def test_a_counter_of_the_host_is_on_its_stack():
    assert "Alloc" not in ma.compile(repeated("turn"), TARGET).mod.inspect_source("ll").replace(
        "TVMBackendAllocWorkspace", ""
    )
    assert_gives(repeated("turn"), [4, np.zeros(32, "int32")], np.full(32, 6))


def test_a_buffer_of_both_the_host_and_a_kernel_is_refused():
    with pytest.raises(ma.MemaccessError, match=r"accesses i outside any kernel.*T\.let"):
        ma.compile(repeated("i"), TARGET)


def test_a_packed_function_for_the_cpu_is_refused():
    x = tensor([4, 4])
    product = te.extern(
        (4, 4), [x], lambda ins, outs: tvm.tirx.call_packed("tvm.contrib.cblas.matmul", *ins, *ins, *outs)
    )
    in_relax = graph(lambda x: relax.call_dps_packed("tvm.contrib.sort.sort", [x], x.ty), normal(4))
    for mod in function(x, product), in_relax:
        with pytest.raises(ma.MemaccessError, match="runs on the CPU"):
            ma.compile(mod, TARGET)


def on_a_cpu(func, *arrays):
    outputs = [np.zeros([int(n) for n in p.shape], str(p.dtype)) for p in list(func.params)[len(arrays) :]]
    tensors = [tvm.runtime.tensor(array) for array in (*arrays, *outputs)]
    tvm.compile(func, "llvm")(*tensors)
    return [each.numpy() for each in tensors[len(arrays) :]]


SORTS = {
    "sort": lambda x, _: [topi.sort(x, 0)],
    "argsort": lambda x, _: [topi.argsort(x, axis=1, is_ascend=False, dtype="int32") + 1],
    "of the valid ones": lambda x, counts: [topi.argsort(x, counts, 1, False)],
    "topk": lambda x, _: topi.topk(x, 3),
}


@pytest.mark.anywhere
@pytest.mark.parametrize("name", SORTS)
def test_topis_sorts_for_the_cpu_become_kernels(name):
    x, counts = te.placeholder((3, 10)), te.placeholder((3,), "int32")
    func = function(x, counts, *SORTS[name](x, counts))
    arrays = normal(3, 10).round(), np.array([10, 0, 4], "int32")
    assert_gives(func, arrays, on_a_cpu(func, *arrays))


@pytest.mark.anywhere
def test_non_maximum_suppression():
    def suppressed(boxes, counts, indices):
        return relax.op.vision.non_max_suppression(boxes, counts, indices, iou_threshold=0.3)

    rng = np.random.default_rng(0)
    corners = rng.random((2, 12, 2))
    boxes = np.concatenate([np.zeros((2, 12, 1)), rng.random((2, 12, 1)), corners, corners + 0.6], 2)
    arrays = (
        boxes.astype("float32"),
        np.array([12, 7], "int32"),
        np.tile(np.arange(12, dtype="int32"), (2, 1)),
    )
    mod = graph(
        lambda *xs: tuple(relax.BlockBuilder.current().emit(suppressed(*xs))[i] for i in (0, 1)), *arrays
    )
    wanted = relax.VirtualMachine(tvm.compile(mod, "llvm"), tvm.cpu())["main"](
        *map(tvm.runtime.tensor, arrays)
    )
    ma.check(mod, TARGET, *arrays, reference=lambda *_: [x.numpy() for x in wanted])


def column_sums():
    """Few columns of a symbolic length, which take partial sums in a workspace."""
    x = tensor(["m", "n"], "int32")
    return ma.compile(function(x, topi.sum(topi.cumsum(x, 0), 0)), TARGET)


def test_a_workspace_does_not_come_from_tvms_pool():
    host = column_sums().mod.inspect_source("ll")
    assert "cuMemAllocAsync" in host and "cuMemFreeAsync" in host
    assert "@__TVMBackendAllocWorkspace," not in host


def on(stream):
    return tvm_ffi.use_raw_stream(tvm.cuda(), stream.ptr)


def work(cupy, rows):
    x = cupy.random.randint(0, 9, (rows, 64), "int32")
    return x, cupy.zeros(64, "int32"), x.cumsum(0, "int32").sum(0, "int32")


@pytest.mark.gpu
def test_calls_on_several_streams_share_no_workspace():
    import cupy

    sums, streams = column_sums(), [cupy.cuda.Stream(non_blocking=True) for _ in range(4)]
    jobs = [work(cupy, 1 << 15) for _ in range(64)]
    tensors = [list(map(tvm.runtime.from_dlpack, job[:2])) for job in jobs]
    cupy.cuda.Device().synchronize()
    for number, pair in enumerate(tensors):
        with on(streams[number % 4]):
            sums(*pair)
    cupy.cuda.Device().synchronize()
    assert all((got == wanted).all() for _, got, wanted in jobs)


@pytest.mark.gpu
def test_graphs_keep_their_workspaces_in_any_order():
    import cupy

    sums, capturing = column_sums(), cupy.cuda.Stream(non_blocking=True)
    jobs, graphs = [work(cupy, rows) for rows in (1 << 8, 1 << 13, 1 << 13, 1 << 15, 1 << 10)], []
    tensors = [list(map(tvm.runtime.from_dlpack, job[:2])) for job in jobs]
    for pair in tensors:
        cupy.cuda.Device().synchronize()
        with on(capturing):
            sums(*pair)
            capturing.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
            sums(*pair)
            graphs.append(capturing.end_capture())
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in graphs]
    for _ in range(20):
        for _, got, _ in jobs:
            got.fill(0)
        cupy.cuda.Device().synchronize()
        for captured, stream in zip(graphs, streams, strict=True):
            captured.launch(stream)
        cupy.cuda.Device().synchronize()
        assert all((got == wanted).all() for _, got, wanted in jobs)


def test_a_workspace_is_allocated_only_in_the_arm_that_uses_it():
    n, (one, both) = (
        ir.Var("n", "int32"),
        (new_buffer(name, 8, "int32", "global") for name in ("one", "both")),
    )
    first, second = (tirx.BufferStore(x, n, [0]) for x in (one, both))
    branch = tirx.IfThenElse(n > 0, second, sequence([second, tirx.IfThenElse(n < 0, first, None)]))
    outer, branch = _in_their_arms(sequence([tirx.AllocBuffer(one), tirx.AllocBuffer(both), branch])).seq
    assert outer.buffer.same_as(both) and branch.else_case.seq[1].then_case.seq[0].buffer.same_as(one)
