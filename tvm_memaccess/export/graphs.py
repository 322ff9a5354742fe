"""Writes a Relax function that has no control flow as one launcher, which calls those of its PrimFuncs."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm_ffi
from tvm import ir, relax, tirx

from ..ir.build import substitute
from ..ir.nodes import name_of, nodes_in
from .code import Line, Unwritable, variable
from .helpers import Helpers
from .host import WORKSPACE_ALIGNMENT, HostWriter, aligned_bytes, refusal
from .launchers import LauncherCode
from .types import c_type

_MOST_CONSTANT_BYTES = 1 << 16


@dataclass(frozen=True)
class Callee:
    name: str
    func: tirx.PrimFunc
    launcher: LauncherCode


@dataclass(eq=False)
class _Array:
    """Memory that tensors view: an argument's, a result's, a constant's, or a part of the workspace."""

    name: str
    type: relax.TensorType
    number: int | None = None
    is_written: bool = False
    first: int = 0  # The steps from which and up to which it is in use.
    last: int = 0
    content: np.ndarray[Any, Any] | None = None


@dataclass(frozen=True)
class _Tensor:
    array: _Array
    type: relax.TensorType


def write_graph(func: relax.Function, callees: dict[str, Callee], helpers: Helpers) -> LauncherCode:
    """Its parameters are the function's own, and then one for each tensor that it returns."""
    return _Graph(func, callees, helpers).launcher()


def _shape(ty: relax.TensorType, name: str) -> list[ir.Expr]:
    if not isinstance(ty.shape, relax.ShapeExpr):
        raise Unwritable(f"the shape of {name} is known only once it has been computed")
    return list(ty.shape.values)


def _dtype(ty: relax.TensorType) -> Any:
    return tvm_ffi.dtype(str(getattr(ty.dtype, "dtype", ty.dtype)))


def _leaves(value: Any) -> list[Any]:
    return [leaf for part in value for leaf in _leaves(part)] if isinstance(value, list) else [value]


