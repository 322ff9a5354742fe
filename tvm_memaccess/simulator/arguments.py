"""Gives a function's parameters the caller's numbers and arrays."""

import functools
import itertools
from collections.abc import Sequence
from numbers import Number
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from tvm import ir, tirx

from ..core.arch import MAX_ACCESS_BYTES
from ..core.errors import MemaccessError
from ..ir.nodes import nodes_in
from .compiler import Compiler
from .memory import Memory, Pointer
from .threads import Launch, Wave
from .values import Value, constant, numpy_type


class Arguments:
    """Copies of the caller's arrays, so that a fault leaves the originals as they were.

    Arrays that overlap share one memory. A contiguous copy keeps its array's address modulo 16, since
    no access is wider and NumPy aligns no further.
    """

    def __init__(self, func: tirx.PrimFunc, args: Sequence[Any]) -> None:
        if len(args) != len(func.params):
            names = ", ".join(param.name for param in func.params)
            raise MemaccessError(f"The function takes ({names}), and {len(args)} arguments were given.")
        self.values: dict[ir.Var, Any] = {}
        self._arrays: dict[ir.Var, Any] = {}
        for param, arg in zip(func.params, args, strict=True):
            if tirx.is_buffer_var(param):
                self._arrays[param] = arg
            elif ir.is_prim_expr(param) and isinstance(arg, Number | np.bool_):
                self.values[param] = _number(param, arg)
            else:
                raise MemaccessError(f"{param.name} must be a number, and is a {type(arg).__name__}.")
        for buffer, array in self._arrays.items():
            self._learn_sizes(buffer, array)
        for buffer, array in self._arrays.items():
            if [self._evaluate(extent) for extent in buffer.shape] != list(array.shape[: len(buffer.shape)]):
                raise self._mismatch(buffer, array)
        for group in self._overlapping():
            self._share(group)

    def write_back(self) -> list[Any]:
        for buffer, array in self._arrays.items():
            at = self.values[buffer]
            if at.memory.written:
                if not array.flags.writeable:
                    raise MemaccessError(f"The function writes {buffer.name}, whose array is read-only.")
                data = at.memory.data.view(np.uint8)[at.start : at.stop]
                array[...] = data.view(array.dtype).reshape(array.shape)
        return [array for buffer, array in self._arrays.items() if self.values[buffer].memory.written]

    def _learn_sizes(self, buffer: ir.Var, array: Any) -> None:
        rank = len(buffer.shape)
        lanes = (buffer.dtype.lanes,) if buffer.dtype.lanes > 1 else ()
        fits = isinstance(array, np.ndarray) and array.dtype == numpy_type(buffer.dtype)
        if not fits or array.ndim < rank or array.shape[rank:] != lanes:
            raise self._mismatch(buffer, array)
        strides = [int(np.prod(array.shape[i + 1 : rank])) for i in range(len(buffer.strides))]
        sizes = [buffer.elem_offset, *buffer.strides, *buffer.shape]
        for var, size in zip(sizes, [0, *strides, *array.shape], strict=False):
            if isinstance(var, ir.Var):
                self.values.setdefault(var, _number(var, size))
        if [self._evaluate(stride) for stride in buffer.strides] != strides:
            raise MemaccessError(f"{buffer.name} has strides, and ma.simulate takes only compact buffers.")

    def _evaluate(self, expr: ir.Expr) -> int | None:
        if not all(var in self.values for var in nodes_in(expr, ir.Var)):
            return None
        compiler = Compiler("a shape")
        code = compiler.value(expr)
        launch = Launch((1, 1, 1), (1, 1, 1), [0], [], False)
        return int(code(Wave(launch, 0, 1, [self.values[var] for var in compiler.slots]).everyone).data[0, 0])

    def _mismatch(self, buffer: ir.Var, array: Any) -> MemaccessError:
        shape = ", ".join(str(self._evaluate(n) or n) for n in buffer.shape)
        known = isinstance(array, np.ndarray)
        given = f"{array.dtype} of shape {array.shape}" if known else f"a {type(array).__name__}"
        return MemaccessError(
            f"{buffer.name} must be a NumPy array of {buffer.dtype} of shape ({shape}), and is {given}."
        )

    def _overlapping(self) -> list[list[ir.Var]]:
        groups: list[list[ir.Var]] = []
        for buffer, array in self._arrays.items():
            met = [g for g in groups if any(np.shares_memory(array, self._arrays[other]) for other in g)]
            groups = [g for g in groups if not any(g is m for m in met)] + [[*itertools.chain(*met), buffer]]
        return groups

    def _share(self, group: list[ir.Var]) -> None:
        arrays = [self._arrays[buffer] for buffer in group]
        if len(set(map(id, arrays))) > 1 and not all(array.flags.c_contiguous for array in arrays):
            raise MemaccessError(f"{group[0].name} overlaps {group[1].name}, so both must be contiguous.")
        origin = min(byte_bounds(array)[0] for array in arrays)
        starts = [byte_bounds(array)[0] - origin for array in arrays]
        spans = [(start, start + array.nbytes) for start, array in zip(starts, arrays, strict=True)]
        size = max(stop for _, stop in spans)
        contents = functools.partial(_copied, arrays, spans, size)
        memory = Memory(group[0].name, "global", size, contents=contents)
        memory.span = origin, origin + size
        memory.skew = origin % MAX_ACCESS_BYTES if arrays[0].flags.c_contiguous else 0
        for buffer, (start, stop) in zip(group, spans, strict=True):
            self.values[buffer] = Pointer(memory, constant(start, np.int64), buffer.name, start, stop)


def _copied(arrays: list[Any], spans: list[tuple[int, int]], size: int) -> Any:
    data = np.empty(size, np.uint8)
    for array, (start, stop) in zip(arrays, spans, strict=True):
        data[start:stop].view(array.dtype).reshape(array.shape)[...] = array
    return data


def _number(var: ir.Var, number: Any) -> Value:
    value = constant(number, numpy_type(var.ty.dtype))
    if value.data.dtype.kind in "iub" and value.data[0, 0] != number:
        raise MemaccessError(f"{var.name} is {var.ty.dtype}, which cannot hold {number}.")
    return value
