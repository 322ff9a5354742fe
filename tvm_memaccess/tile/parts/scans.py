"""Scans a fragment along an axis. The order of operations is fixed, so every run gives the same bits."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir, tirx

from ...compute.reducers import assign
from ...core.arch import WARP_SIZE
from ...ir.build import in_register, new_buffer, sequence, when
from .across import Combine, Element, Exchange, for_each, from_partner, number_of, shared_buffer, with_axis
from .tiles import Fragment

At = Callable[[Any], list[Any]]  # from a place along the axis to an own index


class Scanner:
    """A thread first scans its runs of adjacent elements. Each further digit of the axis then joins runs.

    `before` has what precedes each run among those joined so far, and `totals` their total, at the first.
    """

    def __init__(
        self, values: Fragment, axis: int, combine: Combine, thread: ir.Expr, exchange: Exchange
    ) -> None:
        self.values, self.axis, self.combine, self.thread, self.exchange = (
            values,
            axis,
            combine,
            thread,
            exchange,
        )
        self.layout = layout = values.layout
        self.run = layout.adjacent(axis)
        self.joined = self.run  # a thread's elements in the runs that are joined so far
        dtype = values.buffer.dtype
        self.before, self.totals = (
            Fragment(new_buffer(x, layout.registers, dtype), layout) for x in ("before", "totals")
        )

    def _each(self, length: int, body: Callable[[At], Sequence[tirx.Stmt]]) -> tirx.Stmt:
        """`body` for each stretch of that many of a thread's elements."""
        shape = with_axis(self.layout.own_shape, self.axis, self.layout.own_shape[self.axis] // length)
        return for_each(
            shape, lambda at: sequence(body(lambda i: with_axis(at, self.axis, at[self.axis] * length + i)))
        )

    def _precede(
        self, value: ir.Expr, at: At, first: int = 0, where: ir.Expr | None = None
    ) -> list[tirx.Stmt]:
        stmts = []
        for i in range(first, first + self.joined, self.run):
            old = self.before.load(at(i))
            new = self.combine(value, old)
            stmts.append(assign(old, new if where is None else tirx.Select(where, new, old)))
        return stmts

    def scanned(self, identity: ir.Expr, start: Element | None, is_exclusive: bool) -> tirx.Stmt:
        """Scans in place, from `start` on. Each line's total is then in `totals`, at its first own index."""
        values, combine = self.values.load, self.combine

        def within_run(at: At) -> list[tirx.Stmt]:
            stmts = [
                assign(values(at(i)), combine(values(at(i - 1)), values(at(i)))) for i in range(1, self.run)
            ]
            return [
                *stmts,
                assign(self.totals.load(at(0)), values(at(self.run - 1))),
                assign(self.before.load(at(0)), identity),
            ]

        def from_start(at: At) -> list[tirx.Stmt]:
            assert start
            total = self.totals.load(at(0))
            return [*self._precede(start(at(0)), at), assign(total, combine(start(at(0)), total))]

        def finished(at: At) -> list[tirx.Stmt]:
            before, shift = self.before.load(at(0)), int(is_exclusive)
            places = reversed(range(self.run))
            return [
                assign(values(at(i)), combine(before, values(at(i - shift))) if i >= shift else before)
                for i in places
            ]

        stmts = [
            tirx.AllocBuffer(self.before.buffer),
            tirx.AllocBuffer(self.totals.buffer),
            self._each(self.run, within_run),
        ]
        parts = self.layout.parts(self.axis)[int(self.run > 1) :]
        for (of_thread, is_lane), group in itertools.groupby(
            parts, lambda x: (x.of_thread, x.stride < WARP_SIZE)
        ):
            digits = list(group)
            if not of_thread:
                stmts.append(self._in_registers(digits[0].extent))
            else:
                stmts.append(
                    (self._among_lanes if is_lane else self._among_warps)([x.stride for x in digits])
                )
        if start:
            stmts.append(self._each(self.joined, from_start))
        return sequence([*stmts, self._each(self.run, finished)])

    def _in_registers(self, count: int) -> tirx.Stmt:
        def joining(at: At) -> list[tirx.Stmt]:
            total, stmts = self.totals.load(at(0)), []
            for first in range(self.joined, self.joined * count, self.joined):
                stmts += [
                    *self._precede(total, at, first),
                    assign(total, self.combine(total, self.totals.load(at(first)))),
                ]
            return stmts

        stmt = self._each(self.joined * count, joining)
        self.joined *= count
        return stmt

    def _among_lanes(self, bits: list[int]) -> tirx.Stmt:
        def joining(at: At) -> list[tirx.Stmt]:
            total = self.totals.load(at(0))
            stmts: list[tirx.Stmt] = []
            for bit in bits:
                other = in_register("other", from_partner(total, bit, self.layout.threads), stmts)
                stmts += self._precede(other, at, where=(self.thread // bit % 2).equal(1))
                stmts.append(assign(total, self.combine(total, other)))
            return stmts

        return self._each(self.joined, joining)

    def _among_warps(self, bits: list[int]) -> tirx.Stmt:
        layout, count = self.layout, 1 << len(bits)
        parts = layout.parts(self.axis)
        done = [
            x.stride for x in parts[: [x.of_thread and x.stride for x in parts].index(bits[0])] if x.of_thread
        ]
        copies = sorted(done + layout.copies)
        others = [1 << i for i in range(layout.threads.bit_length() - 1) if 1 << i not in (*copies, *bits)]
        stretches = layout.own_shape[self.axis] // self.joined
        size = layout.own_shape[1 - self.axis] * stretches * count << len(others)
        shared, own_warp = (
            shared_buffer("of_warps", size, self.values.buffer.dtype),
            number_of(self.thread, bits),
        )

        def slot(at: At, warp: ir.Expr | int) -> ir.TensorLoad:
            line = at(0)[1 - self.axis] * stretches + at(0)[self.axis] // self.joined
            return shared[(line * count + warp) * (1 << len(others)) + number_of(self.thread, others)]

        def joining(at: At) -> list[tirx.Stmt]:
            total = self.totals.load(at(0))
            stmts = [assign(total, slot(at, 0))]
            earlier = in_register("earlier", total, stmts)
            for warp in range(1, count):
                stmts.append(assign(earlier, tirx.Select(own_warp.equal(warp), total, earlier)))
                stmts.append(assign(total, self.combine(total, slot(at, warp))))
            return [*stmts, *self._precede(earlier, at, where=own_warp > 0)]

        write = self._each(self.joined, lambda at: [assign(slot(at, own_warp), self.totals.load(at(0)))])
        write = when(not copies or number_of(self.thread, copies).equal(0), write)
        return self.exchange([shared], write, self._each(self.joined, joining))
