"""Finds the reductions in a loop whose threads need to combine their parts only once, after it."""

from typing import NamedTuple

import tvm_ffi
from tvm import ir, tirx

from ..program import Assign, Loop, Map, Op, Reduce, axes_of, combined, every, read, reads_in
from .layouts import Layouts


class Running(NamedTuple):
    """A carried tile that only collects a reduction's results. A sum may be scaled on the way."""

    tile: ir.Var
    reduce: Reduce


def running_in(loop: Loop, before: list[Op], layouts: Layouts) -> list[Running]:
    """`before` has the operations that start the loop's carried tiles."""
    makers = {op.result: op for op in (*before, *loop.body) if not isinstance(op, Assign)}
    uses = [tile for op in every(loop.body) for tile in op.sources]
    found = []
    for assign in (op for op in loop.body if isinstance(op, Assign)):
        tile, update = assign.result, makers.get(assign.sources[0])
        if not isinstance(update, Map) or uses.count(tile) != 1 or uses.count(update.result) != 1:
            continue
        for term in reads_in(update.args):
            op = makers.get(term.source)
            if not isinstance(op, Reduce) or op not in loop.body or uses.count(op.result) != 1:
                continue
            is_in_place = layouts[update.result].along(axes_of(term)).is_like(layouts[op.result])
            is_in_place &= layouts[update.result].is_like(layouts[tile]) and update.shape in (
                tuple(op.result.shape),
                tuple(op.result.shape)[::-1],
            )
            start = makers[tile].args[0]
            is_neutral = op.how in ("max", "min") or (
                op.how == "sum" and isinstance(start, tirx.IntImm | tirx.FloatImm) and not start.value
            )
            if is_in_place and is_neutral and _collects(update.args[0], read(tile), term, op.how):
                found.append(Running(tile, op))
    return found


def _collects(value: ir.Expr, old: ir.Expr, term: ir.Expr, how: str) -> bool:
    olds = [old]
    if how == "sum" and isinstance(value, tirx.Add):
        products = (side for side in (value.a, value.b) if isinstance(side, tirx.Mul))
        olds += (x for x in products if any(tvm_ffi.structural_equal(factor, old) for factor in (x.a, x.b)))
    pairs = (pair for each in olds for pair in ((each, term), (term, each)))
    return term.ty == old.ty and any(tvm_ffi.structural_equal(value, combined(how, *pair)) for pair in pairs)
