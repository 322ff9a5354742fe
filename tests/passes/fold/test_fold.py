"""A lane does the work of several threads that cooperate, and the results keep every bit."""

import random
import re

import numpy as np
import pytest
import tvm
from tvm import te, topi

import tvm_memaccess as ma
from benchmarks.workloads.dlight_kernels import rms_norm, row_sum, softmax
from schedules import folded_rows
from tests.fuzz_remap import assert_remapped, assert_same_bits, in_the_simulator, judge, runner
from tests.passes.remap.support import applied, assert_keeps_meaning, decisions, grid, ptx, refusal
from tests.support.compiled import TARGET, barriers, cuda
from tests.support.streams import TINY
from tests.support.teams import random_team
from tvm_memaccess.build.stock import as_stock
from tvm_memaccess.core.choices import Choice
from tvm_memaccess.tuning.candidates import Candidates

REGISTERS = """
acc = T.alloc_buffer((1,), "float32", scope="local")
total = T.alloc_buffer((1,), "float32", scope="local")
acc[0] = A[i]
"""
SUM = f"""{REGISTERS}
with T.attr(T.comm_reducer(lambda p, q: p + q, [T.float32(0)]), "reduce_scope", 0):
    T.tvm_thread_allreduce(T.uint32(1), acc[0], T.bool(True), total[0], t)
"""
TREE = """
S = T.alloc_buffer((128,), "float32", scope="shared")
S[t] = A[i]
T.tvm_storage_sync("shared")
for step in range(7):
    if t < 64 >> step:
        S[t] = S[t] + S[t + (64 >> step)]
    T.tvm_storage_sync("shared")
if t == 0:
    B[b] = S[0]
"""


def assert_folds_to_the_same_bits(mod, args, run=in_the_simulator):
    assert_remapped(TINY, mod, args, "folded", run)


def arguments(work):
    result = work.tensors[-1]
    return [*work.inputs(np), np.zeros(tuple(map(int, result.shape)), str(result.dtype))]


@pytest.mark.anywhere
@pytest.mark.parametrize(
    "work",
    [softmax(9, 128), softmax(8, 127), row_sum(16, 1024), rms_norm(19, 128), rms_norm(4, 4096)],
    ids=lambda work: work.name,
)
def test_dlights_reductions_keep_their_bits(work, machine):
    assert_folds_to_the_same_bits(as_stock(work.func, TARGET), arguments(work), runner(machine))


def test_a_short_row_needs_wide_accesses_and_no_barrier():
    text = ptx(as_stock(softmax(8, 128).func, TARGET))
    assert not re.search(r"\bbar\.|\.shared", text)
    assert set(re.findall(r"\b(?:ld|st)\.global\S*", text)) == {"ld.global.nc.v4.f32", "st.global.v4.f32"}


def test_threads_that_only_add_the_identity_cost_no_shuffle():
    """dlight gives both rows 256 threads."""
    short, full = (ptx(as_stock(softmax(2, n).func, TARGET)).count("shfl.sync") for n in (128, 256))
    assert short < full


def test_a_symbolic_row_is_folded_in_calls_with_many_short_rows():
    x = te.placeholder((te.var("m", "int64"), te.var("n", "int64")), "float32")
    mod = as_stock(te.create_prim_func([x, topi.nn.softmax(x)]), TARGET)
    assert cuda(mod, device=TINY).count("__launch_bounds__") == 6  # Each of three is also declared.
    for shape in (9, 300), (2, 1025):
        data = np.random.default_rng(0).standard_normal(shape, "float32")
        assert_folds_to_the_same_bits(mod, [data, np.zeros_like(data)])


@pytest.mark.parametrize(("rows", "is_folded"), [(8192, False), (8195, True), (195, False)])
def test_a_large_transpose_whose_stores_share_sectors(rows, is_folded):
    x = te.placeholder((rows, 4096), "float32")
    report = ma.explain(as_stock(te.create_prim_func([x, topi.transpose(x)]), TARGET), TARGET)
    assert ("folded" in {decision.code for decision in report.decisions}) == is_folded


def test_a_tree_written_by_hand_becomes_shuffles():
    func = grid(TREE, threads=128)
    text = cuda(func, device=TINY)
    assert barriers(text) == (0, 0) and "__shared__" not in text
    assert_keeps_meaning(func)


