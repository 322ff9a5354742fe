"""Writes an element of a Relax tensor as an expression of the tensors that it is computed from."""

import copy
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import tvm
from tvm import ir, relax, tirx

from ..compute.axes import simplified
from ..compute.computation import Axes, Formula, analyzer_over, equal
from ..core.decisions import Refusal
from ..ir import arithmetic
from ..ir.build import mapped
from ..ir.nodes import NOALIAS, constant, loads_in, name_of, nodes_in
from ..kernels.reading import read_formulas

_USUAL_ATTRIBUTES = {"op_pattern", NOALIAS, "s_tir"}
RESHAPES = tuple(f"relax.{name}" for name in ("reshape", "expand_dims", "squeeze", "flatten"))
_ARITHMETIC: dict[str, Callable[..., ir.Expr]] = {
    "add": tirx.Add,
    "subtract": tirx.Sub,
    "multiply": tirx.Mul,
    "divide": tirx.Div,
    "negative": operator.neg,
    "tanh": tirx.tanh,
    "sqrt": tirx.sqrt,
    "abs": tirx.abs,
    "maximum": lambda a, b: arithmetic.maximum(a, b) if "float" in a.ty.dtype else tirx.Max(a, b),
    "minimum": lambda a, b: arithmetic.minimum(a, b) if "float" in a.ty.dtype else tirx.Min(a, b),
    "equal": tirx.EQ,
    "not_equal": tirx.NE,
    "less": tirx.LT,
    "less_equal": tirx.LE,
    "greater": tirx.GT,
    "greater_equal": tirx.GE,
    "logical_and": lambda a, b: tirx.all(a.astype("bool"), b.astype("bool")),
    "logical_or": lambda a, b: tirx.any(a.astype("bool"), b.astype("bool")),
    "logical_not": lambda a: tirx.Not(a.astype("bool")),
    "bitwise_and": lambda a, b: tirx.And(a, b) if a.ty.dtype == "bool" else a & b,
    "bitwise_or": lambda a, b: tirx.Or(a, b) if a.ty.dtype == "bool" else a | b,
    "bitwise_not": lambda a: tirx.Not(a) if a.ty.dtype == "bool" else ~a,
    "where": tirx.Select,
    "broadcast_to": lambda a: a,
}
_CHEAP_CALLS = [
    *(f"{space}.{name}" for space in ("tirx", "prim") for name in ("tanh", "sqrt", "fabs")),
    *(f"tirx.memaccess.{name}" for name in ("maximum", "minimum", "divide", "wrapping_add")),
]
_MOST_STEPS = 256
_FILLS = {"zeros": 0, "zeros_like": 0, "ones": 1, "ones_like": 1}


def is_ours(func: ir.BaseFunc) -> bool:
    """Whether it is a Relax function that is not left to another code generator."""
    return isinstance(func, relax.Function) and "Codegen" not in func.attrs and "Composite" not in func.attrs


def may_fuse(func: ir.BaseFunc) -> bool:
    """Whether it is a PrimFunc with no attribute that fusing would lose."""
    return isinstance(func, tirx.PrimFunc) and set(func.attrs.keys()) <= _USUAL_ATTRIBUTES


def formulas_of(call: ir.Expr, mod: tvm.IRModule) -> list[Formula]:
    """The formulas of a `call_tir`'s callee. Empty unless that is only formulas, with one output."""
    if name_of(call) != "relax.call_tir":
        return []
    func = mod[call.args[0]]
    if not may_fuse(func) or len(func.params) != len(call.args[1].fields) + 1:
        return []
    try:
        return read_formulas(func)
    except Refusal:
        return []


def shape_of(tensor: ir.Expr) -> list[ir.Expr] | None:
    values = getattr(getattr(tensor.ty, "shape", None), "values", None)
    return None if values is None else list(values)


def broadcast(shape: Sequence[ir.Expr], index: Sequence[ir.Expr]) -> list[ir.Expr]:
    """Maps an index into a broadcast result back to the index into an operand of `shape`."""
    last = index[len(index) - len(shape) :]
    return [i * 0 if constant(n) == 1 else i for n, i in zip(shape, last, strict=True)]


