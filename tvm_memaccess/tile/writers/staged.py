"""Writes a kernel in which all warps do the same, and a block takes one task.

A loop copies its factors to shared memory at the start of each trip. The passes turn that into a pipeline,
and place all barriers for shared memory.
"""

from collections import Counter
from collections.abc import Sequence

from tvm import ir, tirx

from ...compute.reducers import assign
from ...core.arch import MAX_ACCESS_BYTES
from ...core.policy import Policy
from ...ir import ops
from ...ir.build import launch, loop_like, mapped, new_buffer, sequence, serial, substitute, sync_block
from ...ir.layout import Layout, coalesced, register, thread
from ...ir.nodes import RESIDENT_BLOCKS, buffer_of, bytes_of, constant
from ...ir.requests import PIPELINE, PipelineRequest
from ..parts.across import to_shared
from ..parts.copy import Source, copy
from ..parts.tiles import BlockThreads, Fragment, SharedTile
from ..parts.walk import unrolled_by_cuda
from ..planning.plan import Plan
from ..program import Dot, Load, Loop, Op, mistake, of_kind
from ..units.mma import Mma
from .writer import WORK, Writer

# Copies 8 lines of 16 floats. With 4 floats of padding, lines 4 apart are in different banks.
_PADDED_LINES = Layout(((thread(2, 4), thread(4, 8)), (thread(4), register(4))))
_KEPT_BYTES = 256  # of a factor that a thread keeps in registers throughout a loop
_USUAL_BYTES, _MOST_STAGES = 100 << 10, 4  # for the stages of a loop


