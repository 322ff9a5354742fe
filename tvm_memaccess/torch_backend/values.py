"""`Value`, a tensor during translation, and the ways to make one from formulas.

Indexing a value gives an element as TensorIR. A *view* maps its indices to those of its source, and a value
that depends on no data is just a formula of its indices. Neither gets memory unless an operator needs that.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, relax, tirx

from ..compute.computation import equal
from ..graph.elements import broadcast, reshaped, shape_of
from ..graph.operators import INJECTIVE
from ..ir.build import substitute
from ..ir.nodes import HALVES, constant, loads_in, nodes_in
from ..kernels.writing import nest_storing
from . import scalars
from .function import current
from .scalars import Number, Unsupported
from .sizes import Size

Index = Sequence[ir.Expr]
Element = Callable[[Index], ir.Expr]
Place = Callable[[Index], Sequence[Any]]

_LARGEST_FORMULA = 200  # nodes in a formula that is written out wherever it is used


class Value:
    """A tensor whose elements are in row-major order, whatever strides PyTorch gives it.

    Attributes:
        formula: Gives an element from the operands, if one formula does.
        is_updated: It is an argument that the graph changes, or a later state or a view of one.
        write: If a scatter made it, the value before and the `Write`.
    """

    def __init__(self, name: str, shape: Sequence[Size], dtype: str, formula: Element | None = None) -> None:
        self.name = name
        self.shape = [n if constant(n) is None else int(n) for n in shape]
        self.dtype = dtype
        self.formula = formula
        self.is_updated = False
        self.write: tuple[Value, Any] | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_empty(self) -> bool:
        return has_none(self.shape)

    @functools.cached_property
    def tensor(self) -> ir.Expr:
        """The Relax tensor. Asking for it may add a call."""
        if self.is_empty:
            raise Unsupported("an operand is empty")
        return _stored_formula(self.name, self.shape, self.__getitem__).tensor

    def __getitem__(self, at: Sequence[Any]) -> ir.Expr:
        index = [scalars.index(0 if is_one(n) else i) for i, n in zip(at, self.shape, strict=True)]
        return self._element(index)

    def _element(self, at: Index) -> ir.Expr:
        assert self.formula
        return self.formula(at)


class IndexFormula(Value):
    """A value that depends on no data."""


class Stored(Value):
    def __init__(self, tensor: ir.Expr) -> None:
        name = getattr(tensor, "name", "constant")
        super().__init__(name, shape_of(tensor) or [], str(tensor.ty.dtype.dtype))
        self.tensor = tensor

    @functools.cached_property
    def buffer(self) -> ir.Var:
        buffer = current().new_buffer(self.name, self.shape, self.dtype)
        current().tensors[buffer] = self.tensor
        return buffer

    def _element(self, at: Index) -> ir.Expr:
        return tirx.BufferLoad(self.buffer, list(at))


class View(Value):
    def __init__(self, name: str, source: Value, shape: Sequence[Size], place: Place) -> None:
        super().__init__(name, shape, source.dtype)
        self.source = source
        self.place = place
        self.is_updated = source.is_updated

    def _element(self, at: Index) -> ir.Expr:
        return scalars.number(0, self.dtype) if self.is_empty else self.source[self.place(at)]


class Permuted(View):
    def __init__(self, source: Value, order: list[int]) -> None:
        shape = [source.shape[axis] for axis in order]
        super().__init__("permute", source, shape, lambda at: [at[order.index(i)] for i in range(len(order))])
        self.order = order

    @functools.cached_property
    def tensor(self) -> ir.Expr:
        return current().emit(relax.op.permute_dims(self.source.tensor, self.order))


class Reshaped(View):
    def __init__(self, source: Value, shape: Sequence[Size]) -> None:
        old, new = extents(source.shape), extents(shape)
        super().__init__("reshape", source, shape, lambda at: reshaped(at, new, old))

    @functools.cached_property
    def tensor(self) -> ir.Expr:
        if is_formula(self):
            return _stored_formula(self.name, self.shape, self.__getitem__).tensor
        return current().emit(relax.op.reshape(self.source.tensor, extents(self.shape)))

    @functools.cached_property
    def _stored(self) -> Value:
        return Stored(self.tensor)

    def _element(self, at: Index) -> ir.Expr:
        """Loads from a stored reshape where indices would need dividing, since such formulas fuse badly."""
        long, old = ([n for n in x.shape if not is_one(n)] for x in (self, self.source))
        if same_shape(long, old):
            own = (i for i, n in zip(at, self.shape, strict=True) if not is_one(n))
            return self.source[[0 if is_one(n) else next(own) for n in self.source.shape]]
        return super()._element(at) if is_formula(self) or self.is_empty else self._stored[at]


def is_one(n: Size) -> bool:
    return isinstance(n, int) and n == 1


def has_none(shape: Sequence[Size]) -> bool:
    return any(isinstance(n, int) and n == 0 for n in shape)


def is_formula(x: Value) -> bool:
    """Whether the value depends on no data."""
    return is_formula(x.source) if isinstance(x, View) else isinstance(x, IndexFormula)


def extents(shape: Sequence[Size]) -> list[ir.Expr]:
    return list(map(scalars.index, shape))


def count(shape: Sequence[Size]) -> Size:
    return math.prod(shape)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(_same_size, a, b))


def _same_size(a: Size, b: Size) -> bool:
    if isinstance(a, int) or isinstance(b, int):
        return isinstance(a, int) and isinstance(b, int) and a == b
    return bool(tvm_ffi.structural_equal(a, b)) or equal(a, b)


def new_axes(shape: Sequence[Size], letter: str = "i") -> list[ir.Expr]:
    """A variable for each axis, or 0 for one of extent 1."""
    axes = [scalars.index(0) if is_one(n) else ir.Var(f"{letter}{i}", "int64") for i, n in enumerate(shape)]
    for axis, n in zip(axes, shape, strict=True):
        if not is_one(n):
            current().sizes.ranges.bind(axis, ir.Range(scalars.index(n)))
    return axes


def filled(shape: Sequence[Size], fill: ir.Expr | Number, dtype: str) -> Value:
    element = scalars.cast(fill, dtype)
    return IndexFormula("fill", shape, dtype, lambda _: element)


def computed(name: str, shape: Sequence[Size], element: Element) -> Value:
    """The value that has `element` at each index."""
    at = new_axes(shape)
    expr = element(at)

    def formula(index: Index) -> ir.Expr:
        pairs = zip(at, index, strict=True)
        return substitute(expr, {axis: i for axis, i in pairs if isinstance(axis, ir.Var)})

    value: Value = IndexFormula(name, shape, scalars.type_of(expr), formula)
    if value.is_empty:
        return filled(shape, 0, value.dtype)
    if not loads_in(expr) and len(nodes_in(expr, ir.Expr)) <= _LARGEST_FORMULA:
        return value
    value = _stored_element(name, shape, at, expr)
    value.formula = formula
    return value


def _stored_formula(name: str, shape: Sequence[Size], element: Element) -> Value:
    at = new_axes(shape)
    return _stored_element(name, shape, at, element(at))


def _stored_element(name: str, shape: Sequence[Size], at: Index, expr: ir.Expr) -> Value:
    output = current().new_buffer(name, shape, scalars.type_of(expr))
    nest = nest_storing([tirx.BufferLoad(output, at)], [expr])
    # Relax would not fuse a function whose indices use anything but its axes.
    others = set(nodes_in([load.indices for load in loads_in(expr)], ir.Var)) - set(at)
    has_reductions = any(load.source in current().inner for load in loads_in(expr))
    attrs = {"op_pattern": INJECTIVE} if others and not has_reductions else {}
    return Stored(current().call(name, [nest], [output], attrs=lambda _: attrs))


def broadcast_at(x: Value | ir.Expr | Number, at: Index) -> Any:
    """The operand's element at an index of the shape that it is broadcast to. A number stays as it is."""
    return x[broadcast(extents(x.shape), at)] if isinstance(x, Value) else x


