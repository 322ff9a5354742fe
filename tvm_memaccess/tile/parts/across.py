"""Moves and combines a fragment's values across the threads that hold them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir, tirx

from ...compute.reducers import assign
from ...core.arch import MAX_ACCESS_BYTES, WARP_SIZE
from ...ir import ops
from ...ir.build import in_register, new_buffer, ramp, sequence, unrolled, when
from ...ir.layout import Layout
from .panels import PanelTile
from .tiles import Coordinates, Fragment, SharedTile

Element = Callable[[Coordinates], ir.Expr]  # a thread's value at an own index
Combine = Callable[[ir.Expr, ir.Expr], ir.Expr]
# Given a shared buffer, a statement that writes it and one that reads it, orders the two and allocates it.
Exchange = Callable[[ir.Var, tirx.Stmt, tirx.Stmt], tirx.Stmt]


def from_partner(value: ir.Expr, bit: int) -> ir.Expr:
    """The value of the lane whose number differs in that bit."""
    return ops.call(ops.SHUFFLE, tirx.const(0xFFFFFFFF, "uint32"), value, bit, WARP_SIZE, "xor")


def _number(thread: ir.Expr, bits: Sequence[int]) -> ir.Expr:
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
    return not layout.copies or _number(thread, layout.copies).equal(0)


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
        owns: list[Coordinates] = [_with(at, axis, at[axis] * width + i) for i in range(width)]
        held = new_buffer("vector", width, dtype)
        place = tile.buffer[ramp(tile.address(layout.own_element(thread, owns[0])), width)]
        return sequence([tirx.AllocBuffer(held), *body(held, place, owns)])

    return for_each(_with(layout.own_shape, axis, layout.own_shape[axis] // width), vector)


def _with(index: Sequence[Any], axis: int, value: Any) -> list[Any]:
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
            stmts.append(unrolled(k, count, assign(total, combine(total, term(_with(own, axis, k + 1))))))
        return sequence(stmts)

    return for_each(result.layout.own_shape, line)


def across_threads(
    totals: Fragment, bits: Sequence[int], combine: Combine, thread: ir.Expr, exchange: Exchange
) -> tirx.Stmt:
    """Gives each thread the combination over all threads whose numbers differ in those bits."""

    def by_shuffles(own: Coordinates) -> tirx.Stmt:
        total = totals.load(own)
        return sequence(assign(total, combine(total, from_partner(total, b))) for b in bits if b < WARP_SIZE)

    stmts = [for_each(totals.layout.own_shape, by_shuffles)]
    if warps := [bit for bit in bits if bit >= WARP_SIZE]:
        count = 1 << len(warps)
        rows, columns = totals.layout.shape
        shared = new_buffer("of_warps", count * rows * columns, totals.buffer.dtype, "shared.dyn")

        def slot(own: Coordinates, warp: ir.Expr | int) -> ir.TensorLoad:
            row, column = totals.layout.own_element(thread, own)
            return shared[(warp * rows + row) * columns + column]

        is_writer = _number(thread, [bit for bit in totals.layout.copies if bit not in warps]).equal(0)
        shape = totals.layout.own_shape
        write = for_each(shape, lambda own: assign(slot(own, _number(thread, warps)), totals.load(own)))
        read = filled(totals, lambda own: functools.reduce(combine, (slot(own, w) for w in range(count))))
        stmts.append(exchange(shared, when(is_writer, write), read))
    return sequence(stmts)


def scanned(values: Fragment, axis: int, combine: Combine, thread: ir.Expr, exchange: Exchange) -> tirx.Stmt:
    """Scans a fragment in place, by runs that grow with each of the axis's digits.

    `totals` has the total of each of a thread's runs, at the run's first own index.
    """
    layout = values.layout
    totals = Fragment(new_buffer("totals", layout.registers, values.buffer.dtype), layout)
    stmts = [tirx.AllocBuffer(totals.buffer), filled(totals, values.load)]
    run = 1  # a thread's elements in one

    def each_run(length: int, body: Callable[[Callable[[Any], list[Any]]], list[tirx.Stmt]]) -> tirx.Stmt:
        """`body` gets a function from a place in the run to an own index."""
        shape = _with(layout.own_shape, axis, layout.own_shape[axis] // length)
        return for_each(shape, lambda at: sequence(body(lambda i: _with(at, axis, at[axis] * length + i))))

    def after(before: ir.Expr, own: Callable[[Any], list[Any]], first: int = 0) -> tirx.Stmt:
        i = ir.Var("k", "int32")
        return unrolled(i, run, assign(x := values.load(own(first + i)), combine(before, x)))

    def in_registers(own: Callable[[Any], list[Any]]) -> list[tirx.Stmt]:
        total, steps = totals.load(own(0)), []
        for first in range(run, run * part.extent, run):
            steps += [after(total, own, first), assign(total, combine(total, totals.load(own(first))))]
        return steps

    def joined(own: Callable[[Any], list[Any]], other: ir.Expr) -> list[tirx.Stmt]:
        """Joins a run with that of the thread's partner."""
        steps: list[tirx.Stmt] = []
        total, got = totals.load(own(0)), in_register("other", other, steps)
        return [
            *steps,
            when((thread // part.stride % 2).equal(1), after(got, own)),
            assign(total, combine(total, got)),
        ]

    def by_shuffle(own: Callable[[Any], list[Any]]) -> list[tirx.Stmt]:
        return joined(own, from_partner(totals.load(own(0)), part.stride))

    def through_shared() -> tirx.Stmt:
        shared = new_buffer(
            "of_threads", layout.registers // run * layout.threads, values.buffer.dtype, "shared.dyn"
        )
        runs = layout.own_shape[axis] // run

        def slot(own: list[Any], holder: ir.Expr) -> ir.TensorLoad:
            return shared[(own[1 - axis] * runs + own[axis] // run) * layout.threads + holder]

        partner = thread + (1 - thread // part.stride % 2 * 2) * part.stride
        write = each_run(run, lambda own: [assign(slot(own(0), thread), totals.load(own(0)))])
        return exchange(shared, write, each_run(run, lambda own: joined(own, slot(own(0), partner))))

    for part in layout.parts(axis):
        if not part.of_thread:
            stmts.append(each_run(run * part.extent, in_registers))
            run *= part.extent
        else:
            stmts.append(each_run(run, by_shuffle) if part.stride < WARP_SIZE else through_shared())
    return sequence(stmts)
