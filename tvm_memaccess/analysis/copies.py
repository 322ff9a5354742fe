"""Recognises copies from global to shared memory, and finds the widest cp.async that can make each."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ..decisions import Refusal
from ..intrinsics import ops
from ..intrinsics.ptx import ASYNC_BYTES
from ..policy import Policy, decode, for_copy, takes
from .kernel import Access, Branch, Control, Group, Kernel, Kind, Loop, Node, Step, Storage, ungrouped, walk
from .terms import Symbol, Term, apply, conjuncts, slack, term


@dataclass(frozen=True)
class Copy:
    """`store = source if condition else fill`, with the loop's own variables written out.

    Attributes:
        lanes: Elements in one cp.async.
        merged: The innermost loop, if each cp.async stands for several of its iterations.
        inputs: Every read that the copy makes, those in its indices and guards included.
    """

    store: Access
    index: ir.Expr
    source: ir.TensorLoad | None
    condition: ir.Expr | None
    fill: ir.Expr | None
    lanes: int
    merged: Loop | None
    inputs: tuple[Access, ...]
    policy: Policy = field(default_factory=Policy)


def inline(kernel: Kernel, loop: Loop | None, expr: Any) -> Any:
    """`expr` with the variables and scalars that are defined in `loop` (None: anywhere) written out."""

    def expand(node: Any, before: float) -> Any:
        def use(found: Any) -> Any:
            var = found.source if isinstance(found, ir.TensorLoad) else found
            step = _definition(kernel, loop, var)
            if step is None or step.position >= before or tirx.is_buffer_var(found):
                return found
            return expand(step.stmt.value, step.position)

        return tvm_ffi.structural_map(node, ((ir.Var, ir.TensorLoad), use))

    return expand(expr, math.inf)


def _definition(kernel: Kernel, loop: Loop | None, var: Any) -> Step | None:
    step = kernel.definitions.get(var)
    return step if step and (loop is None or loop in step.loops) else None


def _inputs(kernel: Kernel, loop: Loop | None, step: Step, expr: Any) -> list[Access]:
    """The reads that `expr`, a part of `step`, makes once it is inlined."""
    found = [a for a in step.accesses if a.kind is Kind.READ and not _definition(kernel, loop, a.buffer)]
    used = dict.fromkeys(ops.nodes_in(expr, ir.Var))
    for definition in filter(None, (_definition(kernel, loop, var) for var in used)):
        if definition.position < step.position:
            found += _inputs(kernel, loop, definition, definition.stmt.value)
    return found


def is_staging_store(kernel: Kernel, access: Access) -> bool:
    if not (access.storage.shared and access.kind is Kind.WRITE and access.node is not None):
        return False
    if ops.name_of(access.node.value) == ops.ASYNC_COPY:
        return False
    return any(a.storage.is_global for a in _inputs(kernel, None, access.step, access.node.value))


def read_copies(
    kernel: Kernel, loop: Loop, nests: tuple[Node, ...], tiles: list[Storage]
) -> dict[Node, Copy]:
    """The copy that each store in `nests` makes, or each branch between a copy and a constant."""
    copies: dict[Node, Copy] = {}

    def visit(node: Node, inputs: list[Access]) -> None:
        if isinstance(node, Control):
            header = node.stmt.condition if isinstance(node, Branch) else _bounds_of(node)
            inputs = inputs + _inputs(kernel, loop, node.header, header)
            _require_pure(inline(kernel, loop, header))
        if isinstance(node, Branch) and (both := _copy_or_constant(node, tiles)):
            copies[node] = _copy(kernel, loop, node, *both, inputs)
        elif isinstance(node, Group):
            for child in node.children:
                visit(child, inputs)
        elif isinstance(node, Step) and (store := _store_of(node, tiles)):
            copies[node] = _copy(kernel, loop, node, store, store.node.value, inputs)
        elif not _only_defines(kernel, node):
            raise Refusal("not-staging", "a statement that fills shared memory also does other work")
        elif isinstance(node.stmt, tirx.Bind | tirx.BufferStore):
            _require_pure(node.stmt.value)

    for nest in nests:
        visit(nest, [])
    return copies


def _bounds_of(loop: Control) -> list[ir.Expr]:
    if not isinstance(loop.stmt, tirx.For):
        raise Refusal("not-staging", "a while loop fills shared memory")
    return [loop.stmt.min, loop.stmt.extent]


def _require_pure(expr: Any) -> None:
    """A copy's indices are computed twice, and early."""
    for call in ops.nodes_in(expr, ir.Call):
        name = ops.name_of(call)
        if name not in ("prim.if_then_else", "prim.likely", ops.LOAD):
            raise Refusal("not-a-copy", f"the copy calls {name or 'a function'}")


