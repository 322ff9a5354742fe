"""What the lanes of a warp do together: shuffles, votes and reductions."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import ir

from ..compiler import Code, Compiler, Gate, arguments, label_of, operation
from ..faults import Site, fault, first_true
from ..threads import Threads
from ..values import Value, computed, constant, numpy_type, selected
from .atomics import UPDATES

Tally = Callable[[Threads, Any, Any], Any]  # takes the masks and the operands

FULL_MASK = constant(0xFFFFFFFF, np.uint32)
_MODES = ("", "_up", "_down", "_xor")
_SHUFFLES = {
    name: mode
    for mode in _MODES
    for name in (f"tirx.tvm_warp_shuffle{mode}", f"tirx.cuda.__shfl{mode}_sync", f"__shfl{mode}_sync")
}


def members(threads: Threads, mask: Value, site: Site) -> Any:
    """Returns each thread's mask. Raises unless it names exactly the lanes that run here with that mask."""
    threads.require_defined(mask, "a mask", site)
    masks = mask.spread(threads.count).data[:, 0].astype(np.int64) & 0xFFFFFFFF
    if np.array_equal(masks, threads.lanes_present):
        return masks
    _, group = np.unique(threads.warp << 32 | masks, return_inverse=True)
    agreeing = np.bincount(group, 2.0**threads.lane).astype(np.int64)[group]
    if (row := first_true(masks != agreeing)) is not None:
        wrong = int(masks[row] ^ agreeing[row])
        lane = (wrong & -wrong).bit_length() - 1
        first = threads.party(row, f"gives the mask {masks[row]:#010x}", site)
        if not masks[row] >> lane & 1:
            verb = "takes part, but is not in it"
        elif threads.lanes_present[row] >> lane & 1:
            verb = "is in it, but gives another"
        elif threads.lanes_existing[row] >> lane & 1:
            verb = "is in it, but does not take part"
        else:
            verb = "is in it, but does not exist"
        parties = [first, first._replace(thread=first.warp * 32 + lane, verb=verb)]
        advice = "A mask must name exactly the lanes that run the statement with it."
        raise fault("mask", "a mask and the lanes that take part disagree", parties, advice)
    return masks


def exchange(threads: Threads, masks: Any, value: Value, sources: Any, site: Site) -> Value:
    """Each thread gets the value of a lane, which is undefined if that lane is not in its mask."""
    inside = (masks >> sources & 1).astype(bool)
    rows = np.searchsorted(threads.ids, np.where(inside, threads.ids - threads.lane + sources, threads.ids))
    result = value.spread(threads.count).map(lambda array: array[rows])
    if inside.all():
        return result
    taint = 0 if result.taint is None else result.taint
    return Value(result.data, np.where(inside[:, None], taint, threads.taint(site)))


def source_lanes(mode: str, lane: Any, operand: Any, width: Any) -> Any:
    first = lane // width * width
    if not mode:
        return first + operand % width
    operand = operand & 31
    source = {"_up": lane - operand, "_down": lane + operand, "_xor": lane ^ operand}[mode]
    return np.where(source >= first if mode == "_up" else source < first + width, source, lane)


@operation(*_SHUFFLES, "tirx.memaccess.shuffle")
def _shuffle(compiler: Compiler, call: ir.Call) -> Code:
    compiler.needs(Gate.WARP)
    args = arguments(call)
    site = compiler.site
    label = label_of(call)
    mode = _SHUFFLES[label] if label in _SHUFFLES else f"_{args.pop().value}".replace("_lane", "")
    mask, value, operand, *rest = map(compiler.value, args)

    def run(threads: Threads) -> Value:
        masks, lane = members(threads, mask(threads), site), operand(threads)
        width = rest[0](threads).data[:, 0] if rest else 32
        sources = source_lanes(mode, threads.lane, lane.data[:, 0].astype(np.int64), width)
        return computed(lambda data, _: data, exchange(threads, masks, value(threads), sources, site), lane)

    return run


def active_mask(threads: Threads) -> Value:
    return Value(threads.lanes_present.astype(np.uint32)[:, None])


