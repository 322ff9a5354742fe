"""Top-k without sorting.

A *key* packs a value with its index, so that all keys differ and the first of equal values is the largest.
A *class* is the elements whose indices are equal modulo a stride. The k largest keys lie in the k classes
with the largest maxima. So each round splits those classes further, until each has one element.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from tvm import ir, s_tir, te, tirx

from ..compute.computation import power_of_two, unravel
from ..compute.reducers import assign
from ..compute.vector_code import VectorCode
from ..core.arch import WARP_SIZE, Arch
from ..ir.build import in_register, launch, new_buffer, sequence, serial, sync_block, when
from ..ir.nodes import NOALIAS, constant

KEYED_TYPES = ("float32", "float16", "bfloat16", "int32", "int16", "int8", "uint16", "uint8")
LAST_INDEX = (1 << 31) - 1

_NO_KEY = -(1 << 62) - (1 << 12)  # It stays below every key when a thread's number is added.
_THREADS = 256
_TERMS = 16  # in a class, from which a kernel of its own finds the maxima
_UNROLLED = 8
_INFINITY_BITS = 0x7F800000  # of a float32. Any larger magnitude is a NaN.


def _long(number: int) -> ir.Expr:
    return tirx.const(number, "int64")


@dataclass(frozen=True)
class TopK:
    """The `k` largest or least along an axis. NaN counts as the largest value."""

    k: int
    axis: int
    largest: bool
    threads: int

    @staticmethod
    def planned(k: int, axis: int, largest: bool, shape: list[ir.Expr], arch: Arch) -> TopK | None:
        """The plan for that shape, or None if a block cannot have two threads for each result."""
        length = constant(shape[axis]) or LAST_INDEX
        least = _THREADS if length >= _TERMS * _THREADS else WARP_SIZE
        threads = min(max(power_of_two(min(4 * k, length)), least), arch.power_of_two_threads)
        return TopK(k, axis, largest, threads) if threads >= min(2 * k, length) else None

    def strides(self, length: ir.Expr) -> list[int]:
        strides = [self.threads]
        while strides[-1] < (constant(length) or LAST_INDEX):
            strides.append(strides[-1] * (self.threads // self.k))
        return strides

    def classes(self, length: ir.Expr) -> int | None:
        """For how many classes a kernel should find the maxima first, so that long rows fill the GPU."""
        return max((n for n in self.strides(length) if n * _TERMS <= (constant(length) or 0)), default=None)

    def key(self, value: ir.Expr, index: ir.Expr) -> ir.Expr:
        if "float" in str(value.ty.dtype):
            bits = tirx.reinterpret("int32", value.astype("float32"))
            size = bits & LAST_INDEX
            number = tirx.Select(bits < 0, -size, size)
            value = tirx.Select(size > _INFINITY_BITS, tirx.const(LAST_INDEX), number)
        order = value.astype("int32") if self.largest else ~value.astype("int32")
        return order.astype("int64") << _long(31) | (index.astype("int64") ^ _long(LAST_INDEX))

    def maxima(self, data: te.Tensor) -> te.Tensor:
        """The largest key of each class, in place of the axis."""
        length = data.shape[self.axis]
        count = self.classes(length)
        turn = te.reduce_axis((length * 0, tirx.ceildiv(length, count)), "turn")
        largest = te.comm_reducer(lambda a, b: tirx.max(a, b), lambda _: _long(_NO_KEY))

        def maximum(*at: ir.Expr) -> ir.Expr:
            index = turn.var * count + at[self.axis]
            key = self.key(data(*at[: self.axis], index, *at[self.axis + 1 :]), index)
            return largest(tirx.if_then_else(index < length, key, _long(_NO_KEY)), axis=turn)

        shape = [*data.shape[: self.axis], _long(count or 0), *data.shape[self.axis + 1 :]]
        return te.compute(shape, maximum, name="maxima")

    def function(self, shape: list[ir.Expr], dtype: str, values: bool, indices: str | None) -> tirx.PrimFunc:
        """The kernel's function. Its parameters: the data, any maxima, and the values and indices wanted."""
        shape = [n if constant(n) is not None else ir.Var(f"n{i}", "int64") for i, n in enumerate(shape)]
        length = shape[self.axis]

        def buffer(name: str, extent: ir.Expr | int | None, dtype: str | None) -> ir.Var:
            own = [*shape[: self.axis], _long(0) + (0 if extent is None else extent), *shape[self.axis + 1 :]]
            return tirx.decl_buffer(own, dtype, name) if dtype and extent is not None else None

        buffers = buffer("data", length, dtype), buffer("maxima", self.classes(length), "int64")
        outputs = buffer("values", self.k, dtype if values else None), buffer("indices", self.k, indices)
        stmts = [_Kernel(self, *buffers).launch(*outputs)]
        if constant(length) is None:
            message = ir.StringImm("top-k takes rows of fewer than 2^31 elements. Split the axis.")
            stmts.insert(0, tirx.AssertStmt(length <= LAST_INDEX, ir.StringImm("ValueError"), [message]))
        body = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", sequence(stmts)))
        params = [param for param in (*buffers, *outputs) if param is not None]
        return tirx.PrimFunc(params, body).with_attr(NOALIAS, True)


