"""Builds TensorIR statements and expressions."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.backend.cuda.op import cuda_mov_sreg

from ..core.arch import WARP_SIZE
from .nodes import STORAGE_SYNC, attributes_in, constant, defined_in, name_of, nodes_in


def sequence(stmts: Iterable[tirx.Stmt]) -> tirx.Stmt:
    flat = _flattened(stmts)
    return tirx.stmt_seq(*flat) if flat else tirx.Evaluate(0)


def _flattened(stmts: Iterable[tirx.Stmt]) -> list[tirx.Stmt]:
    return [x for stmt in stmts for x in (_flattened(stmt.seq) if type(stmt) is tirx.SeqStmt else [stmt])]


FLATTEN = (tirx.SeqStmt, lambda stmts: sequence(stmts.seq))  # for callbacks that put a sequence in a sequence


def mapped(node: Any, callbacks: Any) -> Any:
    """The node, or a PrimFunc's body, with each (types, callback) applied. Inner nodes come first."""
    if isinstance(node, tirx.PrimFunc):
        return _with_new_body(node, mapped(node.body, callbacks))
    return tvm_ffi.structural_map(node, callbacks)


def mutated(node: Any, callbacks: Any) -> Any:
    """Like `mapped`, but outer nodes come first, and a callback goes on by `mutator.default_mutate`."""
    if isinstance(node, tirx.PrimFunc):
        return _with_new_body(node, mutated(node.body, callbacks))
    return tvm_ffi.structural_mutate(node, callbacks)


def _with_new_body(func: tirx.PrimFunc, body: tirx.Stmt) -> tirx.PrimFunc:
    """Making a PrimFunc walks its whole body, so an unchanged one is kept."""
    return func if body.same_as(func.body) else func.with_body(body)


def unless_lazy(node: Any, mutator: Any) -> ir.Expr:
    """A callback for `mutated` that goes on only into calls that evaluate all their arguments."""
    lazy = not isinstance(node, ir.Call) or name_of(node) == "prim.if_then_else"
    return node if lazy else mutator.default_mutate(node)


def block_like(block: s_tir.SBlock, **changes: Any) -> s_tir.SBlock:
    fields = ("iter_vars", "reads", "writes", "name_hint", "body", "init", "alloc_buffers", "match_buffers")
    return s_tir.SBlock(**{name: getattr(block, name) for name in (*fields, "annotations")} | changes)


def with_root_block(func: tirx.PrimFunc, **changes: Any) -> tirx.PrimFunc:
    return func.with_body(s_tir.SBlockRealize([], True, block_like(func.body.block, **changes)))


def with_statements(func: tirx.PrimFunc, stmts: list[tirx.Stmt], buffers: Any = ()) -> tirx.PrimFunc:
    """The function with a new body for its root block, which allocates only `buffers`."""
    return with_root_block(func, reads=[], writes=[], body=sequence(stmts), alloc_buffers=list(buffers))


def loop_like(loop: tirx.For, **changes: Any) -> tirx.For:
    fields = ("loop_var", "min", "extent", "kind", "body", "thread_binding", "annotations", "step")
    return tirx.For(**{name: getattr(loop, name) for name in fields} | changes)


def substitute(node: Any, mapping: Mapping[ir.Var, ir.Expr]) -> Any:
    return mapped(node, (ir.Var, lambda var: mapping.get(var, var)))


def twin(var: ir.Var) -> ir.Var:
    """A new variable or buffer of the same name and type."""
    return ir.Var(var.name, var.ty)


def renewed(node: Any) -> Any:
    """A copy of a statement or an expression that can stand beside it: what it defines is defined anew."""
    twins = {var: twin(var) for var in defined_in(node)}
    return substitute(node, twins) if twins else node


def without_variables(expr: ir.Expr, scope: tirx.Stmt) -> ir.Expr:
    """The expression with each variable that `scope` binds replaced by its value."""
    values = {} if isinstance(expr, tirx.IntImm) else {b.var: b.value for b in nodes_in(scope, tirx.Bind)}
    while values and not (spelled := substitute(expr, values)).same_as(expr):
        expr = spelled
    return expr


