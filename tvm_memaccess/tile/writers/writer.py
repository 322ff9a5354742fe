"""Writes what every kernel does alike: work in registers, accesses from there, and loops."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from tvm import ir, tirx

from ...compute.computation import has_vectors
from ...core.arch import MAX_ACCESS_BYTES, Feature
from ...ir.build import mapped, sequence, substitute, sync_block, twin, when
from ...ir.layout import MMA_C, Layout
from ...ir.nodes import HALVES, constant, global_loads_in, nodes_in
from ..parts.across import (
    Element,
    across_threads,
    filled,
    from_shared,
    to_shared,
    within_threads,
)
from ..parts.boxes import QUAD_COLUMNS, Boxes
from ..parts.scans import Scanner
from ..parts.tiles import BlockThreads, Coordinates, Fragment, fragment, shared_tile
from ..planning.conditions import edge_margins
from ..planning.layouts import reduced
from ..planning.plan import Factor, Plan, is_free
from ..planning.sums import running_in
from ..program import (
    AXES,
    Access,
    Assign,
    ByThread,
    Dot,
    Load,
    Loop,
    Map,
    Op,
    Part,
    Reduce,
    Scalars,
    Scan,
    Store,
    axes_of,
    combined,
    every,
    identity,
    is_read,
    reads_in,
)
from .edges import hide_past_edges

WORK = "work"  # the role of the warps that compute
Code = dict[str, list[tirx.Stmt]]  # each role's statements


class Writer:
    """Writes a task. A subclass fetches and multiplies factors, and lets warps exchange values."""

    def __init__(self, plan: Plan, threads: BlockThreads) -> None:
        self.plan, self.threads = plan, threads
        self.thread = threads.x.astype("int32")
        self.code: Code = defaultdict(list)
        self.early: list[tirx.Stmt] = []  # for the start of the innermost loop's body, or of the task
        self.allocations: list[tirx.Stmt] = []
        self.fragments: dict[ir.Var, Fragment] = {}
        self.results: dict[ir.Var, list[Fragment]] = {}  # of each operation that has several, by its first
        walk = plan.walk
        self.starts = {op.result: op for op in reversed(list(every(walk.body)))}  # what first sets each tile
        self._carried = {op.result for op in every(walk.body) if self.starts[op.result] is not op}
        self._last_reader = {tile: op for op in every(walk.body) for tile in op.sources}
        self.scopes = {op: scope for scope in every([walk]) for op in scope.body}
        loops = (op for op in self.scopes if isinstance(op, Loop))
        self._running: dict[Op, Any] = {
            op: running_in(op, self.scopes[op].body, plan.layouts) for op in loops
        }

    def multiply(self, op: Dot) -> None:
        raise NotImplementedError

    def repeat(self, loop: Loop) -> None:
        raise NotImplementedError

    def exchange(self, buffers: Sequence[ir.Var], write: tirx.Stmt, read: tirx.Stmt) -> tirx.Stmt:
        raise NotImplementedError

    def emit(self, *stmts: tirx.Stmt) -> None:
        self.code[WORK] += stmts

    @contextlib.contextmanager
    def inside(self, wrap: Callable[[tirx.Stmt], tirx.Stmt]) -> Iterator[None]:
        """Wraps what each role gets meanwhile."""
        outer, self.code = self.code, defaultdict(list)
        yield
        for role, stmts in self.code.items():
            outer[role].append(wrap(sequence(stmts)))
        self.code = outer

    def looping(self, loop: Loop, make: Callable[[ir.Var, tirx.Stmt], tirx.Stmt]) -> Any:
        """Like `inside`, with a variable of its own for each role's loop."""
        return self.inside(lambda body: make(var := twin(loop.var), substitute(body, {loop.var: var})))

    @contextlib.contextmanager
    def with_a_start(self) -> Iterator[None]:
        """What is added to `early` meanwhile goes here."""
        outer, self.early = self.early, []
        work, position = self.code[WORK], len(self.code[WORK])
        yield
        work[position:position] = self.early
        self.early = outer

    def write_all(self, ops: Sequence[Op]) -> None:
        for number, op in enumerate(ops):
            if not isinstance(op, Scalars):
                self.write(op)
                continue
            with self.inside(functools.partial(_after, op)):
                self.write_body(ops[number + 1 :])
            return

    def write_body(self, ops: Sequence[Op]) -> None:
        with self.with_a_start():
            self.write_all(ops)

    def write(self, op: Op) -> None:
        if isinstance(op, Access) and op.is_ordered:
            self.emit(sync_block())
        match op:
            case Map() | Assign():
                self._map(op)
            case Load() if op.result in self.plan.layouts:
                self.load(op, self.registers(op))
            case Store():
                self.store(op)
            case Dot():
                self.multiply(op)
            case Reduce():
                self._reduce(op)
            case Scan():
                self._scan(op)
            case Part():
                self.fragments[op.result] = self.results[op.sources[0]][op.number]
            case ByThread():
                result = self.registers(op)
                values = [self.element(arg, result.layout) for arg in op.args]
                early, stmt = op.write(result, self.thread, lambda number, own: values[number](own))
                self.early.append(early)
                self.emit(stmt)
            case Loop():
                self.repeat(op)
                for tile, reduce in self._running[op]:
                    self._across(reduce, self.fragments[tile])

    def new_fragment(self, name: str, dtype: Any, layout: Layout) -> Fragment:
        made = fragment(name, dtype, layout)
        self.allocations.append(tirx.AllocBuffer(made.buffer))
        return made

    def registers(self, op: Op) -> Fragment:
        """Those of the operation's result. It takes over the ones of a tile that it is the last to read."""
        tile = op.result
        if tile not in self.fragments:
            layout = self.plan.layouts[tile]
            spent = (self.fragments[x] for x in op.sources if self._is_spent(x, op))
            same = (x for x in spent if x.layout.is_like(layout) and x.buffer.dtype == tile.dtype)
            self.fragments[tile] = next(same, None) or self.new_fragment(tile.name, tile.dtype, layout)
        return self.fragments[tile]

    def _is_spent(self, tile: ir.Var, op: Op) -> bool:
        if (
            not isinstance(op, Map | ByThread)
            or tile not in self.fragments
            or {tile, op.result} & self._carried
        ):
            return False
        is_straight = all(axes_of(x) != [1, 0] for x in reads_in(op.args) if x.source.same_as(tile))
        is_here = self.scopes[self.starts[tile]] is self.scopes[op] and tuple(tile.shape) == tuple(
            op.result.shape
        )
        return is_straight and is_here and self._last_reader[tile] is op

    def in_layout(self, tile: ir.Var, layout: Layout) -> Fragment:
        """The tile in that layout: as it is, loaded again, or passed through shared memory."""
        if tile in self.fragments and self.fragments[tile].layout.is_like(layout):
            return self.fragments[tile]
        result, maker = self.new_fragment(tile.name, tile.dtype, layout), self.starts[tile]
        if isinstance(maker, Load) and is_free(maker) and (1 in maker.shape or tile not in self.fragments):
            self.load(maker, result)
            return result
        source = self.fragments[tile]
        padding = MAX_ACCESS_BYTES // tile.dtype.itemsize if layout.shape[1] > 1 else 0
        shared = shared_tile(f"{tile.name}_shared", tile.dtype, layout.shape, 1, padding, "shared.dyn")
        write = to_shared(shared, source.layout, source.load, self.thread)
        self.emit(self.exchange([shared.buffer], write, from_shared(result, shared, self.thread)))
        return result

    def inputs(self, exprs: Any, layout: Layout) -> tuple[Any, dict[ir.Var, Callable[..., ir.Expr]]]:
        """The expressions with a variable for each read, and its value at an own index and an index."""
        variables: dict[tuple[Any, ...], ir.Var] = {}
        values: dict[ir.Var, Callable[..., ir.Expr]] = {
            var: lambda _, index, axis=axis: index[axis].astype("int32") for axis, var in enumerate(AXES)
        }

        def swap(load: ir.TensorLoad) -> ir.Expr:
            if not is_read(load):
                return load
            axes = axes_of(load)
            if (key := (load.source, *axes)) not in variables:
                held = self.in_layout(load.source, layout.along(axes))
                variables[key] = var = ir.Var(load.source.name, load.ty)
                values[var] = lambda own, _: held.load([0 if axis is None else own[axis] for axis in axes])
            return variables[key]

        return mapped(exprs, (ir.TensorLoad, swap)), values

    def element(self, expr: ir.Expr, layout: Layout) -> Element:
        expr, values = self.inputs(expr, layout)

        def at(own: Coordinates) -> ir.Expr:
            index = layout.own_element(self.thread, own)
            return substitute(expr, {var: value(own, index) for var, value in values.items()})

        return at

    def factor(self, op: Dot, side: int) -> tuple[Layout, Element]:
        """A factor that is in registers, with lines that run along K."""
        factor: Factor = self.plan.factors[op][side]
        layout = self.plan.layouts[factor.element.source].along(axes_of(factor.element))
        return layout, self.element(op.args[side].astype(factor.dtype), layout)

    def _map(self, op: Op) -> None:
        result = self.registers(op)
        margins = edge_margins(op) if isinstance(self.scopes[op], Loop) else []
        value = op.args[0].true_value if margins else op.args[0]
        self.set(result, value)
        if margins:
            other = self.element(op.args[0].false_value, result.layout)
            self.emit(hide_past_edges(result, margins, other, self.thread))

    def set(self, result: Fragment, value: ir.Expr) -> None:
        is_there = is_read(value) and axes_of(value) != [1, 0] and self.fragments.get(value.source) is result
        if not is_there:
            self.emit(filled(result, self.element(value, result.layout)))

    def _reduce(self, op: Reduce) -> None:
        layout, result = self.plan.layouts[op], self.registers(op)
        term = self.element(op.args[0], layout)
        self.emit(within_threads(result, layout, op.axis, term, functools.partial(combined, op.how)))
        if not any(running.reduce is op for running in self._running.get(self.scopes[op], ())):
            self._across(op, result)

    def _scan(self, op: Scan) -> None:
        result = self.registers(op)
        self.emit(filled(result, self.element(op.args[0], result.layout)))
        start = self.element(op.args[1], result.layout) if op.args[1:] else None
        scanner = Scanner(result, op.axis, functools.partial(combined, op.how), self.thread, self.exchange)
        self.emit(scanner.scanned(identity(op.how, op.result.dtype), start, op.is_exclusive))
        if start:
            totals = self.new_fragment("totals", op.result.dtype, reduced(result.layout, op.axis))
            self.emit(filled(totals, scanner.totals.load))
            self.results[op.result] = [result, totals]

    def _across(self, op: Reduce, totals: Fragment) -> None:
        bits = [part.stride for part in self.plan.layouts[op].parts(op.axis) if part.of_thread]
        merge = lambda a, b: [combined(op.how, *a, *b)]  # noqa: E731
        self.emit(across_threads([totals], bits, merge, self.thread, self.exchange))

    def _boxes(self, op: Access, layout: Layout) -> tuple[Boxes, list[ir.Expr]]:
        place = op.placed
        args, inputs = self.inputs(op.args, layout)
        width = math.gcd(place.vector, layout.adjacent(place.contiguous))
        guard = None if constant(args[2]) == 1 else args[2]
        box = (1, width) if place.contiguous else (width, 1)
        return Boxes(place.window, layout, self.threads, box, inputs, guard), list(args)

    def load(self, op: Load, result: Fragment) -> None:
        boxes, (element, other, _) = self._boxes(op, result.layout)
        self.emit(boxes.load(result, element, other))

    def store(self, op: Store) -> None:
        boxes, args = self._boxes(op, self.plan.layouts[op])
        pairs = replace(op, args=args).pairs
        if op.how == "add":
            is_wide = math.prod(boxes.box) * op.array.dtype.itemsize == MAX_ACCESS_BYTES
            is_native = op.array.dtype in (*HALVES, "float32") and self.plan.arch.has(Feature.VECTOR_ATOMICS)
            self.emit(boxes.add(*pairs[0], is_wide and is_native))
        elif _suits_quads(op, boxes.layout):
            self.emit(boxes.store_by_quads(*pairs[0]))
        else:
            self.emit(boxes.store(pairs))


def _after(op: Scalars, rest: tirx.Stmt) -> tirx.Stmt:
    return sequence([*op.stmts, when(op.goes_on, rest)])


def _suits_quads(op: Store, layout: Layout) -> bool:
    (target, value), *others = op.pairs
    place = op.placed
    axes = {var for side in place.window.sides for var in side} | place.window.fixed.keys()
    is_paired = layout.parts(1)[:3] == MMA_C.parts(1) and not any(x.of_thread for x in layout.parts(1)[3:])
    if (
        others
        or not is_paired
        or target.ty.dtype not in HALVES
        or not place.contiguous
        or place.vector % QUAD_COLUMNS
    ):
        return False
    is_plain = (
        not global_loads_in(value)
        and axes.isdisjoint(nodes_in(value, ir.Var))
        and not reads_in([target, op.args[2]])
    )
    return is_plain and has_vectors(target, list(place.window.sides[1])[-1], QUAD_COLUMNS)
