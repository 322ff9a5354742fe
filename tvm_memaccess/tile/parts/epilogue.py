"""Hands a tile's results to warps of their own, which finish and store them while the next is multiplied.

The outputs are cut where they first round a sum to 16 bits. The multiplying warps compute up to there, and
put that in a ring, a chunk of columns at a time. The finishing warps do the rest, with coalesced vectors.
Where nothing is rounded, the ring may hold the float32 sums themselves.
"""

import functools
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import tvm_ffi
from tvm import ir, tirx

from ...compute.computation import analyzer_over
from ...compute.vector_code import VectorCode
from ...core.arch import MAX_ACCESS_BYTES, WARP_SIZE
from ...ir import ops
from ...ir.arithmetic import divide, function_of, maximum, minimum, power, square_root
from ...ir.build import mapped, new_buffer, ramp, sequence, serial, substitute, unrolled
from ...ir.nodes import HALVES, constant, loads_in, nodes_in
from ...ir.rings import Ring
from ..planning.roles import Roles, chunk_of
from .panels import PanelTile, panel_tile, stmatrix
from .tiles import Fragment, Window

_MOST_ROUNDED = 2
_SHARED_BY = 8  # results, if they have a bias or a scale in common
_BATCH_BYTES, _BATCH_VECTORS = 128, 16  # the most results, and vectors, whose inputs a thread loads at once
_SLOW_INSTRUCTIONS = 12  # of a division or a mathematical function
# These have a branch for rare operands, so a warp cannot overlap its elements. They count as this many.
_BRANCHING, _BRANCHING_INSTRUCTIONS = (divide, square_root, power), 64
_GATHER_INSTRUCTIONS = 100  # that a load counts as, if it must wait for the load of its index
_FEW_TOTALS = 32  # in a thread, which then has the registers to load its biases before it multiplies


Pairs = Sequence[tuple[ir.Expr, ir.Expr]]  # each output's target and value


