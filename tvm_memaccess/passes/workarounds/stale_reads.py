"""Keeps TVM's code generator from reusing a value that it read before the memory changed.

It names each operand of a vector cast, select or mathematical call, and each vector index, and uses that name
for all later operands of the same text. So `T.Cast("float32x4", L[0:4])` misses a store to L since the last
one. Passing such a read through an identity function with a number of its own makes its text unique.
"""

import itertools
from collections import Counter
from typing import Any

from tvm import ir, tirx

from ...ir.build import mapped, mutated
from ...ir.nodes import NOALIAS, calls_in, is_kernel, loads_in, name_of, nodes_in
from ...ir.ptx import helper
from ..context import Context

_HELPER = "tirx.cuda.func_call"
_IDENTITY = helper("fresh", [], "template <class V>\nV {}(V value, int)", ["return value;"])


def _is_vector(expr: Any) -> bool:
    return ir.is_prim_expr(expr) and expr.ty.dtype.lanes > 1


def _changing(kernel: tirx.PrimFunc) -> set[ir.Var]:
    """The buffers that are read twice, and may hold something else the second time."""
    loads = Counter(load.source for load in loads_in(kernel.body))
    stores = Counter(store.buffer for store in nodes_in(kernel.body, tirx.BufferStore))
    addressed = {var for call in calls_in(kernel.body, "tirx.address_of") for var in nodes_in(call, ir.Var)}

    def changes(buffer: ir.Var) -> bool:
        if buffer in addressed or buffer.scope().startswith("shared"):
            return True
        if buffer.scope() == "global":
            return buffer in stores or not kernel.attrs.get(NOALIAS)
        return stores[buffer] != 1 or buffer.dtype.lanes > 1 or any(int(n) > 1 for n in buffer.shape)

    return {buffer for buffer, count in loads.items() if count > 1 and changes(buffer)}


def reread(kernel: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    if not is_kernel(kernel):
        return kernel
    changing = _changing(kernel)
    numbers = itertools.count()

    def fresh(read: ir.Expr) -> ir.Expr:
        if changing.isdisjoint(load.source for load in loads_in(read)):
            return read
        return _IDENTITY(read, tirx.const(next(numbers)), dtype=read.ty.dtype)

    def named(operand: ir.Expr) -> ir.Expr:
        """The operand with each read made unique. A vector operation inside it has been handled already."""

        def within(node: Any, mutator: Any) -> Any:
            if isinstance(node, ir.TensorLoad) or (isinstance(node, ir.Call) and ir.is_prim_expr(node)):
                return fresh(node)
            has_name = _is_vector(node) and (hasattr(node, "b") or isinstance(node, tirx.Cast | tirx.Select))
            return node if has_name or isinstance(node, ir.Var) else mutator.default_mutate(node)

        return mutated(operand, (ir.Expr, within))

    def on_node(node: Any) -> Any:
        if not _is_vector(node):
            return node
        if isinstance(node, tirx.Cast):
            return tirx.Cast(node.ty.dtype, named(node.value))
        if isinstance(node, tirx.Select):
            return tirx.Select(*map(named, (node.condition, node.true_value, node.false_value)))
        if isinstance(node, ir.TensorLoad):
            return tirx.BufferLoad(node.source, [named(i) if _is_vector(i) else i for i in node.indices])
        if name_of(node) in (_HELPER, "prim.if_then_else", "tirx.reinterpret"):
            return node
        args = [named(arg) if _is_vector(arg) else arg for arg in node.args]
        return ir.Call(node.op, args, node.attrs, ret_ty=node.ty)

    return mapped(kernel, ((tirx.Cast, tirx.Select, ir.TensorLoad, ir.Call), on_node)) if changing else kernel