class Elements:
    """Traces elements back through one block's bindings. A tensor where that stops becomes a buffer.

    Attributes:
        axes: The extent of each variable that indices are written in.
    """

    def __init__(self, mod: tvm.IRModule, made_by: Mapping[ir.Var, ir.Expr], axes: Axes) -> None:
        self.mod = mod
        self.made_by = made_by
        self.axes = axes
        self.tensors: dict[ir.Var, ir.Expr] = {}  # by their buffers
        self._buffers: dict[ir.Expr, ir.Var] = {}

    def over(self, axes: Axes) -> Self:
        """A copy that shares these tensors and buffers, but whose indices are written in `axes`."""
        other = copy.copy(self)
        other.axes = axes
        return other

    def load(self, tensor: ir.Expr, index: Sequence[ir.Expr]) -> ir.Expr:
        while isinstance(self.made_by.get(tensor), ir.Var | ir.GenericConst):
            tensor = self.made_by[tensor]
        if isinstance(tensor, ir.GenericConst) and math.prod(tensor.value.shape) == 1:
            return tirx.const(tensor.value.numpy().item(), str(tensor.value.dtype))
        if tensor not in self._buffers:
            name = f"input{len(self._buffers)}"  # Its own name would depend on its place in the model.
            buffer = tirx.decl_buffer(shape_of(tensor), tensor.ty.dtype.dtype, name, layout=None)
            self._buffers[tensor] = buffer
            self.tensors[buffer] = tensor
        return tirx.BufferLoad(self._buffers[tensor], [simplified(i, self.axes) for i in index])

    def producer(self, load: ir.TensorLoad) -> Any:
        return self.made_by.get(self.tensors[load.source])

    def traced(self, expr: ir.Expr, stops: Callable[[ir.TensorLoad], bool] = lambda _: False) -> ir.Expr:
        """The expression with each load written out as far as it can be, in a bounded number of steps."""
        steps = itertools.count()

        def expand(load: ir.TensorLoad) -> ir.Expr:
            value = None if stops(load) or next(steps) >= _MOST_STEPS else self.one_step(load)
            return load if value is None else mapped(value, (ir.TensorLoad, expand))

        return mapped(expr, (ir.TensorLoad, expand))

    def one_step(self, load: ir.TensorLoad) -> ir.Expr | None:
        """The element in terms of the operands of its operator. None if that is not one that we follow."""
        call = self.producer(load)
        index = list(load.indices)
        dtype = load.ty.dtype
        if isinstance(call, relax.TupleGetItem):
            return self._part(call, index)
        if name_of(call) == "relax.call_tir":
            return self._by_formula(call, index)
        name = (name_of(call) or "").removeprefix("relax.")
        tensors = [arg for arg in call.args if isinstance(arg.ty, relax.TensorType)] if name else []
        shapes = [shape for shape in map(shape_of, tensors) if shape is not None]
        if len(shapes) < len(tensors):
            return None
        if name in _ARITHMETIC and (name != "divide" or "float" in dtype):
            operands = [self.load(x, broadcast(x.ty.shape.values, index)) for x in tensors]
            return _ARITHMETIC[name](*operands)
        if name in _FILLS:
            return tirx.const(_FILLS[name], dtype)
        if name in ("full", "full_like"):
            return self.load(call.args[1], []).astype(dtype)
        if name == "astype":
            return self.load(tensors[0], index).astype(dtype)
        if name == "arange" and "int" in dtype:
            return (call.args[0] + index[0] * call.args[2]).astype(dtype)
        if name in ("tril", "triu"):
            distance = index[-1] - index[-2]
            kept = distance <= call.args[1] if name == "tril" else distance >= call.args[1]
            return tirx.Select(kept, self.load(tensors[0], index), tirx.const(0, dtype))
        moved = self._moved(name, call, index, list(load.source.shape), shapes[0]) if shapes else None
        return None if moved is None else self.load(tensors[0], moved)

    def _by_formula(self, call: ir.Call, index: list[ir.Expr]) -> ir.Expr | None:
        """The element, if its function is one formula that is cheap to compute again."""
        formulas = formulas_of(call, self.mod)
        if len(formulas) != 1 or formulas[0].reduced:
            return None
        (formula,) = formulas
        params = self.mod[call.args[0]].params
        given = dict(zip(params, call.args[1].fields, strict=False))
        known = {param: arg for param, arg in given.items() if ir.is_prim_expr(param)}
        for param, tensor in zip(params, [*call.args[1].fields, call], strict=True):
            if tirx.is_buffer_var(param):
                pairs = zip(param.shape, shape_of(tensor) or (), strict=False)
                known |= {n: size for n, size in pairs if isinstance(n, ir.Var)}
        if not known.keys() >= set(nodes_in([p.shape for p in params if tirx.is_buffer_var(p)], ir.Var)):
            return None
        pairs = zip(formula.target.indices, index, strict=True)
        known |= {axis: i.astype(axis.ty.dtype) for axis, i in pairs if isinstance(axis, ir.Var)}
        callbacks = [
            (ir.TensorLoad, lambda load: self.load(given[load.source], load.indices)),
            (ir.Var, lambda var: known.get(var, var)),
            (ir.Call, self._decided),
        ]
        value = mapped(formula.value, callbacks)
        return value if _is_cheap(value) else None

    def _decided(self, call: ir.Call) -> ir.Expr:
        """Drops a test that always holds, as that of padding does where the padding is sliced off again."""
        is_choice = name_of(call) == "prim.if_then_else" and not loads_in(call.args[0])
        return call.args[1] if is_choice and analyzer_over(self.axes).can_prove(call.args[0]) else call

    def _moved(
        self, name: str, call: ir.Call, index: list[ir.Expr], shape: list[ir.Expr], old: list[ir.Expr]
    ) -> list[ir.Expr] | None:
        if f"relax.{name}" in RESHAPES:
            return reshaped(index, shape, old)
        if name == "permute_dims":
            order = permutation(call, len(old))
            return [index[order.index(axis)] for axis in range(len(old))]
        if name == "repeat" and call.attrs.axis is not None:
            index[call.attrs.axis] //= int(call.attrs.repeats)
            return index
        if name == "strided_slice":
            axes, firsts, _, *steps = (list(arg.fields) for arg in call.args[1:])
            for axis, first, step in zip(axes, firsts, steps[0] if steps else [1] * len(axes), strict=True):
                if constant(first) is None or int(first) < 0 or (constant(step) or 0) < 1:
                    return None
                index[int(axis)] = index[int(axis)] * int(step) + int(first)
            return index
        return None

    def _part(self, item: relax.TupleGetItem, index: list[ir.Expr]) -> ir.Expr | None:
        whole = self.made_by.get(item.tuple_value)
        if isinstance(whole, relax.Tuple):
            return self.load(whole.fields[item.index], index)
        if whole is None or name_of(whole) != "relax.split" or shape_of(whole.args[0]) is None:
            return None
        axis = int(whole.attrs.axis)
        index[axis] += sum(part.shape.values[axis] for part in list(item.tuple_value.ty.fields)[: item.index])
        return self.load(whole.args[0], index)


