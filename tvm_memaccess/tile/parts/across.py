"""Moves and combines a fragment's values across the threads that hold them."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tvm import ir, tirx

from ...compute.reducers import assign
from ...core.arch import MAX_ACCESS_BYTES, WARP_SIZE
from ...ir.build import in_register, new_buffer, ramp, sequence, shuffle, stores_at, unrolled, when
from ...ir.layout import Layout
from .panels import PanelTile
from .tiles import Coordinates, Fragment, SharedTile

Element = Callable[[Coordinates], ir.Expr]  # a thread's value at an own index
Combine = Callable[[ir.Expr, ir.Expr], ir.Expr]
Merge = Callable[[Sequence[ir.Expr], Sequence[ir.Expr]], Sequence[ir.Expr]]  # the same for several at once
# Allocates shared buffers, and orders a statement that writes them before one that reads them.
Exchange = Callable[[Sequence[ir.Var], tirx.Stmt, tirx.Stmt], tirx.Stmt]

_FEW_WARPS = 4  # whose parts a thread may all load
_STATIC_BYTES = 1024  # up to which an exchange's buffer is static


def _shuffled(value: ir.Expr, lane: ir.Expr | int, threads: int, mode: str) -> ir.Expr:
    dtype = value.ty.dtype
    wide = value.astype("int32") if "int" in dtype and dtype.bits < 32 else value
    mask = tirx.const((1 << min(threads, WARP_SIZE)) - 1, "uint32")
    return shuffle(mask, wide, lane, mode=mode).astype(dtype)


def from_partner(value: ir.Expr, bit: int, threads: int = WARP_SIZE) -> ir.Expr:
    """The value of the lane whose number differs in that bit, in a block of that many threads."""
    return _shuffled(value, bit, threads, "xor")


def number_of(thread: ir.Expr, bits: Sequence[int]) -> ir.Expr:
    """The number that those bits of the thread's form, the first being the lowest."""
    number, weight, rest = thread * 0, 1, list(bits)
    while rest:
        low, extent = rest.pop(0), 2
        while rest and rest[0] == low * extent:
            extent = 2 * rest.pop(0) // low
        number += thread // low % extent * weight
        weight *= extent
    return number


def is_first_copy(layout: Layout, thread: ir.Expr) -> ir.Expr | bool:
    """Whether the thread is the first of those that hold the same elements."""
    return not layout.copies or number_of(thread, layout.copies).equal(0)


def for_each(shape: Sequence[int], body: Callable[[Coordinates], tirx.Stmt]) -> tirx.Stmt:
    """Unrolled loops over two axes."""
    own = [ir.Var(name, "int32") if n > 1 else 0 for name, n in zip("rc", shape, strict=True)]
    stmt = body(own)
    for var, extent in reversed(list(zip(own, shape, strict=True))):
        stmt = unrolled(var, extent, stmt) if extent > 1 else stmt
    return stmt


def filled(result: Fragment, value: Element) -> tirx.Stmt:
    return for_each(result.layout.own_shape, lambda own: assign(result.load(own), value(own)))


