"""Which tile a matmul gets on sm_90a, and how a block's warps, registers and shared memory are shared out.

These are heuristics: they never decide whether code is right. Costs are in cycles of an H100's SM.
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, replace

from ...core.arch import REGISTER_BYTES_PER_SM, WARPGROUP
from ...core.choices import MMA_TILES, Choice
from ...core.decisions import Refusal
from ..computation import Computation, unsuited

# Rows, columns, and whether the rows run along N. A tuning record names a tile by its position.
TILES = (
    *(
        (rows, columns, False)
        for rows, columns in ((128, 256), (256, 128), (128, 192), (128, 128), (128, 96))
    ),
    *((rows, columns, False) for rows, columns in ((128, 64), (256, 64), (64, 128), (64, 64), (64, 32))),
    *((rows, columns, True) for rows, columns in ((128, 256), (128, 192), (128, 128), (256, 64), (128, 64))),
    *(
        (rows, columns, True)
        for rows, columns in ((64, 64), (128, 32), (256, 32), (256, 16), (128, 16), (64, 16))
    ),
    (256, 16, False),
)
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_USUAL_STAGES, _BARRIER_BYTES, _CHUNK = 8, 1024, 64
_FMAS, _L2_BYTES, _SHARED_BYTES, _DRAM_BYTES = 2048, 52, 168, 13  # in a cycle, for each SM
_START, _TILE, _HANDOVER, _SECOND_KERNEL = 3000, 400, 500, 4000
_SHORT_K = 1024  # up to which finishing the results can take longer than their products
_UNPACKED = 32  # weights in a cycle


@dataclass(frozen=True)
class Work:
    """What the choice depends on. Pairs are for the left operand and the right.

    Attributes:
        sums: 2 for a gated pair, whose right operands differ.
        bits: Of each element, as it is stored.
        gathered: Whether cp.async fetches it.
        unpacked: The operand that goes through registers, if one does.
        staged: The 16-bit values for each result that pass through shared memory, or 0.
        finish: About how many instructions each result then takes.
    """

    batch: int
    m: int
    n: int
    k: int
    sums: int
    bits: tuple[int, int]
    gathered: tuple[bool, bool]
    unpacked: int | None
    staged: int
    finish: int

    @property
    def is_fp8(self) -> bool:
        return self.unpacked is None and self.bits[0] == 8


@dataclass(frozen=True)
class HopperConfig:
    """A block computes tiles of `rows` by `columns`, one after another. If `swapped`, rows run along N.

    Attributes:
        groups: The warpgroups that multiply.
        finishers: The warps that store results, which they get in chunks of columns through `slots` stages.
            Without any, those that multiply do it.
        fetchers: The warps that fill the operands' ring.
        registers: Those of the three roles, or zeros if all keep what they start with.
        cluster: How many blocks, adjacent along the rows, share the operand of their columns.
    """

    rows: int
    columns: int
    swapped: bool
    k: int
    groups: int
    splits: int
    stages: int = 0
    finishers: int = 0
    slots: int = 0
    fetchers: int = 1
    registers: tuple[int, int, int] = (0, 0, 0)
    cluster: int = 1

    @property
    def chunk(self) -> int:
        return math.gcd(self.columns, _CHUNK)

    @property
    def warps(self) -> int:
        return 4 * self.groups + self.finishers + self.fetchers

    @property
    def registers_at_launch(self) -> int:
        return min(REGISTER_BYTES_PER_SM // 4 // (-(-self.warps // 4) * WARPGROUP) // 8 * 8, 248)

    @property
    def widest(self) -> int:
        """The assembler refuses an instruction that needs more registers than a thread starts with."""
        return 256 if self.registers_at_launch >= 160 else 192 if self.registers_at_launch >= 128 else 128


def choose(computation: Computation, work: Work, choice: Choice) -> HopperConfig:
    asked = [TILES[choice.tile - MMA_TILES]] if choice.tile is not None else []
    counts = [choice.parts] if choice.parts else [s for s in _SPLITS if s == 1 or work.k >= 512 * s]
    for tiles in (asked, TILES):
        configs = []
        for tile in tiles:
            for splits in counts if work.sums == 1 else [1]:
                for finishers in (4, 8) if work.k <= _SHORT_K else (4,):
                    with contextlib.suppress(Refusal):
                        configs.append(_fitted(computation, work, *tile, splits, finishers))
        if configs:
            return min(configs, key=lambda config: _cycles(computation, work, config))
    raise unsuited("no tile for wgmma fits")


def _fitted(
    computation: Computation, work: Work, rows: int, columns: int, swapped: bool, splits: int, finishers: int
) -> HopperConfig:
    order, unpacks = -1 if swapped else 1, work.unpacked is not None
    groups = min(rows // 64, 4 if unpacks and columns <= 32 else 2)
    held = rows // groups * columns // WARPGROUP * work.sums * (2 if work.is_fp8 else 1)
    if held > 512 // finishers or (unpacks and work.unpacked != swapped):
        raise unsuited("the tile does not suit it")
    k = (256 if columns <= 64 else 128 if columns <= 128 else 64) if unpacks else 1024 // work.bits[0]
    config = HopperConfig(rows, columns, swapped, k, groups, splits, fetchers=4 if any(work.gathered) else 1)
    m, n = (rows, columns)[::order]
    stage = sum(
        -(-lines * k * bits // 8192) * 1024 for lines, bits in zip((m, n * work.sums), work.bits, strict=True)
    )
    stage += 8192 * unpacks * (1 + (rows > 128)) // 2 * work.sums  # for scales and zero points
    room, chunks = computation.arch.opt_in_shared - _BARRIER_BYTES, columns // config.chunk
    slot, steps = rows * config.chunk * 2 * work.staged * (splits == 1), -(-work.k // (k * splits))
    if slot:
        # With a short K, the multiplying warps must not wait for a tile's stores.
        least = 4 if steps > 24 else 3
        slots = min(max(chunks, 2), max((room - least * stage) // slot, 1))
        is_light = work.finish * 16 < steps * 8 and config.fetchers == 1
        config = replace(config, slots=slots, finishers=3 if is_light and held > 96 else finishers)
    # Two blocks that fit on one SM may be put there while another SM is still busy with the kernel before.
    alone = computation.arch.device.shared_bytes_per_sm // 2 // stage + 1
    stages = min((room - config.slots * slot) // stage, max(_USUAL_STAGES, alone))
    if stages < 3:
        raise unsuited("the tile does not suit it")
    needed = held + 40 + 32 * unpacks * (rows // groups // 64)
    if needed > config.registers_at_launch:
        config = replace(config, fetchers=4, finishers=-(-config.finishers // 4) * 4)
        left = config.registers_at_launch * config.warps // 4 - needed * groups
        fetching = (72 if any(work.gathered) else 32) if slot else min(left, 104) // 8 * 8
        if left - fetching < 16 * config.finishers or fetching < 32:
            raise unsuited("the tile does not suit it")
        finishing = (left - fetching) * 4 // config.finishers // 8 * 8 if slot else 0
        config = replace(config, registers=(needed, finishing, fetching))
    down = -(-(work.m, work.n)[swapped] // rows)
    is_shared = (
        down % 2 == 0 and columns >= 128 and not work.gathered[not swapped] and computation.may_cluster
    )
    return replace(config, stages=stages, cluster=2 if is_shared and steps >= 8 else 1)


def _cycles(computation: Computation, work: Work, config: HopperConfig) -> float:
    sms, (m, n) = (
        computation.arch.device.sm_count,
        (config.rows, config.columns)[:: -1 if config.swapped else 1],
    )
    tiles = work.batch * -(-work.m // m) * -(-work.n // n) * config.splits
    sizes = [lines * config.k * bits / 8 for lines, bits in zip((m, n * work.sums), work.bits, strict=True)]
    results, sides = m * n * work.sums, (config.swapped, not config.swapped)
    fetched = sum(size * (1.5 if slow else 1) for size, slow in zip(sizes, work.gathered, strict=True))
    fetched -= sizes[sides[1]] * (config.cluster > 1) / 4
    in_shared = sum(sizes) + sizes[sides[0]] + sizes[sides[1]] * config.rows / 64
    costs = [results * config.k / _FMAS / (1 + work.is_fp8), fetched / _L2_BYTES, in_shared / _SHARED_BYTES]
    if work.unpacked is not None:
        costs.append(config.rows * work.sums * config.k / _UNPACKED * (1, 1.8, 1.2, 1, 1)[config.groups])
    step = max(costs) + sum(costs) / 16 + 40 / config.groups
    multiply = -(-work.k // (config.k * config.splits)) * step + _TILE
    finish = m * n * (work.finish / 80 + 0.06) if config.finishers else results * (work.finish / 100 + 0.2)
    finish += _HANDOVER * config.columns // config.chunk * bool(config.finishers)
    finish *= 0.6 if config.finishers > 4 else 1
    each = max(multiply, finish) + results / 80 if config.finishers else multiply + finish
    busy = -(-tiles // sms) * each + min(multiply, finish) * bool(config.finishers)
    moved = work.batch * work.k * (work.m * work.bits[0] + work.n * work.sums * work.bits[1]) / 8
    moved *= moved > computation.arch.device.l2_bytes / 2 and not any(work.gathered)
    partials = work.batch * work.m * work.n * config.splits * 4 / (_DRAM_BYTES * sms) + _SECOND_KERNEL
    memory = moved / (_DRAM_BYTES * sms) * (sms / min(tiles, sms)) ** 0.2  # Idle SMs cost a little bandwidth.
    return _START + max(busy, memory) + min(busy, memory) / 8 + partials * (config.splits > 1)
