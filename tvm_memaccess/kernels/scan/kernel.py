"""Running sums and products along any axis, with the element-wise work before and after them.

A block walks its rows in steps, and carries the total of all steps so far. If blocks share a row, an earlier
kernel sums each one's part.
"""

from collections.abc import Callable, Iterator

from tvm import ir, tirx

from ...compute.computation import Computation, ravel, size_of
from ...compute.plans import Plan
from ...compute.vector_code import vector_code
from ...ir.build import first_of, new_buffer, sequence, substitute
from ...ir.layout import Layout
from ...ir.nodes import constant
from ...tile import formulas as tile
from ...tile.language.functions import reduce
from ...tile.language.values import Tile, computed
from ...tile.parts.spreads import Spread, row_layout
from ...tile.parts.tiles import Window
from ...tile.program import Place, Settings, combined
from .config import ScanConfig, choose_configs, costs_of
from .match import Scan, read_scan


def scan(computation: Computation) -> Plan:
    found = read_scan(computation.formulas)
    configs = choose_configs(computation, found)

    def write() -> tirx.Stmt:
        return first_of([(test, _Kernels(computation, found, config).written()) for test, config in configs])

    return Plan(costs_of(computation, found, computation.usual_arm(configs)), write)


class _Kernels:
    def __init__(self, computation: Computation, found: Scan, config: ScanConfig) -> None:
        self.computation, self.found, self.config = computation, found, config
        total, index = found.total, computation.index
        self.how = "sum" if total.combine is tirx.Add else "prod"
        self.rows = total.axes or {ir.Var("row", index): tirx.const(1, index)}
        self.count = size_of(self.rows, index)
        self.height = config.groups * config.rows
        ((axis, length),) = total.reduced.items()
        is_whole = (constant(length) or 1) % config.run == 0
        # Runs start at aligned addresses, so the first of an unaligned row starts before the row does.
        is_peeled = not (is_whole or found.is_interleaved) and bool(total.axes)
        origin = ravel(self.rows, index) * length if is_peeled else length * 0
        slot = ir.Var("slot", index)
        self.at = {axis: origin // config.run * config.run + slot - origin}
        self.exists = is_whole or tirx.all(self.at[axis] >= 0, self.at[axis] < length)
        span = length + (config.run - 1 if is_peeled else 0)
        self.slots = {slot: tirx.ceildiv(span, config.run) * config.run}
        self.spread = Spread(
            self._layout(config.run), (config.rows, config.run), "guarded" if is_whole else "split"
        )
        name = f"{total.target.source.name}_parts"
        self.parts = new_buffer(name, self.count * config.parts, total.value.ty.dtype, "global")

    def _layout(self, run: int, count: int = 1) -> Layout:
        config = self.config
        return row_layout(config.groups, config.rows, config.threads, run, count, self.found.is_interleaved)

    def written(self) -> tirx.Stmt:
        if self.config.parts == 1:
            return self._kernel(self._scan)
        return sequence([tirx.AllocBuffer(self.parts), self._kernel(self._sum), self._kernel(self._scan)])

    def _kernel(self, work: Callable[[ir.Expr, ir.Expr], None]) -> tirx.Stmt:
        """`work` gets a task's first row, and its part of the rows."""
        config, total = self.config, self.found.total

        def task(number: ir.Expr, _: ir.Expr) -> None:
            work(number // config.parts * self.height, number % config.parts)

        code = vector_code(self.computation, total.axes | total.reduced)
        # Left to itself, the assembler saves registers by making fewer of a thread's loads at once.
        resident = 1 if self.found.is_interleaved else None
        settings = Settings(
            threads=config.threads * config.groups, has_barriers=True, resident=resident, code=code
        )
        count = tirx.ceildiv(self.count, self.height) * config.parts
        return tile.write_tasks(count, task, settings, self.computation.arch)

    def _steps(self, top: ir.Expr, part: ir.Expr, backwards: bool = False) -> Iterator[tuple[Place, Tile]]:
        """The place of each step, and its terms. Past the end they are the start."""
        total, shape = self.found.total, self.spread.layout.shape
        width = shape[1] * self.config.parts
        steps = tirx.ceildiv(*self.slots.values(), width)
        for step in tile.loop(steps):
            first = (part * steps + (steps - 1 - step if backwards else step)) * shape[1]
            place = Place(
                Window((self.rows, self.slots), (top, first), (self.height, width), {}), spread=self.spread
            )
            yield (
                place,
                tile.load("terms", substitute(total.value, self.at), place, shape, total.start, self.exists),
            )

    def _of_parts(self, top: ir.Expr, count: int, layout: Layout) -> tuple[ir.Var, ir.TensorLoad, Place]:
        """A variable for that many parts of each row, their element in the workspace, and their place."""
        part = ir.Var("part", top.ty)
        window = Window((self.rows, {part: top * 0 + count}), (top, top * 0), layout.shape, {})
        element = self.parts[part * self.count + ravel(self.rows, self.computation.index)]
        return part, element, Place(window, spread=Spread(layout, (self.config.rows, 1), "guarded"))

    def _with(self, total: Tile, terms: Tile) -> Tile:
        more = reduce(terms, self.how, keepdims=True)
        return computed(total.shape, combined(self.how, total.element, more.element.astype(total.dtype)))

    def _sum(self, top: ir.Expr, part: ir.Expr) -> None:
        total = computed((self.height, 1), self.found.total.start)
        for _, terms in self._steps(top, part, backwards=True):  # The scan then starts with what is in L2.
            total = self._with(total, terms)
        var, element, place = self._of_parts(top, 1, self.spread.layout.along((0, None)))
        tile.store([(substitute(element, {var: part}), total.element)], place, total.shape)

    def _scan(self, top: ir.Expr, part: ir.Expr) -> None:
        config, total = self.config, self.found.total
        carry = computed((self.height, 1), total.start)
        if config.parts > 1:
            layout = self._layout(1, -(-config.parts // config.threads))
            var, element, place = self._of_parts(top, config.parts, layout)
            carry = self._with(
                carry, tile.load("earlier", element, place, layout.shape, total.start, var < part)
            )
        for place, terms in self._steps(top, part):
            running, carry = tile.scan(terms, self.how, carry, self.found.is_exclusive)
            totals = {total.target.source: running}
            pairs = [
                (formula.target, tile.from_tiles(formula.value, totals)) for formula in self.found.outputs
            ]
            tile.store(substitute(pairs, self.at), place, running.shape, self.exists)
