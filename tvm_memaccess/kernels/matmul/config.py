"""Which tile a matmul gets, and among how many blocks K is split.

These are heuristics: they never decide whether code is right. The rates are an H200's.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tvm import ir, tirx

from ...core.arch import WARP_SIZE
from ...ir.nodes import constant
from ..computation import Computation, may_be_at_most
from .match import Matmul
from .packing import may_pack

T = TypeVar("T")

_ASSUMED = 4096  # for a symbolic size
_M_CLASSES = ((32, 16), (256, 128))  # A symbolic M up to the first number gets the second number's tile.
_LARGE_M = 1024  # Any larger M gets this number's tile.
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_LAUNCH_NANOS, _BLOCK_NANOS = 1000, 200
_READ_RATE, _PARTIALS_RATE = 40, 7.5  # bytes in a nanosecond, for each SM


@dataclass(frozen=True)
class TileConfig:
    """The M by N tile that a block computes, `k` elements of K at a time.

    Attributes:
        warps: Along M and along N.
        rate: Multiply-adds in a nanosecond on a busy SM.
        splits: How many blocks share K (split-K).
        packs: For each operand, whether it is first copied to a workspace.
    """

    m: int
    n: int
    k: int
    warps: tuple[int, int]
    stages: int
    rate: float
    splits: int = 1
    packs: tuple[bool, bool] = (False, False)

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
_HELD_ELEMENTS = 32  # that a thread may carry through registers


def choose_tiles(computation: Computation, product: Matmul) -> list[tuple[Any, TileConfig]]:
    batch, m, n, k = product.sizes
    others = computation.expected(batch) or 8, *(computation.expected(size) or _ASSUMED for size in (n, k))
    return for_each_m(m, computation, lambda computation, rows: _best(computation, product, rows, *others))


def for_each_m(
    m: ir.Expr, computation: Computation, best: Callable[[Computation, int], T]
) -> list[tuple[Any, T]]:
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


def _best(computation: Computation, product: Matmul, m: int, batch: int, n: int, k: int) -> TileConfig:
    choice, sms = computation.choice, computation.arch.device.sm_count
    size = product.left.value.ty.dtype.itemsize
    tiles: tuple[TileConfig, ...] = _TENSOR_CORE_TILES if product.on_tensor_cores else _SCALAR_TILES

    slow = [not side.is_asynchronous for side in (product.left, product.right)]
    left, right = (
        product.on_tensor_cores
        and is_slow
        and other >= _PACK_FROM
        and may_pack(product, side, batch * own * k)
        for side, is_slow, own, other in zip((product.left, product.right), slow, (m, n), (n, m), strict=True)
    )

    if product.is_integer:  # ldmatrix cannot transpose bytes.
        tiles = tuple(replace(tile, k=2 * tile.k) for tile in tiles)
        left, right = left or not product.left.k_major, right or not product.right.k_major

    def fitted(tile: TileConfig) -> TileConfig:
        """The tile with a smaller `k`, if it would take too many registers or too much shared memory."""
        carried = tile.m * (slow[0] and not left) + tile.n * (slow[1] and not right)
        held, least = carried * tile.k // tile.threads, 64 // size
        too_large = 2 * (tile.m + tile.n) * tile.k * size > 96 << 10
        if (held > _HELD_ELEMENTS or too_large or k <= tile.k // 2) and tile.k > least:
            return fitted(replace(tile, k=tile.k // 2))
        return replace(tile, rate=tile.rate / 4) if held > _HELD_ELEMENTS else tile

    def nanos(tile: TileConfig) -> float:
        blocks = batch * -(-m // tile.m) * -(-n // tile.n) * tile.splits
        each, steps = -(-blocks // sms), -(-k // (tile.k * tile.splits)) * tile.k
        busy = 1 if each * tile.threads >= 256 else 0.85  # A lone block of four warps cannot hide latencies.
        arithmetic = each * tile.m * tile.n * steps / (tile.rate * busy)
        read = batch * (m + n) * k * size
        fits_l2 = read < computation.arch.device.l2_bytes * 0.75
        memory = read / (_READ_RATE * min(blocks, sms)) / (2 if fits_l2 else 1)
        partials = batch * m * n * tile.splits * 4 / (_PARTIALS_RATE * sms) + _LAUNCH_NANOS
        overlapped = max(arithmetic, memory) + min(arithmetic, memory) / 4
        return overlapped + each * _BLOCK_NANOS + partials * (tile.splits > 1)

    counts = [choice.parts] if choice.parts else [s for s in _SPLITS if s == 1 or k >= 128 * s]
    candidates = tiles if choice.tile is None or choice.tile >= len(tiles) else [tiles[choice.tile]]
    options = (replace(fitted(tile), splits=s, packs=(left, right)) for tile in candidates for s in counts)
    return min(options, key=nanos)
