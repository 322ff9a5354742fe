"""Tidies a finished kernel's variables and buffers, without changing what it computes."""

import re
from collections import Counter

import tvm
from tvm import ir, tirx

from ..ir.build import FLATTEN, mapped, ramp, substitute
from ..ir.nodes import buffer_of, loads_in, name_of, nodes_in
from .code import Unwritable

_GENERATED = re.compile(r"cse_v\d+(_\d+)?")
_PURE = (
    "tirx.call_pure_extern",
    "prim.if_then_else",
    "tirx.reinterpret",
    "tirx.address_of",
    "tirx.buffer_data",
)


def is_generated(var: ir.Var) -> bool:
    return bool(_GENERATED.fullmatch(var.name))


def is_pure(expr: ir.Expr) -> bool:
    return all(name_of(call) in _PURE for call in nodes_in(expr, ir.Call))


def without_common_subexpressions(body: tirx.Stmt) -> tirx.Stmt:
    """Spells out the values that TVM has numbered. The compiler finds them again."""
    binds = [bind for bind in nodes_in(body, tirx.Bind) if is_generated(bind.var)]
    values: dict[ir.Var, ir.Expr] = {}
    for bind in (bind for bind in binds if not loads_in(bind.value) and is_pure(bind.value)):
        values[bind.var] = substitute(bind.value, values)
    dropped = (tirx.Bind, lambda bind: tirx.Evaluate(0) if bind.var in values else bind)
    return substitute(mapped(body, [dropped, FLATTEN]), values)


def with_scalar_elements(body: tirx.Stmt) -> tirx.Stmt:
    """Makes each buffer of vectors one of scalars, with a ramp for each index."""
    declared = (stmt.buffer for stmt in nodes_in(body, tirx.AllocBuffer, tirx.DeclBuffer))
    new = {}
    for old in (buffer for buffer in declared if buffer.dtype.lanes > 1):
        size, scope = old.shape[0] * old.dtype.lanes, old.scope()
        size = tvm.sym.Analyzer().simplify(size)
        new[old] = tirx.decl_buffer(
            (size,), old.dtype.with_lanes(1), old.name, scope=scope, data_alignment=old.data_alignment
        )

    def moved(access: ir.TensorLoad | tirx.BufferStore) -> ir.TensorLoad | tirx.BufferStore:
        if (old := buffer_of(access)) not in new:
            return access
        (index,) = access.indices
        if index.ty.dtype.lanes > 1:
            raise Unwritable(f"it takes several vectors of {old.name} at once")
        index = ramp(index * old.dtype.lanes, old.dtype.lanes)
        if isinstance(access, ir.TensorLoad):
            return tirx.BufferLoad(new[old], [index])
        return tirx.BufferStore(new[old], access.value, [index])

    return substitute(mapped(body, ((ir.TensorLoad, tirx.BufferStore), moved)), new) if new else body


def without_views_of_registers(body: tirx.Stmt) -> tirx.Stmt:
    """Registers that TVM has reused under another name, and with the same type, keep their first name."""
    owners: dict[ir.Var, ir.Var] = {}
    for view in nodes_in(body, tirx.DeclBuffer):
        source = view.data.args[0] if name_of(view.data) == "tirx.buffer_data" else view.buffer
        if (
            source.scope() == "local"
            and source.dtype == view.buffer.dtype
            and not source.same_as(view.buffer)
        ):
            owners[view.buffer] = owners.get(source, source)
    dropped = (tirx.DeclBuffer, lambda view: tirx.Evaluate(0) if view.buffer in owners else view)
    return substitute(mapped(body, [dropped, FLATTEN]), owners) if owners else body


def without_dead_code(body: tirx.Stmt) -> tirx.Stmt:
    """Drops the variables and registers that nothing reads."""
    while True:
        stores = nodes_in(body, tirx.BufferStore)
        defined = [bind.var for bind in nodes_in(body, tirx.Bind) if is_pure(bind.value)]
        defined += (stmt.buffer for stmt in nodes_in(body, tirx.DeclBuffer))
        registers = (
            stmt.buffer for stmt in nodes_in(body, tirx.AllocBuffer) if stmt.buffer.scope() == "local"
        )
        own = set(registers)
        mentions = Counter(nodes_in(body, ir.Var))
        mentions.subtract(
            [*defined, *own, *(s.buffer for s in stores if s.buffer in own and is_pure(s.value))]
        )
        dead = {var for var in (*defined, *own) if mentions[var] <= 0}
        if not dead:
            return body

        def dropped(stmt: tirx.Stmt, dead: set[ir.Var] = dead) -> tirx.Stmt:
            return (
                tirx.Evaluate(0)
                if (stmt.var if isinstance(stmt, tirx.Bind) else stmt.buffer) in dead
                else stmt
            )

        body = mapped(
            body, [((tirx.Bind, tirx.DeclBuffer, tirx.AllocBuffer, tirx.BufferStore), dropped), FLATTEN]
        )
