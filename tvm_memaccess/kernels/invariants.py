"""Finds costly functions that do not depend on one of a nest's loops, as RoPE's angles ignore the head.

CUDA does not move them out of a loop, since their accurate forms branch.
"""

from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ..compute.computation import Axes, analyzer_over
from ..ir.build import in_register, mapped, mutated, substitute
from ..ir.nodes import calls_in, constant, loads_in, name_of, nodes_in

SHARED_BY = 8  # iterations
_COSTLY = tuple(f"{space}.{name}" for space in ("prim", "tirx") for name in ("sin", "cos", "tan", "pow"))


def hoisted(
    body: tirx.Stmt, axes: Axes, inner: set[ir.Var]
) -> tuple[ir.Var, list[tirx.Stmt], tirx.Stmt] | None:
    """Finds an axis on which no costly call depends. Returns it, the calls' statements, and the new body.

    `inner` has all the variables that the nest defines. No buffer may overlap another.
    """
    if not calls_in(body, *_COSTLY):
        return None
    body = mapped(body, (tirx.Let, lambda let: substitute(let.body, {let.var: let.value})))
    written = {store.buffer for store in nodes_in(body, tirx.BufferStore)}
    ranges = analyzer_over(axes)

    def is_harmless(load: ir.TensorLoad) -> bool:
        pairs = zip(load.indices, load.source.shape, strict=True)
        is_inside = all(ranges.can_prove(tirx.And(i >= 0, i < n.astype(i.ty.dtype))) for i, n in pairs)
        return is_inside and load.source.scope() == "global" and load.source not in written

    def without(axis: ir.Var, stmts: list[tirx.Stmt]) -> tirx.Stmt:
        varying = inner - axes.keys() | {axis}
        held: list[tuple[ir.Call, ir.Expr]] = []

        def on_call(call: ir.Call, mutator: Any) -> ir.Expr:
            is_fixed = name_of(call) in _COSTLY and varying.isdisjoint(nodes_in(call, ir.Var))
            if not is_fixed or not all(map(is_harmless, loads_in(call))):
                return mutator.default_mutate(call)
            if not any(tvm_ffi.structural_equal(call, other) for other, _ in held):
                held.append((call, in_register("costly", call, stmts)))
            return next(register for other, register in held if tvm_ffi.structural_equal(call, other))

        return mutated(body, (ir.Call, on_call))

    for axis in (var for var, n in axes.items() if (constant(n) or 1) % SHARED_BY == 0):
        stmts: list[tirx.Stmt] = []
        if not calls_in(rest := without(axis, stmts), *_COSTLY):
            return axis, stmts, rest
    return None