def elementwise(name: str, function: Callable[..., ir.Expr], x: Value, *others: Any) -> Value:
    """Applies `function` to each element of `x` and of the others, which are broadcast to its shape."""
    return computed(name, x.shape, lambda at: function(x[at], *(broadcast_at(y, at) for y in others)))


def converted(x: Value, dtype: str) -> Value:
    if x.dtype == dtype:
        return x
    if {x.dtype, dtype} in ({"float32", half} for half in HALVES) and not (is_formula(x) or x.is_empty):
        return Stored(current().emit(relax.op.astype(x.tensor, dtype)))  # which an attention can absorb
    return elementwise("cast", lambda element: scalars.cast(element, dtype), x)


def permuted(x: Value, order: Sequence[int]) -> Value:
    order = [axis % x.rank for axis in order]
    if isinstance(x, Permuted):
        return permuted(x.source, [x.order[axis] for axis in order])
    long = [axis for axis in order if not is_one(x.shape[axis])]
    if long == sorted(long):
        return with_shape(x, [x.shape[axis] for axis in order])
    return Permuted(x, order)


def with_shape(x: Value, shape: Sequence[Size]) -> Value:
    if isinstance(x, Reshaped):
        x = x.source
    return x if same_shape(x.shape, shape) else Reshaped(x, shape)


def expanded(x: Value, shape: Sequence[Size]) -> Value:
    if same_shape([*[1] * (len(shape) - x.rank), *x.shape], shape):
        return with_shape(x, shape)
    return View("expand", x, shape, lambda at: at[len(at) - x.rank :])


def replaced(items: Sequence[Any], axis: int, item: Any) -> list[Any]:
    return [*items[:axis], item, *items[axis + 1 :]]