def _each_vector(
    tile: SharedTile | PanelTile,
    layout: Layout,
    thread: ir.Expr,
    body: Callable[[ir.Var, ir.TensorLoad, list[Coordinates]], list[tirx.Stmt]],
) -> tirx.Stmt:
    """`body` gets registers for a vector, the vector in the tile, and its elements' own indices."""
    axis, dtype = tile.contiguous, tile.buffer.dtype
    width = 1 if dtype == "bool" else math.gcd(layout.adjacent(axis), MAX_ACCESS_BYTES // dtype.itemsize)

    def vector(at: Coordinates) -> tirx.Stmt:
        owns: list[Coordinates] = [with_axis(at, axis, at[axis] * width + i) for i in range(width)]
        held = new_buffer("vector", width, dtype)
        place = tile.buffer[ramp(tile.address(layout.own_element(thread, owns[0])), width)]
        return sequence([tirx.AllocBuffer(held), *body(held, place, owns)])

    return for_each(with_axis(layout.own_shape, axis, layout.own_shape[axis] // width), vector)


def with_axis(index: Sequence[Any], axis: int, value: Any) -> list[Any]:
    return [value if i == axis else old for i, old in enumerate(index)]


def to_shared(tile: SharedTile | PanelTile, layout: Layout, value: Element, thread: ir.Expr) -> tirx.Stmt:
    def storing(held: ir.Var, place: ir.TensorLoad, owns: list[Coordinates]) -> list[tirx.Stmt]:
        fills = [assign(held[i], value(own)) for i, own in enumerate(owns)]
        return [*fills, assign(place, held[ramp(0, len(owns))])]

    return when(is_first_copy(layout, thread), _each_vector(tile, layout, thread, storing))


def from_shared(result: Fragment, tile: SharedTile | PanelTile, thread: ir.Expr) -> tirx.Stmt:
    def loading(held: ir.Var, place: ir.TensorLoad, owns: list[Coordinates]) -> list[tirx.Stmt]:
        spread = (assign(result.load(own), held[i]) for i, own in enumerate(owns))
        return [tirx.BufferStore(held, place, [ramp(0, len(owns))]), *spread]

    return _each_vector(tile, result.layout, thread, loading)


def within_threads(result: Fragment, layout: Layout, axis: int, term: Element, combine: Combine) -> tirx.Stmt:
    """Each thread combines its own elements along the axis."""

    def line(own: Coordinates) -> tirx.Stmt:
        total, k = result.load(own), ir.Var("k", "int32")
        stmts = [assign(total, term(own))]
        if count := layout.own_shape[axis] - 1:
            stmts.append(unrolled(k, count, assign(total, combine(total, term(with_axis(own, axis, k + 1))))))
        return sequence(stmts)

    return for_each(result.layout.own_shape, line)


def shared_buffer(name: str, size: int, dtype: Any) -> ir.Var:
    return new_buffer(name, size, dtype, "shared" if size * dtype.itemsize <= _STATIC_BYTES else "shared.dyn")


def across_threads(
    totals: Sequence[Fragment],
    bits: Sequence[int],
    merge: Merge,
    thread: ir.Expr,
    exchange: Exchange,
    commutes: bool = True,
) -> tirx.Stmt:
    """Gives each thread the combination over all threads whose numbers differ in those bits.

    Partners merge in opposite orders. Unless the merge `commutes` to the last bit, they then take one result.
    """
    layout = totals[0].layout
    lanes, warps = [bit for bit in bits if bit < WARP_SIZE], [bit for bit in bits if bit >= WARP_SIZE]
    count = 1 << len(warps)
    holders = sorted(x.stride for axis in range(2) for x in layout.parts(axis) if x.of_thread)
    lines = layout.registers << len(holders)

    def mine(own: Coordinates) -> list[ir.TensorLoad]:
        return [total.load(own) for total in totals]

    def line(own: Coordinates) -> ir.Expr:
        return layout.own_register(own) * (1 << len(holders)) + number_of(thread, holders)

    def each(body: Callable[[Coordinates], Iterable[tirx.Stmt]]) -> tirx.Stmt:
        return for_each(layout.own_shape, lambda own: sequence(body(own)))

    def by_shuffles(registers: list[ir.TensorLoad], among: Sequence[int]) -> list[tirx.Stmt]:
        stmts: list[tirx.Stmt] = []
        for bit in among:
            others = [in_register("other", from_partner(x, bit, layout.threads), stmts) for x in registers]
            stmts += _merged_into(registers, others, merge)
        return stmts

    def from_warps(
        registers: list[ir.TensorLoad], number: ir.Expr, sharing: Sequence[int]
    ) -> list[tirx.Stmt]:
        """The lanes that differ in the bits `sharing` share out the warps' parts of a line."""
        first = number_of(thread, sharing) * lines + number
        stmts = [assign(x, buffer[first]) for x, buffer in zip(registers, shared, strict=True)]
        for warp in range(1 << len(sharing), count, 1 << len(sharing)):
            stmts += _merged_into(registers, [buffer[first + warp * lines] for buffer in shared], merge)
        return stmts + by_shuffles(registers, sharing)

    stmts = [each(lambda own: by_shuffles(mine(own), lanes))]
    if warps:
        shared = [shared_buffer("of_warps", count * lines, total.buffer.dtype) for total in totals]
        write = each(lambda own: stores_at(shared, number_of(thread, warps) * lines + line(own), mine(own)))
        write = when(number_of(thread, [bit for bit in layout.copies if bit not in warps]).equal(0), write)
        sharing = lanes[: len(warps)] if count > _FEW_WARPS else []
        if lines > layout.threads or layout.registers * count >> len(sharing) <= _FEW_WARPS:
            stmts.append(exchange(shared, write, each(lambda own: from_warps(mine(own), line(own), sharing))))
        else:  # One thread combines each line, and all then load their lines' totals.
            results = [shared_buffer("of_block", lines, total.buffer.dtype) for total in totals]
            sums = [in_register("line", x, stmts) for x in mine((0, 0))]
            stmts.append(
                exchange(shared, write, when(thread < lines, sequence(from_warps(sums, thread, []))))
            )
            read = each(lambda own: map(assign, mine(own), (buffer[line(own)] for buffer in results)))
            return sequence(
                [
                    *stmts,
                    exchange(results, when(thread < lines, sequence(stores_at(results, thread, sums))), read),
                ]
            )
    if lanes and not commutes:
        first = thread % WARP_SIZE - sum(thread // bit % 2 * bit for bit in lanes)
        stmts.append(
            each(lambda own: (assign(x, _shuffled(x, first, layout.threads, "")) for x in mine(own)))
        )
    return sequence(stmts)


def _merged_into(
    registers: Sequence[ir.TensorLoad], others: Sequence[ir.Expr], merge: Merge
) -> list[tirx.Stmt]:
    stmts: list[tirx.Stmt] = []
    results = [in_register("merged", x, stmts) if registers[1:] else x for x in merge(registers, others)]
    return [*stmts, *map(assign, registers, results)]
