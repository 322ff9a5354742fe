"""Computes each element-wise formula where it is used, and a value that is used twice only once.

Written out as one tree, an iteration such as `x * x + c` doubles with each step. Such a value becomes a call
of a `Routine`, whose operands are its loads. Rules take that for any other function, and `expanded` then
writes its steps into their kernels.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ..compute.computation import Formula, analyzer_over, equal, is_awkward
from ..compute.vector_code import certain_loads, choice_parts
from ..core.decisions import Refusal
from ..ir.build import FLATTEN, in_register, mapped, mutated, new_buffer, sequence, substitute
from ..ir.depth import levels_of
from ..ir.nodes import calls_in, constant, loads_in, name_of, nodes_in
from ..ir.ops.definition import PREFIX

_ROUTINE = PREFIX + "routine"
_SMALL_TREE = 128  # operations, below which CUDA's compiler may be left to find what repeats
_MOST_LEVELS = 64  # of a tree
_STEP_OPERATIONS = 16  # that a routine's step may take in
_MOST_SCOPES = 8  # of guarded loads, one within another
_MOST_ELEMENTS = 4096  # of intermediate buffers, for one element of a result

ir.register_op_attr(_ROUTINE, "TCallEffectKind", 1)  # pure


class TooLarge(Refusal):
    """As one kernel the function would be too large, though its parts may not be."""

    def __init__(self, cause: str) -> None:
        super().__init__("unprofitable", cause)


@dataclass(frozen=True)
class Routine:
    """Arithmetic with no loads. A step may use the operands and earlier steps. The last is the result."""

    operands: list[ir.Var]
    steps: list[tuple[ir.Var, ir.Expr]]


def inlined(formulas: list[Formula], most_loads: int, routines: list[Routine] | None = None) -> list[Formula]:
    """The reductions and the outputs, with every other formula computed where it is used.

    The routines that they call are added to the list.
    """
    inliner = _Inliner(formulas, most_loads, [] if routines is None else routines)
    large = _large_trees(formulas)
    result = []
    for formula in (formula for formula in formulas if formula.is_output or formula.reduced):
        if formula.target.source in large:
            value = inliner.as_routines(formula)
        else:
            value = inliner.as_tree(formula.value)
        if len(loads_in(value)) > most_loads:
            raise TooLarge(f"each element of {formula.target.source.name} takes over {most_loads} loads")
        place = [inliner.as_tree(index) for index in formula.target.indices]  # A store may look that up.
        result.append(replace(formula, target=tirx.BufferLoad(formula.target.source, place), value=value))
    return result


def require_small_trees(formulas: list[Formula]) -> None:
    """Raises if plain inlining, such as dlight's, would make an expression explode."""
    if large := _large_trees(formulas):
        raise TooLarge(f"inlining would make {large[0].name} a very large expression")


def _operations(expr: ir.Expr) -> int:
    """The number of nodes in the expression. A load counts as one, whatever its indices."""
    return len(nodes_in(mapped(expr, (ir.TensorLoad, lambda load: ir.Var("x", load.ty))), ir.Expr))


def _large_trees(formulas: Sequence[Formula]) -> list[ir.Var]:
    """The targets whose trees would be very deep, or far larger than the formulas that they are made of."""
    if len(formulas) <= 1:
        return []
    sizes: dict[ir.Var, int] = {}
    levels: dict[ir.Var, int] = {}
    large = []
    total = 0
    for formula in formulas:
        sources = [load.source for load in loads_in(formula.value)]
        own = _operations(formula.value)
        size = own + sum(sizes.get(source, 0) for source in sources)
        below = max((levels.get(source, 0) for source in sources), default=0)
        total += own
        if size > max(_SMALL_TREE, 4 * total) or below > _MOST_LEVELS:
            large.append(formula.target.source)
        if not formula.reduced:
            sizes[formula.target.source] = size
            levels[formula.target.source] = below + max(levels_of(formula.value) - 2, 1)
    return large


