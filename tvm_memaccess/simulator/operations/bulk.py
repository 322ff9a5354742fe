"""Bulk copies and tensor copies, which go through the asynchronous proxy and end at an mbarrier."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from tvm import ir

from ...core.errors import MemaccessError
from .. import access
from ..compiler import Code, Compiler, operation
from ..faults import Site, fault, unsupported
from ..memory import Memory, Pointer
from ..threads import Threads
from ..values import Value
from .mbarriers import mbarriers_at

_CHUNK, _LINE = 16, 128  # bytes
_MODE = access.Mode(proxy=True)
_BOX_ADVICE = "A box starts at a multiple of 16 bytes, and goes to one of 128, or of 8 swizzled lines."


class TensorMap(NamedTuple):
    """An encoded tensor map. Axes come innermost first, strides are bytes, and no swizzle is `span` 0."""

    start: Pointer
    element: int
    sizes: list[int]
    strides: list[int]
    box: list[int]
    span: int


def swizzled(offsets: Any, span: int) -> Any:
    """Applies TMA's swizzle: XORs each 16-byte chunk's index with the address bits from bit 7 up."""
    return offsets ^ (offsets // _LINE % (span // _CHUNK)) * _CHUNK if span else offsets


def _deliver(
    threads: Threads, to: Pointer, value: Value, counter: Pointer, site: Site, blocks: int = 1
) -> None:
    """Starts each thread's copy of `value` to `to`, 16 bytes an offset, in the cluster's first `blocks`."""
    size = value.data.itemsize * value.data.shape[1]
    own = access.locate(threads, to, size // to.offset.data.shape[1], site, _CHUNK)
    cells = value.reinterpreted(to.memory.data.dtype).spread(threads.count)
    for rank in range(max(blocks, 1)):
        ranks = np.full(threads.count, rank) if blocks > 1 else None
        mbarriers = list(mbarriers_at(threads, counter, site, ranks, proxy=True))
        keys = own if ranks is None else access.in_block(threads, to, own, ranks)
        access.watch(threads, to, keys, site, _MODE, cells.data.ravel())
        access.deposit(to, keys, cells)  # Nothing may look before the wait.
        to.memory.watcher.mark_in_flight(keys)
        for mbarrier, chosen in mbarriers:
            starters = threads.where(chosen)
            mbarrier.expect(starters, -size * starters.count, site)
            mbarrier.await_copies(starters, to, keys[chosen], site)
            mbarrier.end_if_complete(site)


@operation("tirx.memaccess.bulk_copy")
def _bulk_copy(compiler: Compiler, call: ir.Call) -> Code:
    to, source, counter = (compiler.pointer(call.args[i], writes=i != 1) for i in (0, 1, 3))
    size = int(call.args[2])
    site = compiler.site

    def run(threads: Threads) -> None:
        target = to(threads)
        if size % _CHUNK:
            party = threads.party(0, "starts it", site)
            advice = "It moves multiples of 16 bytes."
            raise fault("misaligned", "an illegal bulk copy", [party], advice, target.name, 0)
        mode = _MODE._replace(alignment=_CHUNK)
        value = access.load(threads, source(threads), np.dtype("u4"), site, mode, size // 4)
        _deliver(threads, target, value, counter(threads), site)

    return run


@operation("tirx.tvm_stack_alloca")
def _room_for_a_map(compiler: Compiler, call: ir.Call) -> Code:
    if call.args[0].value != "tensormap":
        raise unsupported(f"T.tvm_stack_alloca, which {compiler.name} uses")
    return lambda _: Pointer.to(Memory("a tensor map", "global", _LINE))


@operation("tirx.tensormap_encode_tiled")
def _encode(compiler: Compiler, call: ir.Call) -> Code:
    handle, array, *numbers = map(compiler.value, call.args)
    attrs = call.attrs
    rank, element, span = int(attrs.rank), attrs.descriptor_dtype.itemsize, (0, 32, 64, 128)[attrs.swizzle]

    def run(threads: Threads) -> None:
        values = [int(number(threads).data[0, 0]) for number in numbers]
        start = array(threads)
        sizes, strides, box = values[:rank], values[rank : 2 * rank - 1], values[2 * rank - 1 : 3 * rank - 1]
        if attrs.interleave or attrs.oob_fill or set(values[3 * rank - 1 :]) != {1}:
            raise unsupported("tensor maps with interleaving, element strides or NaN as the fill")
        distances = int(start.offset.data[0, 0]), *strides
        error = f"CUDA cannot make a tensor map of {start.name}"
        if not all(0 < size <= 1 << 32 for size in sizes):
            raise MemaccessError(f"{error}: sizes go from 1 to 2**32.")
        if any(n % _CHUNK or not 0 <= n < 1 << 40 for n in distances):
            raise MemaccessError(f"{error}: the start and the strides are multiples of 16 bytes.")
        if not all(0 < n <= 256 for n in box):
            raise MemaccessError(f"{error}: a box has at most 256 elements along an axis.")
        if box[0] * element % _CHUNK or span not in (0, box[0] * element):
            raise MemaccessError(f"{error}: a box's lines are multiples of 16 bytes, and fill a swizzle.")
        handle(threads).memory.tensor_map = TensorMap(start, element, sizes, [element, *strides], box, span)

    return run


def _box(thread: Threads, tensor: TensorMap, corner: list[int], site: Site) -> Value:
    """Loads one thread's box, with zeros outside the array."""
    ranges = [first + np.arange(n) for first, n in zip(corner, tensor.box, strict=True)]
    indices = np.ix_(*ranges[::-1])[::-1]
    in_bounds = ((i >= 0) & (i < n) for i, n in zip(indices, tensor.sizes, strict=True))
    inside = functools.reduce(np.logical_and, in_bounds)
    steps = (i * stride for i, stride in zip(indices, tensor.strides, strict=True))
    offsets = functools.reduce(np.add, steps)[inside]
    dtype = np.dtype(f"u{tensor.element}")
    if not offsets.size:
        return Value(np.zeros((1, inside.size), dtype))
    at = replace(tensor.start, offset=Value(tensor.start.offset.data + offsets))

    def padded(found: Any) -> Any:
        whole = np.zeros((1, inside.size), found.dtype)
        whole[0, inside.ravel()] = found[0]
        return whole

    return access.load(thread, at, dtype, site, _MODE).map(padded)


