"""How a block shares out products that it makes by mma. These are heuristics."""

from dataclasses import dataclass

from ...compute.computation import Computation, power_of_two, unsuited
from ...core.arch import WARP_SIZE
from .chunks import length_of
from .match import Part, Products

QUAD, QUADS = 4, 8  # lanes that share a row of mma's operands, and such groups in a warp

_WARPS = 8
_MOST_TURNS = 2  # with one vector; beyond that, a thread loops
_HELD_CHUNKS = 16  # in a thread, with one vector
_BLOCK_WEIGHTS = 1 << 16  # with several vectors
_BLOCKS_PER_SM = 2  # that more rows in a block must leave


@dataclass(frozen=True)
class MmaConfig:
    """A thread takes `turns` chunks of a row at once, on each of `trips` trips.

    Attributes:
        rows: Those of a block, over all of a part's products.
    """

    threads: int
    turns: int
    trips: int
    rows: int

    def rows_of(self, part: Part) -> int:
        return self.rows // len(part.products)


def choose(computation: Computation, products: Products) -> MmaConfig:
    first = products.all[0]
    length = computation.count(products.columns)
    chunks = length // length_of(first)
    rows = sum(computation.count(part.rows) * len(part.products) for part in products.parts)
    sms = computation.arch.device.sm_count
    pair = max(len(part.products) for part in products.parts)
    if first.tokens:  # Each block reads all vectors, so this pays only if one wave takes all rows at once.
        each = 2 * QUADS * (pair if rows <= sms * 2 * QUADS else 2)
        if each * length > _BLOCK_WEIGHTS or rows > sms * each:
            raise unsuited("its matrices do not fit in the registers of one wave")
        warps = min(-(-chunks // QUAD), _WARPS)
        return MmaConfig(warps * WARP_SIZE, -(-chunks // (warps * QUAD)), 1, each)
    import os

    if knob := os.environ.get("MA_D"):
        threads, turns, each = map(int, knob.split(","))
        return MmaConfig(threads, turns, -(-chunks // (threads * turns)), each)
    most = _WARPS * WARP_SIZE
    if chunks > most * _MOST_TURNS:
        if products.norm:
            raise unsuited("a block cannot hold the row of its norm")
        threads = min((most // 2, most), key=lambda n: -chunks % n)
        return MmaConfig(threads, 1, -(-chunks // threads), _HELD_CHUNKS // 2)
    counts = [WARP_SIZE << i for i in range(_WARPS.bit_length()) if chunks <= WARP_SIZE * _MOST_TURNS << i]
    threads = min(reversed(counts), key=lambda n: -chunks % n)
    turns = -(-chunks // threads)
    held = int(os.environ.get("MA_HELD", _HELD_CHUNKS))
    filling = power_of_two(rows // (sms * int(os.environ.get("MA_BPS", _BLOCKS_PER_SM))) + 1) // 2
    return MmaConfig(threads, turns, 1, max(min(held // turns, filling), 2 * pair))