@dataclass(frozen=True)
class Cut:
    """The outputs with a variable for each value that goes through the ring, and those values."""

    rounded: dict[ir.Var, ir.Expr]
    outputs: Pairs

    @property
    def halves(self) -> int:
        """The 16-bit words of each result in the ring."""
        return sum(var.ty.dtype.bits // 16 for var in self.rounded)


def uncut(outputs: Pairs, totals: Collection[ir.Var]) -> Cut | None:
    """The cut that leaves all the work on one float32 sum to the finishing warps."""
    used = [total for total in totals if total in set(nodes_in(outputs, ir.Var))]
    if len(used) != 1 or used[0].ty.dtype != "float32":
        return None
    var = ir.Var("sum", "float32")
    return _unless_looking_up(Cut({var: used[0]}, substitute(outputs, {used[0]: var})))


def _unless_looking_up(parts: Cut) -> Cut | None:
    """The finishing warps make their loads before they wait for the ring, so no index may depend on it."""
    indices = [load.indices for load in loads_in(parts.outputs)]
    return parts if parts.rounded.keys().isdisjoint(nodes_in(indices, ir.Var)) else None


def cut(outputs: Pairs, totals: Collection[ir.Var]) -> Cut | None:
    """`totals` stand for the elements of accumulators."""
    rounded: dict[ir.Var, ir.Expr] = {}

    def swap(cast: tirx.Cast) -> ir.Expr:
        used = set(nodes_in(cast, ir.Var))
        if cast.ty.dtype not in HALVES or used.isdisjoint(totals) or used & rounded.keys():
            return cast
        same = (var for var, its in rounded.items() if tvm_ffi.structural_equal(its, cast))
        var = next(same, ir.Var("rounded", cast.ty))
        rounded[var] = cast
        return var

    rest = [(target, mapped(value, (tirx.Cast, swap))) for target, value in outputs]
    is_whole = set(totals).isdisjoint(nodes_in(rest, ir.Var))
    return _unless_looking_up(Cut(rounded, rest)) if is_whole and 0 < len(rounded) <= _MOST_ROUNDED else None


class Handover:
    """The ring for a tile of `shape`. Its outputs have boxes of `vector` along their `contiguous` axis."""

    def __init__(self, parts: Cut, shape: Sequence[int], contiguous: int, vector: int, roles: Roles) -> None:
        self.parts, self.roles = parts, roles
        self.columns, self.chunk = shape[1], chunk_of(shape[1])
        self.vector = math.gcd(vector, *(MAX_ACCESS_BYTES // var.ty.dtype.itemsize for var in parts.rounded))
        self.tiles = {
            v: panel_tile("results", v.ty.dtype, (shape[0], self.chunk), contiguous) for v in parts.rounded
        }
        self.ring = Ring([tile.buffer for tile in self.tiles.values()], roles.slots)

    def filled(
        self, totals: Mapping[ir.Var, Fragment], window: Window, thread: ir.Expr
    ) -> tuple[tirx.Stmt, tirx.Stmt]:
        """What the multiplying warps do before their products, and then to put the totals in the ring."""
        layout = next(iter(totals.values())).layout
        code = VectorCode()
        chunks = self.columns // self.chunk
        blocks, xs = layout.own_shape[0] // 2, self.chunk // 16  # a warp's 16 by 16 squares in a chunk
        stores = functools.partial(self._stores, totals, window, thread, code)
        if layout.registers <= _FEW_TOTALS and loads_in(list(self.parts.rounded.values())):
            places = list(itertools.product(range(blocks), range(xs)))
            fills = [self.ring.filled([stores(chunk, *at) for at in places]) for chunk in range(chunks)]
            return code.body, sequence(fills)
        chunk, block, x = (ir.Var(name, "int32") for name in ("chunk", "block", "x"))
        stored = stores(chunk, block, x)
        each = unrolled(block, blocks, unrolled(x, xs, sequence([*code.stmts, stored])))
        return sequence([]), unrolled(chunk, chunks, self.ring.filled([each]))

    def _stores(
        self,
        totals: Mapping[ir.Var, Fragment],
        window: Window,
        thread: ir.Expr,
        code: VectorCode,
        *at: ir.Expr | int,
    ) -> tirx.Stmt:
        """Rounds and stores 8 of a thread's totals. The loads that they need are added to `code`."""
        chunk, block, x = at
        layout = next(iter(totals.values())).layout
        first = block * (self.columns // 2) + (chunk * self.chunk + x * 16) // 2
        points = [{total: held.buffer[first + i] for total, held in totals.items()} for i in range(8)]
        if not set(totals).issuperset(nodes_in(list(self.parts.rounded.values()), ir.Var)):
            own = [code.name("first", i) for i in layout.element(thread, first)]
            for i, point in enumerate(points):
                index = own[0] + i % 4 // 2 * 8, own[1] + i // 4 * 8 + i % 2
                point |= code.named(window.clamped([n.astype(window.corner[0].ty.dtype) for n in index]))
        row = layout.element(thread // WARP_SIZE * WARP_SIZE, block * (self.columns // 2))[0]
        stores = []
        for var, value in self.parts.rounded.items():
            if var.ty.dtype == "float32":
                corner = row + thread % WARP_SIZE // 4, x * 16 + thread % 4 * 2
                stores += _store_square(self.tiles[var], corner, code.values(value, points))
                continue
            values = code.values(value.value if value.value.ty.dtype == "float32" else value, points)
            pairs = [ops.call(ops.PAIR, *values[i : i + 2], str(var.ty.dtype)) for i in range(0, 8, 2)]
            stores.append(stmatrix(self.tiles[var], (row, x * 16), thread % WARP_SIZE, pairs))
        return sequence(stores)

    def finished(self, window: Window, thread: ir.Expr) -> tirx.Stmt:
        """The finishing warps' code for a tile: takes each chunk from the ring, and stores its outputs."""
        chunk, batch = ir.Var("chunk", "int32"), ir.Var("batch", "int32")
        tile = next(iter(self.tiles.values()))
        index = window.corner[0].ty.dtype
        threads = self.roles.finishers * WARP_SIZE
        top, left = window.corner
        window = replace(window, corner=(top, left + chunk.astype(index) * self.chunk))
        vector = self.vector
        count = math.prod(tile.shape) // vector
        turns = -(-count // threads)
        batches = -(-turns // min(_BATCH_BYTES // (2 * self.parts.halves * vector), _BATCH_VECTORS))
        turns = -(-turns // batches)
        code = VectorCode()
        thread = code.name("finisher", thread)
        analyzer = analyzer_over({thread: threads})
        reads: list[tirx.Stmt] = []
        places = []
        for turn in range(turns):
            number = thread + ((batch if batches > 1 else 0) * turns + turn) * threads
            may_overhang = ((batches - 1) * turns + turn + 1) * threads > count
            exists = [number < count] if may_overhang else []
            along = tile.shape[tile.contiguous] // vector
            line, offset = (analyzer.simplify(n) for n in (number // along, number % along * vector))
            at = (tirx.min(line, tile.lines - 1) if exists else line, offset)[:: 1 if tile.contiguous else -1]
            points = self._points(tile, window, [i.astype(index) for i in at], vector, code)
            for var, its in self.tiles.items():
                held = new_buffer("result", vector, var.ty.dtype)
                value = its.buffer[ramp(its.address(at), vector)]
                reads += [tirx.AllocBuffer(held), tirx.BufferStore(held, value, [ramp(0, vector)])]
                points = [point | {var: held[i]} for i, point in enumerate(points)]
            places.append((points, [*exists, *window.inside([i.astype(index) for i in at])]))
        stores = []
        for points, tests in places:
            guard = tirx.all(*tests) if tests else True
            for target, output in self.parts.outputs:
                stores.append(code.stores(target, points, code.values(output, points), guard))
        use, release = self.ring.use(), self.ring.release()
        if batches == 1:  # The inputs' loads are under way during the wait.
            body = [*code.stmts, use, *reads, release, *stores]
        else:
            body = [use, serial(batch, batches, sequence([*code.stmts, *reads, *stores])), release]
        return serial(chunk, self.columns // self.chunk, sequence(body))

    @staticmethod
    def _points(
        tile: PanelTile, window: Window, at: list[ir.Expr], vector: int, code: VectorCode
    ) -> list[dict[ir.Var, ir.Expr]]:
        """The axes' values at each element of a vector, or of the nearest one that exists."""
        box = (1, vector) if tile.contiguous else (vector, 1)
        sides = zip(map(window.end, (0, 1)), window.corner, at, box, window.steps, strict=True)
        nearest = []
        for size, first, i, width, step in sides:
            is_whole = (constant(size) or 1) % step == 0
            nearest.append(i if is_whole else tirx.min(first + i, size - width) - first)
        point_at = window.box(nearest, box, code.held)
        return [dict(point_at((0, i) if tile.contiguous else (i, 0))) for i in range(vector)]


def _store_square(tile: PanelTile, corner: Sequence[ir.Expr], values: Sequence[ir.Expr]) -> list[tirx.Stmt]:
    """Stores a lane's 8 elements of a warp's 16 by 16, which come in pairs along a row."""
    stmts: list[tirx.Stmt] = []
    for i in range(0, 8, 2):
        row, column = corner[0] + i % 4 * 4, corner[1] + i // 4 * 8
        if tile.contiguous:
            pair = new_buffer("pair", 2, tile.buffer.dtype)
            stmts += [tirx.AllocBuffer(pair), *(tirx.BufferStore(pair, values[i + e], [e]) for e in (0, 1))]
            stmts.append(
                tirx.BufferStore(tile.buffer, pair[ramp(0, 2)], [ramp(tile.address((row, column)), 2)])
            )
        else:
            stmts += (
                tirx.BufferStore(tile.buffer, values[i + e], [tile.address((row, column + e))])
                for e in (0, 1)
            )
    return stmts


def instructions(outputs: Pairs) -> int:
    """About how many instructions each result takes. What is the same along a row or a column is shared."""
    kinds = tirx.Add, tirx.Mul, tirx.Max, tirx.Min, tirx.Cast, tirx.Select, tirx.Div, ir.Call, ir.TensorLoad
    nodes = nodes_in([value for _, value in outputs], *kinds)
    distinct = {tvm_ffi.structural_hash(node): node for node in nodes if "float" in str(node.ty)}
    axes = {var for var in nodes_in(outputs[0][0].indices, ir.Var) if ir.is_prim_expr(var)}

    def cost(node: ir.Expr) -> float:
        used = set(nodes_in(node, ir.Var))
        is_own = used >= axes or any("float" in str(var.ty) and not tirx.is_buffer_var(var) for var in used)
        is_slow = isinstance(node, ir.Call | tirx.Div) and function_of(node) not in (maximum, minimum)
        each = _SLOW_INSTRUCTIONS if is_slow else 1
        if function_of(node) in _BRANCHING:
            each = _BRANCHING_INSTRUCTIONS
        elif is_own and isinstance(node, ir.TensorLoad) and loads_in(node.indices):
            each = _GATHER_INSTRUCTIONS
        return each if is_own or isinstance(node, ir.TensorLoad) else each / _SHARED_BY

    return math.ceil(sum(map(cost, distinct.values())))
