"""wgmma. From its start until its warp waits for it, it may read its operands and change its accumulator.

Each warp of the group computes 16 rows by itself. Lane 4r + q holds columns 2q and 2q + 1 of every 8, in
rows r and r + 8.
"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import ir

from .. import access
from ..compiler import Code, Compiler, Gate, operation
from ..faults import Site, fault, first_true
from ..memory import Memory, Pointer
from ..rounding import truncated_to_tf32
from ..threads import Threads
from ..values import Value, computed, numpy_type, selected
from .mma import arranged, as_accumulator
from .tensor_maps import swizzled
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


def require_warpgroups(threads: Threads, site: Site) -> None:
    group = threads.block * threads.launch.order.warps + threads.index // 128
    if (row := first_true(np.bincount(group)[group] < 128)) is not None:
        party = threads.party(row, "reaches it without the rest", site)
        advice = "Four whole warps, from a multiple of 4 on, must reach it together."
        raise fault("divergent-barrier", "a divergent warpgroup", [party], advice)


class Tile(NamedTuple):
    """An operand's layout in shared memory, in a descriptor's terms. Sizes are bytes.

    Attributes:
        span: The length of a swizzled line, or 0.
        transposed: A line has adjacent rows, and not adjacent steps along K.
    """

    span: int
    leading: Any
    stride: Any
    transposed: bool

    def places(self, first: Any, rows: int, size: int) -> Any:
        """Where each 16 bytes of the rows from `first` on lie before the swizzle. `size` is an element's."""
        line = self.span or _CHUNK
        if not self.transposed:
            row, chunk = first + np.arange(rows)[:, None], np.arange(_K_BYTES // _CHUNK)
            return row % 8 * line + row // 8 * self.stride + chunk * (_CHUNK if self.span else self.leading)
        along, k = first * size + np.arange(0, rows * size, _CHUNK), np.arange(_K_BYTES // size)[:, None]
        across, down = (self.leading, self.stride) if self.span else (self.stride, self.leading)
        return k % 8 * line + k // 8 * down + along // line * across + along % line


def read_tile(
    warps: Threads, at: Pointer, tile: Tile, rows: int, own_rows: bool, dtype: Any, site: Site
) -> Value:
    """Each warp's operand, as `rows` by K. With `own_rows`, each warp of a group has other rows."""
    first = (warps.index // 32 % 4 * (rows if own_rows else 0))[:, None, None]
    places = tile.places(first, rows, dtype.itemsize).reshape(warps.count, -1)
    at = replace(at, offset=Value(swizzled(at.offset.data + places, tile.span)))
    found = access.load(warps, at, dtype, site, _MODE._replace(alignment=_CHUNK), _CHUNK // dtype.itemsize)
    queue = _queue(warps)
    queue.reads.append((warps, queue.committed[warps.ids], at, site, warps.launch.order.tick(site)))
    if tile.transposed:
        return found.map(lambda x: x.reshape(warps.count, -1, rows).swapaxes(1, 2))
    return found.map(lambda x: x.reshape(warps.count, rows, -1))


def claim(threads: Threads, at: Pointer, size: int, site: Site, writes: bool) -> tuple[Any, Value]:
    """Hands registers to a wgmma. Returns their keys and their cells."""
    keys = at.memory.wgmma_uses.claim(threads, at, size, site, writes)
    return keys, access.fetch(threads, at, keys, site)


def as_matrix(held: Value) -> Value:
    """Each warp's 16 rows of A, from the elements in its lanes' four registers."""
    each = held.data.shape[1] // 4
    return arranged(held, (8, 4, 2, 2, each), (3, 0, 2, 1, 4), 16, 8 * each)


def accumulated(a: Value, b: Value, held: Value, adds: Value, saturates: bool = False) -> Value:
    """The accumulator's next elements, from those `held` where the wgmma `adds` to them."""
    a, b = (computed(truncated_to_tf32, operand) for operand in (a, b))
    n, dtype = 2 * held.data.shape[1], held.data.dtype
    before = selected(adds, held, Value(np.zeros((1, 1), dtype)))
    before = arranged(before, (8, 4, n // 8, 2, 2), (3, 0, 2, 1, 4), 16, n)
    total = as_accumulator(multiply_add(a, b.map(lambda x: x.swapaxes(1, 2)), before), dtype, saturates)
    return arranged(total, (2, 8, n // 8, 4, 2), (1, 3, 2, 0, 4), n // 2)


def _matrix(compiler: Compiler, args: list[ir.Expr], rows: int, own_rows: bool) -> Code:
    pointer, site = compiler.source(args[0])
    offset = compiler.value(args[1])
    dtype, span, panel = numpy_type(tvm.DataType(args[2].value)), int(args[3]), int(args[4])
    tile = Tile(span, panel, 8 * span, transposed=bool(panel))

    def in_registers(threads: Threads) -> Value:
        _, held = claim(threads, pointer(threads), _CHUNK, site, writes=False)
        return as_matrix(held.reinterpreted(dtype))

    def in_shared(threads: Threads) -> Value:
        warps = threads.where(threads.lane == 0)
        return read_tile(warps, pointer(warps).moved(offset(warps), 1), tile, rows, own_rows, dtype, site)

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
        require_warpgroups(threads, site)
        at = pointer(threads)
        keys, held = claim(threads, at, 2 * n, reading, writes=True)
        total = accumulated(a(threads), b(threads), held.reinterpreted(_FLOAT), adds(threads))
        access.deposit(at, keys, total.reinterpreted(at.memory.data.dtype))

    return run


@operation("tirx.memaccess.wgmma_step")
def _step(compiler: Compiler, call: ir.Call) -> Code:
    return step_code(compiler, call.args[0].value, int(call.args[1]))


def step_code(compiler: Compiler, step: str, pending: int) -> Code:
    """Code for a "fence", a "commit", or a "wait" that leaves `pending` groups."""
    compiler.needs(Gate.WARPGROUP)
    site = compiler.site

    def run(threads: Threads) -> None:
        require_warpgroups(threads, site)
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
def set_registers(compiler: Compiler, call: ir.Call) -> Code:
    compiler.needs(Gate.WARPGROUP)
    site = compiler.site
    return lambda threads: require_warpgroups(threads, site)