@operation("tirx.tvm_warp_activemask", "tirx.cuda.__activemask", "__activemask")
def _active_mask(compiler: Compiler, call: ir.Call) -> Code:
    compiler.needs(Gate.WARP)
    return active_mask


def over_masks(threads: Threads, masks: Any, data: Any, combine: Any) -> Any:
    _, first, group = np.unique(threads.warp << 32 | masks, return_index=True, return_inverse=True)
    totals, rest = data[first], np.setdiff1d(np.arange(len(data)), first)
    combine.at(totals, group[rest], data[rest])
    return totals[group]


def _ballot(threads: Threads, masks: Any, data: Any) -> Any:
    return over_masks(threads, masks, (data != 0) << threads.lane, np.add)


VOTES: dict[str, Tally] = {
    "ballot_sync": _ballot,
    "any_sync": lambda *args: _ballot(*args) != 0,
    "all_sync": lambda threads, masks, data: _ballot(threads, masks, data) == masks,
    "uni_sync": lambda threads, masks, data: _ballot(threads, masks, data) == masks * (data != 0),
    "reduce_add_sync_u32": functools.partial(over_masks, combine=np.add),
    "reduce_min_sync_u32": functools.partial(over_masks, combine=np.minimum),
}


def tallied(threads: Threads, mask: Value, value: Value, count: Tally, dtype: Any, site: Site) -> Value:
    """What each thread learns from the values of all lanes in its mask."""
    masks, value = members(threads, mask, site), value.spread(threads.count)
    taint = None
    if value.taint is not None:
        taint = over_masks(threads, masks, value.taint[:, 0], np.maximum)[:, None]
    return Value(count(threads, masks, value.data[:, 0]).astype(dtype)[:, None], taint)


@operation(*(prefix + name for name in VOTES for prefix in ("tirx.cuda.", "__")))
def _vote(compiler: Compiler, call: ir.Call) -> Code:
    compiler.needs(Gate.WARP)
    count = VOTES[label_of(call).removeprefix("tirx.cuda.").lstrip("_")]
    site = compiler.site
    mask, operand = map(compiler.value, arguments(call))
    dtype = numpy_type(call.ty.dtype)
    return lambda threads: tallied(threads, mask(threads), operand(threads), count, dtype, site)


def elected(threads: Threads, mask: Value, site: Site) -> Value:
    """The leader of each thread's mask. PTX allows any lane, and this is the lowest."""
    lanes = over_masks(threads, members(threads, mask, site), threads.lane, np.minimum)
    return Value(lanes.astype(np.uint32)[:, None])


@operation("tirx.cuda.elect_sync")
def _elect(compiler: Compiler, call: ir.Call) -> Code:
    compiler.needs(Gate.WARP)
    site = compiler.site
    return lambda t: Value((elected(t, FULL_MASK, site).data == t.lane[:, None]).astype(np.uint32))


@operation("tirx.cuda.warp_reduce", "tirx.memaccess.reduce")
def _warp_reduce(compiler: Compiler, call: ir.Call) -> Code:
    compiler.needs(Gate.WARP)
    skips_absent_lanes = label_of(call) == "tirx.memaccess.reduce"
    if skips_absent_lanes:
        mask, operand = map(compiler.value, call.args[:2])
        name = call.args[3].value
    else:
        mask, operand = lambda _: FULL_MASK, compiler.value(call.args[0])
        name = call.args[1].value
    combine, width = UPDATES["add" if name == "sum" else name], int(call.args[2])
    site = compiler.site

    def run(threads: Threads) -> Value:
        masks, value = members(threads, mask(threads), site), operand(threads)
        lanes, own = np.arange(32), threads.lane[:, None]
        in_group = (masks[:, None] >> lanes & 1).astype(bool) & (lanes // width == own // width)
        for bit in (1 << n for n in reversed(range(width.bit_length() - 1))):
            if skips_absent_lanes:  # All these partners hold the same partial result.
                partners = in_group & (lanes % (2 * bit) == (own ^ bit) % (2 * bit))
            else:
                partners = lanes == own ^ bit
            combined = computed(combine, value, exchange(threads, masks, value, partners.argmax(1), site))
            value = selected(Value(partners.any(1)[:, None]), combined, value)
        return value

    return run
