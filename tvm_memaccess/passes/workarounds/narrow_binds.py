"""Keeps in a register a variable of a float type that the GPU lacks.

TVM computes in a wider type there. It raises for a variable of bfloat16, and leaves such floats
in a variable's value unconverted.
"""

import tvm
from tvm import ir, tirx

from ...ir.build import FLATTEN, in_register, mapped, sequence
from ...ir.nodes import nodes_in
from ..context import Context


def bfloat16_in_registers(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    return without_binds(func, "bfloat16") if context.arch.emulates("bfloat16") else func


def without_binds(func: tirx.PrimFunc, narrow: str) -> tirx.PrimFunc:
    """Each variable with a `narrow` float in its value becomes a register, of float32 if it is one itself."""
    registers: dict[ir.Var, ir.Expr] = {}

    def bind(stmt: tirx.Bind) -> tirx.Stmt:
        inside = nodes_in(stmt.value, ir.TensorLoad, tirx.Cast, tirx.FloatImm)
        if not ir.is_prim_expr(stmt.value) or not any(x.ty.dtype.startswith(narrow) for x in inside):
            return stmt
        dtype = stmt.value.ty.dtype
        is_narrow = dtype.startswith(narrow)
        wide = stmt.value.astype(tvm.DataType("float32").with_lanes(dtype.lanes) if is_narrow else dtype)
        stmts: list[tirx.Stmt] = []
        registers[stmt.var] = in_register(stmt.var.name, wide, stmts).astype(dtype)
        return sequence(stmts)

    return mapped(func, [(tirx.Bind, bind), (ir.Var, lambda var: registers.get(var, var)), FLATTEN])