@operation("tirx.memaccess.tensor_load")
def _tensor_load(compiler: Compiler, call: ir.Call) -> Code:
    to, source, _, handle, counter, _, blocks, *start = call.args
    to, counter = compiler.pointer(to, writes=True), compiler.pointer(counter, writes=True)
    site = compiler.site_of_load(source)
    handle, corner = compiler.value(handle), list(map(compiler.value, start))

    def run(threads: Threads) -> None:
        for row in range(threads.count):
            thread = threads.where([row])
            target = to(thread)
            first = [code(thread) for code in corner]
            if (tensor := handle(thread).memory.tensor_map) is None:
                party = thread.party(0, "uses it", site)
                advice = "An empty array has none. Skip the copy."
                raise fault("uninitialised", "a tensor map is not encoded", [party], advice)
            for value in first:
                thread.require_defined(value, "an address", site)
            at = [int(value.data[0, 0]) for value in first]
            place = int(target.offset.data[0, 0])
            if at[0] * tensor.element % _CHUNK or place % max(8 * tensor.span, _LINE):
                party = thread.party(0, "starts it", site)
                raise fault("misaligned", "an illegal tensor copy", [party], _BOX_ADVICE, target.name, place)
            box = _box(thread, tensor, at, site)
            chunks = swizzled(place + np.arange(0, box.data.nbytes, _CHUNK), tensor.span)
            target = replace(target, offset=Value(chunks[None]))
            _deliver(thread, target, box, counter(thread), site, int(blocks))

    return run