def _is_cheap(value: ir.Expr) -> bool:
    """Whether it neither looks up nor branches, calls only `_CHEAP_CALLS`, and reads no integers as flags."""
    if any(name_of(call) not in _CHEAP_CALLS for call in nodes_in(value, ir.Call)):
        return False
    is_flag = isinstance(value, tirx.Cast) and value.ty.dtype == "bool" and value.value.ty.dtype == "int64"
    return not (is_flag and loads_in(value)) and not loads_in([load.indices for load in loads_in(value)])


def permutation(call: ir.Call, rank: int) -> list[int]:
    if call.attrs.axes is None:
        return list(reversed(range(rank)))
    return [int(axis) % rank for axis in call.attrs.axes]


def flat_index(index: Sequence[ir.Expr], shape: Sequence[ir.Expr]) -> ir.Expr:
    flat = tirx.const(0, "int64")
    for i, extent in zip(index, shape, strict=True):
        flat = flat * extent + i
    return flat


def reshaped(index: Sequence[ir.Expr], shape: Sequence[ir.Expr], new: Sequence[ir.Expr]) -> list[ir.Expr]:
    """The index of the same element in another shape. Axes that the two share keep their indices."""
    one = tirx.const(1, "int64")
    for i, j in sorted(((i, j) for i in range(len(shape)) for j in range(len(new)) if i + j), key=sum):
        if equal(math.prod(shape[:i], start=one), math.prod(new[:j], start=one)):
            return reshaped(index[:i], shape[:i], new[:j]) + reshaped(index[i:], shape[i:], new[j:])
    flat = flat_index(index, shape)
    result: list[ir.Expr] = []
    for axis in reversed(range(len(new))):
        result.insert(0, flat % new[axis] if axis else flat)
        flat //= new[axis]
    return result
