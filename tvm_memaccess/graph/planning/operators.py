"""An operator as the planner sees it: a PrimFunc of formulas, and what kind of work they do."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import ir, tirx

from ...compute.axes import stride_of
from ...compute.computation import Formula, equal
from ...core.decisions import Refusal
from ...ir.nodes import constant, loads_in, nodes_in, root_annotations
from ...kernels.accumulators import with_wide_sums, without_unit_reductions
from ...kernels.gemv.match import MOST_TOKENS
from ...kernels.matmul.match import own_axes
from ...kernels.reading import read_formulas
from ...kernels.writing import function_of
from ..elements import may_fuse


@dataclass(eq=False)
class Operator:
    """The function's parameters are its inputs, which may be scalars, and then its outputs.

    Attributes:
        formulas: What it computes, with 16-bit sums kept in float32.
    """

    name: str
    func: tirx.PrimFunc
    formulas: list[Formula]

    @functools.cached_property
    def params(self) -> list[ir.Var]:
        return list(self.func.params)

    @functools.cached_property
    def reduces(self) -> bool:
        return any(formula.reduced for formula in self.formulas)

    @functools.cached_property
    def terms(self) -> float:
        """Of its longest reduction. It is infinite for a symbolic one."""
        return max(math.prod(constant(n) or math.inf for n in f.reduced.values()) for f in self.formulas)

    @functools.cached_property
    def multiplies(self) -> bool:
        """Whether it has a product of two matrices."""
        return any(all(own_axes(formula)) for formula in self.formulas)

    @functools.cached_property
    def is_thin(self) -> bool:
        """Whether it multiplies a matrix by a few vectors."""
        for formula in self.formulas:
            few, many = sorted(
                math.prod(constant(n) or math.inf for n in x.values()) for x in own_axes(formula)
            )
            if few <= MOST_TOKENS < many:
                return True
        return False

    @functools.cached_property
    def moves(self) -> bool:
        """Whether it only copies elements, from places that depend on no data."""
        value = self.formulas[0].value
        is_copy = isinstance(value, ir.TensorLoad) and not loads_in(value.indices)
        return len(self.formulas) == 1 and is_copy and not self.reduces

    @functools.cached_property
    def keeps_rows(self) -> bool:
        """Whether it is element-wise, or only takes whole rows or runs of them, as a slice does."""
        if self.in_step or not self.moves or not self.formulas[0].axes:
            return bool(self.in_step)
        (formula,) = self.formulas
        *outer, last = formula.value.indices or [None]
        axis = list(formula.axes)[-1]
        is_run = last is not None and stride_of(last, axis) == 1
        return is_run and not any(axis.same_as(var) for var in nodes_in(outer, ir.Var))

    @functools.cached_property
    def in_step(self) -> set[int]:
        """For an element-wise operator, the positions of the inputs that it reads just where it writes.

        It is element-wise if it broadcasts all its other inputs. For any other operator the set is empty.
        """
        formula, *others = self.formulas
        if others or formula.reduced:
            return set()
        at, shape = list(formula.target.indices), list(formula.target.source.shape)
        broadcast = set()
        for load in loads_in(formula.value):
            axes = [i for i in load.indices if constant(i) is None]
            own = iter(at)
            if not all(any(map(axis.same_as, own)) for axis in axes):
                return set()
            if len(axes) < len(formula.axes) or not same_shape(load.source.shape, shape):
                broadcast.add(load.source)
        read = {load.source for load in loads_in(formula.value)} - broadcast
        return {i for i, param in enumerate(self.params) if param in read}


def same_shape(a: Sequence[ir.Expr], b: Sequence[ir.Expr]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def same_size(a: ir.Expr, b: ir.Expr) -> bool:
    if constant(a) is not None and constant(b) is not None:
        return int(a) == int(b)
    return a.same_as(b) or equal(a.astype("int64"), b.astype("int64"))


def read_operator(name: str, func: ir.BaseFunc, inputs: int) -> Operator | None:
    """None unless the function is formulas that compute all its outputs, with nothing that fusing loses."""
    if not may_fuse(func) or root_annotations(func):
        return None
    try:
        formulas = read_formulas(with_wide_sums(without_unit_reductions(func)))
    except Refusal:
        return None
    buffers = [*filter(tirx.is_buffer_var, func.params), *func.body.block.alloc_buffers]
    is_plain = all(not x.strides and constant(x.elem_offset) == 0 and x.scope() == "global" for x in buffers)
    written = {formula.target.source for formula in formulas if formula.is_output}
    is_empty = any(constant(n) == 0 for buffer in buffers for n in buffer.shape)
    if not is_plain or is_empty or not written or written != set(list(func.params)[inputs:]):
        return None
    return Operator(name, func, formulas)


def operator_of(name: str, params: Sequence[ir.Var], formulas: Sequence[Formula]) -> Operator:
    func = function_of(params, formulas)
    return Operator(name, func, read_formulas(func))


def sizes_in(nodes: object) -> list[ir.Var]:
    """The symbolic sizes in some shapes."""
    return list(dict.fromkeys(nodes_in(nodes, ir.Var)))
