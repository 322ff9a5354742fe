"""How much work a launch is, without running it."""

import tvm
from tvm import ir, tirx

from ..core.errors import MemaccessError
from ..ir.nodes import nodes_in

_SMALL = 64  # A loop's bound up to this counts even if its length depends on data.
_UNBOUNDED = 1 << 30


class TooLarge(MemaccessError):
    """The launch would take too long to run whole."""


def statements_a_thread(kernel: tirx.PrimFunc, numbers: dict[ir.Var, int]) -> int:
    """At most how many statements each thread runs. A loop whose length depends on data counts once."""
    analyzer = tvm.sym.Analyzer()
    loaded: set[ir.Var] = set()
    for var, number in numbers.items():
        analyzer.bind(var, tirx.const(number, var.ty.dtype))

    def depends_on_data(expr: ir.Expr | list[ir.Expr]) -> bool:
        return any(tirx.is_buffer_var(var) or var in loaded for var in nodes_in(expr, ir.Var))

    def largest(expr: ir.Expr) -> int:
        bound = int(analyzer.const_int_bound(expr).max_value)
        return 1 if bound >= _UNBOUNDED or (bound > _SMALL and depends_on_data(expr)) else max(bound, 0)

    def count(stmt: tirx.Stmt) -> int:
        match stmt:
            case tirx.SeqStmt():
                return sum(map(count, stmt.seq))
            case tirx.For():
                analyzer.bind(stmt.loop_var, ir.Range.from_min_extent(stmt.min, stmt.extent), True)
                if depends_on_data([stmt.min, stmt.extent]):
                    loaded.add(stmt.loop_var)
                return largest(stmt.extent) * count(stmt.body)
            case tirx.IfThenElse():
                return max(count(stmt.then_case), count(stmt.else_case))
            case tirx.AttrStmt() if stmt.attr_key == "thread_extent":
                first = tirx.const(0, stmt.value.ty.dtype)
                analyzer.bind(stmt.node.var, ir.Range.from_min_extent(first, stmt.value), True)
            case tirx.Bind() if ir.is_prim_expr(stmt.var) and stmt.var.ty.dtype in ("int32", "int64"):
                analyzer.bind(stmt.var, stmt.value, True)
                if depends_on_data(stmt.value):
                    loaded.add(stmt.var)
        if isinstance(stmt, tirx.AttrStmt | tirx.While):
            return count(stmt.body)
        return int(isinstance(stmt, tirx.BufferStore | tirx.Evaluate))

    try:
        return count(kernel.body)
    except tvm.error.InternalError:  # It raises for a divisor of 0, also in code that will not run.
        return 1
