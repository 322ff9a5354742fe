"""Proves that a walk's accesses to global memory are free of races, for every size and all data.

Two accesses are apart if each variable in which they may differ *owns* an axis of the array: a step of the
variable moves the index by more than everything that is still unknown can.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from ...compute.axes import stride_of
from ...ir.build import substitute, without_variables
from ...ir.nodes import constant, joined_by, nodes_in
from ..program import AXES, Access, Loop, Op, Store, Walk, mistake, reads_in
from .conditions import margin, simplified, uses, widened
from .indices import Ranges, Symbols, Touch, loosened, with_digits, with_wholes

_MOST_SIZE = 1 << 40


def accesses(ops: Sequence[Op], loops: Ranges | None = None) -> Iterator[tuple[Access, Ranges]]:
    """Each access, with the loops around it."""
    for op in ops:
        if isinstance(op, Access):
            yield op, loops or {}
        elif isinstance(op, Loop):
            yield from accesses(op.body, (loops or {}) | {op.var: op.args[0]})


def analyzer_for(ranges: Ranges, sizes: Sequence[ir.Var]) -> tvm.sym.Analyzer:
    analyzer = tvm.sym.Analyzer()
    for size in sizes:
        analyzer.bind(
            size, ir.Range(tirx.const(_MOST_SIZE if size.ty.dtype == "int64" else 2**31 - 1, size.ty.dtype))
        )
    for var, end in ranges.items():
        analyzer.bind(var, ir.Range(end))
    return analyzer


def sizes_in(walk: Walk) -> list[ir.Var]:
    shapes = [op.array.shape for op, _ in accesses(walk.body)]
    return list(dict.fromkeys(n for shape in shapes for n in shape if isinstance(n, ir.Var)))


def prove(walk: Walk) -> None:
    """Raises at the author's line unless the walk is safe. Marks the accesses that need a barrier."""
    prover = _Prover(walk)
    found = list(accesses(walk.body))
    for array in dict.fromkeys(op.array for op, _ in found if isinstance(op, Store)):
        own = [(op, loops) for op, loops in found if op.array.same_as(array)]
        hows = [getattr(op, "how", "load") for op, _ in own]
        stores = [(op, loops) for (op, loops), how in zip(own, hows, strict=True) if how == "store"]
        for op, loops in stores:
            if not prover.are_apart([prover.touch(op, loops)], dict(zip(AXES, op.shape, strict=True)), False):
                cause = f"two elements of this tile may be stored to the same element of {array.name}"
                raise mistake(
                    op.line, f"{cause}. Use tile.atomic_add, or promise that none are with unique=True"
                )
        checked = [pair for pair, how in zip(own, hows, strict=True) if how != "unique"]
        if stores or {"add", "load"} <= set(hows):
            _require_tasks_apart(prover, checked)
        (op, loops), *others = own
        is_alone = not others and (
            not loops or hows == ["unique"] or prover.are_apart([prover.touch(op, loops)], loops)
        )
        for op, _ in own:
            op.is_ordered = not is_alone and set(hows) != {"add"}


def _require_tasks_apart(prover: "_Prover", found: list[tuple[Access, Ranges]]) -> None:
    writes_first = sorted(found, key=lambda pair: not isinstance(pair[0], Store))
    touches = [prover.touch(*pair) for pair in writes_first]
    first = writes_first[0][0]
    for count, (op, _) in enumerate(writes_first, 1):
        if prover.tasks_are_apart(touches[:count]):
            continue
        name = op.array.name
        if op is first:
            cause = f"two tasks may write the same element of {name}"
            fix = (
                "Store within the task's own corner and steps, or use tile.atomic_add, where= or unique=True"
            )
        else:
            verb = "writes" if isinstance(op, Store) else "reads"
            cause = f"this {verb} an element of {name} that another task may write at {first.line}"
            fix = "Tasks run in any order, so use a second array, or a second walk"
        raise mistake(op.line, f"{cause}. {fix}")