class _Kernel:
    """A block for each row, with a thread for each class. `best` holds the k largest maxima, in order."""

    def __init__(self, plan: TopK, data: ir.Var, maxima: ir.Var | None) -> None:
        self.plan = plan
        self.data, self.maxima = data, maxima
        self.length = data.shape[plan.axis]
        self.block, self.thread = ir.Var("block", "int64"), ir.Var("thread", "int64")
        self.rows = {ir.Var(f"i{i}", "int64"): n for i, n in enumerate(data.shape) if i != plan.axis}
        self.code = VectorCode()
        at = unravel(self.block, self.rows)
        self.row = [self.code.held(var.name, at[var]) for var in self.rows]
        self.keys = new_buffer("keys", plan.threads, "int64", "shared")
        self.best = new_buffer("best", plan.k, "int64", "shared")

    def _at(self, index: ir.Expr) -> list[ir.Expr]:
        return [*self.row[: self.plan.axis], index, *self.row[self.plan.axis :]]

    def _index(self, place: ir.Expr) -> ir.Expr:
        return ~self.best[place] & _long(LAST_INDEX)

    def launch(self, values: ir.Var | None, indices: ir.Var | None) -> tirx.Stmt:
        plan, stmts = self.plan, self.code.stmts
        strides = plan.strides(self.length)
        stmts += [tirx.AllocBuffer(self.keys), tirx.AllocBuffer(self.best)]
        stmts += self._round(self.thread, _long(plan.threads))
        if constant(self.length) is not None:
            stmts += (stmt for stride in strides[:-1] for stmt in self._refine(_long(stride)))
        else:
            stride = in_register("stride", _long(plan.threads), stmts)
            grows = assign(stride, stride * (plan.threads // plan.k))
            rounds = sum((self.length > n).astype("int64") for n in strides[:-1])
            stmts.append(serial(ir.Var("round", "int64"), rounds, sequence([*self._refine(stride), grows])))
        stores: list[tirx.Stmt] = []
        index = in_register("index", self._index(self.thread), stores)
        if values is not None:
            element = self.data[tuple(self._at(index))]
            value = tirx.if_then_else(index < self.length, element, tirx.const(0, values.dtype))
            stores.append(tirx.BufferStore(values, value, self._at(self.thread)))
        if indices is not None:
            stores.append(tirx.BufferStore(indices, index.astype(indices.dtype), self._at(self.thread)))
        stmts.append(when(self.thread < plan.k, sequence(stores)))
        count = math.prod(self.rows.values(), start=_long(1))
        grid = {"blockIdx.x": (self.block, count), "threadIdx.x": (self.thread, plan.threads)}
        return launch(grid, self.code.body)

    def _refine(self, stride: ir.Expr) -> list[tirx.Stmt]:
        """Splits each of the best classes. Threads that are left over get a class past the end."""
        factor = self.plan.threads // self.plan.k
        parent = tirx.truncmod(self._index(tirx.min(self.thread // factor, _long(self.plan.k - 1))), stride)
        child = parent + self.thread % factor * stride
        stmts: list[tirx.Stmt] = []
        own = tirx.Select(self.thread < self.plan.k * factor, child, self.length)
        first = in_register("first", own, stmts)
        return [*stmts, *self._round(first, stride * factor)]

    def _round(self, first: ir.Expr, stride: ir.Expr) -> list[tirx.Stmt]:
        """Each thread finds the maximum of its class, and then its rank among the block's."""
        stmts: list[tirx.Stmt] = []
        top = in_register("top", self.thread + _long(_NO_KEY), stmts)
        if self.maxima is not None and int(stride) <= int(self.maxima.shape[self.plan.axis]):
            source = self.maxima
        else:
            source = self.data

        def key_at(i: ir.Expr) -> ir.Expr:
            element = source[tuple(self._at(i))]
            return self.plan.key(element, i) if source is self.data else element

        stmts.append(_maximum(top, first, stride, source.shape[self.plan.axis], key_at))
        stmts += [tirx.BufferStore(self.keys, top, [self.thread]), sync_block()]
        rank = in_register("rank", tirx.const(0), stmts)
        other = ir.Var("other", "int32")
        count = assign(rank, rank + (self.keys[other] > top).astype("int32"))
        place = when(rank < self.plan.k, tirx.BufferStore(self.best, top, [rank]))
        return [*stmts, serial(other, self.plan.threads, count), place, sync_block()]


def _maximum(
    top: ir.TensorLoad, first: ir.Expr, stride: ir.Expr, end: ir.Expr, key_at: Callable[[ir.Expr], ir.Expr]
) -> tirx.Stmt:
    """Merges a class's keys into the maximum `top`. An index past `end` reads the first key again."""
    terms = constant(tirx.ceildiv(end, stride)) if constant(stride) else None
    batch = min(terms or _UNROLLED, _UNROLLED)
    turn = ir.Var("turn", "int64")
    stmts: list[tirx.Stmt] = []
    places = (first + (turn * batch + i) * stride for i in range(batch))
    keys = [key_at(in_register("at", tirx.Select(place < end, place, first), stmts)) for place in places]
    stmts.append(assign(top, functools.reduce(tirx.max, keys, top)))
    turns = tirx.truncdiv(end + stride * batch - 1, stride * batch)
    return when(first < end, serial(turn, turns, sequence(stmts)))
