"""Finds the statements that fill shared memory from global memory, and whether cp.async can do each."""

from dataclasses import dataclass, replace
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ...analysis.definitions import definition_of, inline
from ...analysis.kernel import Access, Branch, Control, Group, Kernel, Kind, Loop, Node, Step, Storage, walk
from ...core.decisions import Refusal
from ...core.policy import Policy, decode, for_copy, takes
from ...ir import ops
from ...ir.foreign_calls import Effect, effect_of
from ...ir.nodes import global_loads_in, name_of, nodes_in
from .width_plan import Piece, widest_piece


@dataclass(frozen=True)
class Copy:
    """One store to a shared tile, with the variables that the loop defines inlined.

    Attributes:
        inputs: Every read that the copy makes, those in its indices and guards included.
        piece: What one cp.async moves, for each arm of `value` that is a plain load.
        obstacle: Why there is no piece though it reads global memory. It then goes through registers.
    """

    store: Access
    index: ir.Expr
    value: ir.Expr
    inputs: tuple[Access, ...]
    piece: Piece | None = None
    obstacle: Refusal | None = None


def _inputs(kernel: Kernel, loop: Loop | None, step: Step, expr: Any) -> list[Access]:
    """The reads that `expr`, a part of `step`, makes once it is inlined."""
    found = [a for a in step.accesses if a.kind is Kind.READ and not definition_of(kernel, loop, a.buffer)]
    used = dict.fromkeys(nodes_in(expr, ir.Var))
    for definition in filter(None, (definition_of(kernel, loop, var) for var in used)):
        if definition.position < step.position:
            found += _inputs(kernel, loop, definition, definition.stmt.value)
    return found


def is_staging_store(kernel: Kernel, access: Access) -> bool:
    if not (access.storage.shared and access.kind is Kind.WRITE and access.node is not None):
        return False
    if name_of(access.node.value) == ops.ASYNC_COPY:
        return False
    return any(a.storage.is_global for a in _inputs(kernel, None, access.step, access.node.value))


def read_copies(
    kernel: Kernel, loop: Loop, nests: tuple[Node, ...], tiles: list[Storage]
) -> dict[Node, list[Copy]]:
    """The copies of each store in `nests`. A branch whose arms store to the same places counts as one."""
    copies: dict[Node, list[Copy]] = {}

    def visit(node: Node, inputs: list[Access]) -> None:
        if isinstance(node, Loop) and not isinstance(node.stmt, tirx.For):
            raise Refusal("not-staging", "a while loop fills shared memory")
        if isinstance(node, Control):
            header = node.stmt.condition if isinstance(node, Branch) else [node.stmt.min, node.stmt.extent]
            inputs = inputs + _inputs(kernel, loop, node.header, header)
            _require_pure(inline(kernel, loop, header))
        if isinstance(node, Branch) and (pairs := _matching_stores(kernel, loop, node, tiles)):
            copies[node] = [_copy(kernel, loop, node, pair, inputs) for pair in pairs]
        elif isinstance(node, Group):
            for child in node.children:
                visit(child, inputs)
        elif store := _store_of(node, tiles):
            copies[node] = [_copy(kernel, loop, node, (store,), inputs)]
        elif not _only_defines(kernel, node):
            raise Refusal("not-staging", "a statement that fills shared memory also does other work")

    for nest in nests:
        visit(nest, [])
        for node in walk([nest]):
            if isinstance(node.stmt, tirx.Bind | tirx.BufferStore):
                _require_pure(node.stmt.value)
    return copies


def _require_pure(expr: Any) -> None:
    """Refuses calls with effects, since a pipeline computes a copy early and its indices twice."""
    for call in nodes_in(expr, ir.Call):
        name = name_of(call)
        if name not in ("prim.if_then_else", "prim.likely", ops.LOAD) and effect_of(call) is not Effect.PURE:
            raise Refusal("not-a-copy", f"the copy calls {name or 'a function'}")


def _only_defines(kernel: Kernel, node: Node) -> bool:
    stmt = node.stmt
    if isinstance(stmt, tirx.AllocBuffer | tirx.BufferStore):
        return stmt.buffer in kernel.definitions
    defines = type(stmt) is tirx.Bind and stmt.var in kernel.definitions
    return isinstance(node, Step) and (bool(node.owner) or defines)


def _store_of(node: Node, tiles: list[Storage]) -> Access | None:
    accesses = node.accesses if isinstance(node, Step) and isinstance(node.stmt, tirx.BufferStore) else ()
    return next((a for a in accesses if a.writes and a.node is not None and a.storage in tiles), None)