class _Inliner:
    def __init__(self, formulas: Sequence[Formula], most_loads: int, routines: list[Routine]) -> None:
        self.producers = {formula.target.source: formula for formula in formulas if not formula.reduced}
        self.most_loads = most_loads
        self.routines = routines
        self.ranges = analyzer_over({})
        self.elements = 0
        self._trees: dict[ir.Var, ir.Expr] = {}

    def as_tree(self, expr: ir.Expr) -> ir.Expr:
        def expand(load: ir.TensorLoad) -> ir.Expr:
            if (producer := self.producers.get(load.source)) is None:
                return load
            if load.source not in self._trees:
                self._trees[load.source] = self.as_tree(producer.value)
            return substitute(self._trees[load.source], _point(producer, load))

        return mapped(expr, (ir.TensorLoad, expand))

    def as_routines(self, formula: Formula) -> ir.Expr:
        self.ranges = analyzer_over(formula.axes | formula.reduced)
        self.elements = 0
        return self._each_load(formula.value, 0)

    def _each_load(self, expr: ir.Expr, scopes: int) -> ir.Expr:
        """Computes each intermediate element by itself, just where the expression loads it."""
        if scopes > _MOST_SCOPES:
            raise TooLarge("it chooses among its loads too often")
        computed = (ir.TensorLoad, lambda x: self._call(x, scopes) if x.source in self.producers else x)
        return mapped(expr, computed)

    def _call(self, result: ir.TensorLoad, scopes: int) -> ir.Expr:
        """A routine's call that computes `result`. It collects the elements needed, last formula first."""
        wanted: dict[ir.Var, list[tuple[ir.TensorLoad, ir.Var]]] = {}
        operands: dict[ir.Var, ir.Expr] = {}
        steps = []

        def named(load: ir.TensorLoad) -> ir.Var:
            indices = [i if is_awkward(i) else self.ranges.simplify(i) for i in load.indices]
            load = tirx.BufferLoad(load.source, indices)
            known = wanted.setdefault(load.source, [])
            if (var := next((v for x, v in known if tvm_ffi.structural_equal(x, load)), None)) is None:
                var = ir.Var(load.source.name, load.ty)
                known.append((load, var))
                self.elements += 1
            if len(known) > self.most_loads or self.elements > _MOST_ELEMENTS:
                raise TooLarge(f"each element needs too many of {load.source.name}")
            return var

        named(result)
        for buffer, producer in reversed(self.producers.items()):
            for load, var in wanted.pop(buffer, ()):
                value = substitute(producer.value, _point(producer, load))
                if not loads_in(load.indices) and _may_load_first(producer):
                    steps.append((var, mapped(value, (ir.TensorLoad, named))))
                else:
                    operands[var] = self._each_load(value, scopes + 1)
        if not steps:
            return next(iter(operands.values()))
        operands |= {var: load for loads in wanted.values() for load, var in loads}
        own = {*operands, *(var for var, _ in steps)}
        operands |= {var: var for var in nodes_in([x for _, x in steps], ir.Var) if var not in own}
        self.routines.append(Routine(list(operands), _joined(steps[::-1])))
        return ir.Call(_ROUTINE, [tirx.const(len(self.routines) - 1), *operands.values()], ret_ty=result.ty)


def _point(producer: Formula, load: ir.TensorLoad) -> dict[ir.Var, ir.Expr]:
    pairs = zip(producer.target.indices, load.indices, strict=True)
    return {axis: index.astype(axis.ty.dtype) for axis, index in pairs if type(axis) is ir.Var}


def _may_load_first(formula: Formula) -> bool:
    """Whether all the formula's loads may be made before any of its arithmetic."""
    certain = certain_loads(formula.value)

    def is_inside(index: ir.Expr, length: ir.Expr) -> bool:
        if isinstance(index, ir.Var) and index in formula.axes:
            return equal(formula.axes[index], length)
        return constant(index) == 0 and bool(constant(length))

    return all(
        not loads_in(load.indices)
        and (any(map(load.same_as, certain)) or all(map(is_inside, load.indices, load.source.shape)))
        for load in loads_in(formula.value)
    )


