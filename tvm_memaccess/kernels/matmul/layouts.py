"""The layouts of a matmul's tiles: in the copy from global memory, in shared memory and in registers."""

from dataclasses import replace

from ...ir.layout import (
    MMA_A,
    MMA_B,
    MMA_B_X4,
    MMA_C,
    MMA_C_X4,
    Layout,
    coalesced,
    for_bytes,
    for_words,
    register,
    thread,
)
from ..tile.tiles import SharedTile, shared_tile
from .config import TileConfig
from .match import Matmul, Operand

# Copies 8 lines of 16 floats. With 4 floats of padding, lines 4 apart are in different banks.
_PADDED_LINES = Layout(((thread(2, 4), thread(4, 8)), (thread(4), register(4))))


def fragment_layouts(product: Matmul, tile: TileConfig) -> tuple[Layout, Layout, Layout]:
    """The layouts of A and B for one step along K, and of the accumulator. Each warp has one rectangle."""
    left, right = (product.is_integer or side.k_major for side in (product.left, product.right))
    if product.is_tf32:
        k = 8
        a, b, c = _tf32_layouts(left, right)
    elif product.on_tensor_cores:
        k = 32 if product.is_integer else 16
        a, b, c = (MMA_A, MMA_B_X4, MMA_C_X4) if right else (MMA_A, MMA_B, MMA_C)
        if product.is_integer:
            a, b = for_bytes(a), for_bytes(b)
    else:  # A warp's lanes are 4 along M by 8 along N. Each reads 4 floats that are adjacent in the tile.
        k = 4
        rows, columns = 1 if left else 4, 1 if right else 4
        a = Layout(((thread(4, 8), register(rows)), ()))
        b = Layout(((thread(8), register(columns)), ()))
        c = Layout(((thread(4, 8), register(rows, columns)), b.axes[0]))
    along_m, along_n = tile.warps
    m, n = tile.m // along_m, tile.n // along_n
    return (
        a.covering((m, k), first=int(left)).over_threads(None, along_n).over_threads(0, along_m),
        b.covering((n, k), first=int(right)).over_threads(0, along_n).over_threads(None, along_m),
        c.covering((m, n)).over_threads(1, along_n).over_threads(0, along_m),
    )


def _tf32_layouts(left: bool, right: bool) -> tuple[Layout, Layout, Layout]:
    """The layouts for operands that are K-major or not. ldmatrix cannot transpose 32-bit elements.

    So a lane loads adjacent rows of any other operand as one vector, and its results are in that order too.
    """
    a, b = for_words(MMA_A), for_words(MMA_B_X4)
    down, across = MMA_C_X4.axes
    if not left:
        a = Layout(((thread(8, 4), register(2)), (register(2, 2), thread(4))))
        down = thread(8, 4), register(2, 2)
    if not right:
        b = Layout(((thread(8, 4), register(4)), (register(2, 4), thread(4))))
        across = thread(4), register(2), register(4, 4)
    return a, b, Layout((down, across))


def operand_tile(name: str, product: Matmul, operand: Operand, k: int, read_as: Layout) -> SharedTile:
    """A tile with the operand's own contiguous axis. It is swizzled or padded against bank conflicts."""
    dtype = operand.value.ty.dtype
    shape = read_as.shape[0], k
    contiguous = int(operand.k_major)
    if not product.on_tensor_cores:
        return shared_tile(name, dtype, shape, contiguous, 4 * contiguous, "shared.dyn")
    if product.is_tf32 and not operand.k_major:
        return shared_tile(name, dtype, shape, contiguous, 8, "shared.dyn")
    return replace(shared_tile(name, dtype, shape, contiguous, 0, "shared.dyn"), swizzled_for=read_as)


def copy_layout(tile: SharedTile, vector: int, threads: int) -> Layout:
    if (tile.shape[tile.contiguous], tile.stride, vector) == (16, 20, 4):
        return _PADDED_LINES.covering(tile.shape, threads)
    return coalesced(tile.shape, threads, tile.contiguous, vector)
