"""Recognises a reduction as a matmul.

Each operand may be any expression, such as a padded window of an image or unpacked weights. M, N, K and
the batch may each be several axes.
"""

import math
from dataclasses import dataclass

import tvm
from tvm import ir, tirx

from ...compute.computation import Axes, Computation, Formula, advances, size_of, unsuited
from ...ir.build import substitute
from ...ir.nodes import BYTES, FP8, HALVES, constant, loads_in, name_of, nodes_in
from .segments import Segments, as_batch, product_in

_LEAST_SIDE = 16
_MOST_IN_A_TABLE = 256


@dataclass(frozen=True)
class Operand:
    """One factor of a matmul.

    Attributes:
        axes: Those of M for the left operand, and those of N for the right.
        k_major: K is contiguous in memory. Otherwise `axes` are.
        vector: Elements that a thread copies at a time.
        is_load: `value` is a load, perhaps under conditions, with no arithmetic on it.
        across: The vectors of neighbouring rows are adjacent, rather than those of one row.
        is_rounded: Its elements have been rounded to TF32.
    """

    value: ir.Expr
    axes: Axes
    k_axes: Axes
    k_major: bool
    vector: int
    is_load: bool
    across: bool = False
    is_rounded: bool = False

    @property
    def is_asynchronous(self) -> bool:
        return self.is_load and self.vector * self.value.ty.dtype.itemsize >= 4


