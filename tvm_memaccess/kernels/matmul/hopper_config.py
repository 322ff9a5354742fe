"""Which tile a matmul gets on sm_90a, and among how many blocks K is split.

These are heuristics: they never decide whether code is right. Costs are in cycles of an H100's SM.
"""

import contextlib
import itertools
from dataclasses import dataclass, field, replace

from ...compute.computation import Computation, unsuited
from ...compute.plans import CLOCK
from ...core.arch import WARPGROUP
from ...core.choices import MMA_TILES, Choice
from ...core.decisions import Refusal
from ...tile.parts.panels import WGMMA_ROWS
from ...tile.planning.roles import (
    SHORT_K,
    TF32_REGISTERS,
    ProductLoop,
    Roles,
    chunk_of,
    for_products,
    stage_bytes,
)
from .config import SPLITS

# Rows, columns, and whether the rows run along N. A tuning record names a tile by its position.
TILES = (
    *((*shape, False) for shape in ((128, 256), (256, 128), (128, 192), (128, 128), (128, 96))),
    *((*shape, False) for shape in ((128, 64), (256, 64), (64, 128), (64, 64), (64, 32))),
    *((*shape, True) for shape in ((128, 256), (128, 192), (128, 128), (256, 64), (128, 64))),
    *((*shape, True) for shape in ((64, 64), (128, 32), (256, 32), (256, 16), (128, 16), (64, 16))),
    (256, 16, False),
)
_FEW_TOKENS = 64
_LEAST_SPLIT_K = 512  # for each of the blocks that share K
_LONGER_K = 4  # For each load of a float32 epilogue, finishing warps pay with this many more short Ks.
_LINE_BYTES = 128  # of an operand's tile
_SCALE_BYTES = 4096  # of scales and zero points, for 128 rows of a stage
_NORM_COPIES = 2  # further tiles in the registers of a kernel with a norm
_UNPACKING_REGISTERS = 32  # for each 64 rows

# What an SM does in a cycle.
_FMAS, _UNPACKED_WEIGHTS, _HELD_ELEMENTS = 2048, 32, 8
_L2_BYTES, _SHARED_BYTES, _DRAM_BYTES = 52, 168, 13
_FINISHER_INSTRUCTIONS, _MULTIPLIER_INSTRUCTIONS = 80, 100  # of the epilogue, by the warps that run it
_STAGED_RESULTS = 80  # that the multiplying warps put in the ring

# Fixed costs, in cycles.
_START, _TILE, _STEP, _HANDOVER, _SECOND_KERNEL = 3000, 400, 40, 500, 4000
_FINISHER_STORE, _MULTIPLIER_STORE, _MULTIPLIER_LOAD = 0.06, 0.2, 0.7  # of one result

# Factors on costs.
_CP_ASYNC_FACTOR = 1.5  # against TMA
_MULTICAST_SAVING = 1 / 4  # of the operand that a cluster shares
_UNPACKING_FACTOR = {1: 1.8, 2: 1.2, 4: 1}  # by the number of multiplying warpgroups
_BYTES_FACTOR = 1.5  # for unpacking 8 bits, against 4
_NORM_FACTOR = 0.35  # A norm makes all its loads first, and its steps share their arithmetic.
_EIGHT_FINISHERS_FACTOR = 0.6
_STEP_EXPOSED, _KERNEL_EXPOSED = 1 / 16, 1 / 8  # the share of overlapped costs that is not hidden
_IDLE_EXPONENT = 0.2  # Idle SMs cost a little bandwidth.


@dataclass(frozen=True)
class MatmulTraits:
    """What the choice of a tile needs to know of a matmul. Pairs are for the left operand and the right.

    Attributes:
        sums: 2 for a gated pair, whose right operands differ.
        bits: Of each element, as it is stored.
        gathered: Whether cp.async fetches it.
        unpacked: The quantised operand, which goes through registers.
        wraps: What its tile must divide, in rows and along K.
        held: The TF32 operand that goes through registers.
        staged: The 16-bit words of each result that can pass through shared memory, or 0.
        finish: About how many instructions each result then takes.
        loads: For a float32 result, how many loads the epilogue makes for each. Finishing warps are optional.
        is_normed: Its rows are reduced, so a tile must hold them whole.
        has_segments: Tiles that are neighbours along M may have different right operands.
    """

    batch: int
    m: int
    n: int
    k: int
    sums: int
    bits: tuple[int, int]
    gathered: tuple[bool, bool]
    unpacked: int | None
    wraps: tuple[int, ...]
    held: int | None
    staged: int
    finish: int
    loads: float | None
    is_normed: bool
    has_segments: bool

    @property
    def is_fp8(self) -> bool:
        return self.unpacked is None and self.bits[0] == 8


