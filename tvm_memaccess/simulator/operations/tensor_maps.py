"""Tensor maps, and the copies of boxes that they describe."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import ir

from ...core.errors import MemaccessError
from .. import access
from ..compiler import Code, Compiler, operation
from ..faults import Site, fault, unsupported
from ..memory import Memory, Pointer
from ..rounding import nearest_tf32
from ..threads import Threads
from ..values import Value, computed, numpy_type
from .bulk import CHUNK, PROXY, deliver, integers, send

_LINE = 128  # bytes
_SPANS = (0, 32, 64, 128)
_TF32 = 11  # CUDA's code for that type
_ENCODER = "runtime.cuTensorMapEncodeTiled"
_BOX_ADVICE = "A box starts at a multiple of 16 bytes, and goes to one of 128, or of 8 swizzled lines."


class TensorMap(NamedTuple):
    """An encoded tensor map. Axes come innermost first, strides are bytes, and no swizzle is `span` 0."""

    start: Pointer
    element: int
    sizes: list[int]
    strides: list[int]
    box: list[int]
    span: int
    rounds: bool  # A load rounds float32 to TF32.


def swizzled(offsets: Any, span: int) -> Any:
    """Applies TMA's swizzle: XORs each 16-byte chunk's index with the address bits from bit 7 up."""
    return offsets ^ (offsets // _LINE % (span // CHUNK)) * CHUNK if span else offsets


@operation("tirx.tvm_stack_alloca")
def _room_for_a_map(compiler: Compiler, call: ir.Call) -> Code:
    if call.args[0].value != "tensormap":
        raise unsupported(f"T.tvm_stack_alloca, which {compiler.name} uses")
    return lambda _: Pointer.to(Memory("a tensor map", "global", _LINE))


def _encoder(
    compiler: Compiler, args: list[ir.Expr], element: int, swizzle: int, is_plain: bool, rounds: bool = False
) -> Code:
    """Code that encodes a map. `args` are the map, the array, its sizes and strides, the box and steps."""
    handle, array, *numbers = map(compiler.value, args)
    rank = (len(numbers) + 1) // 4

    def run(threads: Threads) -> None:
        values = [int(number(threads).data[0, 0]) for number in numbers]
        start = array(threads)
        sizes, strides, box = values[:rank], values[rank : 2 * rank - 1], values[2 * rank - 1 : 3 * rank - 1]
        if not is_plain or swizzle >= len(_SPANS) or set(values[3 * rank - 1 :]) != {1}:
            raise unsupported("tensor maps with interleaving, element strides, conversion or NaN as the fill")
        span, line = _SPANS[swizzle], box[0] * element
        distances = int(start.offset.data[0, 0]), *strides
        error = f"CUDA cannot make a tensor map of {start.name}"
        if not all(0 < size <= 1 << 32 for size in sizes):
            raise MemaccessError(f"{error}: sizes go from 1 to 2**32.")
        if any(n % CHUNK or not 0 <= n < 1 << 40 for n in distances):
            raise MemaccessError(f"{error}: the start and the strides are multiples of 16 bytes.")
        if not all(0 < n <= 256 for n in box):
            raise MemaccessError(f"{error}: a box has at most 256 elements along an axis.")
        if line % CHUNK or 0 < span < line:
            raise MemaccessError(f"{error}: a box's lines are multiples of 16 bytes, and fit in a swizzle.")
        if line < span:
            raise unsupported("a tensor map whose box's lines do not fill a swizzle")
        tensor = TensorMap(start, element, sizes, [element, *strides], box, span, rounds)
        handle(threads).memory.tensor_map = tensor

    return run


@operation("tirx.tensormap_encode_tiled")
def _encode(compiler: Compiler, call: ir.Call) -> Code:
    attrs = call.attrs
    is_plain = not (attrs.interleave or attrs.oob_fill) and attrs.force_cu_dtype in (-1, _TF32)
    element, swizzle = attrs.descriptor_dtype.itemsize, int(attrs.swizzle)
    return _encoder(compiler, list(call.args), element, swizzle, is_plain, attrs.force_cu_dtype == _TF32)


@operation("tirx.tvm_call_packed")
def _encode_by_name(compiler: Compiler, call: ir.Call) -> Code:
    if call.args[0].value != _ENCODER:
        raise unsupported(f"the packed function {call.args[0].value}, which {compiler.name} calls")
    _, handle, dtype, rank, array, *numbers = call.args
    count = 4 * int(rank) - 1
    interleave, swizzle, _, fill, *forced = map(int, numbers[count:])
    is_plain = not (interleave or fill) and all(code < 0 for code in forced)
    element = numpy_type(tvm.DataType(dtype.value)).itemsize
    return _encoder(compiler, [handle, array, *numbers[:count]], element, swizzle, is_plain)


def _map_at(thread: Threads, handle: Pointer, corner: list[int], site: Site) -> TensorMap:
    tensor: TensorMap | None = handle.memory.tensor_map
    if tensor is None:
        party = thread.party(0, "uses it", site)
        advice = "An empty array has none. Skip the copy."
        raise fault("uninitialised", "a tensor map is not encoded", [party], advice)
    if len(corner) != len(tensor.box):
        party = thread.party(0, "starts it", site)
        raise fault("misaligned", "an illegal tensor copy", [party], f"Its map has {len(tensor.box)} axes.")
    return tensor


def _in_shared(thread: Threads, at: Pointer, tensor: TensorMap, corner: list[int], site: Site) -> Pointer:
    """A pointer to each 16 bytes of a box that starts at `at`."""
    place = int(at.offset.data[0, 0])
    if corner[0] * tensor.element % CHUNK or place % max(8 * tensor.span, _LINE):
        party = thread.party(0, "starts it", site)
        raise fault("misaligned", "an illegal tensor copy", [party], _BOX_ADVICE, at.name, place)
    chunks = place + np.arange(0, np.prod(tensor.box) * tensor.element, CHUNK)
    return replace(at, offset=Value(swizzled(chunks, tensor.span)[None]))


def _in_array(tensor: TensorMap, corner: list[int]) -> tuple[Any, Pointer]:
    """Which elements of a box lie inside the array, and a pointer to each of those."""
    ranges = [first + np.arange(n) for first, n in zip(corner, tensor.box, strict=True)]
    indices = np.ix_(*ranges[::-1])[::-1]
    in_bounds = ((i >= 0) & (i < n) for i, n in zip(indices, tensor.sizes, strict=True))
    inside = functools.reduce(np.logical_and, in_bounds)
    steps = (i * stride for i, stride in zip(indices, tensor.strides, strict=True))
    offsets = functools.reduce(np.add, steps)[inside]
    return inside.ravel(), replace(tensor.start, offset=Value(tensor.start.offset.data + offsets))


def load_box(
    thread: Threads,
    to: Pointer,
    handle: Pointer,
    corner: list[int],
    counter: Pointer,
    site: Site,
    ranks: list[int] | None,
) -> None:
    """Starts one thread's copy of a box to shared memory, with zeros outside the array."""
    tensor = _map_at(thread, handle, corner, site)
    target = _in_shared(thread, to, tensor, corner, site)
    inside, at = _in_array(tensor, corner)
    dtype = np.dtype(f"u{tensor.element}")

    def padded(found: Any) -> Any:
        whole = np.zeros((1, inside.size), found.dtype)
        whole[:, inside] = found
        return whole

    found = access.load(thread, at, dtype, site, PROXY) if inside.any() else Value(np.zeros((1, 0), dtype))
    if tensor.rounds:
        found = computed(lambda bits: nearest_tf32(bits.view(np.float32)).view(dtype), found)
    deliver(thread, target, found.map(padded), counter, site, ranks)