@dataclass(frozen=True)
class Matmul:
    """A batch of matrix products. `right` has the result's last axis, unless that is a batch axis.

    With `segments`, their number is a batch axis, and each row belongs to just one of them.
    """

    left: Operand
    right: Operand
    batch: Axes
    index: str
    is_tf32: bool
    segments: Segments | None = None

    @property
    def on_tensor_cores(self) -> bool:
        return self.left.value.ty.dtype in HALVES or self.is_integer or self.is_tf32

    @property
    def is_integer(self) -> bool:
        return self.left.value.ty.dtype in BYTES

    @property
    def sizes(self) -> tuple[ir.Expr, ...]:
        """The batch size, M, N and K."""
        groups = self.batch, self.left.axes, self.right.axes, self.left.k_axes
        return tuple(size_of(axes, self.index) for axes in groups)

    @property
    def tiled_sizes(self) -> tuple[ir.Expr, ...]:
        """The sizes that a tile should suit. A segment is taken as a little longer than the mean."""
        batch, m, n, k = self.sizes
        return (tirx.min(batch, m), m * 5 // (batch * 4) + 1, n, k) if self.segments else self.sizes

    def batch_of(self, value: ir.Expr) -> Axes:
        """The batch axes that the value uses."""
        used = set(nodes_in(value, ir.Var))
        return {var: n for var, n in self.batch.items() if var in used}


def read_matmul(computation: Computation, formula: Formula) -> Matmul:
    own = own_axes(formula)
    formula, segments = as_batch(formula)
    value = formula.value.value if _widens(formula.value) else formula.value
    if formula.combine is not tirx.Add or not isinstance(value, tirx.Mul):
        raise unsuited("it is no sum of products")
    sides = [value.a, value.b]
    while all(map(_widens, sides)) and (
        sides[0].value.ty == sides[1].value.ty or all(x.value.ty.dtype in FP8 for x in sides)
    ):
        if sides[0].value.ty.dtype in FP8 and not computation.may_use_wgmma:
            break
        sides = [side.value for side in sides]
    if all(isinstance(x, tirx.Cast) and x.ty.dtype == "int32" and x.value.ty.dtype in BYTES for x in sides):
        sides = [side.value for side in sides]
    elif sides[0].ty.dtype not in (*HALVES, *FP8, "float32"):
        cause = "it multiplies neither float32, float16, bfloat16 nor fp8, nor 8-bit integers into int32"
        raise unsuited(cause)
    used = [set(nodes_in(side, ir.Var)) for side in sides]
    if computation.may_use_wgmma and any(own) and not all(own) and sides[0].ty.dtype in HALVES:
        matrix = 1 if own[1] else 0
        if is_expanded(sides[matrix]):  # Quantised weights times a vector, which is a matrix of one row.
            own[1 - matrix] = {ir.Var("row", computation.index): tirx.const(1, computation.index)}
    if not all(own) or not all(symbols.issuperset(formula.reduced) for symbols in used):
        raise unsuited("its factors are not two matrices")
    batch = {var: n for var, n in formula.axes.items() if var not in own[0] and var not in own[1]}
    k_axes = _with_contiguous_last(formula.reduced, sides)
    left, right = (operand_of(computation, sides[i], own[i], k_axes) for i in (0, 1))
    if list(formula.axes)[-1] in left.axes:
        left, right = right, left
    if constant(size_of(right.axes, computation.index)) == 1:
        left, right = right, left
    if segments and not (left.k_major and left.axes.keys() == {segments.row}):
        raise unsuited("its segments are not whole rows of the left operand and of the result")
    is_tf32 = computation.may_use_tf32 and sides[0].ty.dtype == "float32"
    return Matmul(left, right, batch, computation.index, is_tf32, segments)


def _with_contiguous_last(k_axes: Axes, sides: list[ir.Expr]) -> Axes:
    """Sums innermost along an axis that has whole vectors of both factors, as channels that lie last do."""
    loads = [next(iter(loads_in(side)), None) for side in sides]
    for var, extent in k_axes.items():
        if (constant(extent) or 1) % 8 == 0 and all(x is not None and advances(x, var, 1) for x in loads):
            return {other: n for other, n in k_axes.items() if not other.same_as(var)} | {var: extent}
    return k_axes


def own_axes(formula: Formula) -> list[Axes]:
    """For each factor of a sum of products, the axes of the result that only that factor uses."""
    value = product_in(formula)
    value = value.value if isinstance(value, tirx.Cast) else value
    if formula.combine is not tirx.Add or not isinstance(value, tirx.Mul):
        return [{}, {}]
    a, b = (set(nodes_in(side, ir.Var)) for side in (value.a, value.b))
    return [{v: n for v, n in formula.axes.items() if v in own} for own in (a - b, b - a)]


def suits_dlight(formula: Formula) -> bool:
    """Whether the formula multiplies two sizeable matrices, for which dlight has tiles in any type."""
    sides = *own_axes(formula), formula.reduced
    sizes = (math.prod(constant(n) or _LEAST_SIDE for n in side.values()) for side in sides)
    return len(formula.reduced) == 1 and min(sizes) >= _LEAST_SIDE


def _widens(expr: ir.Expr) -> bool:
    if not isinstance(expr, tirx.Cast):
        return False
    narrower = {"float32": (*HALVES, *FP8)} | dict.fromkeys(HALVES, FP8)
    return expr.value.ty.dtype in narrower.get(expr.ty.dtype, ())


def is_expanded(value: ir.Expr) -> bool:
    """Whether the value is computed from integers or from narrower numbers, as quantised weights are.

    Indices count as such only if they are into a small table.
    """
    loads = loads_in(value)
    gathers = (
        x for x in loads if math.prod(constant(n) or math.inf for n in x.source.shape) > _MOST_IN_A_TABLE
    )
    indices = [index for load in gathers for index in loads_in(load.indices)]
    data = [load.ty.dtype for load in loads if not any(map(load.same_as, indices))]
    is_narrow = any("int" in dtype or dtype.bits < min(value.ty.dtype.bits, 16) for dtype in data)
    return is_narrow and "float" in value.ty.dtype


def operand_of(computation: Computation, value: ir.Expr, axes: Axes, k_axes: Axes) -> Operand:
    core = value
    conditions = []
    while name_of(core) == "prim.if_then_else" and not loads_in(core.args[2]):
        conditions.append(core.args[0])
        core = core.args[1]
    loads = [core] if isinstance(core, ir.TensorLoad) else loads_in(core)
    own_last, k_last = list(axes)[-1], list(k_axes)[-1]
    tested = set(nodes_in(conditions, ir.Var))

    def vector_along(var: ir.Var, extent: ir.Expr) -> int:
        """The widest aligned vector of the first load along the axis, or 0 if that is not contiguous."""
        if not loads or not advances(loads[0], var, 1):
            return 0
        count = 1 if var in tested else math.gcd(computation.widest(loads[0].source), constant(extent) or 1)
        known = tvm.sym.Analyzer().modular_set(substitute(loads[0].indices[0], {var: var * count}))
        return math.gcd(count, known.coeff, known.base, 16 // value.ty.dtype.itemsize)

    along_k, along_own = vector_along(k_last, k_axes[k_last]), vector_along(own_last, axes[own_last])
    # A short window is contiguous too, but a warp gains nothing from it.
    k_major = along_k > along_own or (along_k == along_own and (constant(k_axes[k_last]) or 32) >= 8)
    vector = max(along_k if k_major else along_own, 1)
    if k_major and not along_k and k_last not in tested and is_expanded(value):
        vector = _sharing(loads, k_last, math.gcd(8, constant(k_axes[k_last]) or 1))
    return Operand(value, axes, k_axes, k_major, vector, isinstance(core, ir.TensorLoad))


def _sharing(loads: list[ir.TensorLoad], var: ir.Var, most: int) -> int:
    """How many neighbours along the axis have all their loads in common, as those packed in a word do."""
    while most > 1 and not all(advances(x, var, 0, step, most) for x in loads for step in range(1, most)):
        most //= 2
    return most
