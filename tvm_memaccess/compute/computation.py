"""An unscheduled function as the rules see it: reductions and outputs over flat buffers."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import tvm
import tvm_ffi
from tvm import ir, tirx

from ..core.arch import MAX_ACCESS_BYTES, Arch, Feature
from ..core.choices import Choice
from ..core.decisions import Refusal
from ..ir.build import substitute
from ..ir.nodes import constant, nodes_in

T = TypeVar("T")
Axes = dict[ir.Var, ir.Expr]  # each one's extent, outermost first, without those of extent 1
# An attribute of a module or a function: by its variable's name, the usual value of each symbolic size.
HINTS = "memaccess.hints"
TF32 = "memaccess.tf32"  # the annotation of a sum of products whose factors may be rounded to TF32
PART = "memaccess.part"  # the annotation of a block that stores only a part of its output
# The annotation of a sum over [segments of rows](../kernels/matmul/segments.py), which cover each row once.
SEGMENTS = "memaccess.segments"
_USUAL_SIZE = 512  # of a symbolic size that has no hint


@dataclass(frozen=True)
class Formula:
    """`target = value` at each point of `axes`; for a reduction, `value` combined over `reduced`.

    `combine` makes a binary operation, as TVM's class of one does, or is a `reducers.Pair`. `notes` are the
    annotations of its block.
    """

    target: ir.TensorLoad
    value: ir.Expr
    axes: Axes
    reduced: Axes
    is_output: bool
    combine: Any = None
    start: ir.Expr | None = None
    notes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Computation:
    """A function's formulas, and what a rule needs to know to write kernels for them.

    Attributes:
        views: The flat view of each parameter that the formulas access.
        index: The type that every index fits in.
        may_alias: An output may be passed the same array as an input.
        hints: What the attribute `HINTS` holds.
        routines: Each `inlining.Routine` that the formulas call.
        may_cluster: Our passes will lower its reductions. TVM's own lowering refuses a launch in clusters.
        may_use_rings: Our passes will lower it, and may place barriers and make pipelines.
        may_use_tf32: The float32 factors of a matmul may be rounded to TF32.
    """

    formulas: list[Formula]
    views: dict[ir.Var, ir.Var]
    index: str
    arch: Arch
    choice: Choice
    may_alias: bool
    hints: dict[str, int]
    routines: Sequence[Any] = ()
    may_cluster: bool = False
    may_use_rings: bool = False
    may_use_tf32: bool = False

    @property
    def may_use_wgmma(self) -> bool:
        return self.may_use_rings and self.arch.has(Feature.WGMMA)

    def expected(self, size: ir.Expr) -> int | None:
        return expected(size, self.hints)

    def usual(self, size: ir.Expr) -> int:
        return usual(size, self.hints)

    def usual_arm(self, arms: Sequence[tuple[ir.Expr | bool, T]]) -> T:
        """The first of the arms whose condition holds for the usual sizes, or else the last."""
        holding = (arm for test, arm in arms if test is True or _at_usual_sizes(test, self.hints))
        return next(holding, arms[-1][1])

    def count(self, axes: Axes) -> int:
        """The usual number of points."""
        return math.prod(map(self.usual, axes.values()))

    def widest(self, buffer: ir.Var) -> int:
        """How many elements of the buffer a thread should move in one access."""
        return min(widest(buffer), max((self.choice.width or MAX_ACCESS_BYTES) // buffer.dtype.itemsize, 1))


def pairs_of(formulas: Sequence[Formula]) -> list[tuple[ir.Expr, ir.Expr]]:
    return [(formula.target, formula.value) for formula in formulas]


def expressions_of(formulas: Sequence[Formula]) -> list[ir.Expr]:
    """Their values, and the targets of the outputs."""
    return [*(formula.value for formula in formulas), *(f.target for f in formulas if f.is_output)]


def expected(size: ir.Expr, hints: Mapping[str, int]) -> int | None:
    """The size if it is constant, or else its usual value if that is known. Only heuristics may use it."""
    known = (var for var in nodes_in(size, ir.Var) if var.name in hints)
    if values := {var: tirx.const(int(hints[var.name]), var.ty.dtype) for var in known}:
        size = tvm.sym.Analyzer().simplify(substitute(size, values))
    return constant(size)


def usual(size: ir.Expr, hints: Mapping[str, int]) -> int:
    """Like `expected`, with a guess for each variable that has no hint. It is at least 1."""
    known = constant(size)
    return max(_at_usual_sizes(size, hints) or _USUAL_SIZE if known is None else known, 1)


def _at_usual_sizes(expr: ir.Expr, hints: Mapping[str, int]) -> int | None:
    guesses = {var.name: _USUAL_SIZE for var in nodes_in(expr, ir.Var)}
    return expected(expr, {**guesses, **hints})


def widest(buffer: ir.Var) -> int:
    """Elements in the widest access that the buffer's alignment allows."""
    return max(min(MAX_ACCESS_BYTES, int(buffer.data_alignment)) // int(buffer.dtype.itemsize), 1)


def unsuited(cause: str) -> Refusal:
    return Refusal("unprofitable", cause)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def size_of(axes: Axes, index: str) -> ir.Expr:
    return functools.reduce(lambda a, b: a * b, axes.values(), tirx.const(1, index))


def may_be_at_most(size: ir.Expr, most: int) -> bool:
    """Whether the size can be that small with no empty axis. TVM raises if it proves a divisor is 0."""
    return _least(size) <= most


def _least(size: ir.Expr) -> int:
    """The size when each symbolic size in it is 1."""
    if isinstance(size, tirx.Cast):
        return _least(size.value)
    if isinstance(size, tirx.Mul):
        return _least(size.a) * _least(size.b)
    ones = {var: tirx.const(1, var.ty.dtype) for var in nodes_in(size, ir.Var)}
    return max(constant(tvm.sym.Analyzer().simplify(substitute(size, ones))) or 1, 1)


def ravel(axes: Axes, index: str) -> ir.Expr:
    """The row-major position of the point that the axes' variables name."""
    return functools.reduce(lambda flat, var: flat * axes[var] + var, axes, tirx.const(0, index))


def unravel(flat: ir.Expr, axes: Axes) -> dict[ir.Var, ir.Expr]:
    point = {}
    for number, (var, extent) in reversed(list(enumerate(axes.items()))):
        point[var] = flat % extent if number else flat
        flat = flat // extent if number else flat
    return point


def analyzer_over(axes: Axes) -> tvm.sym.Analyzer:
    analyzer = tvm.sym.Analyzer()
    for var, extent in axes.items():
        analyzer.bind(var, ir.Range(extent))
    return analyzer


def equal(a: ir.Expr, b: ir.Expr, within: Axes | None = None) -> bool:
    if (difference := constant(a - b)) is not None:
        return difference == 0
    return tvm_ffi.structural_equal(a, b) or constant(analyzer_over(within or {}).simplify(a - b)) == 0


def is_awkward(index: ir.Expr) -> bool:
    """Whether the index divides by a computed size, such as `n // 2 + 4`. TVM's simplifier may raise."""
    divisors = [node.b for node in nodes_in(index, tirx.FloorDiv, tirx.FloorMod)]
    return bool(divisors and nodes_in(divisors, tirx.Add, tirx.Sub, tirx.Mul, tirx.FloorDiv))


def advances(load: ir.TensorLoad, var: ir.Var, elements: int, every: int = 1, start: int = 1) -> bool:
    """Whether the load moves on by that many elements when `var`, a multiple of `start`, grows by `every`."""
    before, after = (substitute(load.indices[0], {var: var * start + step}) for step in (0, every))
    return equal(after, before + elements)


def divisor(expr: ir.Expr) -> int:
    """The largest number that the integer is known to be a multiple of. It is 0 for a constant 0."""
    known = tvm.sym.Analyzer().modular_set(expr)
    return math.gcd(known.coeff, known.base)


def has_vectors(element: ir.TensorLoad, axis: ir.Var, count: int) -> bool:
    """Whether each `count` elements of the access along the axis are adjacent and aligned."""
    first = substitute(element.indices[0], {axis: axis * count})
    return divisor(first) % count == 0 and advances(element, axis, 1)


def same_extents(a: Axes, b: Axes) -> bool:
    return len(a) == len(b) and all(map(equal, a.values(), b.values()))


def may_be_one_array(a: ir.Var, b: ir.Var) -> bool:
    """Whether a caller could pass the same array for both buffers."""
    first, second = (constant(math.prod(n.astype("int64") for n in x.shape)) for x in (a, b))
    return a.dtype == b.dtype and (first is None or second is None or first == second)
