"""Which tile a matmul gets, and among how many blocks its depth is split.

These are heuristics: they never decide whether code is right. The rates are an H200's.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from tvm import tirx

from ...arch import WARP_SIZE
from ...ir.nodes import constant
from ..computation import Computation, may_be_at_most
from .match import Product

_ASSUMED = 4096  # for a symbolic size
_ROW_CLASSES = ((32, 16), (256, 128))  # A symbolic M up to the first number is planned for as the second.
_MANY_ROWS = 1024  # The same for any larger one.
_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_LAUNCH_NANOS, _BLOCK_NANOS = 1000, 200
_READ_RATE, _PARTIALS_RATE = 40, 7.5  # bytes in a nanosecond, for each SM


@dataclass(frozen=True)
class Tile:
    """
    Attributes:
        warps: Along the rows and along the columns.
        rate: Multiply-adds in a nanosecond on a busy SM.
        parts: The blocks that share the depth.
        packs: For each operand, whether it is first copied to a workspace.
    """

    rows: int
    columns: int
    depth: int
    warps: tuple[int, int]
    stages: int
    rate: float
    parts: int = 1
    packs: tuple[bool, bool] = (False, False)

    @property
    def threads(self) -> int:
        return math.prod(self.warps) * WARP_SIZE


# A tuning record names a tile by its position.
_TENSOR_CORE_TILES = (
    Tile(128, 128, 64, (2, 2), 3, 1750),
    Tile(128, 256, 64, (2, 4), 3, 1790),
    Tile(128, 128, 32, (2, 2), 4, 1740),
    Tile(128, 64, 64, (2, 2), 4, 1460),
    Tile(64, 128, 64, (2, 2), 4, 1470),
    Tile(64, 64, 64, (2, 2), 4, 1220),
    Tile(32, 64, 64, (2, 2), 6, 880),
    Tile(16, 128, 64, (1, 4), 5, 680),
)
_SCALAR_TILES = (
    Tile(64, 128, 16, (2, 2), 3, 171),
    Tile(128, 128, 32, (4, 2), 3, 163),
    Tile(64, 128, 32, (2, 2), 2, 161),
    Tile(128, 128, 16, (4, 2), 3, 155),
    Tile(64, 64, 16, (2, 2), 3, 150),
    Tile(32, 64, 16, (2, 2), 4, 131),
    Tile(32, 32, 16, (2, 1), 4, 128),
    Tile(16, 128, 16, (1, 4), 4, 116),
)
_PACK_FROM, _PACK_UP_TO = 256, 1 << 28  # uses of each element, and elements
_HELD_ELEMENTS = 32  # that a thread may carry through registers


def choose_tiles(computation: Computation, product: Product) -> list[tuple[Any, Tile]]:
    """Each tile with the condition on M under which it runs. The last one's is True."""
    batch, rows, columns, depth = product.sizes
    others = constant(batch) or 8, *(constant(size) or _ASSUMED for size in (columns, depth))
    if constant(rows) is not None:
        return [(True, _best(computation, product, int(rows), *others))]
    unsplit = replace(computation, choice=replace(computation.choice, parts=1))  # M may be any size.
    found = [(True, _best(unsplit, product, _MANY_ROWS, *others))]
    for most, typical in reversed(_ROW_CLASSES):
        if (
            may_be_at_most(rows, most)
            and (tile := _best(computation, product, typical, *others)) != found[0][1]
        ):
            found.insert(0, (tirx.LE(rows, rows * 0 + most), tile))
    return found


def _best(
    computation: Computation, product: Product, rows: int, batch: int, columns: int, depth: int
) -> Tile:
    choice, sms = computation.choice, computation.arch.device.sm_count
    size = product.left.value.ty.dtype.itemsize
    tiles = _TENSOR_CORE_TILES if product.on_tensor_cores else _SCALAR_TILES

    slow = [not side.is_asynchronous for side in (product.left, product.right)]
    left, right = (
        product.on_tensor_cores and is_slow and other >= _PACK_FROM and batch * own * depth <= _PACK_UP_TO
        for is_slow, own, other in zip(slow, (rows, columns), (columns, rows), strict=True)
    )

    def fitted(tile: Tile) -> Tile:
        """Less deep, if much goes through registers, or two stages would not fit on every card."""
        carried = tile.rows * (slow[0] and not left) + tile.columns * (slow[1] and not right)
        held, least = carried * tile.depth // tile.threads, 32 if product.on_tensor_cores else 16
        too_large = 2 * (tile.rows + tile.columns) * tile.depth * size > 96 << 10
        if (held > _HELD_ELEMENTS or too_large or depth <= tile.depth // 2) and tile.depth > least:
            return fitted(replace(tile, depth=tile.depth // 2))
        return replace(tile, rate=tile.rate / 4) if held > _HELD_ELEMENTS else tile

    def nanos(tile: Tile) -> float:
        blocks = batch * -(-rows // tile.rows) * -(-columns // tile.columns) * tile.parts
        each, steps = -(-blocks // sms), -(-depth // (tile.depth * tile.parts)) * tile.depth
        busy = 1 if each * tile.threads >= 256 else 0.85  # A lone block of four warps cannot hide latencies.
        arithmetic = each * tile.rows * tile.columns * steps / (tile.rate * busy)
        read = batch * (rows + columns) * depth * size
        memory = (
            read
            / (_READ_RATE * min(blocks, sms))
            / (2 if read < computation.arch.device.l2_bytes * 0.75 else 1)
        )
        partials = batch * rows * columns * tile.parts * 4 / (_PARTIALS_RATE * sms) + _LAUNCH_NANOS
        overlapped = max(arithmetic, memory) + min(arithmetic, memory) / 4
        return overlapped + each * _BLOCK_NANOS + partials * (tile.parts > 1)

    splits = [choice.parts] if choice.parts else [n for n in _PARTS if n == 1 or depth >= 128 * n]
    candidates = tiles if choice.tile is None else [tiles[choice.tile]]
    return min(
        (replace(fitted(tile), parts=parts, packs=(left, right)) for tile in candidates for parts in splits),
        key=nanos,
    )
