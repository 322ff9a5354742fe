"""wgmma. From its start until its warp waits for it, it may read its operands and change its accumulator.

Each warp of the group computes 16 rows by itself. Lane 4r + q holds columns 2q and 2q + 1 of every 8, in
rows r and r + 8.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tvm
from tvm import ir

from .. import access
from ..compiler import Code, Compiler, Gate, operation
from ..faults import Site, fault, first_true
from ..memory import Memory, Pointer
from ..threads import Threads
from ..values import Value, numpy_type, selected
from .bulk import swizzled
from .mma import arranged
from .wmma import multiply_add

_MODE = access.Mode(collective=True, proxy=True)
_FLOAT = np.dtype(np.float32)
_STATE = "wgmma"
_K_BYTES, _CHUNK = 32, 16


class WgmmaUses:
    """For each thread's registers: the group of the last wgmma to use each, and when it was last accessed."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        shape = (memory.rows, -(-memory.size // 4))
        memory.refine(4)
        self.written_by, self.read_by, self.touched = (np.full(shape, -1, np.int32) for _ in range(3))

    def _words(self, threads: Threads, keys: Any) -> tuple[Any, Any]:
        return threads.ids[:, None], self.memory.byte_of(keys) // 4

    def access(self, threads: Threads, at: Pointer, keys: Any, site: Site, writes: bool) -> None:
        words = self._words(threads, keys)
        self._require_free(threads, at, words, site, writes)
        self.touched[words] = len(threads.launch.order.sites)

    def _require_free(self, threads: Threads, at: Pointer, words: Any, site: Site, writes: bool) -> None:
        groups = np.maximum(self.written_by[words], self.read_by[words]) if writes else self.written_by[words]
        for row, _ in np.argwhere(groups >= _queue(threads).done[threads.ids, None])[:1]:
            what = f"a register of a wgmma in flight is {'overwritten' if writes else 'read'}"
            party = threads.party(row, "does it", site)
            raise fault("in-flight", what, [party], "Commit the wgmma and wait for it.", at.name, 0)

    def claim(self, threads: Threads, at: Pointer, size: int, site: Site, writes: bool) -> Any:
        """Marks the registers as used by the uncommitted group of wgmmas, and returns their keys."""
        keys = access.locate(threads, at, size, site, 4)
        words = self._words(threads, keys)
        queue = _queue(threads)
        if not writes:
            self._require_free(threads, at, words, site, writes)
        for row, _ in np.argwhere(np.maximum(self.touched[words], 0) >= queue.fenced[threads.ids, None])[:1]:
            what = "a wgmma is not ordered after an access to its registers"
            party = threads.party(row, "starts it", site)
            raise fault("race", what, [party], "Put wgmma.fence before it.", at.name, 0)
        (self.written_by if writes else self.read_by)[words] = queue.committed[threads.ids, None]
        return keys


@dataclass
class _Queue:
    """For each thread, the groups that it has committed and waited for, and the time of its last fence."""

    committed: Any
    done: Any
    fenced: Any
    reads: list[tuple[Threads, Any, Pointer, Site, int]] = field(default_factory=list)


def _queue(threads: Threads) -> _Queue:
    state = threads.wave.state
    if _STATE not in state:
        committed, done, fenced = (np.zeros(threads.wave.count, np.int32) for _ in range(3))
        state[_STATE] = _Queue(committed, done, fenced)
    return state[_STATE]


def _require_warpgroups(threads: Threads, site: Site) -> None:
    group = threads.block * threads.launch.order.warps + threads.index // 128
    if (row := first_true(np.bincount(group)[group] < 128)) is not None:
        party = threads.party(row, "reaches it without the rest", site)
        advice = "Four whole warps, from a multiple of 4 on, must reach it together."
        raise fault("divergent-barrier", "a divergent warpgroup", [party], advice)


