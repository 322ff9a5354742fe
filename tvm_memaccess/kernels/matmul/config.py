"""Which tile a matmul gets, and among how many blocks K is split.

These are heuristics: they never decide whether code is right. The rates are an H200's.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from tvm import ir, tirx

from ...compute.computation import Computation, may_be_at_most
from ...compute.plans import LAUNCH_NANOS
from ...core.arch import MAX_ACCESS_BYTES, WARP_SIZE
from ...ir.nodes import constant
from .match import Matmul, Operand
from .packing import may_pack

T = TypeVar("T")

ASSUMED_SIZE, ASSUMED_BATCH = 4096, 8  # for a symbolic size, and for a symbolic batch
_M_CLASSES = ((32, 16), (256, 128))  # A symbolic M up to the first number gets the second number's tile.
_LARGE_M = 1024  # Any larger M gets this number's tile.
SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)  # the numbers of blocks that may share K
_LEAST_SPLIT_K = 128  # for each of those blocks
_BLOCK_NANOS = 200
_READ_RATE, _PARTIALS_RATE = 40, 7.5  # bytes in a nanosecond, for each SM
_L2_SHARE, _L2_SPEEDUP = 0.75, 2  # Operands that fit in this share of L2 are read this much faster.
_BUSY_THREADS, _LONE_RATE = 256, 0.85  # An SM with fewer threads cannot hide latencies, and has this rate.
_SCHEDULED_THREADS = 4 * WARP_SIZE  # a warp for each of an SM's schedulers
_MANY_SUMS = 64  # in a thread, with which an SM's registers hold only _BUSY_THREADS
_EXPOSED = 1 / 4  # of the shorter of arithmetic and memory time, which the longer does not hide
_SPILL_SLOWDOWN = 4  # of a tile whose threads carry too many elements
_TWO_STAGE_BYTES = 96 << 10  # the most shared memory for two stages
_LEAST_K_BYTES = 64  # of a tile's line along K


@dataclass(frozen=True)
class TileConfig:
    """The M by N tile that a block computes, `k` elements of K at a time.

    Attributes:
        warps: Along M and along N.
        rate: Multiply-adds in a nanosecond on a busy SM.
        splits: How many blocks share K (split-K).
        packs: For each operand, whether it is first copied to a workspace.
        nanos: The estimate for the kernel that multiplies, without its launch.
    """

    m: int
    n: int
    k: int
    warps: tuple[int, int]
    stages: int
    rate: float
    splits: int = 1
    packs: tuple[bool, bool] = (False, False)
    nanos: float = field(default=0, compare=False)

    @property
    def threads(self) -> int:
        return math.prod(self.warps) * WARP_SIZE


# A tuning record names a tile by its position.
_TENSOR_CORE_TILES = (
    TileConfig(128, 128, 64, (2, 2), 3, 1750),
    TileConfig(128, 256, 64, (2, 4), 3, 1790),
    TileConfig(128, 128, 32, (2, 2), 4, 1740),
    TileConfig(128, 64, 64, (2, 2), 4, 1460),
    TileConfig(64, 128, 64, (2, 2), 4, 1470),
    TileConfig(64, 64, 64, (2, 2), 4, 1220),
    TileConfig(32, 64, 64, (2, 2), 6, 880),
    TileConfig(16, 128, 64, (1, 4), 5, 680),
)
_SCALAR_TILES = (
    TileConfig(64, 128, 16, (2, 2), 3, 171),
    TileConfig(128, 128, 32, (4, 2), 3, 163),
    TileConfig(64, 128, 32, (2, 2), 2, 161),
    TileConfig(128, 128, 16, (4, 2), 3, 155),
    TileConfig(64, 64, 16, (2, 2), 3, 150),
    TileConfig(32, 64, 16, (2, 2), 4, 131),
    TileConfig(32, 32, 16, (2, 1), 4, 128),
    TileConfig(16, 128, 16, (1, 4), 4, 116),
)
_PACK_FROM = 256  # uses of each element, from which packing an operand pays
_TRANSPOSE_FROM = 448  # multiply-adds for each element that is packed, from which that pays in float32
_HELD_ELEMENTS = 32  # that a thread may carry through registers


def choose_tiles(computation: Computation, product: Matmul) -> list[tuple[ir.Expr | bool, TileConfig]]:
    batch, m, n, k = product.tiled_sizes
    sizes = [computation.expected(size) or ASSUMED_SIZE for size in (n, k)]
    others = computation.expected(batch) or ASSUMED_BATCH, *sizes
    return for_each_m(m, computation, lambda computation, rows: _best(computation, product, rows, *others))


def for_each_m(
    m: ir.Expr, computation: Computation, best: Callable[[Computation, int], T]
) -> list[tuple[ir.Expr | bool, T]]:
    """Each tile with the condition on M under which it runs. The last one's is True.

    The class of sizes that holds the usual M gets the tile for just that M.
    """
    if constant(m) is not None:
        return [(True, best(computation, int(m)))]
    unsplit = replace(computation, choice=replace(computation.choice, parts=1))  # M may be any size.
    usual = computation.expected(m) or 0
    found = [(True, best(unsplit, usual if usual > _M_CLASSES[-1][0] else _LARGE_M))]
    own_class = next((most for most, _ in _M_CLASSES if 0 < usual <= most), None)
    for most, typical in reversed(_M_CLASSES):
        typical = usual if most == own_class else typical
        if may_be_at_most(m, most) and (tile := best(computation, typical)) != found[0][1]:
            found.insert(0, (tirx.LE(m, m * 0 + most), tile))
    return found


def _to_transpose(product: Matmul, m: int, n: int) -> tuple[bool, bool]:
    """Which operands to pack, so that multiply-adds get both with aligned vectors across K."""
    operands = product.left, product.right
    left, right = (x.k_major or x.vector * x.value.ty.dtype.itemsize < MAX_ACCESS_BYTES for x in operands)
    are_plain = all(x.is_load and len(x.k_axes) == 1 and may_pack(product, x) for x in operands)
    pays = (m * left + n * right) * _TRANSPOSE_FROM <= m * n and all(map(constant, product.sizes))
    return (left, right) if are_plain and pays and not product.segments else (False, False)


def _best(computation: Computation, product: Matmul, m: int, batch: int, n: int, k: int) -> TileConfig:
    choice = computation.choice
    sms = computation.arch.device.sm_count
    size = product.left.value.ty.dtype.itemsize
    tiles: tuple[TileConfig, ...] = _TENSOR_CORE_TILES if product.on_tensor_cores else _SCALAR_TILES

    def should_pack(operand: Operand, lines: int, uses: int) -> bool:
        pays = product.on_tensor_cores and not operand.is_asynchronous and uses >= _PACK_FROM
        return pays and may_pack(product, operand, batch * lines * k)

    left, right = should_pack(product.left, m, n), should_pack(product.right, n, m)
    if product.is_integer:  # ldmatrix cannot transpose bytes.
        tiles = tuple(replace(tile, k=2 * tile.k) for tile in tiles)
        left, right = left or not product.left.k_major, right or not product.right.k_major
    elif not product.on_tensor_cores:
        left, right = _to_transpose(product, m, n)
    elif product.is_tf32:
        tiles = tuple(replace(tile, k=tile.k // 2, rate=tile.rate / 2) for tile in tiles)

    def fitted(tile: TileConfig) -> TileConfig:
        """The tile with a smaller `k`, if it would take too many registers or too much shared memory."""
        carried = 0 if left or product.left.is_asynchronous else tile.m  # lines that pass through registers
        carried += 0 if right or product.right.is_asynchronous else tile.n
        spills = carried * tile.k // tile.threads > _HELD_ELEMENTS
        too_large = 2 * (tile.m + tile.n) * tile.k * size > _TWO_STAGE_BYTES
        if (spills or too_large or k <= tile.k // 2) and tile.k > _LEAST_K_BYTES // size:
            return fitted(replace(tile, k=tile.k // 2))
        return replace(tile, rate=tile.rate / _SPILL_SLOWDOWN) if spills else tile

    def nanos(tile: TileConfig) -> float:
        blocks = batch * -(-m // tile.m) * -(-n // tile.n) * tile.splits
        each = -(-blocks // sms)
        if not product.on_tensor_cores and tile.m * tile.n >= _MANY_SUMS * tile.threads:
            resident = _BUSY_THREADS // tile.threads  # A last wave goes to the SMs that finish first.
            each += -each % resident if each > resident else 0
        steps = -(-k // (tile.k * tile.splits)) * tile.k
        busy = 1 if each * tile.threads >= _BUSY_THREADS else _LONE_RATE
        busy *= min(each * tile.threads / _SCHEDULED_THREADS, 1)
        arithmetic = each * tile.m * tile.n * steps / (tile.rate * busy)
        read = batch * (m + n) * k * size
        fits_l2 = read < computation.arch.device.l2_bytes * _L2_SHARE
        memory = read / (_READ_RATE * min(blocks, sms)) / (_L2_SPEEDUP if fits_l2 else 1)
        overlapped = max(arithmetic, memory) + min(arithmetic, memory) * _EXPOSED
        return overlapped + each * _BLOCK_NANOS

    def with_summing(tile: TileConfig) -> float:
        partials = batch * m * n * tile.splits * 4 / (_PARTIALS_RATE * sms) + LAUNCH_NANOS
        return nanos(tile) + (partials if tile.splits > 1 else 0)

    counts = [choice.parts] if choice.parts else [s for s in SPLITS if s == 1 or k >= _LEAST_SPLIT_K * s]
    candidates = tiles if choice.tile is None or choice.tile >= len(tiles) else [tiles[choice.tile]]
    options = (replace(fitted(tile), splits=s, packs=(left, right)) for tile in candidates for s in counts)
    best = min(options, key=with_summing)
    return replace(best, nanos=nanos(best))