@pytest.mark.parametrize(
    "body",
    [
        'S = T.alloc_buffer((64,), "float32", scope="shared")\nS[t] = A[i]\nif t > 0:\n    S[t] = S[t - 1]\nB[i] = S[t]',
        f'{REGISTERS}S = T.alloc_buffer((64,), "float32", scope="shared")\nS[t] = acc[0]\ntotal[0] = T.float32(0)\n'
        "for j in range(4):\n    total[0] = total[0] + S[j]\nB[i] = total[0]",
        "B[i] = ma.shuffle(A[i], down=1) + ma.shuffle(A[i], n, width=8)",
        f"{REGISTERS}if t < 32:\n    acc[0] = ma.warp_reduce(acc[0], 'max')\nB[i] = acc[0]",
    ],
    ids=["lockstep", "one sum in all", "shuffles", "one warp"],
)
def test_exchanges_written_by_hand(body):
    assert "folded" in applied(grid(body))
    assert_keeps_meaning(grid(body))


def test_vectors_stay_aligned_in_a_branch_that_a_barrier_splits():
    """Each block's own test divides a warp once several blocks share it."""
    body = """
        S = T.alloc_buffer((64,), "float16", scope="shared")
        if b != 2:
            S[t] = A[i]
            B[i] = A[i] + S[t * 5 % 64]
        """
    text = ptx(grid(body, blocks=19, dtype="float16"))
    assert "bar.warp.sync" in text and "st.global.v4" in text


@pytest.mark.anywhere
@pytest.mark.parametrize("seed", [1, 3, 6, 9, 10, 11, 13])
def test_drawn_kernels(seed, machine):
    assert "folded" in judge(random_team(random.Random(seed)), runner(machine))


@pytest.mark.parametrize(
    ("body", "settings", "code"),
    [
        (f"{SUM}B[i] = total[0]", {"noalias": False}, "may-alias"),
        (f"{SUM}B[i] = total[0]", {"blocks": 1}, "unprofitable"),
        (f"{SUM}B[i] = total[0]\nT.tvm_storage_sync('shared')\nB[i ^ 1] = acc[0]", {}, "communicates"),
        (f"{REGISTERS}if t % 32 < 16:\n    B[i] = ma.shuffle(acc[0], 0, mask=0xFFFF)", {}, "divergent"),
    ],
)
def test_threads_that_stay_apart(body, settings, code):
    assert refusal(grid(body, **settings), "teams") == code


@pytest.mark.parametrize("factor", [2, 8, 64])
def test_a_request_holds_with_remapping_off(factor):
    mod = folded_rows.schedule(factor).mod
    (message,) = (d.message for d in decisions(mod, remap=False) if d.code == "folded")
    assert message.startswith(f"{256 // factor} threads do the work of 256")
    args = [*folded_rows.inputs(), np.zeros((folded_rows.ROWS, folded_rows.COLUMNS), "float32")]
    wanted, _ = in_the_simulator(folded_rows.schedule(1).mod, args, ma.Options())
    assert_same_bits(in_the_simulator(mod, args, ma.Options())[0], wanted)


def test_a_request_in_a_kernel_of_one_block():
    x = te.placeholder((128,))
    sch = tvm.s_tir.Schedule(te.create_prim_func([x, topi.sum(x)]))
    (loop,) = sch.get_loops(sch.get_child_blocks(sch.get_sblock("root"))[0])
    sch.bind(loop, "threadIdx.x")
    ma.fold(sch, loop, 4)
    assert "folded" in applied(sch.mod)


def test_a_request_that_cannot_be_met_raises():
    with pytest.raises(ma.MemaccessError, match=r"fold\(3\) in main: 256 threads .* Choose another factor"):
        cuda(folded_rows.schedule(3).mod)


@pytest.mark.parametrize(("factor", "words"), [(4, "it is not bound"), (0, "from 1 to 64"), (2.0, "integer")])
def test_a_bad_request_leaves_the_schedule_as_it_was(factor, words):
    sch = tvm.s_tir.Schedule(softmax(4, 8).func)
    loop = sch.get_loops("T_softmax_norm")[0]
    before = sch.mod.script(), str(sch.trace)
    with pytest.raises(ma.MemaccessError, match=words):
        ma.fold(sch, loop, factor)
    assert (sch.mod.script(), str(sch.trace)) == before


def test_a_trace_replays_the_request():
    sch = folded_rows.schedule()
    x = te.placeholder((folded_rows.ROWS, folded_rows.COLUMNS), name="X")
    k = te.reduce_axis((0, folded_rows.COLUMNS))
    total = te.compute(x.shape[:1], lambda i: te.sum(x[i, k], k), name="Total")
    again = tvm.s_tir.Schedule(te.create_prim_func([x, te.compute(x.shape, lambda i, j: total[i], name="Y")]))
    tvm.s_tir.schedule.Trace.apply_json_to_schedule(sch.trace.as_json(), again)
    assert "folded" in applied(again.mod, remap=False)


def test_tuning_tries_each_factor():
    tried = Candidates(grid(f"{SUM}B[i] = total[0]"), TARGET).first()
    assert {Choice(fold=factor) for factor in (2, 4, 8, 16, 32)} <= set(tried)
