"""`reduce`: combines the columns of fragments across the threads that hold them."""

from __future__ import annotations

from collections.abc import Sequence

import tvm
from tvm import ir, tirx

from ...ir.build import new_buffer, sequence, serial, sync_block, when
from ...ir.foreign_calls import ALLREDUCE
from ...ir.layout import Layout, thread
from ..computation import Formula
from .tiles import Fragment, Threads, fragment

Reduction = tuple[Formula, Fragment]  # The formula gives the operator and its start.


def reduce(reductions: Sequence[Reduction], threads: Threads) -> tuple[list[Fragment], list[tirx.Stmt]]:
    """Fragments in which every thread has the totals of its rows, and the statements that compute them.

    The fragments share one layout, in which each thread holds one column. Reducing several at once
    shares the barriers.
    """
    layout = reductions[0][1].layout
    if layout.shape[1] == 1:
        return [partial for _, partial in reductions], []
    rows = Layout((layout.axes[0], ()), layout.threads)
    totals = [fragment(f"{f.target.source.name}_total", part.buffer.dtype, rows) for f, part in reductions]
    buffers = [total.buffer for total in totals]
    if layout.axes[1] == (thread(threads.extent),) and layout.registers == 1:
        stmts = [_with_shuffles(reductions, buffers, threads.x)]
    else:
        stmts = _through_shared(reductions, buffers, threads.number)
    return totals, [*map(tirx.AllocBuffer, buffers), *stmts]


def _with_shuffles(reductions: Sequence[Reduction], totals: list[ir.Var], x: ir.Var) -> tirx.Stmt:
    """TVM's cross-thread reduction along `threadIdx.x`, which is lowered to shuffles."""
    formulas = [formula for formula, _ in reductions]
    left, right = ([ir.Var(name, formula.value.ty) for formula in formulas] for name in "ab")
    results = [formula.combine(a, b) for formula, a, b in zip(formulas, left, right, strict=True)]
    combiner = tvm.te.CommReducer(left, right, results, [formula.start for formula in formulas])
    args = *(partial.buffer[0] for _, partial in reductions), tirx.const(True), *(t[0] for t in totals), x
    call = ir.Call(ALLREDUCE, [tirx.const(len(formulas), "uint32"), *args], ret_ty="void")
    return tirx.AttrStmt(combiner, "reduce_scope", tirx.const(0), tirx.Evaluate(call))


def _through_shared(
    reductions: Sequence[Reduction], totals: list[ir.Var], number: ir.Expr
) -> list[tirx.Stmt]:
    """All threads store their values, one thread combines each row, and all load their rows' totals."""
    layout = reductions[0][1].layout
    (rows, columns), held, (first_row, column) = layout.shape, layout.registers, layout.element(number, 0)
    # A thread's adjacent rows are stored apart, so that neighbouring threads use neighbouring banks.
    slots = [first_row // held + i * (rows // held) for i in range(held)]
    stores, combines, loads = [], [], []
    for (formula, own), total in zip(reductions, totals, strict=True):
        name = formula.target.source.name
        every = new_buffer(f"{name}_partials", columns * rows, total.dtype, "shared")
        result = new_buffer(f"{name}_rows", rows, total.dtype, "shared")
        stores += [tirx.AllocBuffer(every), tirx.AllocBuffer(result)]
        stores += [tirx.BufferStore(every, own.buffer[i], [column * rows + slots[i]]) for i in range(held)]
        for start in range(0, rows, layout.threads):
            slot, other = number + start, ir.Var("other", number.ty)
            update = tirx.BufferStore(total, formula.combine(total[0], every[other * rows + slot]), [0])
            steps = [tirx.BufferStore(total, formula.start, [0]), serial(other, columns, update)]
            steps.append(tirx.BufferStore(result, total[0], [slot]))
            combines.append(when(start + layout.threads <= rows or slot < rows, sequence(steps)))
        loads += [tirx.BufferStore(total, result[slot], [i]) for i, slot in enumerate(slots)]
    return [*stores, sync_block(), *combines, sync_block(), *loads]
