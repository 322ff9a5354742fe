"""The layouts of a matmul's tiles: in the copy from global memory, in shared memory and in registers."""

from ...ir.layout import Layout, coalesced, register, thread
from ..tile.tiles import SharedTile
from ..tile.units import Fma, IntegerMma, Layouts, MatrixUnit, Mma, Tf32Mma
from .config import TileConfig
from .match import Matmul

# Copies 8 lines of 16 floats. With 4 floats of padding, lines 4 apart are in different banks.
_PADDED_LINES = Layout(((thread(2, 4), thread(4, 8)), (thread(4), register(4))))


def unit_of(product: Matmul) -> MatrixUnit:
    if product.is_integer:
        return IntegerMma()
    if product.is_tf32:
        return Tf32Mma()
    return Mma() if product.on_tensor_cores else Fma()


def fragment_layouts(product: Matmul, tile: TileConfig) -> Layouts:
    """The layouts of A and B for one step along K, and of the accumulator. Each warp has one rectangle."""
    left, right = (product.is_integer or side.k_major for side in (product.left, product.right))
    unit = unit_of(product)
    a, b, c = unit.layouts(left, right)
    along_m, along_n = tile.warps
    m, n = tile.m // along_m, tile.n // along_n
    return (
        a.covering((m, unit.depth), first=int(left)).over_threads(None, along_n).over_threads(0, along_m),
        b.covering((n, unit.depth), first=int(right)).over_threads(0, along_n).over_threads(None, along_m),
        c.covering((m, n)).over_threads(1, along_n).over_threads(0, along_m),
    )


def copy_layout(tile: SharedTile, vector: int, threads: int) -> Layout:
    if (tile.shape[tile.contiguous], tile.stride, vector) == (16, 20, 4):
        return _PADDED_LINES.covering(tile.shape, threads)
    return coalesced(tile.shape, threads, tile.contiguous, vector)
