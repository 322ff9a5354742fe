"""Lets Relax allocate the workspaces of its kernels.

A PrimFunc takes its own from a pool, which may free one that a CUDA graph still points at. Relax plans
its tensors with such graphs in mind, and reuses them from kernel to kernel.
"""

import math
from collections import Counter, defaultdict

import tvm
from tvm import ir, relax, s_tir, tirx

from ..ir.build import block_like, mapped, sequence, substitute
from ..ir.nodes import bodies_of, kernels_in, nodes_in, prim_funcs

_UNBOUNDED = 1 << 40
_ALLOWED = "memaccess.may_pass_workspaces"  # a function's attribute


def _workspaces(stmt: tirx.Stmt | None, analyzer: tvm.sym.Analyzer) -> dict[ir.Var, ir.Expr]:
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


def _size(buffer: ir.Var, analyzer: tvm.sym.Analyzer) -> ir.Expr:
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


def _sizes_of(func: tirx.PrimFunc, args: list[ir.Expr]) -> dict[ir.Var, ir.Expr]:
    """The function's size variables that a call's arguments give, each in the caller's terms."""
    values: dict[ir.Var, ir.Expr] = {}
    for param, arg in zip(func.params, args, strict=False):
        given = getattr(getattr(arg.ty, "shape", None), "values", None)
        if tirx.is_buffer_var(param) and given is not None:
            pairs = zip(param.shape, given, strict=True)
            values |= {n: m.astype(n.ty.dtype) for n, m in pairs if type(n) is ir.Var}
        elif ir.is_prim_expr(param):
            values[param] = arg
    return values


def _size_variables(func: tirx.PrimFunc) -> set[ir.Var]:
    """Those that are a parameter, or a whole dimension of one."""
    sizes = (n for param in func.params for n in (param.shape if tirx.is_buffer_var(param) else [param]))
    return {n for n in sizes if type(n) is ir.Var and ir.is_prim_expr(n)}


def with_workspaces_allowed(mod: tvm.IRModule) -> tvm.IRModule:
    """Marks each function that only Relax calls, directly, and with all its sizes known."""
    mod = mod.clone()
    uses = Counter(nodes_in(bodies_of(mod), ir.GlobalVar))
    calls = defaultdict(list)
    for call in nodes_in([func.body for func in _graphs(mod).values()], ir.Call):
        calls[call.op].append(call)
    for name, func in prim_funcs(mod):
        var = mod.get_global_var(name)
        is_direct = "global_symbol" not in func.attrs and len(calls[var]) == uses[var]
        if is_direct and all(
            _sizes_of(func, call.args).keys() >= _size_variables(func) for call in calls[var]
        ):
            mod[name] = func.with_attr(_ALLOWED, True)
    return mod


def with_workspace_parameters(mod: tvm.IRModule) -> tvm.IRModule:
    """Makes parameters of the workspaces of the marked functions, which must be scheduled."""
    mod = mod.clone()
    for name, func in prim_funcs(mod):
        if _ALLOWED in func.attrs:
            sizes = _workspaces(func.body, tvm.sym.Analyzer())
            if sizes and _size_variables(func).issuperset(nodes_in(list(sizes.values()), ir.Var)):
                func = _with_parameters(func, sizes)
            mod[name] = func.without_attr(_ALLOWED)
    return mod


def with_workspace_arguments(mod: tvm.IRModule, scheduled: tvm.IRModule) -> tvm.IRModule:
    """The module with the functions of `scheduled`, whose calls allocate and pass their workspaces."""
    prefix = mod.attrs.get("system_lib_prefix", "")  # Their names have it already.
    mod = mod.clone()
    grown = {}
    for name, old in prim_funcs(mod):
        new = scheduled[prefix + name]
        new = new if "global_symbol" in old.attrs else new.without_attr("global_symbol")
        if len(new.params) == len(old.params):
            mod[name] = new
        else:  # Its type changes, and the user's module may share the old variable.
            grown[mod.get_global_var(name)] = (var := ir.GlobalVar(name)), new
            relax.expr._update_type(var, new.ty)
            del mod[name]
    if not grown:
        return mod
    builder = relax.BlockBuilder(mod)
    for var, func in grown.values():
        builder.update_func(var, func)

    @relax.expr_functor.mutator
    class Callers(relax.PyExprMutator):
        def visit_call_(self, call: ir.Call) -> ir.Expr:
            call = self.visit_expr_post_order(call)
            if call.op not in grown:
                return call
            var, func = grown[call.op]
            args = list(call.args)
            sizes = _sizes_of(func, args)
            for space in func.params[len(args) :]:
                shape = relax.ShapeExpr([tvm.sym.Analyzer().simplify(substitute(space.shape[0], sizes))])
                args.append(self.builder_.emit(relax.op.builtin.alloc_tensor(shape, str(space.dtype), 0)))
            return ir.Call(var, args, call.attrs, call.ty_args, ret_ty=call.ty)

    for name, func in _graphs(mod).items():
        builder.update_func(name, Callers(builder.get()).visit_expr(func))
    return builder.get()


def _graphs(mod: tvm.IRModule) -> dict[ir.GlobalVar, relax.Function]:
    return {name: func for name, func in mod.functions_items() if isinstance(func, relax.Function)}
