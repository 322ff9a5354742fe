"""`copy`: moves a tile from global memory to shared memory, or from there to registers."""

from typing import NamedTuple

from tvm import ir, tirx

from ...compute.vector_code import VectorCode
from ...core.arch import MAX_ACCESS_BYTES, WARP_SIZE
from ...ir import ops
from ...ir.build import ramp, sequence, serial, substitute, unrolled, when, zero
from ...ir.layout import Layout
from .tiles import BlockThreads, Fragment, SharedTile, Window
from .walk import rolled


class Source(NamedTuple):
    """An expression over a window, and the layout in which the threads evaluate it.

    Attributes:
        is_load: The expression is a load, perhaps under conditions, so cp.async can fetch its vectors.
        zero_fill: Elements past the edge become zeros. Otherwise they repeat the edge, which needs no branch.
        is_costly: The expression is so long that its loop should not be unrolled.
        guard: A further condition on the window's axes for an element to exist. It holds for whole vectors.
    """

    value: ir.Expr
    window: Window
    layout: Layout
    is_load: bool = True
    zero_fill: bool = True
    is_costly: bool = False
    guard: ir.Expr | None = None


def copy(target: SharedTile | Fragment, source: Source | SharedTile, threads: BlockThreads) -> tirx.Stmt:
    """The statement with which a block copies a tile. The caller adds the barriers."""
    if isinstance(target, Fragment) and isinstance(source, SharedTile):
        return _to_registers(target, source, threads.number)
    assert isinstance(target, SharedTile) and isinstance(source, Source), "no such copy"
    return (_zero_filled if source.zero_fill else _clamped)(target, source, threads)


def _zero_filled(tile: SharedTile, source: Source, threads: BlockThreads) -> tirx.Stmt:
    """Copies by one loop of guarded vectors, in the form that the pipeline pass turns into cp.async."""
    layout = source.layout
    vector = layout.adjacent(tile.contiguous)
    turn, i = (ir.Var(name, threads.x.ty) for name in ("turn", "i"))
    index = layout.element(threads.number, turn * vector)
    shape, offset = ((1, vector), (0, i)) if tile.contiguous else ((vector, 1), (i, 0))
    point_at = source.window.box(index, shape)
    value = substitute(source.value, point_at(offset))
    inside = source.window.inside(index)
    if source.guard is not None:
        inside.append(substitute(source.guard, point_at((0, 0))))
    if inside:
        value = tirx.if_then_else(tirx.all(*inside), value, zero(value.ty.dtype))
    kind = tirx.ForKind.VECTORIZED if source.is_load else tirx.ForKind.UNROLLED
    store = serial(i, vector, tirx.BufferStore(tile.buffer, value, [tile.address(index) + i]), kind)
    has_work = layout.threads == threads.extent or threads.number < layout.threads
    return (rolled if source.is_costly else unrolled)(turn, layout.registers // vector, when(has_work, store))


def _clamped(tile: SharedTile, source: Source, threads: BlockThreads) -> tirx.Stmt:
    """Copies by straight-line code that issues all of a thread's loads before its first store."""
    code = VectorCode()
    layout = source.layout
    indices = [layout.element(threads.number, register) for register in range(layout.registers)]
    points = [code.named(source.window.clamped(at)) for at in indices]
    values = zip(code.values(source.value, points), indices, strict=True)
    return sequence([code.body, *(tirx.BufferStore(tile.buffer, x, [tile.address(at)]) for x, at in values)])


def _to_registers(fragment: Fragment, tile: SharedTile, thread: ir.Expr) -> tirx.Stmt:
    """Loads a fragment up to 16 bytes at a time, with ldmatrix if the tile is swizzled for it."""
    i = ir.Var("i", thread.ty)
    width = MAX_ACCESS_BYTES // tile.buffer.dtype.itemsize
    if not tile.swizzled_for:
        width = min(width, fragment.layout.adjacent(tile.contiguous))
    holder, register = thread, i * width
    transposed = not tile.contiguous
    if tile.swizzled_for:
        # Lane 8m + r gives the address of row r of matrix m, whose elements go to registers 2m and 2m + 1.
        # Row r starts in lane 4r, or, if it is transposed, in element r % 2 of lane r // 2.
        matrix, row = thread % WARP_SIZE // 8, thread % 8
        holder = thread // WARP_SIZE * WARP_SIZE + (row // 2 if transposed else row * 4)
        register += matrix * (width // 4) + row % 2 * int(transposed)
    address = tile.address(fragment.layout.element(holder, register))
    value = tirx.BufferLoad(tile.buffer, [ramp(address, width)])
    if tile.swizzled_for:
        value = ops.call(ops.LOAD_MATRICES, value, transposed)
    store = tirx.BufferStore(fragment.buffer, value, [fragment.registers(i * width, width)])
    return unrolled(i, fragment.layout.registers // width, store)
