"""Attention as a staged loop over keys, which the passes turn into a pipeline and give its barriers.

It multiplies by `mma`, or for float32 without TF32 and older targets by plain multiply-adds. A tile's
rows run over all the heads that share their keys, so each key is read once for them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tvm import ir, tirx

from ...core.arch import MAX_ACCESS_BYTES, WARP_SIZE
from ...core.policy import Policy
from ...ir import ops
from ...ir.build import in_register, launch, loop_like, sequence, serial, substitute, unrolled
from ...ir.layout import MMA_A, MMA_B, MMA_C, Layout, coalesced, for_words, register, thread
from ...ir.nodes import constant
from ...ir.requests import PIPELINE, PipelineRequest
from ..computation import Axes, power_of_two
from ..reducers import assign
from ..tile.copy import Source, copy
from ..tile.tiles import BlockThreads, SharedTile, Window, fragment, shared_tile
from ..tile.units import Mma, Tf32Mma
from ..tile.walk import unrolled_by_cuda
from .problem import Attention, TileWork
from .results import Parts, has_vectors, stored
from .softmax import Softmax, shfl_sync

# Of Q, K, the weights and V. The weights stay where the scores were, so a lane takes V's keys in that order.
_TF32_LAYOUTS = for_words(MMA_A), for_words(MMA_B), MMA_C, Layout((MMA_B.axes[0], MMA_C.axes[1]))


@dataclass(frozen=True)
class StagedConfig:
    """A block of `warps` has `rows` rows, and takes `depth` keys at a time."""

    warps: int
    rows: int
    depth: int
    stages: int
    by_mma: bool


def operand_windows(work: TileWork, step: ir.Expr) -> list[tuple[ir.Expr, Window]]:
    """The queries, and a step's keys and values, each over its lines and columns."""
    problem, axes = work.problem, work.problem.axes
    zero = work.top * 0

    def window(lines: Axes, first: ir.Expr, count: int, width: int) -> Window:
        sides = lines, {axes.column: zero + width}
        return Window(sides, (first, zero), (count, power_of_two(max(width, 32))), {})

    row = ir.Var("row", problem.index)
    at = work.fixed | {axes.query: row // work.pack, axes.head: work.first_head + row % work.pack}
    rows = {row: work.queries * work.pack}, work.top, work.rows
    keys = {axes.key: work.keys}, work.first_key(step), work.depth
    return [
        (substitute(problem.q, at), window(*rows, problem.widths[0])),
        (substitute(problem.k, work.for_keys()), window(*keys, problem.widths[0])),
        (substitute(problem.v, work.for_keys()), window(*keys, problem.widths[1])),
    ]


class StagedKernel:
    def __init__(self, problem: Attention, config: StagedConfig, parts: Parts | None = None) -> None:
        self.problem = problem
        self.config = config
        self.parts = parts
        self.block, self.thread = ir.Var("block", problem.index), ir.Var("thread", problem.index)
        self.threads = BlockThreads(self.thread, config.warps * WARP_SIZE)
        self.splits = parts.splits if parts else 1
        self.work = TileWork(problem, self.block, config.rows, config.depth, problem.group, self.splits)

    def kernel(self) -> tirx.Stmt:
        problem, config, work = self.problem, self.config, self.work
        step = ir.Var("step", problem.index)
        operands = zip("qkv", operand_windows(work, step), (problem.q, problem.k, problem.v), strict=True)
        tiles, copies = [], []
        for name, (value, window), whole in operands:
            tile = self._tile(name, window.steps)
            tiles.append(tile)
            is_load = isinstance(whole, ir.TensorLoad)
            widest = MAX_ACCESS_BYTES // problem.dtype.itemsize
            vector = widest if config.by_mma and is_load and has_vectors(problem, whole, widest) else 1
            if self.parts and vector > 1 and name != "q":  # Only this block reads them.
                value = ops.hinted(ops.LOAD, value, Policy(l2="evict_first"))
            layout = coalesced(tile.shape, self.threads.extent, 1, vector)
            source = Source(value, window, layout, is_load, is_costly=not is_load)
            copies.append(copy(tile, source, self.threads))
        products = self._by_mma if config.by_mma else self._plainly
        scores, output, before, multiply, accumulate = products(*tiles)
        softmax = Softmax(work, scores, output, self.thread.astype("int32"))
        weighing = softmax.scored(work.first_key(step), problem.score), softmax.weighed(), softmax.rescaled()
        loading = *copies[1:], softmax.mask_loaded(work.first_key(step))
        body = sequence([*loading, scores.cleared(), multiply, *weighing, accumulate])
        request = {PIPELINE: PipelineRequest(config.stages, origin="rule").encode()}
        loop = loop_like(serial(step, work.steps, body), annotations=request)
        ending = stored(softmax)
        if self.parts:
            is_split = self.parts.splits > 1
            part = self.parts.stored(softmax)
            ending = part if constant(is_split) else tirx.IfThenElse(is_split, part, ending)
        start = [*work.code.stmts, *(tirx.AllocBuffer(tile.buffer) for tile in tiles), softmax.started()]
        whole = sequence([*start, copies[0], before, loop, softmax.finished(), ending])
        blocks = problem.tiles(config.rows, problem.group) * self.splits
        grid = {"blockIdx.x": (self.block, blocks), "threadIdx.x": (self.thread, self.threads.extent)}
        return launch(grid, unrolled_by_cuda(self.thread, whole))

    def _tile(self, name: str, shape: Sequence[int]) -> SharedTile:
        """An operand's tile. It is swizzled if ldmatrix reads it, and else padded against bank conflicts."""
        dtype = self.problem.dtype
        if not self.config.by_mma:
            padding = 4 // dtype.itemsize if name == "k" else 0
            return shared_tile(f"{name}_tile", dtype, shape, 1, padding, "shared.dyn")
        if name == "v" and dtype == "float32":
            return shared_tile("v_tile", dtype, shape, 1, 4, "shared.dyn")
        return replace(shared_tile(f"{name}_tile", dtype, shape, 1, 0, "shared.dyn"), swizzled_for=MMA_A)

    def _by_mma(self, q: SharedTile, k: SharedTile, v: SharedTile) -> tuple[Any, ...]:
        """The two accumulators, and the statements that load the queries and make the two products."""
        config = self.config
        dtype = self.problem.dtype
        unit, (of_q, of_k, of_weights, of_v) = Mma(), (MMA_A, MMA_B, MMA_A, MMA_B)
        if dtype == "float32":
            unit, (of_q, of_k, of_weights, of_v) = Tf32Mma(), _TF32_LAYOUTS
        each = unit.depth
        width, value_width = (n + -n % each for n in self.problem.widths)
        i, j, e = (ir.Var(name, self.problem.index) for name in "ije")

        def repeated(part: Layout, axis: int, size: int, by_warp: bool) -> Layout:
            in_a_warp = part.over_registers(axis, size // part.shape[axis])
            return in_a_warp.over_threads(0 if by_warp else None, config.warps)

        scores = fragment("scores", "float32", repeated(MMA_C, 1, config.depth, True))
        output = fragment("output", "float32", repeated(MMA_C, 1, value_width, True))
        queries = fragment("queries", dtype, repeated(of_q, 1, each, True), width // each)
        weights = fragment("weights", dtype, repeated(of_weights, 1, each, True))
        keys = fragment("keys", dtype, repeated(of_k, 0, config.depth, False))
        values = fragment("values", dtype, repeated(of_v, 0, value_width, False))
        allocations = [tirx.AllocBuffer(held.buffer) for held in (queries, weights, keys, values)]
        load_queries = copy(queries[i.astype("int32")], q.starting_at(0, i * each), self.threads)
        before = sequence([*allocations, unrolled(i, width // each, load_queries)])
        load_keys = copy(keys, k.starting_at(0, j * each), self.threads)
        product = unit.multiply(scores, queries[j.astype("int32")], keys)
        scoring = unrolled(j, width // each, sequence([load_keys, product]))
        turned = replace(v, shape=v.shape[::-1], contiguous=0, corner=(0, e * each))
        count = weights.layout.registers
        first = e.astype("int32") * count
        stmts = [assign(weights.buffer[n], scores.buffer[first + n].astype(dtype)) for n in range(count)]
        stmts += [copy(values, turned, self.threads), unit.multiply(output, weights, values)]
        return scores, output, before, scoring, unrolled(e, config.depth // each, sequence(stmts))

    def _plainly(self, q: SharedTile, k: SharedTile, v: SharedTile) -> tuple[Any, ...]:
        """`_by_mma` with multiply-adds. A lane has one key of a step, and every 32nd column of the output."""
        each = self.config.rows // self.config.warps
        number = self.thread.astype("int32")
        down = thread(self.config.warps, WARP_SIZE), register(each)
        across = -(-self.problem.widths[1] // WARP_SIZE)
        columns = register(across, each), thread(WARP_SIZE)
        scores = fragment("scores", "float32", Layout((down, (thread(WARP_SIZE),)), self.threads.extent))
        output = fragment("output", "float32", Layout((down, columns), self.threads.extent))
        column, r, key, s, c = (ir.Var(name, "int32") for name in ("column", "r", "key", "s", "c"))

        def element(tile: SharedTile, *index: ir.Expr) -> ir.Expr:
            return tile.buffer[tile.address(index)].astype("float32")

        score = scores.load((r, 0))
        lane = number % WARP_SIZE
        term = element(q, number // WARP_SIZE * each + r, column) * element(k, lane, column)
        multiply = serial(column, self.problem.widths[0], unrolled(r, each, assign(score, score + term)))
        stmts: list[tirx.Stmt] = []
        weight = in_register("weight", shfl_sync(scores.load((s, 0)), key, "lane"), stmts)
        total = output.load((s, c))
        update = assign(total, total + weight * element(v, key, c * WARP_SIZE + lane))
        stmts.append(unrolled(c, across, update))
        accumulate = serial(key, WARP_SIZE, unrolled(s, each, sequence(stmts)))
        return scores, output, sequence([]), multiply, accumulate
