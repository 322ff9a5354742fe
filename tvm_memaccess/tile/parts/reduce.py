"""`reduce`: combines the columns of fragments across the threads that hold them, or across a cluster."""

from collections.abc import Sequence

import tvm
from tvm import ir, tirx

from ...compute.computation import Formula
from ...compute.reducers import merged, updated
from ...ir import ops
from ...ir.build import in_register, new_buffer, sequence, serial, stores_at, sync_block, when
from ...ir.combiners import allreduce
from ...ir.layout import Layout, thread
from .tiles import BlockThreads, Fragment, fragment


def reduce(
    batch: Sequence[Formula], partials: Sequence[Fragment], threads: BlockThreads
) -> tuple[list[Fragment], list[tirx.Stmt]]:
    """Fragments in which every thread has the totals of its rows, and the statements that compute them.

    The formulas give the operators and their starts. The fragments share one layout, in which each thread
    holds one column. Reducing several at once shares the barriers.
    """
    layout = partials[0].layout
    if layout.shape[1] == 1:
        return list(partials), []
    rows = Layout((layout.axes[0], ()), layout.threads)
    totals = [fragment(f"{f.target.source.name}_total", f.value.ty.dtype, rows) for f in batch]
    own, buffers = ([each.buffer for each in group] for group in (partials, totals))
    if layout.axes[1] == (thread(threads.extent),) and layout.registers == 1:
        stmts = [_with_shuffles(batch, own, buffers, threads.x)]
    else:
        stmts = _through_shared(batch, own, buffers, layout, threads.number)
    return totals, [*map(tirx.AllocBuffer, buffers), *stmts]


def _with_shuffles(batch: Sequence[Formula], own: list[ir.Var], totals: list[ir.Var], x: ir.Var) -> tirx.Stmt:
    """TVM's cross-thread reduction along `threadIdx.x`, which is lowered to shuffles."""
    left, right = ([ir.Var(name, formula.value.ty) for formula in batch] for name in "ab")
    combiner = tvm.te.CommReducer(left, right, merged(batch, left, right), [f.start for f in batch])
    return allreduce(combiner, [partial[0] for partial in own], [total[0] for total in totals], x)


def _shared(batch: Sequence[Formula], suffix: str, size: int) -> list[ir.Var]:
    return [new_buffer(f"{f.target.source.name}_{suffix}", size, f.value.ty.dtype, "shared") for f in batch]


def _through_shared(
    batch: Sequence[Formula], own: list[ir.Var], totals: list[ir.Var], layout: Layout, number: ir.Expr
) -> list[tirx.Stmt]:
    """All threads store their values, one thread combines each row, and all load their rows' totals."""
    rows, columns = layout.shape
    held = layout.registers
    first_row, column = layout.element(number, 0)
    # A thread's adjacent rows are stored apart, so that neighbouring threads use neighbouring banks.
    slots = [first_row // held + i * (rows // held) for i in range(held)]
    every, results = _shared(batch, "partials", columns * rows), _shared(batch, "rows", rows)
    stores = [*map(tirx.AllocBuffer, every + results)]
    combines, loads = [], []
    for i, slot in enumerate(slots):
        stores += stores_at(every, column * rows + slot, [partial[i] for partial in own])
        loads += stores_at(totals, i, [result[slot] for result in results])
    for start in range(0, rows, layout.threads):
        slot = number + start
        other = ir.Var("other", number.ty)
        sums = [total[0] for total in totals]
        update = updated(batch, sums, [[partial[other * rows + slot] for partial in every]])
        steps = [*stores_at(totals, 0, [f.start for f in batch]), serial(other, columns, sequence(update))]
        steps += stores_at(results, slot, sums)
        combines.append(when(start + layout.threads <= rows or slot < rows, sequence(steps)))
    return [*stores, sync_block(), *combines, sync_block(), *loads]


def reduce_over_cluster(
    batch: Sequence[Formula], totals: Sequence[ir.Var], blocks: int, is_first: ir.Expr
) -> tuple[list[ir.Var], list[tirx.Stmt]]:
    """Turns each block's totals of one row into the cluster's. Every block merges them in the same order.

    Returns the shared buffers, which must be passed to `leave_cluster`, and the statements.
    """
    shared = _shared(batch, "of_block", 1)
    sums = [total[0] for total in totals]
    stmts = [*map(tirx.AllocBuffer, shared), when(is_first, sequence(stores_at(shared, 0, sums)))]
    stmts += [ops.statement(ops.CLUSTER_ARRIVE), ops.statement(ops.CLUSTER_WAIT)]
    results = _shared(batch, "of_cluster", 1)
    merging: list[tirx.Stmt] = []
    pointers = [tirx.address_of(buffer[0]) for buffer in shared]
    loads = ([ops.call(ops.REMOTE_LOAD, at, rank) for at in pointers] for rank in range(blocks))
    terms = [[in_register("remote", load, merging) for load in each] for each in loads]
    merging += stores_at(totals, 0, terms[0])
    merging += updated(batch, sums, terms[1:])
    merging += stores_at(results, 0, sums)
    stmts += [*map(tirx.AllocBuffer, results), when(is_first, sequence(merging)), sync_block()]
    return shared, [*stmts, *stores_at(totals, 0, [result[0] for result in results])]


def leave_cluster(shared: Sequence[ir.Var]) -> tuple[tirx.Stmt, tirx.Stmt]:
    """The cluster arrive after the last reduction, and the final wait, so no block ends while it is read."""
    pointers = (tirx.address_of(buffer[0]) for buffer in shared)
    return ops.statement(ops.CLUSTER_ARRIVE), ops.statement(ops.CLUSTER_WAIT, *pointers)