def _matrix(compiler: Compiler, args: list[ir.Expr], rows: int, own_rows: bool) -> Code:
    """Code for each warp's operand, as `rows` by K. With `own_rows`, each warp of a group has other rows."""
    pointer, site = compiler.source(args[0])
    offset = compiler.value(args[1])
    dtype, span, panel = numpy_type(tvm.DataType(args[2].value)), int(args[3]), int(args[4])
    depth, each = _K_BYTES // dtype.itemsize, _CHUNK // dtype.itemsize

    def in_registers(threads: Threads) -> Value:
        at = pointer(threads)
        keys = at.memory.wgmma_uses.claim(threads, at, _CHUNK, site, writes=False)
        held = access.fetch(threads, at, keys, site)
        return arranged(held.reinterpreted(dtype), (8, 4, 2, 2, each // 4), (3, 0, 2, 1, 4), 16, depth)

    def in_shared(threads: Threads) -> Value:
        warps = threads.where(threads.lane == 0)
        at = pointer(warps).moved(offset(warps), 1)
        first = (warps.index // 32 % 4 * (rows if own_rows else 0))[:, None, None]
        if panel:  # A line has adjacent rows.
            along = (first + np.arange(0, rows, each)) * dtype.itemsize
            places = np.arange(depth)[:, None] * span + along // span * panel + along % span
        else:
            places = (first + np.arange(rows)[:, None]) * span + np.arange(0, _K_BYTES, _CHUNK)
        at = replace(at, offset=Value(swizzled(at.offset.data + places.reshape(warps.count, -1), span)))
        found = access.load(warps, at, dtype, site, _MODE._replace(alignment=_CHUNK), each)
        queue = _queue(threads)
        queue.reads.append((warps, queue.committed[warps.ids], at, site, warps.launch.order.tick(site)))
        if panel:
            return found.map(lambda x: x.reshape(-1, depth, rows).swapaxes(1, 2))
        return found.map(lambda x: x.reshape(-1, rows, depth))

    if not span:
        compiler.wgmma_registers |= compiler.roots_of(args[0])
    return in_shared if span else in_registers


@operation("tirx.memaccess.wgmma")
def _wgmma(compiler: Compiler, call: ir.Call) -> Code:
    compiler.needs(Gate.WARPGROUP)
    site = compiler.site
    d, columns, accumulate, *operands = call.args
    n = int(columns)
    compiler.wgmma_registers |= compiler.roots_of(d)
    pointer, reading = compiler.source(d, writes=True)
    adds = compiler.value(accumulate)
    a, b = _matrix(compiler, operands[:5], 16, True), _matrix(compiler, operands[5:], n, False)

    def run(threads: Threads) -> None:
        _require_warpgroups(threads, site)
        at = pointer(threads)
        keys = at.memory.wgmma_uses.claim(threads, at, 2 * n, site, writes=True)
        held = access.fetch(threads, at, keys, reading).reinterpreted(_FLOAT)
        before = selected(adds(threads), held, Value(np.zeros((1, 1), _FLOAT)))
        before = arranged(before, (8, 4, n // 8, 2, 2), (3, 0, 2, 1, 4), 16, n)
        total = multiply_add(a(threads), b(threads).map(lambda x: x.swapaxes(1, 2)), before)
        total = arranged(total, (2, 8, n // 8, 4, 2), (1, 3, 2, 0, 4), n // 2)
        access.deposit(at, keys, total.reinterpreted(at.memory.data.dtype))

    return run


@operation("tirx.memaccess.wgmma_step")
def _step(compiler: Compiler, call: ir.Call) -> Code:
    compiler.needs(Gate.WARPGROUP)
    step, pending = call.args[0].value, int(call.args[1])
    site = compiler.site

    def run(threads: Threads) -> None:
        _require_warpgroups(threads, site)
        queue, ids = _queue(threads), threads.ids
        if step == "fence":
            queue.fenced[ids] = threads.launch.order.tick() + 1
        elif step == "commit":
            queue.committed[ids] += 1
        else:
            queue.done[ids] = np.maximum(queue.done[ids], queue.committed[ids] - pending)
            queue.reads = [rest for read in queue.reads for rest in _finish(queue, *read)]

    return run


def _finish(queue: _Queue, warps: Threads, groups: Any, at: Pointer, site: Site, time: int) -> list[Any]:
    """Ends the reads that have been waited for, and returns the others."""
    ends = groups < queue.done[warps.ids]
    if ends.any():
        ending, own = warps.where(ends), at.take(ends)
        keys = access.locate(ending, own, _CHUNK, site)
        began = access.touches(ending, keys, site, True)._replace(times=np.full(keys.size, time))
        at.memory.watcher.require_unchanged(began, own, "wgmma")
        access.watch(ending, own, keys, site, _MODE)
    return [] if ends.all() else [(warps.where(~ends), groups[~ends], at.take(~ends), site, time)]


@operation("tirx.memaccess.set_registers")
def _set_registers(compiler: Compiler, call: ir.Call) -> Code:
    compiler.needs(Gate.WARPGROUP)
    site = compiler.site
    return lambda threads: _require_warpgroups(threads, site)
