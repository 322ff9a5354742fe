"""The least that one call of a function must do, and how fast a card can multiply."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tvm
from tvm import ir, s_tir, tirx

from ..ir.build import substitute
from ..ir.nodes import constant, loads_in, nodes_in

# From each architecture on: an SM's operations a clock, in dense 16-bit products and in float32.
_RATES = {0: (256, 256), 70: (1024, 128), 80: (2048, 128), 86: (1024, 256), 90: (4096, 256)}
_RATES |= {100: (8192, 256), 120: (1024, 256)}
_FIRST_WITH_INT8 = 75  # Its tensor cores multiply 8-bit operands at twice the 16-bit rate.


class Work(NamedTuple):
    """The bytes of its arguments that a call touches, and its operations by the bits of their operands.

    Only sums of products count, as two operations a term. `flops` is None if the loops do not show them.
    """

    bytes: int
    flops: Counter[int] | None


class _Uncountable(Exception):
    pass


def flops_per_clock(sm: int, bits: int) -> int:
    """An SM's peak operations a clock, for operands of that many bits."""
    half, single = _RATES[max(first for first in _RATES if first <= sm)]
    return single * 32 // bits if bits > 16 else half * (2 if bits <= 8 and sm >= _FIRST_WITH_INT8 else 1)


def sizes_in(params: Sequence[ir.Var], args: Sequence[Any]) -> dict[ir.Var, ir.Expr]:
    """The values that the arguments give to integer parameters, and to the variables in buffers' shapes."""
    pairs: list[tuple[ir.Expr, int]] = []
    for param, arg in zip(params, args, strict=False):
        if tirx.is_buffer_var(param):
            pairs += zip(param.shape, arg.shape, strict=True)
        elif isinstance(arg, int):
            pairs.append((param, arg))
    return {var: tirx.const(size, var.ty.dtype) for var, size in pairs if type(var) is ir.Var}


def work_of(func: tirx.PrimFunc, args: Sequence[Any]) -> Work:
    """The work of one call. Arguments beyond the function's parameters are workspaces, and do not count."""
    given = zip(func.params, args, strict=False)
    arrays = {param: math.prod(arg.shape) for param, arg in given if tirx.is_buffer_var(param)}
    touched: Counter[ir.Var] = Counter()
    flops: Counter[int] = Counter()
    try:
        for store, trips in _stores(func.body, 1, sizes_in(func.params, args)):
            for buffer in (store.buffer, *(load.source for load in loads_in([store.value, store.indices]))):
                touched[buffer] += trips
            if bits := _product_bits(store):
                flops[bits] += 2 * trips
    except _Uncountable:
        return Work(sum(count * buffer.dtype.itemsize for buffer, count in arrays.items()), None)
    # A table that is looked up is read only in part. What is reached through a view counts whole.
    bytes_read = (min(n, touched[buffer] or n) * buffer.dtype.itemsize for buffer, n in arrays.items())
    return Work(sum(bytes_read), flops)


def _stores(stmt: tirx.Stmt, trips: int, sizes: dict[ir.Var, ir.Expr]) -> Iterator[tuple[tirx.Stmt, int]]:
    """Each store, and how often it runs. A guard is taken to hold."""
    match stmt:
        case tirx.BufferStore() if stmt.value.ty.dtype.lanes == 1:
            yield stmt, trips
        case tirx.For():
            if (extent := constant(tvm.sym.Analyzer().simplify(substitute(stmt.extent, sizes)))) is None:
                raise _Uncountable
            yield from _stores(stmt.body, trips * extent, sizes)
        case tirx.SeqStmt():
            for inner in stmt.seq:
                yield from _stores(inner, trips, sizes)
        case s_tir.SBlockRealize():
            yield from _stores(stmt.block.body, trips, sizes)
        case tirx.IfThenElse() if stmt.else_case is None:
            yield from _stores(stmt.then_case, trips, sizes)
        case tirx.Bind() if not loads_in(stmt.value):
            pass
        case tirx.AllocBuffer() | tirx.DeclBuffer():
            pass
        case _:
            raise _Uncountable


def _product_bits(store: tirx.BufferStore) -> int | None:
    """The width of the factors, if the store adds a product to its target."""

    def unwidened(value: ir.Expr) -> ir.Expr:
        is_widening = isinstance(value, tirx.Cast) and value.value.ty.dtype.bits < value.ty.dtype.bits
        return unwidened(value.value) if is_widening else value

    for add in nodes_in(store.value, tirx.Add):
        for total, term in ((add.a, unwidened(add.b)), (add.b, unwidened(add.a))):
            is_target = isinstance(total, ir.TensorLoad) and total.source.same_as(store.buffer)
            if is_target and isinstance(term, tirx.Mul):
                return max(int(unwidened(factor).ty.dtype.bits) for factor in (term.a, term.b))
    return None
