"""Deeply nested expressions: their limit, and flatter chains of choices."""

from collections.abc import Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, tirx

from ..core.errors import MemaccessError
from .build import mutated
from .nodes import calls_in, constant, name_of, nodes_in

MOST_LEVELS = 2000
_CHOICE = "prim.if_then_else"
_LONGEST_CHAIN = 16

Arm = tuple[ir.Expr, ir.Expr]  # a test, and the value if it is the first that holds


def levels_of(node: Any) -> int:
    """How deeply its expressions are nested. It takes no recursion in Python."""
    entered: list[ir.Expr] = []
    tvm_ffi.structural_walk(node, (ir.Expr, entered.append), order="pre")
    left = iter(nodes_in(node, ir.Expr))
    most = 0
    path: list[ir.Expr] = []
    next_left = next(left, None)
    for expr in entered:
        path.append(expr)
        most = max(most, len(path))
        while path and path[-1].same_as(next_left):
            path.pop()
            next_left = next(left, None)
    return most


def require_shallow(name: str, func: tirx.PrimFunc) -> None:
    if len(nodes_in(func.body, ir.Expr)) > MOST_LEVELS and (levels := levels_of(func.body)) > MOST_LEVELS:
        raise MemaccessError(
            f"{name} has an expression that is nested {levels} deep, and the limit is {MOST_LEVELS}. "
            "Write it as a loop, or store a part of it in a buffer."
        )


def with_balanced_choices(func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Makes a tree of each long chain of `if_then_else`, such as a concatenation of many tensors is."""

    def on_call(call: ir.Call, mutator: Any) -> ir.Expr:
        arms: list[Arm] = []
        last = call
        while name_of(last) == _CHOICE:
            test, value, last = last.args
            arms.append((test, value))
        return _tree(arms, last) if len(arms) > _LONGEST_CHAIN else mutator.default_mutate(call)

    return mutated(func, (ir.Call, on_call)) if len(calls_in(func.body, _CHOICE)) > _LONGEST_CHAIN else func


def _tree(arms: Sequence[Arm], last: ir.Expr) -> ir.Expr:
    if not arms:
        return last
    middle = len(arms) // 2
    first, rest = arms[: middle + 1], arms[middle + 1 :]
    return tirx.if_then_else(
        _any([test for test, _ in first]), _tree(first[:-1], first[-1][1]), _tree(rest, last)
    )


def _any(tests: Sequence[ir.Expr]) -> ir.Expr:
    """Where each test implies the next, as bounds on one index do, that is only the last."""
    if len(tests) == 1:
        return tests[0]
    if all(isinstance(test, tirx.EQ) and test.a.ty.dtype in ("int32", "int64") for test in tests):
        analyzer = tvm.sym.Analyzer()
        first = tests[0].a - tests[0].b
        steps = [constant(analyzer.simplify(first - (test.a - test.b))) for test in tests]
        for low in (0, 1 - len(tests)):  # They pick adjacent values of one index, as a stack's do.
            if set(steps) == set(range(low, low + len(tests))):
                return tirx.And(first >= low, first < low + len(tests))
    a, b = _any(tests[: len(tests) // 2]), _any(tests[len(tests) // 2 :])
    is_implied = not isinstance(a, tirx.Or) and tvm.sym.Analyzer().can_prove(tirx.Or(tirx.Not(a), b))
    return b if is_implied else tirx.Or(a, b)
