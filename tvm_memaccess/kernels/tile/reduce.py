"""Statements that combine each lane's `own` values, and leave the results in every lane's `totals`."""

from __future__ import annotations

import tvm
from tvm import ir, tirx

from ...ir.build import new_buffer, sequence, serial, sync_block, when
from ...ir.foreign_calls import ALLREDUCE
from ..computation import Stage
from ..reduction.config import Layout


def with_shuffles(batch: list[Stage], own: list[ir.Var], totals: list[ir.Var], lane: ir.Var) -> tirx.Stmt:
    """For lanes that are neighbouring threads."""
    left, right = ([ir.Var(name, stage.value.ty) for stage in batch] for name in "ab")
    results = [stage.combine(a, b) for stage, a, b in zip(batch, left, right, strict=True)]
    combiner = tvm.te.CommReducer(left, right, results, [stage.start for stage in batch])
    args = *(buffer[0] for buffer in own), tirx.const(True), *(total[0] for total in totals), lane
    call = ir.Call(ALLREDUCE, [tirx.const(len(batch), "uint32"), *args], ret_ty="void")
    return tirx.AttrStmt(combiner, "reduce_scope", tirx.const(0), tirx.Evaluate(call))


def through_shared(
    batch: list[Stage], own: list[ir.Var], totals: list[ir.Var], layout: Layout, lane: ir.Var, member: ir.Var
) -> list[tirx.Stmt]:
    """For lanes that are `members` threads apart. One thread sums each of the block's rows."""
    rows, threads = layout.members * layout.across, layout.members * layout.lanes
    spread, summed, fetched = [], [], []
    for stage, values, total in zip(batch, own, totals, strict=True):
        name, dtype = stage.target.source.name, values.dtype
        every = new_buffer(f"{name}_lanes", layout.lanes * rows, dtype, "shared")
        result = new_buffer(f"{name}_rows", rows, dtype, "shared")
        places = [(v, member + v * layout.members) for v in range(layout.across)]
        spread += [tirx.AllocBuffer(every), tirx.AllocBuffer(result)]
        spread += [tirx.BufferStore(every, values[v], [lane * rows + row]) for v, row in places]
        for start in range(0, rows, threads):
            row, other = lane * layout.members + member + start, ir.Var("other", lane.ty)
            update = tirx.BufferStore(total, stage.combine(total[0], every[other * rows + row]), [0])
            steps = [
                tirx.BufferStore(total, stage.start, [0]),
                serial(other, layout.lanes, update),
                tirx.BufferStore(result, total[0], [row]),
            ]
            summed.append(when(start + threads <= rows or row < rows, sequence(steps)))
        fetched += [tirx.BufferStore(total, result[row], [v]) for v, row in places]
    return [*spread, sync_block(), *summed, sync_block(), *fetched]