class _Prover:
    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        self.scalars = walk.scalars
        self.sizes = sizes_in(walk)
        self.twins: dict[ir.Var, ir.Expr] = {}
        self.tasks = {self._twin(var): self._wide(end) for var, end in zip(walk.vars, walk.args, strict=True)}

    def _twin(self, var: ir.Var) -> ir.Var:
        return self.twins.setdefault(var, ir.Var(var.name, "int64"))

    def _wide(self, expr: ir.Expr | int) -> ir.Expr:
        expr = without_variables(tirx.convert(expr), self.scalars)
        return widened(expr, "int64", self.twins)

    def touch(self, op: Access, loops: Ranges) -> Touch:
        inner = {
            self._twin(v): self._wide(n) for v, n in (loops | dict(zip(AXES, op.shape, strict=True))).items()
        }
        for test in joined_by(tirx.And, op.args[2]):  # `where=arange(64) < 48` shortens the tile.
            for var in (self._twin(axis) for axis in AXES):
                own = None if (room := margin(test)) is None else self._wide(room)
                if own is not None and (end := constant(simplified(own + var + 1))) is not None:
                    inner[var] = tirx.min(inner[var], end)
        equalities = (
            x for x in joined_by(tirx.And, op.args[2]) if isinstance(x, tirx.EQ) and "int" in x.a.ty.dtype
        )
        tests = [self._wide(x.a) - self._wide(x.b) for x in equalities]
        return Touch([list(map(self._wide, axis)) for axis in op.ranges], tests, inner)

    def tasks_are_apart(self, touches: list[Touch]) -> bool:
        tasks = dict(self.tasks)
        if (
            self.walk.cuts is not None
        ):  # Segments do not overlap, so each owns the indices from its first to its end.
            *_, segment, first, end = tasks
            analyzer = analyzer_for(tasks, self.sizes)

            def is_within(axis: list[ir.Expr]) -> bool:
                return bool(
                    analyzer.can_prove(
                        tirx.And(axis[1] >= first, axis[2] <= end), tvm.sym.ProofStrength.SYMBOLIC_BOUND
                    )
                )

            if any(
                all(map(is_within, axes)) for axes in zip(*(touch.axes for touch in touches), strict=True)
            ):
                del tasks[segment]
            del tasks[first], tasks[end]
            return self._owned(
                touches,
                tasks,
                {first: self.tasks[first], end: self.tasks[end]} if segment in tasks else {},
                True,
            )
        return self._owned(touches, tasks, {}, True)

    def are_apart(self, touches: list[Touch], differing: dict[ir.Var, Any], relaxes: bool = True) -> bool:
        """Whether a task's accesses are apart if those variables differ. It `relaxes` the others."""
        ranges = {self._twin(var): self._wide(end) for var, end in differing.items()}
        return self._owned(touches, ranges, {}, relaxes)

    def _owned(self, touches: list[Touch], unknown: Ranges, loose: Ranges, relaxes: bool) -> bool:
        touches, unknown = with_digits(with_wholes(touches, self.sizes), unknown)
        ones = {var: var * 0 for var, end in unknown.items() if (constant(simplified(end)) or 2) <= 1}
        unknown = {var: end for var, end in unknown.items() if var not in ones}
        while unknown:
            for var in unknown:
                varying = [loose | (touch.inner if relaxes else {}) | unknown for touch in touches]
                if _is_pinned(touches, varying, var) or self._owns_an_axis(touches, varying, var):
                    break
            else:
                return False
            del unknown[var]
        return True

    def _owns_an_axis(self, touches: list[Touch], varying: list[Ranges], var: ir.Var) -> bool:
        for axes in zip(*(touch.axes for touch in touches), strict=True):
            # Either the indices keep the accesses apart, or the bounds of their views do.
            for ends in (
                [(x[0], x[0]) for x in axes],
                [(x[1], x[2] - 1) for x in axes],
                [(x[0], x[2] - 1) for x in axes],
            ):
                if self._moves_past(ends, varying, var):
                    return True
        return False

    def _moves_past(self, ends: list[tuple[ir.Expr, ir.Expr]], varying: list[Ranges], var: ir.Var) -> bool:
        """Whether a step of the variable is longer than the distance from any lower end to any upper one."""
        symbols = Symbols()
        analyzer = analyzer_for(self.tasks, self.sizes)
        lows, highs = [], []
        step = None
        for (low, high), ranges in zip(ends, varying, strict=True):
            low, high = (
                symbols.plain(loosened(tirx.Max, low, var), ranges),
                symbols.plain(loosened(tirx.Min, high, var), ranges),
            )
            if low is None or high is None or not uses(low, var):
                return False
            step = simplified(substitute(low, {var: var + 1}) - low) if step is None else step
            if uses(step, *ranges):
                return False
            bounds = {v: symbols.plain(end, ranges) for v, end in ranges.items()}
            sets = {
                v: tvm.sym.IntervalSet(v * 0, (v * 0 + _MOST_SIZE if n is None else n) - 1)
                for v, n in bounds.items()
            }
            lows.append(analyzer.int_set(simplified(low - step * var), sets).min_value)
            highs.append(analyzer.int_set(simplified(high - step * var), sets).max_value)
        if any(v.name in ("pos_inf", "neg_inf") for v in nodes_in([lows, highs], ir.Var)):
            return False
        length = tirx.const(abs(known), "int64") if (known := constant(step)) is not None else step
        proves = (
            analyzer.can_prove(simplified(high - low - length) < 0)
            for low, high in itertools.product(lows, highs)
        )
        return all(proves)


def _is_pinned(touches: list[Touch], varying: list[Ranges], var: ir.Var) -> bool:
    """Whether all accesses are made for just one value of the variable, as under `where=corner == 0`."""
    for test in touches[0].tests:
        others = {v for ranges in varying for v in ranges} - {var}
        is_common = all(any(tvm_ffi.structural_equal(test, x) for x in touch.tests) for touch in touches)
        if is_common and not reads_in(test) and not uses(test, *others) and stride_of(test, var):
            return True
    return False