def _only_defines(kernel: Kernel, node: Node) -> bool:
    stmt = node.stmt
    if isinstance(stmt, tirx.AllocBuffer | tirx.BufferStore):
        return stmt.buffer in kernel.definitions
    return isinstance(node, Step) and (
        bool(node.owner) or (type(stmt) is tirx.Bind and stmt.var in kernel.definitions)
    )


def _store_of(node: Node, tiles: list[Storage]) -> Access | None:
    if isinstance(node, Step) and isinstance(node.stmt, tirx.BufferStore):
        return next(
            (a for a in node.accesses if a.writes and a.node is not None and a.storage in tiles), None
        )
    return None


def _copy_or_constant(branch: Branch, tiles: list[Storage]) -> tuple[Access, ir.Expr] | None:
    """`if c: S[i] = x else: S[i] = y` as the one store `S[i] = x if c else y`."""
    if len(branch.body) != 1 or len(branch.orelse) != 1:
        return None
    then, orelse = (_store_of(arm[0], tiles) for arm in (branch.body, branch.orelse))
    if not (then and orelse and then.buffer.same_as(orelse.buffer)):
        return None
    if not tvm_ffi.structural_equal(then.node.indices, orelse.node.indices):
        return None
    value = tirx.if_then_else(branch.stmt.condition, then.node.value, orelse.node.value)
    return then, value


def _is_constant(expr: ir.Expr) -> bool:
    if isinstance(expr, tirx.Broadcast | tirx.Cast):
        return _is_constant(expr.value)
    return isinstance(expr, tirx.IntImm | tirx.FloatImm)


def _choice(value: ir.Expr) -> tuple[ir.Expr, ir.Expr | None, ir.Expr | None]:
    """(x, condition, constant) for `x if condition else constant`, however that is spelled and nested."""
    if isinstance(value, tirx.Select):
        condition, chosen, other = value.condition, value.true_value, value.false_value
    elif ops.name_of(value) == "prim.if_then_else":
        condition, chosen, other = value.args
    else:
        return value, None, None
    if _is_constant(chosen):
        condition, chosen, other = tirx.Not(condition), other, chosen
    inner, further, fill = _choice(chosen)
    same_fill = fill is None or tvm_ffi.structural_equal(fill, other)
    if not _is_constant(other) or not same_fill or condition.ty.dtype.lanes > 1:
        return value, None, None
    return inner, condition if further is None else tirx.And(condition, further), other


def _copy(kernel: Kernel, loop: Loop, node: Node, store: Access, value: ir.Expr, outer: list[Access]) -> Copy:
    name, index = store.storage.name, inline(kernel, loop, store.node.indices[0])
    inputs = (*outer, *_inputs(kernel, loop, store.step, [value, store.node.indices]))
    value = inline(kernel, loop, value)
    _require_pure([value, index])
    if isinstance(node, Branch):  # One arm or the other always stores.
        guards = node.header.guards
        store = replace(store, pattern=replace(store.pattern, guards=guards))
    lanes = index.ty.dtype.lanes
    if _is_constant(value):
        return Copy(store, index, None, None, value, lanes, None, inputs)
    source, condition, fill = _choice(value)
    policy, exact = Policy(), False
    if ops.name_of(source) == ops.LOAD:
        policy, exact, source = for_copy(decode(source.args[1].value)), len(source.args) > 2, source.args[0]
    if not (isinstance(source, ir.TensorLoad) and kernel.storages[source.source].is_global):
        raise Refusal(
            "not-a-copy", f"{name} is filled with converted or computed values; cp.async only moves bytes"
        )
    loads = [a for a in inputs if tvm_ffi.structural_equal(inline(kernel, loop, a.node), source)]
    if not loads:
        raise Refusal("not-a-copy", f"{name} is filled from more than one place")
    width, merged = _widest(node, loop, store, loads[0])
    size = width * store.elements.width
    if not takes(policy, "copy") or (policy.cache == "cg" and size < 16) or (exact and width != lanes):
        raise Refusal(
            "hinted", f"a cp.async of {size} bytes to {name} cannot do as its source's {policy} asks"
        )
    return Copy(store, index, source, condition, fill, width, merged, inputs, policy)


