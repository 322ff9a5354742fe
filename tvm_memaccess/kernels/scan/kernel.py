"""Running sums and products along any axis, with the element-wise work before and after them.

A block walks its rows in steps. In each, a thread scans a few adjacent terms, shuffles scan the threads of a
warp, and shared memory the warps. The order of operations is fixed, so every run gives the same bits.
"""

import itertools
from collections.abc import Callable

from tvm import ir, tirx

from ...compute.computation import Computation, size_of, unravel
from ...compute.reducers import assign
from ...compute.vector_code import Point, VectorCode, below, vector_code
from ...core.arch import WARP_SIZE
from ...ir.build import (
    first_of,
    in_register,
    launch,
    mapped,
    new_buffer,
    sequence,
    serial,
    shuffle,
    sync_block,
    when,
)
from ...ir.nodes import constant
from .config import ScanConfig, choose_configs
from .match import Scan, read_scan

AtPoints = Callable[[Callable[[VectorCode, list[Point]], tirx.Stmt]], tirx.Stmt]  # see `_Kernel._walk`

_ITEM = ir.Var("item", "int32")  # Which of a thread's terms is meant.


def scan(computation: Computation) -> tirx.Stmt:
    found = read_scan(computation.formulas)
    configs = choose_configs(computation, found)
    return first_of([(test, _kernels(computation, found, config)) for test, config in configs])


def _kernels(computation: Computation, found: Scan, config: ScanConfig) -> tirx.Stmt:
    last = _Kernel(computation, found, config)
    if config.parts == 1:
        return last.scan()
    size = size_of(found.total.axes, computation.index) * config.parts
    workspace = new_buffer(f"{found.total.target.source.name}_parts", size, last.dtype, "global")
    last.start_from(workspace)
    first = _Kernel(computation, found, config).sum_into(workspace)
    return sequence([tirx.AllocBuffer(workspace), first, last.scan()])


