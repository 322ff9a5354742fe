"""Issues loads ahead of their use, keeps what is read again in registers, and joins adjacent accesses.

It runs on unrolled code. Each statement keeps its arithmetic, and only takes an operand from a register.
"""

from collections import defaultdict
from typing import Any

import tvm
from tvm import ir, tirx

from ...analysis.kernel import Access, Branch, Node
from ...analysis.values import to_index
from ...core.decisions import Refusal
from ...ir import ops
from ...ir.build import mutated, new_buffer, ramp, renewed, sequence, when
from ...ir.nodes import name_of
from ..context import Context
from ..rewrite import rebuild, replace_kernel
from .batch_plan import Batch, Run, plan_batches
from .independence import require_unordered
from .scope import remappable


def batch_accesses(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    for kernel in remappable(func, context):
        if not (batches := plan_batches(kernel, context.arch)):
            continue
        try:
            require_unordered(kernel)
        except Refusal as refusal:
            context.declined("remap", "accesses", Refusal(refusal.code, f"not moved: {refusal.message}"))
            continue
        func = replace_kernel(func, kernel, rebuild([kernel.root], _Writer(batches).edit))
        _record(batches, context)
    return func


def _record(batches: list[Batch], context: Context) -> None:
    widest: dict[tuple[str, str], int] = defaultdict(int)
    ahead: dict[str, int] = defaultdict(int)
    kept = {run.first.name: None for batch in batches for run in batch.loads if run.is_reread}
    for batch in batches:
        for run in (run for run in (*batch.loads, *batch.stores) if run.is_joined):
            key = run.first.name, "stores" if run.first.writes else "loads"
            widest[key] = max(widest[key], run.width)
        places = [(run.first.name, run.anchor) for run in batch.loads if run.anchor]
        for name, anchor in set(places):
            ahead[name] = max(ahead[name], places.count((name, anchor)))
    for (name, way), width in widest.items():
        context.did("remap", name, "joined", f"a thread's adjacent {way} become one of {width} bytes")
    for name, count in sorted(ahead.items()):
        if count > 1:
            context.did("remap", name, "ahead", f"up to {count} loads are issued before the first is used")
    for name in kept:
        context.did("remap", name, "kept", "what a thread reads again stays in its registers")


class _Writer:
    def __init__(self, batches: list[Batch]) -> None:
        self.declarations: dict[Node, list[tirx.Stmt]] = defaultdict(list)
        self.before: dict[Node, dict[tuple[Branch, ...], list[tirx.Stmt]]] = defaultdict(dict)
        self.after: dict[Node, list[tirx.Stmt]] = defaultdict(list)
        self.loaded: dict[Node, dict[ir.TensorLoad, ir.Expr]] = defaultdict(dict)
        self.stored: dict[Node, ir.TensorLoad] = {}
        for batch in batches:
            registers = self._allocate(batch, batch.loads, "in") | self._allocate(batch, batch.stores, "out")
            for run in batch.loads:
                self._load(run, *registers[run])
            for run in batch.stores:
                self._store(run, *registers[run])

    def _allocate(self, batch: Batch, runs: list[Run], suffix: str) -> dict[Run, tuple[ir.Var, int]]:
        """An array for each buffer, and each run's place in it. The widest come first, to be aligned."""
        places: dict[Run, tuple[ir.Var, int]] = {}
        for buffer in dict.fromkeys(run.first.buffer for run in runs):
            own = [run for run in runs if run.first.buffer.same_as(buffer)]
            own.sort(key=lambda run: -(run.width & -run.width))
            lengths = [run.width // buffer.dtype.itemsize for run in own]
            array = new_buffer(f"{buffer.name}_{suffix}", sum(lengths), buffer.dtype)
            self.declarations[batch.start].append(tirx.AllocBuffer(array))
            places |= {run: (array, sum(lengths[:i])) for i, run in enumerate(own)}
        return places

    def _load(self, run: Run, array: ir.Var, at: int) -> None:
        size = array.dtype.itemsize
        value = tirx.BufferLoad(run.first.buffer, [renewed(_index(run, run.first))])
        fetch = tirx.BufferStore(array, _with_hint(ops.LOAD, value, run), [ramp(at, run.width // size)])
        self.before[run.anchor or run.first.step].setdefault(run.branches, []).append(fetch)
        for access, offset in run.members.items():
            self.loaded[access.step][access.node] = array[ramp(at + offset // size, access.length)]

    def _store(self, run: Run, array: ir.Var, at: int) -> None:
        size = array.dtype.itemsize
        for access, offset in run.members.items():
            self.stored[access.step] = array[ramp(at + offset // size, access.length)]
        value = _with_hint(ops.STORE, array[ramp(at, run.width // size)], run)
        self.after[run.last.step].append(tirx.BufferStore(run.last.buffer, value, [_index(run, run.last)]))

    def edit(self, node: Node, stmt: tirx.Stmt) -> list[tirx.Stmt]:
        if held := self.loaded.get(node):
            value = _from_registers(stmt.value, held)
            if isinstance(stmt, tirx.Bind):
                stmt = tirx.Bind(stmt.var, value)
            else:
                stmt = tirx.BufferStore(stmt.buffer, value, stmt.indices)
        if (register := self.stored.get(node)) is not None:
            value = stmt.value.args[0] if ops.speed_hint(stmt.value) else stmt.value
            stmt = tirx.BufferStore(register.source, value, register.indices)
        fetches = []
        for branches, stmts in self.before.get(node, {}).items():
            fetch = sequence(stmts)
            for branch in reversed(branches):
                fetch = when(renewed(branch.stmt.condition), fetch)
            fetches.append(fetch)
        return [*self.declarations.get(node, ()), *fetches, stmt, *self.after.get(node, ())]


def _with_hint(op: str, value: ir.Expr, run: Run) -> ir.Expr:
    return ops.hinted(op, value, run.first.hint) if run.first.hint else value


def _from_registers(value: ir.Expr, held: dict[ir.TensorLoad, ir.Expr]) -> ir.Expr:
    def on_call(call: ir.Call, mutator: Any) -> ir.Expr:
        is_held = name_of(call) == ops.LOAD and call.args[0] in held
        return held[call.args[0]] if is_held else mutator.default_mutate(call)

    return mutated(value, [(ir.Call, on_call), (ir.TensorLoad, lambda load, _: held.get(load, load))])


def _index(run: Run, member: Access) -> ir.Expr:
    """The run's index, from that of one member."""
    own = member.node.indices[0]
    size = member.buffer.dtype.itemsize
    first = own.base if isinstance(own, tirx.Ramp) else own
    length = run.width // size
    if run.by_term:
        first = to_index(member.pattern.address.exact_div(size), first.ty.dtype)
    if not run.is_joined:
        return ramp(first, length)
    analyzer = tvm.sym.Analyzer()
    first = analyzer.simplify(first - run.members[member] // size)
    known = analyzer.modular_set(first)
    # TVM writes a vector instruction only if it can see from the index that it is aligned.
    return ramp(first // length * length if known.coeff % length or known.base % length else first, length)