def _joined(steps: Sequence[tuple[ir.Var, ir.Expr]]) -> list[tuple[ir.Var, ir.Expr]]:
    """Inlines each small step that is used once into the step that uses it."""
    uses = Counter(nodes_in([value for _, value in steps], ir.Var))
    kept = []
    taken: dict[ir.Var, ir.Expr] = {}
    for var, value in steps:
        value = substitute(value, taken)
        if uses[var] == 1 and _operations(value) <= _STEP_OPERATIONS:
            taken[var] = value
        else:
            kept.append((var, value))
    return kept


def expanded(kernel: tirx.Stmt, routines: Sequence[Routine]) -> tirx.Stmt:
    """The kernel with each call of a routine computed in registers, before the statement that has it."""

    def hoisted(node: ir.Expr | tirx.Stmt, stmts: list[tirx.Stmt]) -> ir.Expr | tirx.Stmt:
        def on_expr(expr: ir.Expr, mutator: Any) -> ir.Expr:
            if name_of(expr) == _ROUTINE:
                number, *operands = mutator.default_mutate(expr).args
                return _written(routines[int(number)], operands, stmts)
            test, *arms = _branches(expr) or [None]
            if not calls_in(arms, _ROUTINE):
                return mutator.default_mutate(expr)
            chosen = new_buffer("chosen", 1, expr.ty.dtype)
            branches = []
            for arm in arms:
                inner: list[tirx.Stmt] = []
                store = tirx.BufferStore(chosen, hoisted(arm, inner), [0])
                branches.append(sequence([*inner, store]))
            branch = tirx.IfThenElse(hoisted(test, stmts), *branches)
            stmts.extend([tirx.AllocBuffer(chosen), branch])
            return chosen[0]

        return mutated(node, ((ir.Call, tirx.Select, tirx.And, tirx.Or), on_expr))

    def on_statement(stmt: tirx.Stmt) -> tirx.Stmt:
        stmts: list[tirx.Stmt] = []
        last = hoisted(stmt, stmts) if calls_in(stmt, _ROUTINE) else stmt
        return sequence([*stmts, last])

    kinds = tirx.BufferStore, tirx.Bind, tirx.Evaluate, tirx.IfThenElse
    return mapped(kernel, [(kinds, on_statement), FLATTEN]) if routines else kernel


def _branches(expr: ir.Expr) -> list[ir.Expr] | None:
    """`choice_parts`, which here also reads `and` and `or` as a test and two arms."""
    if isinstance(expr, tirx.And):
        return [expr.a, expr.b, tirx.const(False)]
    if isinstance(expr, tirx.Or):
        return [expr.a, tirx.const(True), expr.b]
    return choice_parts(expr)


def _written(routine: Routine, operands: Sequence[ir.Expr], stmts: list[tirx.Stmt]) -> ir.Expr:
    values: dict[ir.Var, ir.Expr] = {}
    for var, operand in zip(routine.operands, operands, strict=True):
        is_held = isinstance(operand, ir.TensorLoad) and operand.source.scope() == "local"
        is_cheap = is_held or isinstance(operand, ir.Var)
        values[var] = operand if is_cheap else in_register(var.name, operand, stmts)
    counts = Counter(str(var.ty.dtype) for var, _ in routine.steps)
    arrays = {dtype: new_buffer("steps", count, dtype) for dtype, count in counts.items()}
    stmts += map(tirx.AllocBuffer, arrays.values())
    used: Counter[str] = Counter()
    for var, value in routine.steps:
        dtype = str(var.ty.dtype)
        array, index = arrays[dtype], used[dtype]
        stmts.append(tirx.BufferStore(array, substitute(value, values), [index]))
        values[var] = array[index]
        used[dtype] += 1
    return values[routine.steps[-1][0]]