class _Kernel:
    """One kernel under construction. `carry` holds the total of all the steps so far, for each row."""

    def __init__(self, computation: Computation, found: Scan, config: ScanConfig) -> None:
        self.computation = computation
        self.found = found
        self.config = config
        index = computation.index
        total = found.total
        self.combine, self.start, self.dtype = total.combine, total.start, total.value.ty.dtype
        ((self.axis, self.length),) = total.reduced.items()
        self.block, self.thread = ir.Var("block", index), ir.Var("thread", index)
        self.part = ir.Var("part", index) if config.parts > 1 else tirx.const(0, index)
        # `position` is the thread's place among those that share its rows, which are `stride` threads apart.
        self.stride = config.groups if found.is_interleaved else 1
        self.position = self.thread // self.stride % config.threads
        self.group = self.thread % config.groups if found.is_interleaved else self.thread // config.threads
        self.code = VectorCode()
        ends = list(total.axes)[-1:]
        groups = total.axes | {var: total.axes[var] // config.rows for var in ends}
        self.count = size_of(groups, index)
        row = self.block * config.groups + self.group
        self.is_real = config.groups == 1 or below(row, self.count, config.groups)
        self.row = self.code.name("row", row)
        at = self.code.named(unravel(self.row, groups))
        self.rows = [at | {var: at[var] * config.rows + i for var in ends} for i in range(config.rows)]
        self.carry = self._registers("carry", [self.start] * config.rows, self.code.stmts)

    def _registers(self, name: str, values: list[ir.Expr], stmts: list[tirx.Stmt]) -> ir.Var:
        buffer = new_buffer(name, len(values), self.dtype)
        stmts += [tirx.AllocBuffer(buffer), *(tirx.BufferStore(buffer, x, [i]) for i, x in enumerate(values))]
        return buffer

    def _launch(self) -> tirx.Stmt:
        config = self.config
        grid = {"blockIdx.y": (self.part, config.parts)} if config.parts > 1 else {}
        grid["blockIdx.x"] = self.block, tirx.ceildiv(self.count, config.groups)
        return launch(grid | {"threadIdx.x": (self.thread, config.threads * config.groups)}, self.code.body)

    def _slot(self, part: ir.Expr, row: int) -> ir.Expr:
        return (part * self.count + self.row) * self.config.rows + row

    def sum_into(self, workspace: ir.Var) -> tirx.Stmt:
        """The kernel that stores the total of each part."""
        rows = range(self.config.rows)
        stmts = self.code.stmts
        own = self._registers("own", [self.start for _ in rows], stmts)

        def add(items: ir.Var, _: AtPoints) -> list[tirx.Stmt]:
            places = itertools.product(range(self.config.run), rows)
            return [assign(own[r], self.combine(own[r], items[v * len(rows) + r])) for v, r in places]

        self._walk(add, backwards=True)  # The next kernel then starts with what is still in L2.
        self._across_threads([own[r] for r in rows], stmts)
        stores = (tirx.BufferStore(workspace, self.carry[r], [self._slot(self.part, r)]) for r in rows)
        stmts.append(when(self.is_real, when(self.position.equal(0), sequence(stores))))
        return self._launch()

    def start_from(self, workspace: ir.Var) -> None:
        """Makes the carry the total of the earlier parts."""
        rows = range(self.config.rows)
        threads = self.config.threads
        turn = ir.Var("turn", self.part.ty)
        own = self._registers("own", [self.start for _ in rows], self.code.stmts)
        part = turn * threads + self.position
        adds = (assign(own[r], self.combine(own[r], workspace[self._slot(part, r)])) for r in rows)
        loop = serial(turn, -(-self.config.parts // threads), when(part < self.part, sequence(adds)))
        self.code.stmts.append(when(self.is_real, loop))
        self._across_threads([own[r] for r in rows], self.code.stmts)

    def scan(self) -> tirx.Stmt:
        rows = self.config.rows
        source = self.found.total.target.source
        count = self.config.run * rows

        def step(items: ir.Var, at_points: AtPoints) -> list[tirx.Stmt]:
            stmts = [assign(items[i], self.combine(items[i - rows], items[i])) for i in range(rows, count)]
            before = self._across_threads([items[count - rows + r] for r in range(rows)], stmts)
            shift = rows if self.found.is_exclusive else 0
            sums = [
                self.combine(before[i % rows], items[i - shift]) if i >= shift else before[i]
                for i in range(count)
            ]
            totals = self._registers("totals", sums, stmts)
            swap = (ir.TensorLoad, lambda load: totals[_ITEM] if load.source.same_as(source) else load)
            work = [(formula.target, mapped(formula.value, swap)) for formula in self.found.outputs]
            return [*stmts, at_points(lambda code, points: code.assign(work, points))]

        self._walk(step)
        return self._launch()

    def _walk(self, use: Callable[[ir.Var, AtPoints], list[tirx.Stmt]], backwards: bool = False) -> None:
        """Loads the terms of each step, and hands them to `use`. Past the end they are the start."""
        config, run = self.config, self.config.run
        code = VectorCode()
        length = constant(self.length) or 0
        is_whole = length > 0 and length % run == 0
        # Runs start at aligned addresses, so the first of an unaligned row starts before the row does.
        is_peeled = not (is_whole or self.found.is_interleaved) and bool(self.found.total.axes)
        span = self.length + (run - 1 if is_peeled else 0)
        step = ir.Var("step", self.part.ty)
        steps = tirx.ceildiv(span, run * config.threads * config.parts)
        turn = steps - 1 - step if backwards else step
        chunk = (self.part * steps + turn) * config.threads + self.position
        origin = self.row * self.length if is_peeled else tirx.const(0, self.part.ty.dtype)
        first = code.name("chunk", chunk + origin // run) * run - origin
        points: list[Point] = [
            {**row, self.axis: first + v, _ITEM: tirx.const(v * config.rows + r)}
            for v in range(run)
            for r, row in enumerate(self.rows)
        ]

        def at_points(write: Callable[[VectorCode, list[Point]], tirx.Stmt]) -> tirx.Stmt:
            """Writes the run's code: in vectors if the whole run exists, and else one term at a time."""
            inside = first + run <= self.length
            if is_peeled:
                inside = tirx.all(inside, first >= 0)
            axes = self.found.total.axes | self.found.total.reduced
            fast = write(vector_code(self.computation, axes), points)
            if is_whole:
                return when(self.is_real, tirx.IfThenElse(inside, fast, None))
            singly = []
            for v in range(run):
                stmt = write(VectorCode(), points[v * config.rows : (v + 1) * config.rows])
                singly.append(when(tirx.all(first + v >= 0, first + v < self.length), stmt))
            return when(self.is_real, tirx.IfThenElse(inside, fast, sequence(singly)))

        def load(inner: VectorCode, own: list[Point]) -> tirx.Stmt:
            values = zip(own, inner.values(self.found.total.value, own), strict=True)
            return sequence([*inner.stmts, *(tirx.BufferStore(items, x, [p[_ITEM]]) for p, x in values)])

        items = self._registers("items", [self.start] * len(points), code.stmts)
        body = sequence([*code.stmts, at_points(load), *use(items, at_points)])
        self.code.stmts.append(serial(step, steps, body))

    def _from_lane(self, value: ir.Expr, lane: ir.Expr, stmts: list[tirx.Stmt]) -> ir.Expr:
        wide = value.astype("int32") if self.dtype.bits < 32 else value
        moved = shuffle(tirx.const(0xFFFFFFFF, "uint32"), wide, (lane % WARP_SIZE).astype("int32"))
        return in_register("other", moved.astype(self.dtype), stmts)

    def _across_threads(self, values: list[ir.Expr], stmts: list[tirx.Stmt]) -> ir.Var:
        """Adds all threads' values to the carry. Returns the old carry plus those of earlier threads."""
        config, stride = self.config, self.stride
        rows = range(config.rows)
        lanes = min(max(WARP_SIZE // stride, 1), config.threads)
        warps = config.threads // lanes
        lane, warp = self.position % lanes, self.position // lanes
        sums = self._registers("sums", values, stmts)
        before = self._registers("before", [self.carry[r] for r in rows], stmts)
        for r, bit in itertools.product(rows, range(lanes.bit_length() - 1)):
            other = self._from_lane(sums[r], self.thread + WARP_SIZE - (stride << bit), stmts)
            added = tirx.Select(lane >= 1 << bit, self.combine(other, sums[r]), sums[r])
            stmts.append(assign(sums[r], added))
        if warps > 1:
            shared = new_buffer("of_warps", warps * config.groups * config.rows, self.dtype, "shared")
            first = self.group * config.rows
            slot = warp * config.groups * config.rows + first
            stores = sequence(assign(shared[slot + r], sums[r]) for r in rows)
            stmts += [
                tirx.AllocBuffer(shared),
                when(lanes == 1 or lane.equal(lanes - 1), stores),
                sync_block(),
            ]
        for w, r in itertools.product(range(warps), rows):
            if w:
                stmts.append(assign(before[r], tirx.Select(warp.equal(w), self.carry[r], before[r])))
            if warps > 1:
                total = shared[w * config.groups * config.rows + first + r]
            elif lanes > 1:
                total = self._from_lane(sums[r], self.thread + (lanes - 1 - lane) * stride, stmts)
            else:
                total = sums[r]
            stmts.append(assign(self.carry[r], self.combine(self.carry[r], total)))
        if warps > 1:
            stmts.append(sync_block())
        if lanes > 1:
            for r in rows:
                other = self._from_lane(sums[r], self.thread + WARP_SIZE - stride, stmts)
                added = tirx.Select(lane > 0, self.combine(before[r], other), before[r])
                stmts.append(assign(before[r], added))
        return before
