"""Barriers of a block, of some of its warps, and of lanes in a warp."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tvm import ir

from ...ir.nodes import STORAGE_SYNC
from ..compiler import Code, Compiler, Gate, arguments, label_of, operation
from ..faults import Party, Site, fault, first_true, unsupported
from ..happens_before import Arrival
from ..threads import Threads
from ..values import Value, numpy_type
from .shuffles import members


def _divergent(threads: Threads, row: int, absent: int, site: Site, group: str) -> Exception:
    first = threads.party(row, "reaches it", site)
    parties = [first, first._replace(thread=absent, verb="does not")]
    advice = f"Every thread of the {group} must reach it together. Move it out of the condition or loop."
    return fault("divergent-barrier", "a divergent barrier", parties, advice)


def sync_block(threads: Threads, site: Site) -> None:
    wave, launch = threads.wave, threads.launch
    if threads.whole:
        blocks = np.arange(wave.blocks)
        # In a cluster other blocks may read shared memory, and no barrier orders an mbarrier's copies.
        if launch.cluster == 1 and not launch.order.agents:
            for memory in wave.shared:
                memory.watcher.settle()
    else:
        counts = np.bincount(threads.block)
        blocks = np.flatnonzero(counts)
        if (row := first_true(counts[threads.block] < launch.size)) is not None:
            absent = np.setdiff1d(np.arange(launch.size), threads.index[threads.block == threads.block[row]])
            raise _divergent(threads, row, int(absent[0]), site, "block")
    launch.order.sync_blocks(blocks + wave.first)


def require_whole_warps(threads: Threads, site: Site) -> None:
    missing = threads.lanes_existing & ~threads.lanes_present
    if (row := first_true(missing)) is not None:
        lane = int(missing[row] & -missing[row]).bit_length() - 1
        raise _divergent(threads, row, int(threads.index[row]) // 32 * 32 + lane, site, "warp")


@operation(STORAGE_SYNC, "tirx.cuda.cta_sync", "__syncthreads")
def _block_barrier(compiler: Compiler, call: ir.Call) -> Code:
    scope = call.args[0].value if label_of(call) == STORAGE_SYNC else "shared"
    site = compiler.site
    if scope == "warp":  # TVM emits nothing for it.
        return lambda _: None
    if not scope.startswith("shared"):
        raise unsupported(f"barriers of {scope} scope")
    compiler.needs(Gate.BLOCK)
    return lambda threads: sync_block(threads, site)


@operation("tirx.cuda.syncthreads_or", "tirx.cuda.syncthreads_and")
def _block_vote(compiler: Compiler, call: ir.Call) -> Code:
    compiler.needs(Gate.BLOCK)
    operand = compiler.value(call.args[0])
    site = compiler.site
    dtype = numpy_type(call.ty.dtype)
    count = np.any if label_of(call).endswith("or") else np.all

    def run(threads: Threads) -> Value:
        value = operand(threads).spread(threads.count)
        size = threads.launch.size
        threads.require_defined(value, "a vote", site)
        sync_block(threads, site)
        return Value(np.repeat(count(value.data.reshape(-1, size), 1), size).astype(dtype)[:, None])

    return run


def sync_lanes(threads: Threads, mask: Value, site: Site) -> None:
    masks = members(threads, mask, site)
    order = threads.launch.order
    whole = masks == threads.lanes_existing
    order.sync_warps(threads.actor[whole & (threads.lane == 0)] >> 6)
    groups = threads.warp << 32 | masks
    if not whole.all():
        for group in np.unique(groups[~whole]):
            order.sync_lanes(threads.actor[groups == group].tolist())


@operation("tirx.memaccess.sync_warp", "tirx.cuda.warp_sync", "__syncwarp")
def _warp_barrier(compiler: Compiler, call: ir.Call) -> Code:
    compiler.needs(Gate.WARP)
    given = [compiler.value(arg) for arg in arguments(call)]
    site = compiler.site

    def run(threads: Threads) -> None:
        sync_lanes(threads, given[0](threads) if given else Value(threads.lanes_existing[:, None]), site)

    return run


@dataclass
class _NamedBarrier:
    """One named barrier of one block: the arrivals of its previous round, and of the current one."""

    passed: list[tuple[Arrival, Party]] = field(default_factory=list)
    arrived: list[tuple[Arrival, Party]] = field(default_factory=list)
    sleepers: dict[int, Any] = field(default_factory=dict)
    count: int = 0


def arrive_at(threads: Threads, number: Value, count: Value | None, waits: bool, site: Site) -> None:
    """Warps arrive at a named barrier that takes `count` threads, by default the whole block."""
    require_whole_warps(threads, site)
    wave, order = threads.wave, threads.launch.order
    numbers = number.spread(threads.count).data[:, 0]
    counts = count.spread(threads.count).data[:, 0] if count else np.full(threads.count, order.warps * 32)
    for row in np.flatnonzero(threads.lane == 0):
        warp = int(threads.actor[row]) >> 6
        party = threads.party(row, "arrives", site)
        barrier = wave.state.setdefault(("barrier", threads.block[row], numbers[row]), _NamedBarrier())
        if not (0 <= numbers[row] < 16 and counts[row] > 0 and counts[row] % 32 == 0):
            advice = "Barriers are numbered 0 to 15, and count threads in multiples of 32."
            raise fault("divergent-barrier", "an illegal named barrier", [party], advice)
        # A warp that is not ordered after the last round could be counted in it instead.
        rivals = [p for a, p in barrier.passed if not order.follows(warp, a.warp, a.time)]
        rivals += [p for a, p in barrier.arrived if a.warp == warp or barrier.count != counts[row]]
        if rivals:
            what = f"two rounds of barrier {numbers[row]} may mix"
            advice = "Count every warp that arrives, and give each group of warps a number of its own."
            raise fault("divergent-barrier", what, [rivals[0], party], advice)
        barrier.arrived.append((order.arrive(warp), party))
        barrier.count = counts[row]
        if waits:
            barrier.sleepers[warp] = threads.ids[threads.warp == threads.warp[row]]
            wave.waiting[barrier.sleepers[warp]] = True
        if len(barrier.arrived) * 32 == barrier.count:
            order.depart(list(barrier.sleepers), [arrival for arrival, _ in barrier.arrived])
            for ids in barrier.sleepers.values():
                wave.wake(ids)
            barrier.passed, barrier.arrived, barrier.sleepers = barrier.arrived, [], {}


@operation("tirx.memaccess.sync_named", "tirx.cuda.warpgroup_sync")
def _named_barrier(compiler: Compiler, call: ir.Call) -> Code:
    compiler.needs(Gate.WARP)
    number, *count = map(compiler.value, call.args)
    site = compiler.site
    warpgroup = Value(np.array([[128]]))
    return lambda t: arrive_at(t, number(t), count[0](t) if count else warpgroup, True, site)