class _Graph:
    def __init__(self, func: relax.Function, callees: dict[str, Callee], helpers: Helpers) -> None:
        self.func, self.callees = func, callees
        self.values: dict[ir.Var, Any] = {}
        self.arguments: list[_Array] = []
        self.made: list[_Array] = []
        self.calls: list[tuple[Callee, list[Any]]] = []
        self.sizes: list[ir.Var] = []
        for param in func.params:
            self.values[param] = self._argument(param.name, param.ty)
        self.sizes = list(dict.fromkeys(self.sizes))
        self.writer = HostWriter(helpers, self.sizes)

    def _argument(self, name: str, ty: Any) -> Any:
        if isinstance(ty, relax.TensorType):
            self.arguments.append(array := _Array(name, ty))
            self.sizes += nodes_in(_shape(ty, name), ir.Var)
            return _Tensor(array, ty)
        if isinstance(ty, ir.TupleType):
            return [self._argument(f"{name}_{i}", field) for i, field in enumerate(ty.fields)]
        if isinstance(ty, relax.ShapeType) and ty.values is not None:
            self.sizes += nodes_in(list(ty.values), ir.Var)
            return None
        raise Unwritable(f"its parameter {name} is no tensor, tuple or shape")

    def _value(self, expr: Any, name: str) -> Any:
        if isinstance(expr, ir.Var) and expr in self.values:
            return self.values[expr]
        if ir.is_prim_expr(expr):
            return expr
        if isinstance(expr, relax.Tuple):
            return [self._value(field, name) for field in expr.fields]
        if isinstance(expr, relax.TupleGetItem):
            return self._value(expr.tuple_value, name)[expr.index]
        if isinstance(expr, ir.GenericConst):
            self.made.append(array := _Array("constant", expr.ty, content=expr.value.numpy()))
            return _Tensor(array, expr.ty)
        if name_of(expr) == "relax.builtin.alloc_tensor":
            self.made.append(array := _Array(name, expr.ty, first=len(self.calls), last=len(self.calls)))
            return _Tensor(array, expr.ty)
        if name_of(expr) == "relax.reshape":
            return _Tensor(self._value(expr.args[0], name).array, expr.ty)
        if (
            isinstance(expr, ir.Call)
            and isinstance(expr.op, ir.GlobalVar)
            and expr.op.name_hint in self.callees
        ):
            return self._call(self.callees[expr.op.name_hint], [self._value(arg, name) for arg in expr.args])
        if isinstance(expr, relax.ShapeExpr):
            return None
        what = (
            "a branch"
            if isinstance(expr, relax.If)
            else f"a call of {getattr(expr, 'op', type(expr).__name__)}"
        )
        raise Unwritable(f"{name} comes from {what}")

    def _call(self, callee: Callee, args: list[Any]) -> None:
        for position, arg in enumerate(args):
            if isinstance(arg, _Tensor):
                arg.array.last = len(self.calls)
                arg.array.is_written |= position not in callee.launcher.constants
        self.calls.append((callee, args))

    def launcher(self) -> LauncherCode:
        for binding in (binding for block in self.func.body.blocks for binding in block.bindings):
            value = self.values[binding.var] = self._value(binding.value, binding.var.name)
            if isinstance(binding, relax.MatchCast) and not set(self.sizes).issuperset(
                nodes_in(binding.ty, ir.Var)
            ):
                raise Unwritable(f"the shape of {binding.var.name} is known only once it has been computed")
            if isinstance(value, _Tensor) and value.array in self.made and isinstance(binding.value, ir.Var):
                value.array.name = binding.var.name
        results = _leaves(self._value(self.func.body.body, "result"))
        if not all(isinstance(result, _Tensor) for result in results):
            raise Unwritable("it returns something other than tensors")
        writer = self.writer
        parameters = [self._declared(array) for array in self.arguments]
        copies = []
        for i, result in enumerate(results):
            array = result.array
            if array.number is not None or array.content is not None:  # It is an argument, or returned twice.
                array = _Array("", result.type)
                copies.append((array, result))
            array.name, array.is_written = f"result_{i}" if results[1:] else "result", True
            parameters.append(self._declared(array))
        parameters += (f"{c_type(size.ty.dtype)} {variable(writer.declare(size))}" for size in self.sizes)
        memory, stream = (variable(writer.variables.new(name)) for name in ("workspace", "stream"))
        lines = writer.size_check(self.sizes)
        lines += (line for array in self.made if array.content is not None for line in self._constant(array))
        scratch = [self._scratch(callee, args, step) for step, (callee, args) in enumerate(self.calls)]
        total = self._lay_out([array for array in self.made if array.number is None], memory, lines)
        parameters += [f"void* {memory}"] if total is not None else []
        for (callee, args), own in zip(self.calls, scratch, strict=True):
            sizes = map(writer.simplified, self._sizes_for(callee, args).values())
            given = (self._given(arg, param) for arg, param in zip(args, callee.func.params, strict=True))
            parts = [*given, *sizes, *([variable(own.number or 0)] if own else []), stream]
            lines.append(Line(f"CHECK({callee.name}({', '.join(parts)}));"))
        for array, source in copies:
            size = writer.simplified(self._count(source.type) * _dtype(source.type).itemsize)
            ends = ", ".join(variable(each.number or 0) for each in (array, source.array))
            lines.append(Line(f"CHECK(cudaMemcpyAsync({ends}, {size}, cudaMemcpyDeviceToDevice, {stream}));"))
        lines.append(Line("return cudaSuccess;"))
        parameters.append(f"cudaStream_t {stream}")
        return LauncherCode(parameters, self.sizes, total, lines, writer.variables, frozenset())

    def _count(self, ty: relax.TensorType) -> ir.Expr:
        return math.prod(_shape(ty, "a tensor"), start=tirx.const(1, "int64"))

    def _declared(self, array: _Array) -> str:
        array.number = self.writer.variables.new(array.name)
        return f"{'' if array.is_written else 'const '}{c_type(_dtype(array.type))}* {variable(array.number)}"

    def _constant(self, array: _Array) -> list[Line]:
        assert array.content is not None
        if array.content.nbytes > _MOST_CONSTANT_BYTES:
            raise Unwritable(f"it has a constant of {array.content.nbytes} bytes. Make weights parameters")
        symbol = self.writer.helpers.constant(array.content.tobytes())
        array.is_written = True
        declaration = self._declared(array)
        name = variable(array.number or 0)
        return [
            Line(f"{declaration};", array.number),
            Line(f"CHECK(cudaGetSymbolAddress((void**)&{name}, {symbol}));"),
        ]

    def _sizes_for(self, callee: Callee, args: list[Any]) -> dict[ir.Var, ir.Expr]:
        known: dict[ir.Var, ir.Expr] = {}
        for param, arg in zip(callee.func.params, args, strict=True):
            if isinstance(arg, _Tensor):
                pairs = zip(param.shape, _shape(arg.type, param.name), strict=True)
                known |= {own: given.astype(own.ty.dtype) for own, given in pairs if isinstance(own, ir.Var)}
        for size in (size for size in callee.launcher.sizes if size not in known):
            raise Unwritable(f"{callee.name} has a size, {size.name}, that is no argument's extent")
        return {size: known[size] for size in callee.launcher.sizes}

    def _scratch(self, callee: Callee, args: list[Any], step: int) -> _Array | None:
        """The workspace of one call."""
        if callee.launcher.workspace is None:
            return None
        scalars = {
            param: arg for param, arg in zip(callee.func.params, args, strict=True) if ir.is_prim_expr(param)
        }
        size = substitute(callee.launcher.workspace, self._sizes_for(callee, args) | scalars)
        self.made.append(
            array := _Array("scratch", relax.TensorType([size], "uint8"), None, True, step, step)
        )
        return array

    def _given(self, arg: Any, param: ir.Var) -> str:
        if not isinstance(arg, _Tensor):
            return self.writer.simplified(arg)
        kind = c_type(param.dtype.with_lanes(1))
        return ("" if kind == c_type(_dtype(arg.array.type)) else f"({kind}*)") + variable(
            arg.array.number or 0
        )

    def _lay_out(self, arrays: list[_Array], memory: str, lines: list[Line]) -> ir.Expr | None:
        """Gives each array a part of the workspace, which one that is no longer in use may have had."""
        analyzer = self.writer.analyzer
        total: ir.Expr = tirx.const(0, "int64")
        parts: list[tuple[ir.Expr, ir.Expr, int]] = []  # Each has a start, a size and a last step.
        if arrays:
            lines.append(refusal(f"(uintptr_t){memory} % {WORKSPACE_ALIGNMENT}"))
        for array in sorted(arrays, key=lambda array: array.first):
            size = analyzer.simplify(aligned_bytes(self._count(array.type), _dtype(array.type)))
            free = (
                i
                for i, (_, room, last) in enumerate(parts)
                if last < array.first and analyzer.can_prove(room >= size)
            )
            if (i := next(free, None)) is None:
                parts.append((total, size, array.last))
                total = analyzer.simplify(total + size)
            else:
                parts.append((*parts.pop(i)[:2], array.last))
            array.is_written = True
            declaration = self._declared(array)
            start = self.writer.at_offset(memory, parts[-1][0])
            lines.append(Line(f"{declaration} = ({declaration.partition(' «')[0]}){start};", array.number))
        return total if arrays else None