@dataclass(frozen=True)
class HopperConfig:
    """A block computes tiles of `rows` by `columns`, one after another. If `swapped`, rows run along N.

    `nanos` is the estimate for that kernel, without its launch.
    """

    rows: int
    columns: int
    swapped: bool
    k: int
    splits: int
    roles: Roles
    nanos: float = field(default=0, compare=False)

    @property
    def m_by_n(self) -> tuple[int, int]:
        return (self.columns, self.rows) if self.swapped else (self.rows, self.columns)


def choose(computation: Computation, work: MatmulTraits, choice: Choice) -> HopperConfig:
    asked = [TILES[choice.tile - MMA_TILES]] if choice.tile is not None else []
    counts = [choice.parts] if choice.parts else [s for s in SPLITS if s == 1 or work.k >= _LEAST_SPLIT_K * s]
    if work.sums > 1 or work.is_normed:
        counts = [1]
    finishing: tuple[int, ...] = (4, 8) if work.k <= SHORT_K else (4,)
    if work.staged and work.loads is not None:
        finishing = (*finishing, 0) if work.k <= SHORT_K * (1 + work.loads * _LONGER_K) else (0,)
    for tiles in (asked, TILES):
        configs = []
        for tile, splits, finishers in itertools.product(tiles, counts, finishing):
            with contextlib.suppress(Refusal):
                configs.append(_fitted(computation, work, *tile, splits, finishers))
        if configs:
            best = min(configs, key=lambda config: _cycles(computation, work, config))
            alone = _cycles(computation, work, best) - _START - _summing_cycles(computation, work, best)
            return replace(best, nanos=alone / CLOCK)
    raise unsuited("no tile for wgmma fits")


