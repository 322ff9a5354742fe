"""How a block shares out products that it makes by mma. These are heuristics."""

from dataclasses import dataclass

from ...compute.computation import Computation, power_of_two, unsuited
from ...core.arch import REGISTER_BYTES_PER_SM, WARP_SIZE
from ...ir.nodes import loads_in
from .chunks import length_of, sharing_a_row
from .match import Products

QUAD, QUADS = 4, 8  # lanes that share a row of mma's operands, and such groups in a warp

_THREADS = 256
_SPANS = _THREADS, 128, 64, WARP_SIZE
_REGISTERS, _FEW_REGISTERS, _FEWEST_REGISTERS, _MOST_REGISTERS = 128, 80, 64, 255  # of a thread
_MOST_RESIDENT = 16  # blocks on an SM of any target
_BLOCK_WEIGHTS = 1 << 16  # with several vectors
# With one vector, the chunks that a thread takes of one row at once, and of all its rows.
_PLAIN_TURNS, _PLAIN_CHUNKS, _FEW_PLAIN_CHUNKS = 8, 16, 12
_PACKED_TURNS, _PACKED_CHUNKS = 2, 8
_MANY_BLOCKS = 16  # for each SM, from which more resident blocks pay for fewer registers


@dataclass(frozen=True)
class MmaConfig:
    """A block has `groups` of `span` threads. Each takes `turns` chunks of a row on each of `trips` trips.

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


@dataclass(frozen=True)
class _Sizes:
    """`rows` are those of all products, and `pair` is 2 if a part has two."""

    rows: int
    length: int
    chunks: int
    pair: int
    sms: int


def choose(computation: Computation, products: Products) -> MmaConfig:
    first, length = products.all[0], computation.count(products.columns)
    rows = sum(computation.count(part.rows) * len(part.products) for part in products.parts)
    pair = max(len(part.products) for part in products.parts)
    sizes = _Sizes(rows, length, length // length_of(first), pair, computation.arch.device.sm_count)
    if first.tokens:
        return _for_tokens(sizes)
    if first.packing:
        return _for_packed(sizes, bool(products.norm), len(loads_in(first.packing.value)))
    return _for_plain(sizes)


def _for_tokens(sizes: _Sizes) -> MmaConfig:
    """Each block reads all the vectors, so this pays only if one wave takes all rows at once."""
    each = 2 * QUADS * (sizes.pair if sizes.rows <= sizes.sms * 2 * QUADS else 2)
    if each * sizes.length > _BLOCK_WEIGHTS or sizes.rows > sizes.sms * each:
        raise unsuited("its matrices do not fit in the registers of one wave")
    warps = min(-(-sizes.chunks // QUAD), _THREADS // WARP_SIZE)
    return MmaConfig(1, warps * WARP_SIZE, -(-sizes.chunks // (warps * QUAD)), 1, each, _MOST_REGISTERS)


def _for_plain(sizes: _Sizes) -> MmaConfig:
    """A matrix that is small enough gets one or two blocks for each SM, and waits in their registers."""
    span, turns = sharing_a_row(sizes.chunks, _SPANS, _PLAIN_TURNS // sizes.pair)
    groups, step = _THREADS // span, 2 * sizes.pair
    filling = (-(-sizes.rows // (sizes.sms * blocks * groups * step)) * step for blocks in (1, 2))
    streaming = max(_FEW_PLAIN_CHUNKS // turns // step, 1) * step
    each = next((n for n in filling if n * turns <= _PLAIN_CHUNKS), streaming)
    is_light = each * turns <= _FEW_PLAIN_CHUNKS and turns * (each + 1) <= _PLAIN_CHUNKS
    return MmaConfig(groups, span, turns, 1, each, _FEW_REGISTERS if is_light else _REGISTERS)


def _for_packed(sizes: _Sizes, has_norm: bool, others: int) -> MmaConfig:
    """`others` counts a weight's loads besides its number, each of which takes registers."""
    if sizes.chunks > _THREADS * _PACKED_TURNS and not has_norm:
        span = _THREADS // 2
        return MmaConfig(1, span, 1, -(-sizes.chunks // span), _PACKED_CHUNKS, _REGISTERS)
    span, turns = sharing_a_row(sizes.chunks, _SPANS, _PACKED_TURNS)
    groups = _THREADS // span if has_norm else 1
    filling = power_of_two(sizes.rows // (sizes.sms * groups) + 1) // 2
    each = max(min(_PACKED_CHUNKS // turns, filling), 2 * sizes.pair)
    if turns > 1 or (
        others > 1 and (has_norm or sizes.rows * span < sizes.sms * _MANY_BLOCKS * each * _THREADS)
    ):
        return MmaConfig(groups, span, turns, 1, each, _REGISTERS)
    if others > 1:
        return MmaConfig(groups, span, turns, 1, max(each // 2, 2 * sizes.pair), _FEWEST_REGISTERS)
    return MmaConfig(groups, span, turns, 1, each, _FEW_REGISTERS)