def element_of(vector: ir.Expr, i: int) -> ir.Expr:
    """One element of a vector expression, as a scalar expression."""
    dtype = vector.ty.dtype
    if dtype.lanes == 1:
        return vector
    if isinstance(vector, tirx.Ramp):
        return vector.base + vector.stride * i
    if isinstance(vector, tirx.Broadcast):
        return vector.value
    if isinstance(vector, tirx.Cast):
        return element_of(vector.value, i).astype(dtype.with_lanes(1))
    if isinstance(vector, ir.TensorLoad) and vector.indices[0].ty.dtype.lanes == dtype.lanes:
        return tirx.BufferLoad(vector.source, [element_of(vector.indices[0], i)])
    if hasattr(vector, "a") and hasattr(vector, "b"):
        return type(vector)(element_of(vector.a, i), element_of(vector.b, i))
    return tirx.Shuffle([vector], [i])


def ramp(first: Any, length: int) -> ir.Expr:
    """The index of `length` adjacent elements."""
    first = tirx.const(first) if isinstance(first, int) else first
    return tirx.Ramp(first, tirx.const(1, first.ty.dtype), length) if length > 1 else first


def shifted(index: ir.Expr, offset: ir.Expr) -> ir.Expr:
    offset = offset.astype(index.ty.dtype.with_lanes(1))
    is_ramp = type(index) is tirx.Ramp
    return tirx.Ramp(index.base + offset, index.stride, index.lanes) if is_ramp else index + offset


def at_index(access: ir.TensorLoad | tirx.BufferStore, index: ir.Expr) -> Any:
    """The same load or store at another index."""
    if isinstance(access, ir.TensorLoad):
        return tirx.BufferLoad(access.source, [index])
    return tirx.BufferStore(access.buffer, access.value, [index])


def shuffle(mask: ir.Expr, value: ir.Expr, lane: Any, width: int = WARP_SIZE, mode: str = "") -> ir.Expr:
    """A warp shuffle. Without a `mode`, such as "xor", `lane` counts from the start of a group of `width`."""
    dtype = value.ty.dtype
    make = getattr(tirx.op, f"tvm_warp_shuffle_{mode}" if mode else "tvm_warp_shuffle")
    carrier = "float16" if dtype.startswith("float8") else "int32" if dtype == "bool" else dtype
    return make(mask, value.astype(carrier), lane, width, WARP_SIZE).astype(dtype)


def lane_id() -> ir.Expr:
    return cuda_mov_sreg(32, "laneid")


def zero(dtype: Any) -> ir.Expr:
    scalar = tirx.const(0, dtype.with_lanes(1))
    return tirx.Broadcast(scalar, dtype.lanes) if dtype.lanes > 1 else scalar


def new_buffer(name: str, size: Any, dtype: Any, scope: str = "local") -> ir.Var:
    return tirx.decl_buffer((size,), dtype, name, scope=scope)


def in_register(name: str, value: ir.Expr, stmts: list[tirx.Stmt]) -> ir.TensorLoad:
    """Appends to `stmts` a new register that holds the value, and returns a load of it."""
    register = new_buffer(name, 1, value.ty.dtype)
    stmts += [tirx.AllocBuffer(register), tirx.BufferStore(register, value, [0])]
    return register[0]


def stores_at(buffers: Sequence[ir.Var], index: Any, values: Sequence[ir.Expr]) -> list[tirx.Stmt]:
    """Stores each value in its buffer, all at one index."""
    return [tirx.BufferStore(buffer, value, [index]) for buffer, value in zip(buffers, values, strict=True)]