def _fitted(
    computation: Computation,
    work: MatmulTraits,
    rows: int,
    columns: int,
    swapped: bool,
    splits: int,
    finishers: int,
) -> HopperConfig:
    unpacks = work.unpacked is not None
    groups = min(rows // WGMMA_ROWS, 4 if unpacks and columns <= 32 else 2)
    if (not swapped) in (work.unpacked, work.held) or (work.is_normed and (swapped or columns < work.n)):
        raise unsuited("the tile does not suit it")
    k = 8 * _LINE_BYTES // work.bits[0]
    if unpacks:
        k = min(256 if columns <= 64 else 128 if columns <= 128 else 64, 8 * _LINE_BYTES // min(work.bits))
        if work.wraps[0] % rows or work.wraps[1] % k:
            raise unsuited("a tile would have two parts of the weights")
    config = HopperConfig(rows, columns, swapped, k, splits, Roles(groups))
    stage = stage_bytes(_operand_bytes(work, config))
    staged = work.staged if splits == 1 and finishers else 0
    registers = TF32_REGISTERS if work.bits[0] == 32 and (work.held is not None or not staged) else 0
    if work.is_normed:
        registers += rows // groups * columns // WARPGROUP * _NORM_COPIES
    if unpacks:
        stage += _SCALE_BYTES * -(-rows // 128) * work.sums
        registers += _UNPACKING_REGISTERS * (rows // groups // WGMMA_ROWS)
    down = -(-(work.n if swapped else work.m) // rows)
    are_alike = down % 2 == 0 and (swapped or not work.has_segments)
    loop = ProductLoop(
        rows=rows,
        columns=columns,
        groups=groups,
        trips=-(-work.k // (k * splits)),
        totals=rows // groups * columns // WARPGROUP * work.sums * (2 if work.is_fp8 else 1),
        registers=registers,
        stage=stage,
        staged=staged,
        finish=work.finish,
        is_gathered=any(work.gathered),
        may_share=computation.may_cluster and are_alike and not work.gathered[not swapped],
        streams=swapped and work.m <= columns <= _FEW_TOKENS and not work.has_segments,
    )
    return replace(config, roles=for_products(computation.arch, loop, finishers or 4))


def _operand_bytes(work: MatmulTraits, config: HopperConfig) -> list[int]:
    """The bytes of the left operand in one stage, and of the right ones."""
    m, n = config.m_by_n
    return [lines * config.k * bits // 8 for lines, bits in zip((m, n * work.sums), work.bits, strict=True)]


def _step_cycles(work: MatmulTraits, config: HopperConfig) -> float:
    """The time for one stage. Its products, fetches, shared-memory traffic and unpacking overlap."""
    sizes = _operand_bytes(work, config)
    of_rows, of_columns = sizes[::-1] if config.swapped else sizes
    fetched = sum(x * (_CP_ASYNC_FACTOR if slow else 1) for x, slow in zip(sizes, work.gathered, strict=True))
    if config.roles.cluster > 1:
        fetched -= of_columns * _MULTICAST_SAVING
    in_shared = sum(sizes) + of_rows + of_columns * config.rows / WGMMA_ROWS
    products = config.rows * config.columns * work.sums * config.k
    bits = 16 if work.unpacked is not None else work.bits[0]
    costs = [products / _FMAS * bits / 16, fetched / _L2_BYTES, in_shared / _SHARED_BYTES]
    if work.unpacked is not None:
        weights = config.rows * work.sums * config.k
        costs.append(
            weights
            / _UNPACKED_WEIGHTS
            * (_BYTES_FACTOR if min(work.bits) > 4 else 1)
            * _UNPACKING_FACTOR[config.roles.groups]
        )
    if work.held is not None:
        costs.append(config.rows * work.sums * config.k / _HELD_ELEMENTS)
    return max(costs) + sum(costs) * _STEP_EXPOSED + _STEP / config.roles.groups


def _cycles(computation: Computation, work: MatmulTraits, config: HopperConfig) -> float:
    sms = computation.arch.device.sm_count
    m, n = config.m_by_n
    tiles = work.batch * -(-work.m // m) * -(-work.n // n) * config.splits
    waves = -(-tiles // sms)
    results = m * n * work.sums
    multiply = -(-work.k // (config.k * config.splits)) * _step_cycles(work, config) + _TILE
    if config.roles.finishers:
        words = 1 if work.loads is None else 2
        finish = m * n * (work.finish / _FINISHER_INSTRUCTIONS + _FINISHER_STORE * words)
        finish += _HANDOVER * config.columns // chunk_of(config.columns)
        finish *= _EIGHT_FINISHERS_FACTOR if config.roles.finishers > 4 else 1
        busy = waves * (max(multiply, finish) + results * words / _STAGED_RESULTS) + min(multiply, finish)
    else:
        each = work.finish / _MULTIPLIER_INSTRUCTIONS + _MULTIPLIER_STORE
        each += (work.loads or 0) * _MULTIPLIER_LOAD if config.splits == 1 else 0
        each *= _NORM_FACTOR if work.is_normed else 1
        busy = waves * (multiply + results * each)
    moved = work.batch * work.k * (work.m * work.bits[0] + work.n * work.sums * work.bits[1]) / 8
    memory = 0.0
    if moved > computation.arch.device.l2_bytes / 2 and not any(work.gathered):
        memory = moved / (_DRAM_BYTES * sms) * (sms / min(tiles, sms)) ** _IDLE_EXPONENT
    cycles = _START + max(busy, memory) + min(busy, memory) * _KERNEL_EXPOSED
    return cycles + _summing_cycles(computation, work, config)


def _summing_cycles(computation: Computation, work: MatmulTraits, config: HopperConfig) -> float:
    """Of the kernel that adds up the parts of K."""
    size = work.batch * work.m * work.n * config.splits * 4
    return (
        size / (_DRAM_BYTES * computation.arch.device.sm_count) + _SECOND_KERNEL if config.splits > 1 else 0
    )
