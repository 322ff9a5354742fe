"""Builds straight-line code for a few elements of one thread, and joins adjacent accesses into vectors."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from ..ir.arithmetic import checked_index, clamped, function_of
from ..ir.build import (
    in_register,
    mapped,
    mutated,
    new_buffer,
    ramp,
    sequence,
    substitute,
    unless_lazy,
    when,
    zero,
)
from ..ir.nodes import constant, global_loads_in, loads_in, name_of, nodes_in
from .clamps import with_clamps_in_steps
from .computation import Axes, Computation, analyzer_over, is_awkward, widest

Point = Mapping[ir.Var, ir.Expr]

_LAZY = ir.Call, tirx.And, tirx.Or, tirx.Select  # nodes that may leave an operand unevaluated


@dataclass
class _Run:
    """Elements of a buffer at constant offsets from `base`, each with the register that holds it."""

    base: ir.Expr
    elements: dict[int, ir.Expr] = field(default_factory=dict)


class VectorCode:
    """A growing list of statements. An element is loaded once, however often it is used.

    Args:
        is_harmless: Tells whether a load may be made even where its value is not used. Only if this is
            given are loads taken out of a choice's arms, as those of padding and concatenation are.
    """

    def __init__(self, is_harmless: Callable[[ir.TensorLoad], bool] | None = None) -> None:
        self._is_harmless = is_harmless
        self.stmts: list[tirx.Stmt] = []
        self._analyzer = tvm.sym.Analyzer()
        self._loaded: dict[ir.Var, list[tuple[ir.Expr | None, list[_Run]]]] = {}  # by their guard
        self._names: list[tuple[ir.Expr, ir.Var]] = []

    @property
    def body(self) -> tirx.Stmt:
        return sequence(self.stmts)

    def fresh(self) -> "VectorCode":
        """Empty code that may make the same loads."""
        return VectorCode(self._is_harmless)

    def name(self, name: str, value: ir.Expr) -> ir.Expr:
        """Binds the value to a variable, so that indices that use it differ by plain constants."""
        if isinstance(value, ir.Var | tirx.IntImm):
            return value
        for known, var in self._names:
            if tvm_ffi.structural_equal(known, value):
                return var
        var = ir.Var(name, value.ty)
        self._names.append((value, var))
        value = in_register(name, value, self.stmts) if is_awkward(value) else value
        self.stmts.append(tirx.Bind(var, value))
        return var

    def named(self, point: Point) -> dict[ir.Var, ir.Expr]:
        return {var: self.name(var.name, value) for var, value in point.items()}

    def held(self, name: str, value: ir.Expr) -> ir.Expr:
        """Like `name`, but in a register if it has a symbolic divisor, on which TVM's analyses can fail."""
        if all(constant(node.b) for node in nodes_in(value, tirx.FloorDiv, tirx.FloorMod)):
            return self.name(name, value)
        return in_register(name, value, self.stmts)

    def _point(self, point: Point) -> Point:
        """The point with a variable for each coordinate on which TVM's simplifier could raise."""
        return {var: self.name(var.name, i) if is_awkward(i) else i for var, i in point.items()}

    def values(self, expr: ir.Expr, points: Sequence[Point], guards: Point | None = None) -> list[ir.Expr]:
        """`expr` at each point. Its loads are made first, as widely as they can be.

        A buffer in `guards` is loaded only under its condition, and else reads as zeros.
        """
        slots: dict[ir.Var, list[ir.Expr]] = {}
        made: list[tuple[ir.TensorLoad, tuple[ir.Expr, ...], ir.Var]] = []

        def hoisted(expr: ir.Expr, tests: tuple[ir.Expr, ...], on_data: bool) -> ir.Expr:
            """Makes the loads of `expr` first. `tests` guard it, and if `on_data`, a test on data too."""

            def on_load(load: ir.TensorLoad, mutator: Any) -> ir.Expr:
                for earlier, its_tests, var in made:
                    if tvm_ffi.structural_equal([earlier, its_tests], [load, tests[: len(its_tests)]]):
                        return var
                if load.source.scope() != "global":
                    return load
                if on_data and not (self._is_harmless and self._is_harmless(load)):
                    return load
                index = mutator.default_mutate(load).indices[0]
                inner = [var for var in nodes_in(index, ir.Var) if var in slots]
                at = []
                for i, point in enumerate(points):
                    at.append({**point, **{v: self.name("index", slots[v][i]) for v in inner}})
                var = ir.Var("loaded", load.ty)
                guard = (guards or {}).get(load.source)
                conditions = [self._condition(guard, tests, point) for point in points]
                slots[var] = self._load(load.source, [substitute(index, p) for p in at], conditions)
                made.append((load, tests, var))
                return var

            def on_lazy(node: ir.Expr, mutator: Any) -> ir.Expr:
                if not (parts := choice_parts(node)):
                    return unless_lazy(node, mutator)
                test, *arms = parts
                tests_data = loads_in(test) or any("float" in str(v.ty) for v in nodes_in(test, ir.Var))
                if not self._is_harmless or tests_data:
                    arms = [hoisted(test, tests, on_data), *(hoisted(arm, tests, True) for arm in arms)]
                else:
                    sides = zip(arms, (test, tirx.Not(test)), strict=True)
                    arms = [test, *(hoisted(arm, (*tests, side), on_data) for arm, side in sides)]
                if isinstance(node, ir.Call):
                    return ir.Call(node.op, arms, ret_ty=node.ty)
                return tirx.Select(*arms)

            return mutated(expr, [(ir.TensorLoad, on_load), (_LAZY, on_lazy)])

        expr = hoisted(expr, (), False)
        return [substitute(expr, {**p, **{v: slots[v][i] for v in slots}}) for i, p in enumerate(points)]

    def _condition(self, guard: ir.Expr | None, tests: tuple[ir.Expr, ...], point: Point) -> ir.Expr | None:
        """A load's guard at a point, simplified so that a vector wholly inside has one for all elements."""
        if not tests:
            return guard

        def in_steps(node: tirx.LT | tirx.LE) -> ir.Expr:
            if node.a.ty.dtype not in ("int32", "int64") or is_awkward(node):
                return node
            margin = node.b - node.a - int(isinstance(node, tirx.LT))
            step = self._analyzer.modular_set(margin).coeff
            return margin // step >= 0 if step > 1 else node

        parts = [mapped(substitute(test, point), ((tirx.LT, tirx.LE), in_steps)) for test in tests]
        test = tirx.all(*(part if is_awkward(part) else self._analyzer.simplify(part) for part in parts))
        return guard if constant(test) == 1 else test if guard is None else tirx.And(guard, test)

    def assign(self, work: Sequence[Sequence[ir.Expr]], points: Sequence[Point]) -> tirx.Stmt:
        """The code, followed by `target = value` at each point for each pair in `work`."""
        points = list(map(self._point, points))
        values = [self.values(value, points) for _, value in work]
        stores = (self.stores(target, points, each) for (target, _), each in zip(work, values, strict=True))
        return sequence([*self.stmts, *stores])

    def stores(
        self,
        target: ir.TensorLoad,
        points: Sequence[Point],
        values: list[ir.Expr],
        guard: ir.Expr | bool = True,
    ) -> tirx.Stmt:
        """Stores the values. If they load nothing they are computed outside the guard, for CUDA to share."""
        if guard is not True and global_loads_in(values):
            return when(guard, self.stores(target, points, values))
        buffer = target.source
        stmts: list[tirx.Stmt] = []
        runs: list[_Run] = []
        for point, value in zip(points, values, strict=True):
            run, offset = self._place(runs, substitute(target.indices[0], point))
            run.elements[offset] = with_clamps_in_steps(value, stmts)
        for run in runs:
            for start, width in self._pieces(buffer, run.base, sorted(run.elements)):
                value = run.elements[start]
                if width > 1:
                    held = new_buffer(f"{buffer.name}_out", width, buffer.dtype)
                    fills = (tirx.BufferStore(held, run.elements[start + i], [i]) for i in range(width))
                    stmts += [tirx.AllocBuffer(held), *fills]
                    value = tirx.BufferLoad(held, [ramp(0, width)])
                stmts.append(when(guard, tirx.BufferStore(buffer, value, [ramp(run.base + start, width)])))
        return sequence(stmts)

    def _place(self, runs: list[_Run], index: ir.Expr) -> tuple[_Run, int]:
        index = self._analyzer.simplify(index)
        for run in reversed(runs):
            if (offset := constant(self._analyzer.simplify(index - run.base))) is not None:
                return run, offset
        runs.append(_Run(index))
        return runs[-1], 0

    def _load(self, buffer: ir.Var, indices: list[ir.Expr], guards: list[ir.Expr | None]) -> list[ir.Expr]:
        known = self._loaded.setdefault(buffer, [])
        places = []
        for index, guard in zip(indices, guards, strict=True):
            runs = next((runs for its, runs in known if tvm_ffi.structural_equal(its, guard)), None)
            if runs is None:
                runs = []
                known.append((guard, runs))
            places.append(self._place(runs, index))
        for guard, runs in known:
            loads = []
            for run in runs:
                missing = sorted({offset for its, offset in places if its is run} - run.elements.keys())
                for start, width in self._pieces(buffer, run.base, missing):
                    held = new_buffer(f"{buffer.name}_in", width, buffer.dtype)
                    value = tirx.BufferLoad(buffer, [ramp(run.base + start, width)])
                    self.stmts.append(tirx.AllocBuffer(held))
                    if guard is not None:
                        self.stmts.append(tirx.BufferStore(held, zero(value.ty.dtype), [ramp(0, width)]))
                    loads.append(tirx.BufferStore(held, value, [ramp(0, width)]))
                    run.elements |= {start + i: held[i] for i in range(width)}
            self.stmts += loads if guard is None or not loads else [when(guard, sequence(loads))]
        return [run.elements[offset] for run, offset in places]

    def _pieces(self, buffer: ir.Var, base: ir.Expr, offsets: list[int]) -> list[tuple[int, int]]:
        """(offset, width) of the widest aligned accesses that touch these elements and no others."""
        known = self._analyzer.modular_set(base)
        left = set(offsets)
        pieces = []
        for start in offsets:
            width = 1 if buffer.dtype == "bool" else widest(buffer)
            alignment = math.gcd(known.coeff, known.base + start)
            while width > 1 and (alignment % width or not left.issuperset(range(start, start + width))):
                width //= 2
            if start in left:
                pieces.append((start, width))
                left -= set(range(start, start + width))
        return pieces