def launch(axes: Mapping[str, tuple[ir.Var, Any]], body: tirx.Stmt) -> tirx.Stmt:
    """`body` inside a loop bound to each of the thread axes, which come outermost first."""
    for tag, (var, extent) in reversed(list(axes.items())):
        first = tirx.const(0, var.ty.dtype)
        extent = tirx.const(extent, var.ty.dtype) if isinstance(extent, int) else extent
        binding = tirx.IterVar(None, ir.Var(tag, var.ty), tirx.IterVar.ThreadIndex, tag)
        body = tirx.For(var, first, extent, tirx.ForKind.THREAD_BINDING, body, binding)
    return body


def side_by_side(launches: Sequence[tirx.For]) -> tirx.Stmt:
    """One launch in which each of these has a range of blocks. They use only x, and have equal blocks."""
    first, *others = launches
    if not others:
        return first
    block, thread = twin(first.loop_var), twin(first.body.loop_var)
    arms = []
    start = block * 0
    for each in launches:
        body = substitute(each.body.body, {each.loop_var: block - start, each.body.loop_var: thread})
        start += each.extent
        arms.append((block < start, body))
    return launch({"blockIdx.x": (block, start), "threadIdx.x": (thread, first.body.extent)}, first_of(arms))


def serial(var: ir.Var, extent: Any, body: tirx.Stmt, kind: Any = tirx.ForKind.SERIAL) -> tirx.Stmt:
    first = tirx.const(0, var.ty.dtype)
    return tirx.For(var, first, first + extent, kind, body)


def unrolled(var: ir.Var, extent: Any, body: tirx.Stmt) -> tirx.Stmt:
    return serial(var, extent, body, tirx.ForKind.UNROLLED)


def when(condition: Any, stmt: tirx.Stmt) -> tirx.Stmt:
    return stmt if condition is True else tirx.IfThenElse(condition, stmt, None)


def only_if(active: ir.Expr | None, value: ir.Expr) -> ir.Expr:
    """`value` where `active` holds; elsewhere zero, with nothing loaded."""
    return value if active is None else tirx.if_then_else(active, value, zero(value.ty.dtype))


def bound_if(active: ir.Expr, var: ir.Var, value: ir.Expr) -> tirx.Stmt:
    """Binds a value that is used only where `active` holds.

    Plain arithmetic is done everywhere, so that TVM still sees how an index is aligned.
    """
    quotients = nodes_in(value, tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)
    is_safe = not nodes_in(value, ir.TensorLoad, ir.Call) and all(constant(q.b) for q in quotients)
    return tirx.Bind(var, value if is_safe else only_if(active, value))


def first_of(arms: Sequence[tuple[Any, tirx.Stmt]]) -> tirx.Stmt:
    """Runs the first statement whose condition holds, or else the last."""
    (condition, stmt), *rest = arms
    return tirx.IfThenElse(condition, stmt, first_of(rest)) if rest else stmt


def sync_block() -> tirx.Stmt:
    return tirx.Evaluate(ir.Call(STORAGE_SYNC, [ir.StringImm("shared")], ret_ty="int32"))


def with_body(attribute: tirx.AttrStmt, body: tirx.Stmt) -> tirx.AttrStmt:
    return tirx.AttrStmt(attribute.node, attribute.attr_key, attribute.value, body)


def without_attributes(stmt: tirx.Stmt, key: str) -> tirx.Stmt:
    """It opens them from the outside in, since a function may have hundreds, each within the last."""

    def opened(outer: tirx.Stmt, mutator: Any) -> tirx.Stmt:
        stmts, pending = [], [outer]
        while pending:
            inner = pending.pop()
            if isinstance(inner, tirx.SeqStmt):
                pending += reversed(inner.seq)
            elif isinstance(inner, tirx.AttrStmt) and inner.attr_key == key:
                pending.append(inner.body)
            else:
                stmts.append(mutator.default_mutate(inner))
        return sequence(stmts)

    return mutated(stmt, ((tirx.AttrStmt, tirx.SeqStmt), opened)) if attributes_in(stmt, key) else stmt


def buffer_like(old: ir.Var, shape: Any, scope: str) -> ir.Var:
    return tirx.decl_buffer(shape, old.ty.dtype, old.name, scope=scope, data_alignment=old.data_alignment)
