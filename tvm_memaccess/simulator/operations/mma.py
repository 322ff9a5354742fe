"""ldmatrix, stmatrix and mma, whose layouts over a warp's lanes PTX defines."""

from typing import Any

import numpy as np
from tvm import ir

from .. import access
from ..compiler import Code, Compiler, Gate, operation
from ..faults import Site
from ..memory import Pointer
from ..rounding import truncated_to_tf32
from ..threads import Threads
from ..values import Value, cast, computed, is_float, numpy_type, side_by_side
from .shuffles import FULL_MASK, members
from .wmma import multiply_add

_MODE = access.Mode(alignment=16, collective=True)
_HALF = np.dtype(np.uint16)


def arranged(value: Value, shape: tuple[int, ...], order: tuple[int, ...], *result: int) -> Value:
    """Reshapes each warp's elements to `shape`, permutes those axes, and reshapes to `result`."""
    axes = (0, *(axis + 1 for axis in order))
    return value.map(lambda data: data.reshape(-1, *shape).transpose(axes).reshape(-1, *result))


def _rows(threads: Threads, at: Pointer, count: int) -> tuple[Threads, Pointer]:
    """The lanes that name the rows of `count` 8x8 matrices, eight for each, and their pointers."""
    names_a_row = threads.lane < 8 * count
    return (threads, at) if count == 4 else (threads.where(names_a_row), at.take(names_a_row))


def load_matrices(threads: Threads, at: Pointer, count: int, transposed: bool, site: Site) -> Value:
    """Gives each lane two elements of each matrix."""
    members(threads, FULL_MASK, site)
    lanes, at = _rows(threads, at, count)
    rows = access.load(lanes, at, _HALF, site, _MODE, 8).spread(lanes.count)
    if transposed:
        return arranged(rows, (count, 4, 2, 8), (3, 1, 0, 2), 2 * count)
    return arranged(rows, (count, 8, 4, 2), (1, 2, 0, 3), 2 * count)


def store_matrices(threads: Threads, at: Pointer, words: Value, transposed: bool, site: Site) -> None:
    members(threads, FULL_MASK, site)
    held = words.spread(threads.count).reinterpreted(_HALF)
    count = held.data.shape[1] // 2
    rows = arranged(held, (8, 4, count, 2), (2, 1, 3, 0) if transposed else (2, 0, 1, 3), 8)
    access.store(*_rows(threads, at, count), rows, site, _MODE)


def as_accumulator(product: Value, dtype: np.dtype[Any], saturates: bool) -> Value:
    """A product in its accumulator's type. An integer wraps around, unless it `saturates`."""
    data = product.data if is_float(dtype) or saturates else product.data.astype(np.int64)
    return Value(cast(data, dtype), product.taint)


def multiply(
    threads: Threads, a: Value, b: Value, c: Value, steps: int, site: Site, saturates: bool = False
) -> Value:
    """Models mma, where B takes `steps` registers.

    Of each part of 8 rows, lane 4r + q holds row r (for B, column r), and quarter q along the other axis.
    """
    members(threads, FULL_MASK, site)
    a, b, c = (operand.spread(threads.count) for operand in (a, b, c))
    a, b = (computed(truncated_to_tf32, operand) for operand in (a, b))
    each, parts = b.data.shape[1] // steps, c.data.shape[1] // 2
    depth, dtype = 4 * steps * each, c.data.dtype
    product = multiply_add(
        arranged(a, (8, 4, steps, parts, each), (3, 0, 2, 1, 4), 8 * parts, depth),
        arranged(b, (8, 4, steps, each), (2, 1, 3, 0), depth, 8),
        arranged(c, (8, 4, parts, 2), (2, 0, 1, 3), 8 * parts, 8),
    )
    return arranged(as_accumulator(product, dtype, saturates), (parts, 8, 4, 2), (1, 2, 0, 3), 2 * parts)


@operation("tirx.memaccess.load_matrices")
def _ldmatrix(compiler: Compiler, call: ir.Call) -> Code:
    compiler.needs(Gate.WARP)
    row, transposed = call.args
    element, site = compiler.element(row.source, row.indices), compiler.site_of_load(row)
    dtype = numpy_type(row.source.dtype)
    return lambda t: load_matrices(t, element(t).first(), 4, bool(transposed), site).reinterpreted(dtype)


@operation("tirx.memaccess.store_matrices")
def _stmatrix(compiler: Compiler, call: ir.Call) -> Code:
    compiler.needs(Gate.WARP)
    row, transposed, *registers = call.args
    pointer = compiler.pointer(row, writes=True)
    pairs = list(map(compiler.value, registers))
    site = compiler.site

    def run(threads: Threads) -> None:
        words = side_by_side([pair(threads) for pair in pairs])
        store_matrices(threads, pointer(threads), words, bool(transposed), site)

    return run


@operation("tirx.memaccess.multiply")
def _mma(compiler: Compiler, call: ir.Call) -> Code:
    compiler.needs(Gate.WARP)
    a, b, c = map(compiler.value, call.args)
    site = compiler.site
    return lambda threads: multiply(threads, a(threads), b(threads), c(threads), 2, site)
