import numpy as np
import pytest
import tvm
from tvm import te

import tvm_memaccess as ma
from benchmarks.workloads.dlight_kernels import softmax
from schedules import short_rows
from tests.support.compiled import TARGET, barriers, cuda
from tests.support.streams import TINY
from tvm_memaccess.build.stock import as_stock
from tvm_memaccess.core.choices import Choice
from tvm_memaccess.tuning.candidates import Candidates

from .support import applied, assert_keeps_meaning, decisions, grid, refusal

EXCHANGE = """
S = T.alloc_buffer((64,), "float32", scope="shared")
S[t] = A[i]
B[i] = S[63 - t]
"""


def blocks(func, **options):
    return ma.explain(func, TARGET, options=ma.Options(device=TINY, **options)).kernels[0].blocks


def test_merged_blocks_share_their_barrier():
    func = grid(EXCHANGE, blocks=64)
    assert blocks(func, shuffles=False) == 4  # Else its threads are folded.
    assert barriers(cuda(func, device=TINY, shuffles=False)) == (1, 0)
    assert_keeps_meaning(func)


@pytest.mark.parametrize("count", [13, 17, 3])
def test_the_last_block_takes_the_rest(count):
    func = grid(EXCHANGE, blocks=count, factor=4)
    assert blocks(func) == -(-count // 4)
    assert_keeps_meaning(func)


@pytest.mark.parametrize("factor", [None, 3])
def test_a_symbolic_grid(factor):
    func = grid(EXCHANGE, blocks="n", factor=factor)
    assert "merged" in applied(func)
    for n in (1, 63, 64, 67):  # Unasked, it merges from 64 blocks on.
        assert_keeps_meaning(func, n)


@pytest.mark.parametrize("options", [{"remap": False}, {"safe": True}])
def test_the_threads_can_be_kept_as_they_are(options):
    func = grid(EXCHANGE, blocks=64)
    assert blocks(func, **options) == 64
    assert [d.code for d in decisions(func, **options)] == [
        "safe-mode" if "safe" in options else "switched-off"
    ]
    assert applied(grid(EXCHANGE, factor=2), **options) == {"merged"}


REFUSED = {
    "communicates": "B[i + 64] = B[i] + A[i]",
    "atomics": "T.cuda.atomic_add(T.address_of(B[0]), A[i])",
    "unknown-call": 'B[i] = T.call_extern("float32", "scaled_by_block", A[i])',
}


@pytest.mark.parametrize(
    ("body", "code"),
    [
        *((body, code) for code, body in REFUSED.items()),
        ("B[i] = B[i ^ 64]", "communicates"),
        ("B[i] = B[T.popcount(T.uint32(b)) * 64 + t]", "communicates"),
        ("c = T.popcount(T.uint32(b))\nB[c * 64 + 64 + t] = B[c * 64 + t]", "communicates"),
        ('B[i] = B[T.Cast("int32", A[i])]', "communicates"),
        ("B[i] = ma.load(A[i], ma.COHERENT)", "communicates"),
        ('B[i] = A[i]\nma.fence("gpu")', "communicates"),
        ('B[i] = T.Cast("float32", T.cuda.mov_sreg(32, "ctaid.x"))', "unknown-call"),
    ],
)
def test_blocks_that_may_depend_on_each_other_stay_apart(body, code):
    func = grid(body, blocks=64)
    assert refusal(func, "blocks") == code
    assert applied(func) == set()
    with pytest.raises(ma.MemaccessError, match=r"coarsen\(blockIdx.x, 2\) in main: .*Drop the request"):
        cuda(grid(body, factor=2))


def test_arguments_that_may_overlap_keep_blocks_apart():
    assert refusal(grid(EXCHANGE, blocks=64, noalias=False), "blocks") == "may-alias"


def test_a_block_may_update_its_own_elements():
    func = grid(EXCHANGE.replace("A[i]", "B[i]"), blocks=64)
    assert "merged" in applied(func)
    assert_keeps_meaning(func)


def test_only_blocks_with_few_bytes_in_flight_and_many_waves_merge():
    def codes(rows, columns):
        mod = as_stock(softmax(rows, columns).func, TARGET)
        report = ma.explain(mod, TARGET, options=ma.Options(shuffles=False))
        return {d.code for d in report.decisions if d.subject.startswith("blocks")}

    assert codes(8192, 128) == {"merged"}
    assert codes(512, 128) == codes(8192, 4096) == {"unprofitable"}


def test_a_request_beyond_shared_memory():
    body = (
        EXCHANGE.replace("(64,)", "(8192,)").replace("S[t]", "S[t * 128]").replace("63 - t", "8064 - t * 128")
    )
    with pytest.raises(ma.MemaccessError, match=r"bytes of shared memory.*Use a smaller factor"):
        cuda(grid(body, factor=2), shuffles=False)


def tiles():
    x = te.placeholder((6, 10, 32), name="X")
    sch = tvm.s_tir.Schedule(te.create_prim_func([x, te.compute(x.shape, lambda *at: x[at] * 2, name="Y")]))
    for loop, tag in zip(
        loops := sch.get_loops("Y"), ("blockIdx.z", "blockIdx.y", "threadIdx.x"), strict=True
    ):
        sch.bind(loop, tag)
    return sch, loops


@pytest.mark.anywhere
def test_several_axes_of_one_grid():
    sch, (z, y, _) = tiles()
    ma.coarsen(sch, z, 2)
    ma.coarsen(sch, z, 4)  # The later request stands.
    ma.coarsen(sch, y, 3)
    assert blocks(sch.mod) == 2 * 4
    ma.check(
        sch.mod, TARGET, np.random.default_rng(0).random((6, 10, 32), "float32"), reference=lambda x: x * 2
    )


@pytest.mark.parametrize(
    ("position", "factor", "words"),
    [(2, 2, "no axis of the grid"), (0, 0, "from 1 to 64"), (0, 2.0, "integer"), (None, 2, "takes a loop")],
)
def test_bad_requests_leave_the_schedule(position, factor, words):
    sch, loops = tiles()
    before = sch.mod.script(), str(sch.trace)
    with pytest.raises(ma.MemaccessError, match=words):
        ma.coarsen(sch, "Y" if position is None else loops[position], factor)
    assert (sch.mod.script(), str(sch.trace)) == before


def test_a_factor_of_one_keeps_blocks_apart():
    assert blocks(short_rows.schedule(1).mod) == short_rows.ROWS


def test_tuning_tries_each_factor():
    tried = Candidates(grid(EXCHANGE, blocks=64), TARGET).first()
    assert {Choice(merge=factor) for factor in (2, 4, 8, 16)} <= set(tried)
