"""What the lanes of a warp do together: barriers, shuffles, votes, reductions and elections."""

import functools
from typing import Any

import numpy as np

from ....ir.tvm_ptx import Instruction
from ...compiler import Code, Compiler, Gate
from ...threads import Threads
from ...values import Value, computed
from .. import barriers, shuffles
from .registers import element_type, models, reader, sources, writer

_REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@models(*(f"{word}_{form}" for word in ("bar", "barrier") for form in ("sync", "sync_count", "arrive")))
def _barrier(compiler: Compiler, instruction: Instruction) -> Code:
    compiler.needs(Gate.WARP)
    number, *count = (compiler.value(args[0]) for args in instruction.operands.values())
    waits = "sync" in instruction.name
    site = compiler.site
    return lambda t: barriers.arrive_at(t, number(t), count[0](t) if count else None, waits, site)


@models("bar_warp_sync")
def _warp_barrier(compiler: Compiler, instruction: Instruction) -> Code:
    compiler.needs(Gate.WARP)
    mask = reader(compiler, instruction, "membermask")
    site = compiler.site
    return lambda threads: barriers.sync_lanes(threads, mask(threads), site)


@models("shfl_sync", "shfl_sync_p")
def _shuffle(compiler: Compiler, instruction: Instruction) -> Code:
    compiler.needs(Gate.WARP)
    site = compiler.site
    mode = instruction.modifiers["mode"]
    value, operand, packed, mask = sources(compiler, instruction)
    writers = [writer(compiler, instruction, name) for name in instruction.results]

    def run(threads: Threads) -> None:
        lane = threads.lane
        b, c = (code(threads).data[:, 0].astype(np.int64) for code in (operand, packed))
        b, segment = b & 31, c >> 8 & 31
        limit = lane & segment | c & 31 & ~segment
        source = {"up": lane - b, "down": lane + b, "bfly": lane ^ b}.get(mode, lane & segment | b & ~segment)
        in_range = source >= limit if mode == "up" else source <= limit
        masks = shuffles.members(threads, mask(threads), site)
        result = shuffles.exchange(threads, masks, value(threads), np.where(in_range, source, lane), site)
        for assign, each in zip(writers, (result, Value(in_range[:, None])), strict=False):
            assign(threads, each)

    return run


def _collective(compiler: Compiler, instruction: Instruction, count: shuffles.Tally) -> Code:
    compiler.needs(Gate.WARP)
    site = compiler.site
    operand, mask = sources(compiler, instruction)
    assign, dtype = writer(compiler, instruction, "d"), element_type(instruction, "d")
    return lambda t: assign(t, shuffles.tallied(t, mask(t), operand(t), count, dtype, site))


@models("vote_sync", "vote_sync_ballot")
def _vote(compiler: Compiler, instruction: Instruction) -> Code:
    return _collective(compiler, instruction, shuffles.VOTES[f"{instruction.modifiers['mode']}_sync"])


@models("redux_sync", "redux_sync_bitwise")
def _reduce(compiler: Compiler, instruction: Instruction) -> Code:
    combine = _REDUCTIONS[instruction.modifiers["op"]]
    return _collective(compiler, instruction, functools.partial(shuffles.over_masks, combine=combine))


def _equal_lanes(threads: Threads, masks: Any, data: Any) -> Any:
    keys = np.stack([threads.warp, masks, data.astype(np.int64)], 1)
    group = np.unique(keys, axis=0, return_inverse=True)[1].ravel()
    return np.bincount(group, 2.0**threads.lane).astype(np.int64)[group]


@models("match_any_sync")
def _match_any(compiler: Compiler, instruction: Instruction) -> Code:
    return _collective(compiler, instruction, _equal_lanes)


@models("match_all_sync")
def _match_all(compiler: Compiler, instruction: Instruction) -> Code:
    return _collective(
        compiler, instruction, lambda t, masks, x: masks * (_equal_lanes(t, masks, x) == masks)
    )


@models("activemask")
def _active_mask(compiler: Compiler, instruction: Instruction) -> Code:
    compiler.needs(Gate.WARP)
    assign = writer(compiler, instruction, "d")
    return lambda threads: assign(threads, shuffles.active_mask(threads))


@models("elect_sync")
def _elect(compiler: Compiler, instruction: Instruction) -> Code:
    compiler.needs(Gate.WARP)
    site = compiler.site
    mask = reader(compiler, instruction, "membermask")
    assign_lane, assign_truth = (writer(compiler, instruction, name) for name in instruction.results)

    def run(threads: Threads) -> None:
        leader = shuffles.elected(threads, mask(threads), site)
        assign_lane(threads, leader)
        assign_truth(threads, computed(lambda lane: lane == threads.lane[:, None], leader))

    return run
