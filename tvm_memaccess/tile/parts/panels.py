"""Tiles in the form that TMA writes and wgmma reads, and wgmma over them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from ...core.arch import MAX_ACCESS_BYTES, WARP_SIZE, WARPGROUP
from ...ir import ops
from ...ir.arithmetic import nearest_tf32
from ...ir.build import in_register, new_buffer, ramp, sequence, shuffle, unrolled
from ...ir.layout import Layout, register, thread
from ...ir.rings import start_of
from .tiles import Coordinates, Fragment

Rows = Callable[[ir.Var, ir.Var], list[Any]]  # A's operands, for a block of rows and a step counted from 0

WGMMA_ROWS, WGMMA_BYTES = 64, 32  # of one instruction; the second is along K
_LINE_BYTES = 128


@dataclass(frozen=True)
class PanelTile:
    """A tile in shared memory, cut along its `contiguous` axis into panels whose lines have up to 128 bytes.

    The 16-byte chunks of a line are permuted by XOR, so that 8 lines of one column are in different banks.
    """

    buffer: ir.Var
    shape: Sequence[int]
    contiguous: int

    @property
    def span(self) -> int:
        """The bytes in a line."""
        return math.gcd(_LINE_BYTES, self.shape[self.contiguous] * self.buffer.dtype.itemsize)

    @property
    def swizzle(self) -> int:
        return self.span if self.span > MAX_ACCESS_BYTES else 0

    @property
    def width(self) -> int:
        """The elements in a line."""
        return self.span // int(self.buffer.dtype.itemsize)

    @property
    def lines(self) -> int:
        return self.shape[1 - self.contiguous]

    def turned(self) -> "PanelTile":
        return PanelTile(self.buffer, self.shape[::-1], 1 - self.contiguous)

    def start(self, index: Coordinates) -> ir.Expr:
        """Where an element would be without the permutation. That is how TMA and wgmma name places."""
        offset, line = index[self.contiguous], index[1 - self.contiguous]
        return (offset // self.width * self.lines + line) * self.width + offset % self.width

    def address(self, index: Coordinates) -> ir.Expr:
        offset, line = index[self.contiguous], index[1 - self.contiguous]
        each = MAX_ACCESS_BYTES // self.buffer.dtype.itemsize
        chunks = self.span // MAX_ACCESS_BYTES
        chunk = (tirx.const(0) + offset % self.width // each) ^ (tirx.const(0) + line % 8 // (8 // chunks))
        return (offset // self.width * self.lines + line) * self.width + chunk * each + offset % each

    def pointer(self, element: ir.Expr | int) -> ir.Expr:
        return tirx.address_of(self.buffer[element])

    def as_operand(self, row: ir.Expr | int, step: ir.Expr) -> list[Any]:
        """wgmma's operands for the matrix that starts at a row, and at a step of 32 bytes along K."""
        size = self.buffer.dtype.itemsize
        panel = 0 if self.contiguous else self.lines * self.span
        offset = self.start((row, step * (WGMMA_BYTES // size))) * size
        return [start_of(self.buffer), offset, str(self.buffer.dtype), self.span, panel]


def panel_tile(name: str, dtype: Any, shape: Sequence[int], contiguous: int) -> PanelTile:
    return PanelTile(new_buffer(name, math.prod(shape), dtype, "shared.dyn"), shape, contiguous)


def accumulator_layout(rows: int, columns: int, groups: int) -> Layout:
    """The layout of wgmma's accumulator. Each warpgroup has `rows // groups` rows, in blocks of 64."""
    blocks = register(rows // groups // WGMMA_ROWS, columns // 2)
    down = thread(groups, WARPGROUP), blocks, thread(4, 32), register(2, 2), thread(8, 4)
    return Layout((down, (register(columns // 8, 4), thread(4), register(2))), groups * WARPGROUP)


def held_as_operand(pairs: ir.Var, first: ir.Expr, dtype: Any) -> list[Any]:
    """wgmma's operands for 64 rows and one step along K in four registers, as `mma` takes them."""
    return [tirx.address_of(pairs[first]), 0, str(dtype), 0, 0]


def as_tf32(
    words: ir.Var, tile: PanelTile, total: Layout, first: int, steps: int, thread: ir.Expr
) -> tirx.Stmt:
    """Loads and rounds a thread's float32 rows of A, for `steps` steps from element `first` along K on."""
    block, step, i = (ir.Var(name, "int32") for name in ("block", "step", "i"))
    lane = thread % WARP_SIZE
    top = total.own_element(thread // WARP_SIZE * WARP_SIZE, (2 * block, 0))[0]
    k = first + step * 8
    loaded = new_buffer("loaded", 4, "float32")
    if tile.contiguous:
        line = tile.buffer[ramp(tile.address((top + lane % 16, k + lane // 16 * 4)), 4)]
        loads = [tirx.BufferStore(loaded, ops.call(ops.LOAD_MATRICES, line, False), [ramp(0, 4)])]
        value = loaded[i]
    else:  # A warp's upper half takes the two halves of a step in reverse, which avoids bank conflicts.
        places = ((top + lane // 4 + e % 2 * 8, k + (lane // 16 ^ e // 2) * 4 + lane % 4) for e in range(4))
        loads = [tirx.BufferStore(loaded, tile.buffer[tile.address(at)], [e]) for e, at in enumerate(places)]
        value = tirx.Select(lane < 16, loaded[i], loaded[(i + 2) % 4])
    rounding = unrolled(i, 4, tirx.BufferStore(words, nearest_tf32(value), [(block * steps + step) * 4 + i]))
    body = sequence([tirx.AllocBuffer(loaded), *loads, rounding])
    return unrolled(block, total.own_shape[0] // 2, unrolled(step, steps, body))


def wgmma(
    total: Fragment,
    a: Rows,
    b: PanelTile,
    steps: int,
    adds: ir.Expr | bool,
    first: int = 0,
    widest: int = 256,
) -> tirx.Stmt:
    """Starts `total += a @ b.T`, for `steps` steps along K from step `first` of `b` on.

    Args:
        adds: Unless this holds, `total` starts from zero.
        widest: The most columns that one instruction may have.
    """
    step, block = (ir.Var(name, "int32") for name in ("step", "block"))
    columns = total.layout.shape[1]
    width = columns // -(-columns // widest)
    stmts = []
    for column in range(0, columns, width):
        d = tirx.address_of(total.buffer[total.registers(block * (columns // 2) + column // 2)])
        accumulate = tirx.const(1) if adds is True else tirx.any(tirx.convert(adds), step > 0).astype("int32")
        operands = *a(block, step), *b.as_operand(column, first + step)
        stmts.append(ops.statement(ops.WGMMA, d, width, accumulate, *operands))
    return unrolled(step, steps, unrolled(block, total.layout.own_shape[0] // 2, sequence(stmts)))


def wgmma_commit_group(stmts: Sequence[tirx.Stmt], *changed: ir.Var) -> tirx.Stmt:
    """`wgmma.fence`, the wgmmas, and `wgmma.commit_group`. Other instructions have written `changed`."""
    fence, commit = (ops.statement(ops.WGMMA_STEP, step, 0) for step in ("fence", "commit"))
    return sequence([*map(fence_registers, changed), fence, *stmts, commit])


def wgmma_wait_group(pending: int, *results: ir.Var) -> tirx.Stmt:
    """Waits for all but the latest `pending` groups. The `results` may then be accessed."""
    return sequence([ops.statement(ops.WGMMA_STEP, "wait", pending), *map(fence_registers, results)])


def fence_registers(registers: ir.Var) -> tirx.Stmt:
    """Keeps the compiler from moving accesses to the registers past here."""
    return ops.statement(ops.HOLD, start_of(registers), int(registers.shape[0]), registers.dtype == "float32")


def warpgroup_of(thread: ir.Expr, stmts: list[tirx.Stmt]) -> ir.Expr:
    """The thread's warpgroup, in a register. A shuffle tells the assembler that all lanes have the same."""
    return in_register("group", shuffle(tirx.const(0xFFFFFFFF, "uint32"), thread // WARPGROUP, 0), stmts)


def stmatrix(tile: PanelTile, corner: Coordinates, lane: ir.Expr, pairs: Sequence[ir.Expr]) -> tirx.Stmt:
    """A warp stores 16 by 16 elements, of which a lane has four pairs as in an accumulator."""
    row = lane % 16 if tile.contiguous else lane % 16 // 8 * 8
    column = lane // 16 * 8 if tile.contiguous else lane // 16 * 8 + lane % 8
    at = tile.pointer(tile.address((corner[0] + row, corner[1] + column)))
    return ops.statement(ops.STORE_MATRICES, at, not tile.contiguous, *pairs)