class StagedWriter(Writer):
    def __init__(self, plan: Plan) -> None:
        number = plan.walk.vars[0]
        super().__init__(plan, BlockThreads(ir.Var("thread", number.ty), plan.threads))
        self.shared: list[ir.Var] = []
        self.operands: dict[tuple[Dot, int], SharedTile | Fragment] = {}
        self.has_pipeline = False

    def write_task(self) -> None:
        self.write_body(self.plan.walk.body)

    def kernel(self) -> tirx.Stmt:
        walk = self.plan.walk
        self.write_task()
        if walk.settings.is_strict and not self.has_pipeline:
            raise mistake(walk.line, "stages= is given, but no loop loads the factors of a tile.dot. Drop it")
        block = ir.Var("block", walk.vars[0].ty)
        body = _pooled(self.shared, sequence([*self.allocations, *self.code[WORK]]))
        body = substitute(body, {walk.vars[0]: block})
        grid = {"blockIdx.x": (block, walk.args[0])}
        if walk.settings.cluster > 1:
            grid["clusterCtaIdx.x"] = walk.vars[1], walk.settings.cluster
        grid["threadIdx.x"] = self.threads.x, self.threads.extent
        if walk.settings.resident:
            *first, last = tirx.stmt_list(body)
            body = sequence(
                [*first, tirx.AttrStmt(0, RESIDENT_BLOCKS, tirx.const(walk.settings.resident), last)]
            )
        return launch(grid, unrolled_by_cuda(self.threads.x, body))

    def exchange(self, buffers: Sequence[ir.Var], write: tirx.Stmt, read: tirx.Stmt) -> tirx.Stmt:
        self.shared += buffers
        return sequence([write, *self._barrier(), read, *self._barrier()])

    def _barrier(self) -> list[tirx.Stmt]:
        return [sync_block()] if self.plan.walk.settings.has_barriers else []

    def _tile(self, dot: Dot, side: int, shape: Sequence[int]) -> SharedTile:
        factor = self.plan.factors[dot][side]
        tile = self.plan.units[dot].tile(side, f"{factor.element.source.name}_tile", factor.dtype, shape)
        self.shared.append(tile.buffer)
        return tile

    def write(self, op: Op) -> None:
        if isinstance(op, Load) and not isinstance(self.scopes[op], Loop):
            self._fetch(op)
        super().write(op)

    def _fetch(self, load: Load) -> int:
        """Copies the load to shared memory in the form that each product needs. Returns the bytes."""
        tiles: list[SharedTile] = []
        for dot, factors in self.plan.factors.items():
            for side, factor in enumerate(factors):
                if factor.load is not load:
                    continue
                place = load.placed
                shape = (place.room or load.shape)[:: -1 if factor.is_turned else 1]
                tile = self._tile(dot, side, shape)
                tiles.append(tile)
                vector = place.vector if tile.contiguous == factor.k_major else 1
                vector = min(vector, MAX_ACCESS_BYTES // tile.buffer.dtype.itemsize)
                is_load = place.is_load and factor.dtype == load.result.dtype
                value = (
                    load.args[0]
                    if place.policy == Policy()
                    else ops.hinted(ops.LOAD, load.args[0], place.policy)
                )
                window = place.window.turned() if factor.is_turned else place.window
                guard = None if constant(load.args[2]) == 1 else load.args[2]
                if tile.contiguous == factor.k_major:
                    layout = _copy_layout(tile, shape, vector, self.threads.extent)
                else:
                    layout = _crossing(tile.shape, int(factor.k_major), self.threads.extent)
                source = Source(
                    value.astype(factor.dtype), window, layout, is_load, True, place.is_costly, guard
                )
                self.emit(copy(tile, source, self.threads))
                self.operands[dot, side] = (
                    self._kept(dot, tile) if not side and self.scopes[dot] is not self.scopes[load] else tile
                )
        return int(sum(bytes_of(tile.buffer) for tile in tiles))

    def _kept(self, dot: Dot, tile: SharedTile) -> SharedTile | Fragment:
        """Rows that a loop multiplies on every trip stay in registers, if they are few."""
        unit = self.plan.units[dot]
        size = unit.operands[0].registers * dot.depth // unit.step * tile.buffer.dtype.itemsize
        if not isinstance(unit, Mma) or size > _KEPT_BYTES:
            return tile
        rows, load = unit.keep(tile, self.threads)
        self.emit(tirx.AllocBuffer(rows.buffer), load)
        return rows

    def multiply(self, op: Dot) -> None:
        unit, total = self.plan.units[op], self.registers(op)
        for side, factor in enumerate(self.plan.factors[op]):
            if factor.is_held:
                rows, fill = unit.hold(self.factor(op, side)[1], factor.dtype)
                self.emit(tirx.AllocBuffer(rows.buffer), fill)
                self.operands[op, side] = rows
            elif not factor.load:
                self.operands[op, side] = tile = self._tile(op, side, (op.shape[side], op.depth))
                self.emit(to_shared(tile, *self.factor(op, side), self.thread))
        self.set(total, op.args[2])
        self.emit(unit.start(total, self.operands[op, 0], self.operands[op, 1], self.threads))

    def repeat(self, loop: Loop) -> None:
        settings = self.plan.walk.settings
        dots = of_kind(loop.body, Dot)
        barrier = self._barrier() if dots else []
        size, before, after = 0, sequence([]), sequence([])

        def pipelined(var: ir.Var, body: tirx.Stmt) -> tirx.Stmt:
            stages = settings.stages or max(min(_USUAL_BYTES // max(size, 1), _MOST_STAGES), 2)
            request = PipelineRequest(stages, origin="user" if settings.is_strict else "rule").encode()
            stmt = loop_like(
                serial(var, loop.args[0], body),
                annotations={PIPELINE: request} if size and stages > 1 else {},
            )
            return sequence([before, stmt, after])

        with self.looping(loop, pipelined):
            self.emit(*barrier)
            size = sum(self._fetch(op) for op in loop.body if isinstance(op, Load))
            self.has_pipeline |= size > 0
            self.emit(*barrier)
            if (
                len(dots) == 1
                and self.plan.is_product_loop(loop)
                and dots[0].depth // self.plan.units[dots[0]].step % 2 == 0
            ):
                tiles = [self.operands[dots[0], side] for side in (0, 1)]
                before, trip, after = self.plan.units[dots[0]].overlapped(
                    self.registers(dots[0]), tiles, self.threads
                )
                self.emit(trip)
            else:
                self.write_body(loop.body)


def _pooled(buffers: list[ir.Var], body: tirx.Stmt) -> tirx.Stmt:
    """The body after its shared buffers. The small ones of a type become one, or TVM would reuse their bytes.

    That would cost barriers.
    """
    sizes: Counter[str] = Counter()
    starts = {}
    for buffer in (buffer for buffer in buffers if buffer.scope() == "shared"):
        starts[buffer] = sizes[str(buffer.dtype)]
        sizes[str(buffer.dtype)] += int(buffer.shape[0])
    pools = {dtype: new_buffer("of_warps", size, dtype, "shared") for dtype, size in sizes.items()}

    def moved(access: ir.TensorLoad | tirx.BufferStore) -> ir.TensorLoad | tirx.BufferStore:
        if (buffer := buffer_of(access)) not in starts:
            return access
        element = pools[str(buffer.dtype)][access.indices[0] + starts[buffer]]
        return element if isinstance(access, ir.TensorLoad) else assign(element, access.value)

    allocated = [*(buffer for buffer in buffers if buffer not in starts), *pools.values()]
    return sequence(
        [*map(tirx.AllocBuffer, allocated), mapped(body, ((ir.TensorLoad, tirx.BufferStore), moved))]
    )


def _crossing(shape: Sequence[int], contiguous: int, threads: int) -> Layout:
    """For a copy that transposes: a warp takes 8 adjacent elements of each of 4 lines."""
    warp = Layout(((), ()), 1).over_threads(contiguous, 8).over_threads(1 - contiguous, 4)
    return warp.covering(shape, threads, 1 - contiguous)


def _copy_layout(tile: SharedTile, shape: Sequence[int], vector: int, threads: int) -> Layout:
    if (tile.contiguous, shape[1], tile.stride, vector) == (1, 16, 20, 4):
        return _PADDED_LINES.covering(shape, threads)
    return coalesced(shape, threads, tile.contiguous, vector)
