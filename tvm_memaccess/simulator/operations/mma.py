"""ldmatrix, stmatrix and mma, whose layouts over a warp's lanes PTX defines."""

import numpy as np
from tvm import ir

from .. import access
from ..compiler import Code, Compiler, Gate, operation
from ..threads import Threads
from ..values import Value, numpy_type, side_by_side
from .shuffles import FULL_MASK, members
from .wmma import multiply_add

_MODE = access.Mode(alignment=16, collective=True)


def arranged(value: Value, shape: tuple[int, ...], order: tuple[int, ...], *result: int) -> Value:
    """Reshapes each warp's elements to `shape`, permutes those axes, and reshapes to `result`."""
    axes = (0, *(axis + 1 for axis in order))
    return value.map(lambda data: data.reshape(-1, *shape).transpose(axes).reshape(-1, *result))


@operation("tirx.memaccess.load_matrices")
def _ldmatrix(compiler: Compiler, call: ir.Call) -> Code:
    """Eight lanes name the rows of each of four 8x8 matrices. A lane gets two elements of each."""
    compiler.needs(Gate.WARP)
    row, transposed = call.args
    element, site = compiler.element(row.source, row.indices), compiler.site_of_load(row)
    dtype = numpy_type(row.source.dtype)

    def run(threads: Threads) -> Value:
        members(threads, FULL_MASK, site)
        at = element(threads).first()
        rows = access.load(threads, at, np.dtype("u2"), site, _MODE, 8).spread(threads.count)
        if transposed:
            return arranged(rows, (4, 4, 2, 8), (3, 1, 0, 2), 8).reinterpreted(dtype)
        return arranged(rows, (4, 8, 4, 2), (1, 2, 0, 3), 8).reinterpreted(dtype)

    return run


@operation("tirx.memaccess.store_matrices")
def _stmatrix(compiler: Compiler, call: ir.Call) -> Code:
    compiler.needs(Gate.WARP)
    row, transposed, *registers = call.args
    pointer = compiler.pointer(row, writes=True)
    pairs = list(map(compiler.value, registers))
    site = compiler.site

    def run(threads: Threads) -> None:
        members(threads, FULL_MASK, site)
        words = side_by_side([pair(threads) for pair in pairs])
        held = words.spread(threads.count).reinterpreted(np.dtype("u2"))
        rows = arranged(held, (8, 4, 4, 2), (2, 1, 3, 0) if transposed else (2, 0, 1, 3), 8)
        access.store(threads, pointer(threads), rows, site, _MODE)

    return run


@operation("tirx.memaccess.multiply")
def _mma(compiler: Compiler, call: ir.Call) -> Code:
    """Of each 8x8 part, lane 4r + q holds row r (for B, column r), and pair q along the other axis."""
    compiler.needs(Gate.WARP)
    operands = [compiler.value(arg) for arg in call.args]
    site = compiler.site
    each = call.args[0].ty.dtype.lanes // 4  # elements in a register

    def run(threads: Threads) -> Value:
        members(threads, FULL_MASK, site)
        a, b, c = (operand(threads).spread(threads.count) for operand in operands)
        product = multiply_add(
            arranged(a, (8, 4, 2, 2, each), (3, 0, 2, 1, 4), 16, 8 * each),
            arranged(b, (8, 4, 2, each), (2, 1, 3, 0), 8 * each, 8),
            arranged(c, (8, 4, 2, 2), (2, 0, 1, 3), 16, 8),
        )
        if each == 4:  # Integers wrap around.
            product = Value(product.data.astype(np.int64).astype(np.int32), product.taint)
        return arranged(product, (2, 8, 4, 2), (1, 2, 0, 3), 4)

    return run
