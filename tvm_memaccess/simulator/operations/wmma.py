"""Models WMMA. CUDA does not define a fragment's layout, so each warp holds it as a whole matrix."""

from typing import Any

import numpy as np
from tvm import ir

from .. import access
from ..compiler import Code, Compiler, Gate, operation
from ..faults import Site, fault, first_true
from ..memory import Pointer
from ..threads import Threads
from ..values import Value, cast, computed, is_float, numpy_type
from .shuffles import FULL_MASK, members

_MODE = access.Mode(alignment=32, collective=True)


class _Fragment:
    """A fragment operand. Its values have a row for each warp, with the matrix flattened along it."""

    def __init__(self, compiler: Compiler, pointer: ir.Expr, index: ir.Expr, mnk: Any = None) -> None:
        compiler.needs(Gate.WARP)
        (self.buffer,) = compiler.roots_of(pointer)
        self.key, self.index = compiler.slot(self.buffer), compiler.value(index)
        self.dtype = numpy_type(self.buffer.dtype)
        self.site = compiler.site_of_load(self.buffer)
        if mnk:
            m, n, k = map(int, mnk)
            shape = {"wmma.matrix_a": (m, k), "wmma.matrix_b": (k, n)}.get(self.buffer.scope(), (m, n))
            compiler.fragment_shapes[self.key] = shape
        self._shapes = compiler.fragment_shapes

    @property
    def shape(self) -> tuple[int, int]:
        return self._shapes.get(self.key, (16, 16))

    def _places(self, warps: Threads) -> Any:
        index = self.index(warps)
        warps.require_defined(index, "an address", self.site)
        numbers = index.spread(warps.count).data[:, 0]
        size = self.shape[0] * self.shape[1]
        if (self.key, "fragments") not in warps.wave.state:
            shape = warps.wave.blocks * warps.launch.order.warps, int(self.buffer.shape[0]) // size, size
            warps.wave.state[self.key, "fragments"] = np.zeros(shape, self.dtype), np.full(shape, -1)
        data, taint = warps.wave.state[self.key, "fragments"]
        if (row := first_true((numbers < 0) | (numbers >= data.shape[1]))) is not None:
            party = warps.party(row, "accesses it", self.site)
            advice = f"It has {data.shape[1]} fragments."
            byte = numbers[row] * size * self.dtype.itemsize
            raise fault("out-of-bounds", "out of bounds", [party], advice, self.buffer.name, byte)
        return data, taint, (warps.warp, numbers)

    def get(self, warps: Threads) -> Value:
        data, taint, where = self._places(warps)
        found = taint[where]
        return Value(data[where], np.where(found < 0, warps.taint(self.site), found) if found.any() else None)

    def set(self, warps: Threads, value: Value) -> None:
        data, taint, where = self._places(warps)
        data[where], taint[where] = cast(value.data, self.dtype), 0 if value.taint is None else value.taint


def _leaders(threads: Threads, site: Site) -> Threads:
    members(threads, FULL_MASK, site)
    return threads.where(slice(None, None, 32))


def _tile(compiler: Compiler, call: ir.Call, fragment: _Fragment, writes: bool) -> Code:
    """Code that gives each warp's first lane, and a pointer to every element of the warp's matrix."""
    pointer, stride = compiler.pointer(call.args[5], writes), compiler.value(call.args[6])
    site = compiler.site
    size = fragment.dtype.itemsize
    order = 1 if call.args[7].value == "row_major" else -1
    outer, inner = np.indices(fragment.shape).reshape(2, -1)[::order]

    def run(threads: Threads) -> tuple[Threads, Pointer]:
        warps, at, step = _leaders(threads, site), pointer(threads), stride(threads)
        for value in (at.offset, step):
            lanes = value.spread(threads.count).data.reshape(-1, 32)
            if (row := first_true(lanes != lanes[:, :1])) is not None:
                parties = [threads.party(r, "gives its own", site) for r in (row // 32 * 32, row)]
                raise fault("mask", "lanes disagree on a matrix's address", parties, "Give all the same.")
        at, step = at.take(slice(None, None, 32)), step.take(slice(None, None, 32))
        if (row := first_true(step.data * size % 16)) is not None:
            party = warps.party(row, "accesses it", site)
            advice = "Pad its rows to a multiple of 16 bytes."
            raise fault("misaligned", "a misaligned row", [party], advice, at.name, step.data[row, 0] * size)
        return warps, at.moved(computed(lambda n: n * outer + inner, step), size)

    return run


@operation("tirx.tvm_fill_fragment")
def _fill(compiler: Compiler, call: ir.Call) -> Code:
    fragment = _Fragment(compiler, call.args[0], call.args[4], call.args[1:4])
    value = compiler.value(call.args[5])

    def run(threads: Threads) -> None:
        warps = _leaders(threads, fragment.site)
        fragment.set(warps, value(warps))

    return run


@operation("tirx.tvm_load_matrix_sync")
def _load(compiler: Compiler, call: ir.Call) -> Code:
    fragment = _Fragment(compiler, call.args[0], call.args[4], call.args[1:4])
    tile, site = _tile(compiler, call, fragment, writes=False), compiler.site_of_load(call.args[5])

    def run(threads: Threads) -> None:
        warps, at = tile(threads)
        fragment.set(warps, access.load(warps, at, fragment.dtype, site, _MODE))

    return run


@operation("tirx.tvm_store_matrix_sync")
def _store(compiler: Compiler, call: ir.Call) -> Code:
    fragment = _Fragment(compiler, call.args[0], call.args[4], call.args[1:4])
    tile = _tile(compiler, call, fragment, writes=True)
    site = compiler.site

    def run(threads: Threads) -> None:
        warps, at = tile(threads)
        access.store(warps, at, fragment.get(warps), site, _MODE)

    return run


@operation("tirx.tvm_mma_sync")
def _multiply(compiler: Compiler, call: ir.Call) -> Code:
    result, *operands = (_Fragment(compiler, call.args[i], call.args[i + 1]) for i in (0, 2, 4, 6))

    def run(threads: Threads) -> None:
        warps = _leaders(threads, result.site)
        matrices = [f.get(warps).map(lambda flat, f=f: flat.reshape(-1, *f.shape)) for f in operands]  # type: ignore[misc]
        product = multiply_add(*matrices)
        result.set(warps, product.map(lambda matrix: matrix.reshape(warps.count, -1)))

    return run


def multiply_add(a: Value, b: Value, c: Value) -> Value:
    """`a @ b + c` for stacks of matrices. An undefined element spoils only its row or column."""
    wide = np.float32 if is_float(c.data.dtype) and c.data.itemsize < 8 else np.float64
    data = a.data.astype(wide) @ b.data.astype(wide) + c.data
    spoiled = [v.taint.max(i, keepdims=True) for v, i in ((a, 2), (b, 1), (c, ())) if v.taint is not None]
    taint = np.maximum.reduce(np.broadcast_arrays(data, *spoiled)[1:]) if spoiled else None
    return Value(data, taint)