def _matching_stores(
    kernel: Kernel, loop: Loop, branch: Branch, tiles: list[Storage]
) -> list[tuple[Access, ...]]:
    """The pairs of stores in `if c: S[i] = x else: S[i] = y`, which is `S[i] = x if c else y`."""
    then, orelse = (
        [_store_of(node, tiles) for node in arm if not _only_defines(kernel, node)]
        for arm in (branch.body, branch.orelse)
    )
    pairs = [
        (a, b)
        for a, b in zip(then, orelse, strict=False)
        if a and b and a.buffer.same_as(b.buffer)
        if tvm_ffi.structural_equal(*(inline(kernel, loop, store.node.indices) for store in (a, b)))
    ]
    return list(pairs) if len(pairs) == len(then) == len(orelse) else []


def is_constant(expr: ir.Expr) -> bool:
    if isinstance(expr, tirx.Broadcast | tirx.Cast):
        return is_constant(expr.value)
    return isinstance(expr, tirx.IntImm | tirx.FloatImm)


def choice_in(value: ir.Expr) -> tuple[ir.Expr, ir.Expr, ir.Expr] | None:
    """Splits a Select or an if_then_else into (condition, x, y), negated if that puts a constant last."""
    if isinstance(value, tirx.Select):
        condition, x, y = value.condition, value.true_value, value.false_value
    elif name_of(value) == "prim.if_then_else":
        condition, x, y = value.args
    else:
        return None
    if condition.ty.dtype.lanes > 1:
        return None
    return (tirx.Not(condition), y, x) if is_constant(x) else (condition, x, y)


def arms_of(value: ir.Expr) -> list[ir.Expr]:
    choice = choice_in(value)
    return arms_of(choice[1]) + arms_of(choice[2]) if choice else [value]


def source_of(arm: ir.Expr) -> tuple[ir.TensorLoad, Policy] | None:
    """The global load and its policy for cp.async, if the arm is nothing but such a load."""
    policy = Policy()
    if name_of(arm) == ops.LOAD:
        policy, arm = for_copy(decode(arm.args[1].value)), arm.args[0]
    return (arm, policy) if isinstance(arm, ir.TensorLoad) and arm.source.scope() == "global" else None


def _copy(kernel: Kernel, loop: Loop, node: Node, stores: tuple[Access, ...], outer: list[Access]) -> Copy:
    store = stores[0]
    reads = (a for s in stores for a in _inputs(kernel, loop, s.step, [s.node.value, s.node.indices]))
    value = store.node.value
    if isinstance(node, Branch):  # One arm or the other always stores.
        value = tirx.if_then_else(node.stmt.condition, value, stores[1].node.value)
        store = replace(store, pattern=replace(store.pattern, guards=node.header.guards))
    index, value = inline(kernel, loop, [store.node.indices[0], value])
    copy = Copy(store, index, value, (*outer, *reads))
    _require_pure([copy.value, copy.index])
    if not global_loads_in(copy.value):
        return copy
    try:
        return replace(copy, piece=_piece(kernel, loop, node, copy))
    except Refusal as obstacle:
        return replace(copy, obstacle=obstacle)


def input_for(kernel: Kernel, loop: Loop, copy: Copy, load: ir.TensorLoad) -> Access:
    """The copy's read that becomes `load` once it is inlined."""
    for access in copy.inputs:
        if tvm_ffi.structural_equal(inline(kernel, loop, access.node), load):
            return access
    raise Refusal("not-a-copy", f"what {copy.store.storage.name} is filled from could not be traced")


def _piece(kernel: Kernel, loop: Loop, node: Node, copy: Copy) -> Piece:
    name = copy.store.storage.name
    arms = arms_of(copy.value)
    sources = [found for arm in arms if (found := source_of(arm))]
    if not sources:
        words = f"{name} is filled with converted or computed values; cp.async only moves bytes"
        raise Refusal("not-a-copy", words)
    loads = [input_for(kernel, loop, copy, source) for source, _ in sources]
    exact = any(name_of(arm) == ops.LOAD and len(arm.args) > 2 for arm in arms)
    may_merge = not exact and all(source_of(arm) or is_constant(arm) for arm in arms)
    piece = widest_piece(kernel, node, loop, copy.store, loads, may_merge)
    size = piece.length * copy.store.elements.width
    for _, policy in sources:
        narrowed = exact and piece.length != copy.index.ty.dtype.lanes
        if not takes(policy, "copy") or (policy.cache == "cg" and size < 16) or narrowed:
            words = f"a cp.async of {size} bytes to {name} cannot do as its source's {policy} asks"
            raise Refusal("hinted", words)
    return piece
