"""How a block shares out products that it makes by mma. These are heuristics."""

from dataclasses import dataclass

from ...compute.computation import Computation, power_of_two, unsuited
from ...core.arch import REGISTER_BYTES_PER_SM, WARP_SIZE
from ...ir.nodes import loads_in
from .chunks import length_of
from .match import Products

QUAD, QUADS = 4, 8  # lanes that share a row of mma's operands, and such groups in a warp

_THREADS = 256
_MOST_TURNS = 2  # with one vector; beyond that, a thread loops
_HELD_CHUNKS = 8  # in a thread, with one vector
_BLOCK_WEIGHTS = 1 << 16  # with several vectors
_REGISTERS, _FEW_REGISTERS, _MOST_REGISTERS = 128, 80, 255  # of a thread
_MOST_RESIDENT = 16  # blocks on an SM of any target


@dataclass(frozen=True)
class MmaConfig:
    """A block has `groups` of `span` threads. A thread takes `turns` chunks of a row on each of `trips` trips.

    Attributes:
        rows: Those of a group, over all of a part's products.
        registers: What a thread may use. Left to itself, the assembler saves some by loading late.
    """

    groups: int
    span: int
    turns: int
    trips: int
    rows: int
    registers: int

    @property
    def threads(self) -> int:
        return self.groups * self.span

    @property
    def resident(self) -> int:
        return min(REGISTER_BYTES_PER_SM // 4 // (self.threads * self.registers), _MOST_RESIDENT)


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
        warps = min(-(-chunks // QUAD), _THREADS // WARP_SIZE)
        return MmaConfig(1, warps * WARP_SIZE, -(-chunks // (warps * QUAD)), 1, each, _MOST_REGISTERS)
    import os

    if knob := os.environ.get("MA_D"):
        groups, threads, turns, each, regs = map(int, knob.split(","))
        return MmaConfig(groups, threads, turns, -(-chunks // (threads * turns)), each, regs)
    if chunks > _THREADS * _MOST_TURNS:
        if products.norm:
            raise unsuited("a block cannot hold the row of its norm")
        span = _THREADS // 2
        return MmaConfig(1, span, 1, -(-chunks // span), _HELD_CHUNKS, _REGISTERS)
    spans = [n for n in (_THREADS, 128, 64, WARP_SIZE) if chunks <= n * _MOST_TURNS]
    span = min(spans, key=lambda n: -chunks % n)
    turns = -(-chunks // span)
    groups = int(os.environ.get("MA_T", _THREADS)) // span if products.norm else 1
    filling = power_of_two(rows * 100 // (sms * groups * int(os.environ.get("MA_BPS", 100))) + 1) // 2
    each = max(min(int(os.environ.get("MA_HELD", _HELD_CHUNKS)) // turns, filling), 2 * pair)
    is_light = (
        each * turns <= _HELD_CHUNKS
        and turns == 1
        and len(loads_in(first.packing.value)) < int(os.environ.get("MA_LIGHT", 2))
    )
    return MmaConfig(groups, span, turns, 1, each, _FEW_REGISTERS if is_light else _REGISTERS)
