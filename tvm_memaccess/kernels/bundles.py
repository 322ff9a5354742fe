"""Small element-wise kernels that need nothing of each other share one launch. Each has a range of blocks."""

from dataclasses import replace

from tvm import ir, tirx

from ..compute.axes import with_merged_axes
from ..compute.computation import Computation, Formula, expressions_of, size_of, unravel, unsuited
from ..compute.plans import Plan, cost_of
from ..compute.traffic import traffic_of
from ..compute.vector_code import VectorCode, below
from ..ir.build import launch, sequence, when
from ..ir.nodes import constant

BUNDLE = "memaccess.bundle"  # the attribute of a function that this rule should take

_THREADS = 256
_WIDTHS = 4, 2, 1  # adjacent results of a thread


def bundle(computation: Computation) -> Plan:
    are_maps = all(not f.reduced and all(map(constant, f.axes.values())) for f in computation.formulas)
    if not are_maps or computation.may_alias:
        raise unsuited("it is not only element-wise outputs of constant sizes")
    unit = {ir.Var("unit", computation.index): tirx.const(1, computation.index)}
    formulas = [with_merged_axes([replace(f, axes=f.axes or unit)])[0] for f in computation.formulas]
    first, *others = (traffic_of(computation, expressions_of([f]), f.axes, _width(f)) for f in formulas)
    blocks = [-(-computation.count(f.axes) // (_width(f) * _THREADS)) for f in formulas]
    cost = cost_of(sum(others, first), computation.arch.device, sum(blocks), _THREADS)
    block, thread = (ir.Var(name, computation.index) for name in ("block", "thread"))

    def among(first: int, end: int) -> tirx.Stmt:
        if end - first == 1:
            return _part(formulas[first], (block - sum(blocks[:first])) * _THREADS + thread)
        middle = (first + end) // 2
        return tirx.IfThenElse(block < sum(blocks[:middle]), among(first, middle), among(middle, end))

    grid = {"blockIdx.x": (block, sum(blocks)), "threadIdx.x": (thread, _THREADS)}
    return Plan((cost,), lambda: launch(grid, among(0, len(formulas))))


def _width(formula: Formula) -> int:
    return next(width for width in _WIDTHS if int(list(formula.axes.values())[-1]) % width == 0)


def _part(formula: Formula, number: ir.Expr) -> tirx.Stmt:
    """The work of the thread that has this number among the formula's."""
    width, last = _width(formula), list(formula.axes)[-1]
    chunks = formula.axes | {last: formula.axes[last] // width}
    prologue, code = VectorCode(), VectorCode()
    chunk = prologue.name("chunk", number)
    start = code.named(unravel(chunk, chunks))
    points = [start | {last: start[last] * width + i} for i in range(width)]
    body = code.assign([[formula.target, formula.value]], points)
    return sequence(
        [*prologue.stmts, when(below(chunk, size_of(chunks, str(number.ty.dtype)), _THREADS), body)]
    )