def _widest(node: Node, loop: Loop, store: Access, load: Access) -> tuple[int, Loop | None]:
    """Elements in the widest cp.async that is aligned at both ends, and the loop that it shortens."""
    width, name = store.elements.width, store.storage.name
    lanes = store.node.indices[0].ty.dtype.lanes
    size = width * lanes
    whole = store.buffer.dtype.bits >= 8 and store.buffer.dtype == load.buffer.dtype
    if not whole or (store.pattern.width, load.pattern.width) != (size, size):
        raise Refusal("unaligned", f"the elements of a vector copied to {name} are not adjacent whole bytes")
    buffers: list[Any] = [store.buffer, store.storage.root, load.buffer, load.storage.root]
    base = math.gcd(*(buffer.data_alignment for buffer in buffers if tirx.is_buffer_var(buffer)))
    inner = node.loops[-1]
    trips = inner.constant_trips if inner is not loop and _holds_only(inner, node) else None
    for piece in (piece for piece in ASYNC_BYTES if base % piece == 0 and piece % width == 0):
        if size % piece == 0 and all(a.pattern.address.divisor % piece == 0 for a in (store, load)):
            return piece // width, None
        if (
            trips
            and piece % size == 0
            and trips * size % piece == 0
            and _adjacent(inner, piece // size, store, load)
        ):
            return piece // width, inner
    raise Refusal(
        "unaligned",
        f"the copy to {name} cannot be cut into aligned pieces of 4, 8 or 16 bytes. "
        "Pad its rows, or let each thread copy at least 4 adjacent bytes",
    )


def _holds_only(loop: Loop, copy: Node) -> bool:
    def stores(nodes: list[Node]) -> list[Node]:
        found = []
        for node in ungrouped(nodes):
            if isinstance(node, Branch) and node is not copy:
                found += stores(node.children)
            elif not isinstance(node, Step) or any(a.writes and a.storage.shared for a in node.accesses):
                found.append(node)
        return found

    return stores(loop.body) == [copy]


def _adjacent(loop: Loop, count: int, store: Access, load: Access) -> bool:
    """Whether each run of `count` iterations copies one aligned piece, under one verdict of every guard."""
    counter, steps = loop.counter, (node for node in walk(loop.body) if isinstance(node, Step))
    choices = tuple(part for step in steps for choice in step.choices for part in conjuncts(choice))
    run = term(Symbol("run", 0, (counter.hi + 1) // count - 1)) * count
    within = Symbol("within", 0, count - 1)
    mapping: dict[Any, Term] = {counter: run + term(within)}
    for access in (store, load):
        pattern = replace(access.pattern, guards=access.pattern.guards + choices).substitute(mapping)
        start = pattern.address - term(within) * pattern.width
        opaque = [s for t in (start, *pattern.guards) for s in t.symbols if counter in s.loops]
        if opaque or within in start.symbols or start.divisor % (count * pattern.width):
            return False
        if any(within in _in_steps_of(count, guard).symbols for guard in pattern.guards):
            return False
    return True


def _in_steps_of(step: int, guard: Term) -> Term:
    """x >= 0 just when x // step >= 0, and the division drops a last digit that cannot carry."""
    margin = slack(guard)
    return guard if margin is None else apply("div", margin, Term(step))
