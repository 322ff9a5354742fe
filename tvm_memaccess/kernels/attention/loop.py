"""Attention's one loop, in tiles. Its `Tiling` says which unit multiplies, and how the operands get there.

A tile's rows run over `pack` heads that share their keys, so that each key is read once for them all.
"""

import math
from dataclasses import dataclass

from tvm import ir, tirx

from ...compute.computation import Axes, has_vectors, power_of_two
from ...core.arch import MAX_ACCESS_BYTES, Arch
from ...core.policy import Policy
from ...ir.build import substitute
from ...tile import exp2, full, maximum, reduce, where
from ...tile import formulas as tile
from ...tile.language.functions import product
from ...tile.language.values import Tile, computed
from ...tile.parts.fetch import Matrix
from ...tile.parts.tiles import Window
from ...tile.program import Place, Settings
from .problem import HIDDEN, RAW, Attention, TileWork
from .results import Parts, store_results
from .scores import scores_of


@dataclass(frozen=True)
class Tiling:
    """A task has `rows` rows, and takes `depth` keys at a time.

    Attributes:
        multiples: The unit takes the width of the keys, and that of the values, in multiples of these.
        routes: What TMA can fetch of the queries, the keys and the values.
    """

    rows: int
    depth: int
    pack: int
    multiples: tuple[int, int]
    settings: Settings
    routes: tuple[Matrix | None, ...] = (None, None, None)


def attention_kernel(problem: Attention, tiling: Tiling, arch: Arch, parts: Parts | None = None) -> tirx.Stmt:
    blocks = parts.blocks if parts else 1
    widths = [n + -n % each for n, each in zip(problem.widths, tiling.multiples, strict=True)]

    def operand(work: TileWork, number: int, value: ir.Expr, lines: Axes, first: ir.Expr) -> Tile:
        side, column = int(number == 2), problem.axes.column
        count, width = tiling.depth if number else tiling.rows, problem.widths[side]
        room = count, power_of_two(max(width, 32))
        ends = work.keys if number and work.overshoots else None, None
        window = Window((lines, {column: first * 0 + width}), (first, first * 0), room, work.for_keys(), ends)
        is_load, vector = isinstance(value, ir.TensorLoad), MAX_ACCESS_BYTES // problem.dtype.itemsize
        vector = vector if is_load and width % vector == 0 and has_vectors(value, column, vector) else 1
        is_read_once = parts and number and vector > 1
        policy = Policy(l2="evict_first" if is_read_once else None)
        place = Place(
            window, 1, vector, tiling.routes[number], room, policy, is_load=is_load, is_costly=not is_load
        )
        return tile.load("qkv"[number], value, place, (count, widths[side]))

    def task(number: ir.Expr, _: ir.Expr) -> None:
        share = parts.split_of(number % blocks) if parts else None
        work = TileWork(problem, number // blocks, tiling.rows, tiling.depth, tiling.pack, share)
        tile.define(work.code)
        keys = {problem.axes.key: work.keys}
        q = operand(work, 0, substitute(problem.q, work.for_rows()), work.all_rows, work.top)
        top, total = full((tiling.rows, 1), -math.inf), full((tiling.rows, 1), 0)
        output = computed((tiling.rows, widths[1]), tirx.const(0, "float32"))
        for step in tile.loop(work.steps):
            first = work.first_key(step)
            raw = product(q, operand(work, 1, problem.k, keys, first).T)
            scores = scores_of(work, raw, first, bool(tiling.routes[0]))
            old, top = top, maximum(top, reduce(scores, "max", keepdims=True))
            # While all are masked the base is 0, which keeps their weights 0.
            base = where(top == -math.inf, 0, top)
            rescale = exp2((old - base) * problem.unit)
            weights = exp2(_exponents(problem, scores, base))
            total = total * rescale + reduce(weights, "sum", keepdims=True)
            weights = weights if tiling.settings.by_fma else weights.astype(problem.dtype)
            output = product(weights, operand(work, 2, problem.v, keys, first), output * rescale)
        store_results(work, output, top, total, parts)

    count = problem.tiles(tiling.rows, tiling.pack) * blocks
    return tile.write_tasks(count, task, tiling.settings, arch)


def _exponents(problem: Attention, scores: Tile, base: Tile) -> Tile:
    if problem.unit == 1:
        return scores - base
    # One multiply-add will do, unless a mask may have made the score so low that scaling overflows.
    if problem.score.same_as(RAW) and problem.hidden.same_as(HIDDEN):
        return scores * problem.unit + base * -problem.unit
    return (scores - base) * problem.unit