def vector_code(computation: Computation, axes: Axes) -> VectorCode:
    """Code for formulas over these axes, which may also make a load that is proved to be in bounds."""
    ranges = analyzer_over(axes)

    def is_harmless(load: ir.TensorLoad) -> bool:
        index, size = load.indices[0], load.source.shape[0]
        if computation.may_alias or is_awkward(index) or not all(map(is_harmless, loads_in(index))):
            return False
        index = mapped(index, (ir.Call, _as_clamped))
        inside = tirx.And(index >= 0, index < size)
        return bool(ranges.can_prove(inside, tvm.sym.ProofStrength.SYMBOLIC_BOUND))

    return VectorCode(is_harmless)


def _as_clamped(call: ir.Call) -> ir.Expr:
    """A checked index is within its bounds. PyTorch checks it even where the element is not used."""
    return clamped(*call.args) if function_of(call) is checked_index else call


def choice_parts(node: ir.Expr) -> list[ir.Expr] | None:
    """The condition and the two values, if the node chooses between two."""
    if isinstance(node, tirx.Select):
        return [node.condition, node.true_value, node.false_value]
    return list(node.args) if name_of(node) == "prim.if_then_else" else None


def certain_loads(expr: Any) -> list[ir.TensorLoad]:
    """The loads that no condition guards, without those in their indices."""
    found: list[ir.TensorLoad] = []

    def note(load: ir.TensorLoad, _: Any) -> ir.Expr:
        found.append(load)
        return load

    mutated(expr, [(ir.TensorLoad, note), (_LAZY, unless_lazy)])
    return found


def as_multiple_or_not(
    length: ir.Expr, vector: int, wide: Callable[[ir.Expr, Point], tirx.Stmt], narrow: tirx.Stmt
) -> tirx.Stmt:
    """A branch on whether a symbolic length is whole vectors.

    `wide` gets their number, and the length written as a multiple of it, which TVM cannot simplify away.
    """
    variable = getattr(length, "value", length)
    if not isinstance(variable, ir.Var):
        return narrow
    chunks = ir.Var("chunks", length.ty.dtype)
    stmts: list[tirx.Stmt] = []
    held = in_register("chunks", length // vector, stmts)
    arm = substitute(wide(chunks, {variable: (chunks * vector).astype(variable.ty.dtype)}), {chunks: held})
    return tirx.IfThenElse((length % vector).equal(0), sequence([*stmts, arm]), narrow)


def below(index: ir.Expr, end: ir.Expr, step: int) -> ir.Expr | bool:
    """`index < end`, or True if steps of that size fill `end` exactly."""
    return True if (size := constant(end)) is not None and size % step == 0 else index < end
