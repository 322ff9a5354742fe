"""`ma.torch_op` runs a kernel in eager PyTorch and under `torch.compile`."""

import pytest
import torch
import tvm
from tvm import te

import tvm_memaccess as ma
from tests.support.compiled import kernel

from .support import compiled, is_simulated


def doubled_rows(dtype="float32"):
    """Each row twice, and each row's sum."""
    x = te.placeholder((rows := te.var("rows", "int64"), 32), dtype, "X")
    k = te.reduce_axis((0, 32))
    twice = te.compute((rows * 2, 32), lambda i, j: x[i // 2, j])
    return te.create_prim_func([x, twice, te.compute((rows,), lambda i: te.sum(x[i, k], k))])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.anywhere
def test_it_takes_any_layout_and_infers_its_results(dtype):
    op = ma.torch_op(doubled_rows(dtype))
    whole = torch.randint(0, 4, (33, 33)).to(getattr(torch, dtype))
    for x in whole[:5, :32].contiguous(), whole.T[1:, :32], whole.flatten()[1:33][None], whole[:0, :32]:
        torch.testing.assert_close(op(x), (x.repeat_interleave(2, 0), x.sum(1)), rtol=0, atol=0)


@pytest.mark.anywhere
def test_it_passes_pytorchs_own_checks():
    torch.library.opcheck(ma.torch_op(doubled_rows()), (torch.randn(6, 32),))


@pytest.mark.filterwarnings("ignore::tvm_memaccess.MemaccessWarning")
@pytest.mark.anywhere
def test_it_is_traced_with_symbolic_sizes():
    op = ma.torch_op(doubled_rows())

    def model(x):
        twice, sums = op(x + 1)
        return twice.relu().sum(0), sums * 2

    others = "aot_eager" if is_simulated() else "inductor"
    for run in (
        compiled(model, dynamic=True),
        torch.compile(model, backend=others, dynamic=True, fullgraph=True),
    ):
        for rows in 3, 7:
            torch.testing.assert_close(run(x := torch.randn(rows, 32)), model(x))


@pytest.mark.anywhere
def test_a_script_takes_numbers_and_updates_in_place():
    func = kernel("B[b, t] += A[b, t] * n", size=128)
    a, total = torch.arange(256, dtype=torch.int32).view(2, 128), torch.ones(128, 2, dtype=torch.int32)
    assert ma.torch_op(func)(a, 3).equal(a * 3)
    assert ma.torch_op(func, inputs=3)(a, 3, total.T) is None and total.T.equal(a * 3 + 1)


@pytest.mark.anywhere
def test_a_schedule():
    x = te.placeholder((64,), name="X")
    sch = tvm.s_tir.Schedule(te.create_prim_func([x, te.compute((64,), lambda i: x[63 - i], "Y")]))
    sch.bind(sch.get_loops("Y")[0], "threadIdx.x")
    data = torch.randn(64)
    assert ma.torch_op(sch)(data).equal(data.flip(0))


def test_a_mistake_names_the_buffer():
    op = ma.torch_op(doubled_rows())
    with pytest.raises(ma.MemaccessError, match="Axis 1 of X must have 32"):
        op(torch.ones(2, 31))
    with pytest.raises(ma.MemaccessError, match=r"X must be torch\.float32"):
        op(torch.ones(2, 32, dtype=torch.int32))
    with pytest.raises(ma.MemaccessError, match="cannot take 1 inputs"):
        ma.torch_op(kernel("B[b, t] = n"), inputs=1)


@pytest.mark.gpu
def test_on_another_stream_and_in_a_cuda_graph():
    op, x = ma.torch_op(doubled_rows()), torch.zeros(4, 32)
    op(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        _, sums = op(x + 1)
    x.fill_(2)
    graph.replay()
    assert sums.tolist() == [96] * 4