def store_box(thread: Threads, source: Pointer, handle: Pointer, corner: list[int], site: Site) -> None:
    """Starts one thread's copy of a box from shared memory, without what lies outside the array."""
    tensor = _map_at(thread, handle, corner, site)
    if min(corner) < 0 or tensor.rounds:
        raise unsupported("a tensor copy to negative coordinates, or to an array of TF32")
    chunks = _in_shared(thread, source, tensor, corner, site)
    inside, to = _in_array(tensor, corner)
    if inside.any():
        offsets = (chunks.offset.data[:, :, None] + np.arange(0, CHUNK, tensor.element)).reshape(1, -1)
        send(thread, to, replace(source, offset=Value(offsets[:, inside])), tensor.element, site)


@operation("tirx.memaccess.tensor_load")
def _tensor_load(compiler: Compiler, call: ir.Call) -> Code:
    to, source, _, handle, counter, _, blocks, *start = call.args
    to, counter = compiler.pointer(to, writes=True), compiler.pointer(counter, writes=True)
    site = compiler.site_of_load(source)
    handle, corner = compiler.value(handle), list(map(compiler.value, start))
    ranks = list(range(int(blocks))) if int(blocks) > 1 else None

    def run(threads: Threads) -> None:
        for row in range(threads.count):
            t = threads.where([row])
            load_box(t, to(t), handle(t), integers(t, corner, site), counter(t), site, ranks)

    return run
