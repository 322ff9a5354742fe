"""How a block that multiplies by wgmma shares out its warps, registers and shared memory.

These are heuristics: they never decide whether code is right.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from ...compute.computation import unsuited
from ...core.arch import REGISTER_BYTES_PER_SM, WARPGROUP, Arch

BARRIER_BYTES, _TILE_ALIGNMENT = 1024, 1024
SHORT_K = 1024  # up to which finishing the results can take longer than their products
_CHUNK = 64  # columns of results in one slot of their ring
_LEAST_STAGES, _USUAL_STAGES = 3, 8
_LONG_LOOP, _CLUSTER_LOOP = 24, 8  # trips, for another stage before any slots, and for a cluster

# Registers in a thread.
_MOST_TOTALS = {4: 128, 8: 64}  # for accumulators, by the number of finishing warps
_MANY_TOTALS = 96  # beyond which three finishing warps are better, if their work is light
_OTHER_REGISTERS = 40  # beside the accumulators
TF32_REGISTERS = 40  # for a held operand, and for an epilogue that no finishing warps take over
_TMA_REGISTERS, _CP_ASYNC_REGISTERS, _MOST_FETCHING, _LEAST_FINISHING = 32, 72, 104, 64
_LIGHT_FETCHING, _HEAVY_FETCHING = 24, 56  # where the other warps can use all that are left


def stage_bytes(sizes: Iterable[float]) -> int:
    """The room that tiles of so many bytes take in a ring, where each is aligned."""
    return sum(int(size + -size % _TILE_ALIGNMENT) for size in sizes)


def chunk_of(columns: int) -> int:
    return math.gcd(columns, _CHUNK)


@dataclass(frozen=True)
class Roles:
    """A block's warps.

    Attributes:
        groups: The warpgroups that multiply.
        stages: Those of a loop's ring. With 0, each ring gets what room there is.
        finishers: The warps that store results, which they get in chunks of columns through `slots` stages.
            Without any, those that multiply do it.
        fetchers: The warps that fill the rings.
        runners: A further one that fetches just the rows of a loop's products, into a ring of their own. If
            those are weights, it need not wait for the kernel before.
        registers: For a thread that multiplies, finishes and fetches. Zeros if all keep their first share.
        cluster: How many blocks, adjacent along the rows, share the operand of their columns.
    """

    groups: int
    stages: int = 0
    finishers: int = 0
    slots: int = 0
    fetchers: int = 1
    runners: int = 0
    registers: tuple[int, int, int] = (0, 0, 0)
    cluster: int = 1

    @property
    def warps(self) -> int:
        return 4 * self.groups + self.finishers + self.fetchers + self.runners

    @property
    def registers_at_launch(self) -> int:
        return min(REGISTER_BYTES_PER_SM // 4 // (-(-self.warps // 4) * WARPGROUP) // 8 * 8, 248)

    @property
    def widest(self) -> int:
        """The most columns in one wgmma. The assembler holds it to a thread's registers at launch."""
        return 256 if self.registers_at_launch >= 160 else 192 if self.registers_at_launch >= 128 else 128


@dataclass(frozen=True, kw_only=True)
class ProductLoop:
    """A task that is one loop of products, and then stores its results.

    Attributes:
        totals: A thread's registers for accumulators.
        registers: Those that it needs for an operand.
        stage: The bytes of one trip's tiles.
        staged: The 16-bit words of each result that can go to finishing warps, or 0.
        finish: About how many instructions each result then takes.
        is_gathered: cp.async fetches an operand.
        may_share: Two blocks could share the operand of their columns.
        streams: Its rows are weights for a few tokens, so that it only waits for them to arrive.
    """

    rows: int
    columns: int
    groups: int
    trips: int
    totals: int
    registers: int
    stage: int
    staged: int
    finish: int
    is_gathered: bool
    may_share: bool
    streams: bool = False


def for_products(arch: Arch, loop: ProductLoop, finishers: int) -> Roles:
    """The roles, with about that many finishing warps if it has any. Raises Refusal if they do not fit."""
    if loop.totals > _MOST_TOTALS[finishers]:
        raise unsuited("a thread has too few registers for its part of the tile")
    roles = Roles(loop.groups, fetchers=4 if loop.is_gathered else 1)
    room = arch.opt_in_shared - BARRIER_BYTES
    chunk = chunk_of(loop.columns)
    if slot := loop.rows * chunk * 2 * loop.staged:
        # With a short K, the multiplying warps must not wait for a tile's stores.
        least = _LEAST_STAGES + 1 if loop.trips > _LONG_LOOP else _LEAST_STAGES
        slots = min(max(loop.columns // chunk, 2), max((room - least * loop.stage) // slot, 1))
        is_light = 2 * loop.finish < loop.trips and roles.fetchers == 1
        roles = replace(
            roles, slots=slots, finishers=3 if is_light and loop.totals > _MANY_TOTALS else finishers
        )
    # Two blocks that fit on one SM may be put there while another SM is still busy with the kernel before.
    alone = arch.device.shared_bytes_per_sm // 2 // loop.stage + 1
    stages = min((room - roles.slots * slot) // loop.stage, max(_USUAL_STAGES, alone))
    if stages < _LEAST_STAGES:
        raise unsuited(f"{_LEAST_STAGES} stages of its tiles do not fit in shared memory")
    needed = loop.totals + loop.registers + _OTHER_REGISTERS
    if needed > roles.registers_at_launch:
        roles = replace(roles, fetchers=4, finishers=-(-roles.finishers // 4) * 4)
        left = roles.registers_at_launch * roles.warps // 4 - needed * loop.groups
        fetching = _CP_ASYNC_REGISTERS if loop.is_gathered else _TMA_REGISTERS
        if not slot:
            fetching = min(left, _MOST_FETCHING) // 8 * 8
        if left - fetching < _LEAST_FINISHING * roles.finishers // 4 or fetching < _TMA_REGISTERS:
            raise unsuited("a thread has too few registers for its part of the tile")
        finishing = (left - fetching) * 4 // roles.finishers // 8 * 8 if slot else 0
        roles = replace(roles, registers=(needed, finishing, fetching))
    elif loop.streams and not loop.is_gathered and needed <= replace(roles, runners=1).registers_at_launch:
        roles = replace(roles, runners=1)
    pays = loop.columns >= 128 and loop.trips >= _CLUSTER_LOOP
    return replace(roles, stages=stages, cluster=2 if loop.may_share and pays else 1)


def for_any_work(groups: int, is_light: bool) -> Roles:
    """One warpgroup fetches, and gives the others what registers it can. With TMA alone, it `is_light`."""
    roles = Roles(groups, fetchers=4)
    if groups == 1:
        return roles
    fetching = _LIGHT_FETCHING if is_light else _HEAVY_FETCHING
    working = (roles.registers_at_launch * (groups + 1) - fetching) // groups // 8 * 8
    return replace(roles, registers=(working, 0, fetching))
