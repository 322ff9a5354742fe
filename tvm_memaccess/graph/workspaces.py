"""Lets Relax allocate the workspaces of its kernels.

A PrimFunc takes its own from a pool, which may free one that a CUDA graph still points at. Relax plans
its tensors with such graphs in mind, and reuses them from kernel to kernel.
"""

from __future__ import annotations

import math
from typing import Any

import tvm
from tvm import ir, relax, s_tir, tirx

from ..ir.build import block_like, mapped, sequence, substitute
from ..ir.nodes import kernels_in, nodes_in, prim_funcs

_UNBOUNDED = 1 << 40


def _workspaces(stmt: Any, analyzer: Any) -> dict[ir.Var, ir.Expr]:
    """The size of each workspace: a constant bound if the enclosing conditions give one."""
    match stmt:
        case s_tir.SBlockRealize():
            shared = _shared_by_kernels(stmt.block) if stmt.block.alloc_buffers else ()
            own = {buffer: _size(buffer, analyzer) for buffer in shared}
            return own | _workspaces(stmt.block.body, analyzer)
        case tirx.SeqStmt():
            return {key: size for inner in stmt.seq for key, size in _workspaces(inner, analyzer).items()}
        case tirx.IfThenElse():
            with analyzer.constraint_scope(stmt.condition):
                found = _workspaces(stmt.then_case, analyzer)
            return found | _workspaces(stmt.else_case, analyzer)
        case tirx.AllocBuffer() if stmt.buffer.scope() == "global":
            return {stmt.buffer: _size(stmt.buffer, analyzer)}
    return {}


def _shared_by_kernels(block: s_tir.SBlock) -> list[ir.Var]:
    """Its global buffers that several kernels use. TVM may yet move any other into its one kernel."""
    uses = [set(nodes_in(kernel, ir.Var)) for kernel in kernels_in(block.body)]
    buffers = (buffer for buffer in block.alloc_buffers if buffer.scope() == "global")
    return [buffer for buffer in buffers if sum(buffer in used for used in uses) > 1]


def _size(buffer: ir.Var, analyzer: Any) -> ir.Expr:
    size = math.prod((n.astype("int64") for n in buffer.shape), start=tirx.const(1, "int64"))
    most = analyzer.const_int_bound(size).max_value
    return tirx.const(most, "int64") if most < _UNBOUNDED else size


def _with_parameters(func: tirx.PrimFunc, sizes: dict[ir.Var, ir.Expr]) -> tirx.PrimFunc:
    params = {old: tirx.decl_buffer((size,), old.dtype, f"{old.name}_space") for old, size in sizes.items()}

    def view(buffer: ir.Var) -> tirx.Stmt:
        return tirx.DeclBuffer(buffer, data=params[buffer].data)

    def on_allocation(stmt: tirx.AllocBuffer) -> tirx.Stmt:
        return view(stmt.buffer) if stmt.buffer in params else stmt

    def on_block(block: s_tir.SBlock) -> s_tir.SBlock:
        if not (views := [view(buffer) for buffer in block.alloc_buffers if buffer in params]):
            return block
        kept = [buffer for buffer in block.alloc_buffers if buffer not in params]
        return block_like(block, alloc_buffers=kept, body=sequence([*views, block.body]))

    body = mapped(func.body, [(tirx.AllocBuffer, on_allocation), (s_tir.SBlock, on_block)])
    return tirx.PrimFunc([*func.params, *params.values()], body, func.ret_type, func.attrs)


def _sizes_at(call: ir.Call, func: tirx.PrimFunc, sizes: dict[ir.Var, ir.Expr]) -> list[ir.Expr] | None:
    """The workspaces' sizes in the caller's variables, or None if they cannot be written in those."""
    values: dict[ir.Var, ir.Expr] = {}
    for param, arg in zip(func.params, call.args, strict=True):
        given = getattr(getattr(arg.ty, "shape", None), "values", None)
        if tirx.is_buffer_var(param) and given is not None:
            pairs = zip(param.shape, given, strict=True)
            values |= {n: m.astype(n.ty.dtype) for n, m in pairs if type(n) is ir.Var}
        elif ir.is_prim_expr(param):
            values[param] = arg
    if not values.keys() >= set(nodes_in(list(sizes.values()), ir.Var)):
        return None
    return [tvm.sym.Analyzer().simplify(substitute(size, values)) for size in sizes.values()]


@tvm.transform.module_pass(opt_level=0, name="memaccess.workspaces")
def with_workspaces_in_relax(mod: tvm.IRModule, _: Any) -> tvm.IRModule:
    """Makes workspaces parameters, of each function that only Relax calls, and directly."""
    graphs = {name: func for name, func in mod.functions_items() if isinstance(func, relax.Function)}
    bodies = [func.body for func in graphs.values()]
    found = ((name, _workspaces(func.body, tvm.sym.Analyzer())) for name, func in prim_funcs(mod))
    sizes = {mod.get_global_var(name): each for name, each in found if each}
    if not sizes:
        return mod
    calls, uses = nodes_in(bodies, ir.Call), nodes_in(bodies, ir.GlobalVar)
    for name in list(sizes):
        own = [call for call in calls if call.op.same_as(name)]
        direct = len(own) == sum(use.same_as(name) for use in uses) and "global_symbol" not in mod[name].attrs
        if not direct or any(_sizes_at(call, mod[name], sizes[name]) is None for call in own):
            del sizes[name]
    kept = {name: func for name, func in mod.functions_items() if name not in sizes}
    builder = relax.BlockBuilder(tvm.IRModule(kept, attrs=mod.attrs, global_infos=mod.global_infos))
    new = {name: builder.add_func(_with_parameters(mod[name], sizes[name]), name.name_hint) for name in sizes}

    @relax.expr_functor.mutator
    class Callers(relax.PyExprMutator):
        def visit_call_(self, call: ir.Call) -> ir.Expr:
            call = self.visit_expr_post_order(call)
            if call.op not in sizes:
                return call
            pairs = zip(sizes[call.op], _sizes_at(call, mod[call.op], sizes[call.op]) or (), strict=True)
            spaces = (relax.op.builtin.alloc_tensor(relax.ShapeExpr([n]), str(b.dtype), 0) for b, n in pairs)
            args = [*call.args, *map(self.builder_.emit, spaces)]
            return ir.Call(new[call.op], args, call.attrs, call.ty_args, ret_ty=call.ty)

    for name, func in graphs.items():
        builder.update_func(name, Callers(builder.get()).visit_expr(func))
    return builder.get()
