"""What an attention kernel computes, and which part of it a block takes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tvm import ir, tirx

from ...compute.computation import Axes
from ...compute.vector_code import VectorCode
from ...ir.build import in_register, substitute
from ...ir.nodes import constant
from ...tile.parts.walk import SHARED_IN_L2, clamped_index, in_bands, segment_of

RAW = ir.Var("raw", "float32")  # stands for the dot product of a query and a key
HIDDEN = tirx.const(-math.inf, "float32")  # the score of a key that has no weight
MASK_BLOCK = 128  # keys in four words of a mask, and queries that share a `reach`
_MOST_OVERSHOOT = 1 << 10  # a bound on the splits of a tile, each of which may add a step past its keys
_ASSUMED_KEYS = 4096  # for a symbolic number
_MOST_LENGTH = 1 << 30  # a bound on a symbolic number of queries or keys


class AttentionAxes(NamedTuple):
    sequence: ir.Var
    head: ir.Var
    query: ir.Var
    key: ir.Var
    column: ir.Var


def new_axes(index: str) -> AttentionAxes:
    return AttentionAxes(*(ir.Var(name, index) for name in AttentionAxes._fields))


def mask_word(key: ir.Expr) -> ir.Expr:
    """Which of a row's words has a key's bit. Each has just the keys that one lane holds the scores of."""
    return key // MASK_BLOCK * 4 + key % 8 // 2


def mask_bit(key: ir.Expr) -> ir.Expr:
    return key % MASK_BLOCK // 8 * 2 + key % 2


def mask_key(word: ir.Expr, bit: ir.Expr) -> ir.Expr:
    return word // 4 * MASK_BLOCK + bit // 2 * 8 + word % 4 * 2 + bit % 2


@dataclass(frozen=True)
class Ragged:
    """Sequences of different lengths, whose `total` queries lie end to end, each from `start(i)` on."""

    start: Callable[[ir.Expr], ir.Expr]
    total: ir.Expr


@dataclass(frozen=True, kw_only=True)
class Attention:
    """`output = softmax(score(q . k)) @ v`, with each expression in terms of `axes`.

    Attributes:
        group: How many adjacent heads have the same keys and values.
        widths: Of a query and a key, and of a value.
        known: Values that depend only on the sequence, each by its variable. They are computed in order.
        score: The scaled and masked score, as an expression of `RAW` (q . k).
        unit: A key's weight is `exp2(score * unit)`.
        band: The least and the most that a key's number may exceed its query's, or None for no limit.
        kept: The `mask_word` that says which keys a query sees, besides the band.
        hidden: With `kept`, the score of any other key in the band.
        reach: With `kept`, how many `MASK_BLOCK`s of keys reach from the first that any query of its own
            block sees to the last key, and from the first key to the last that any sees.
        usual_keys: The keys of a usual sequence, as the host knows them.
        log_sum: Where the base-2 logarithm of each row's sum goes, times `log_unit`.
        empty: If set, a fully masked row outputs zeros and stores this in `log_sum`. If None, it outputs NaN.
        may_use_tf32: Float32 operands and weights may be rounded to TF32.
        allocates: Relax does not give its function a workspace, so each call would allocate one.
    """

    axes: AttentionAxes
    sequences: ir.Expr
    heads: int
    group: int
    widths: tuple[int, int]
    queries: ir.Expr
    keys: ir.Expr
    q: ir.Expr
    k: ir.Expr
    v: ir.Expr
    output: ir.TensorLoad
    score: ir.Expr
    unit: float
    usual_keys: ir.Expr
    band: tuple[ir.Expr | None, ir.Expr | None] = (None, None)
    kept: ir.TensorLoad | None = None
    hidden: ir.Expr = HIDDEN
    reach: tuple[ir.TensorLoad, ...] = ()
    known: Mapping[ir.Var, ir.Expr] = field(default_factory=dict)
    ragged: Ragged | None = None
    log_sum: ir.TensorLoad | None = None
    log_unit: float = 1
    empty: float | None = None
    may_use_tf32: bool = False
    allocates: bool = False

    @property
    def index(self) -> str:
        return str(self.axes.key.ty.dtype)

    @property
    def dtype(self) -> Any:
        return self.q.ty.dtype

    def tiles(self, rows: int, pack: int) -> ir.Expr:
        """The number of tiles of that many rows, if a tile's rows run over `pack` heads of each query."""
        if self.ragged:  # Each sequence may have one that is not full. Some stay empty.
            return (self.ragged.total * pack // rows + self.sequences) * (self.heads // pack)
        return self.sequences * (self.heads // pack) * tirx.ceildiv(self.queries * pack, rows)


class Split(NamedTuple):
    """One of `count` shares of a tile's steps. Those that are even may run past the last key."""

    number: ir.Expr
    count: ir.Expr
    is_even: bool = False


class TileWork:
    """One tile of `rows` rows, and the steps of `depth` keys that it needs. Its `code` finds them.

    The longest tiles come first. With a `split`, it has only a share of the steps.
    """

    def __init__(
        self,
        problem: Attention,
        number: ir.Expr,
        rows: int,
        depth: int,
        pack: int,
        split: Split | None = None,
    ) -> None:
        self.problem = problem
        self.rows, self.depth, self.pack = rows, depth, pack
        self._row = ir.Var("row", problem.index)
        self.code = code = VectorCode()
        units = problem.heads // pack
        splits = split.count if split else 1
        self.split = clamped_index(splits, "split", split.number if split else number * 0, code)
        self.overshoots = bool(split and split.is_even)
        number = clamped_index(problem.tiles(rows, pack), "tile", number, code)
        if problem.ragged:
            unit = number % units
            sequence_, tile = self._search(problem.ragged, number // units)
        else:
            across = tirx.ceildiv(problem.queries * pack, rows)
            keys = constant(problem.usual_keys) or _ASSUMED_KEYS
            size = keys * sum(problem.widths) * problem.dtype.itemsize
            height = max(SHARED_IN_L2 // size, 1) * max(problem.group // pack, 1)
            is_one = constant(across) == 1
            row, rank = (
                (number, 0) if is_one else in_bands(number, problem.sequences * units, across, height, code)
            )
            sequence_, unit = row // units, row % units
            tile = across - 1 - rank
        self.first_head = code.name("first_head", unit * pack)
        self.top = code.name("top", tile * rows)
        self.fixed = {problem.axes.sequence: code.name("sequence", sequence_)}
        for var, value in problem.known.items():
            self.fixed[var] = code.name(var.name, substitute(value, self.fixed))
        self.queries, self.keys = (substitute(n, self.fixed) for n in (problem.queries, problem.keys))
        self.low, self.high = (None if n is None else substitute(n, self.fixed) for n in problem.band)
        self.first_query = self.top // pack
        self.last_query = tirx.min((self.top + rows - 1) // pack, self.queries - 1)
        end = self.keys if self.high is None else tirx.min(self.keys, self.last_query + self.high + 1)
        first = self.top * 0 if self.low is None else tirx.max(self.first_query + self.low, 0) // depth
        if problem.reach:
            back, ahead = (self._reach(load) * MASK_BLOCK for load in problem.reach)
            start = tirx.ceildiv(self.keys, MASK_BLOCK) * MASK_BLOCK - back
            first, end = (
                in_register("seen_from", tirx.max(first, start // depth), code.stmts),
                tirx.min(end, ahead),
            )
        count = tirx.max(tirx.ceildiv(end, depth) - first, 0)
        count = tirx.Select(self.first_query < self.queries, count, count * 0) if problem.ragged else count
        if constant(splits) != 1:
            each = in_register("each", tirx.ceildiv(count, splits), code.stmts)
            first = first + self.split * each
            count = each if self.overshoots else tirx.min(tirx.max(count - self.split * each, 0), each)
        most = constant(tirx.ceildiv(problem.keys, depth) + 1) or _MOST_LENGTH // depth
        has_limits = self.low is not None or self.high is not None or problem.reach
        is_whole = not has_limits and constant(splits) == 1 and not problem.ragged
        self.first_step = (
            first
            if is_whole
            else clamped_index(most + (_MOST_OVERSHOOT if self.overshoots else 0), "first_step", first, code)
        )
        self.steps = tirx.ceildiv(self.keys, depth) if is_whole else clamped_index(most, "steps", count, code)

    def _reach(self, load: ir.TensorLoad) -> ir.Expr:
        """The larger of its values for the tile's first and last queries, which may be in two blocks."""
        query = self.problem.axes.query
        ends = (substitute(load, self.fixed | {query: each}) for each in (self.first_query, self.last_query))
        blocks = in_register("reach", tirx.max(*ends).astype(self.problem.index), self.code.stmts)
        return clamped_index(_MOST_LENGTH // MASK_BLOCK, "blocks", blocks, self.code)

    def _search(self, ragged: Ragged, number: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """The sequence that has this tile, and the tile in that."""
        sequences = self.problem.sequences
        slot = self.code.name("slot", ragged.total * self.pack // self.rows + sequences - 1 - number)
        return segment_of(lambda each: ragged.start(each) * self.pack, sequences, slot, self.rows, self.code)

    def for_rows(self) -> dict[ir.Var, ir.Expr]:
        """The axes' values in terms of the variable of `all_rows`."""
        axes = self.problem.axes
        return self.fixed | {
            axes.query: self._row // self.pack,
            axes.head: self.first_head + self._row % self.pack,
        }

    @property
    def all_rows(self) -> Axes:
        return {self._row: self.queries * self.pack}

    def at_row(self, row: ir.Expr) -> dict[ir.Var, ir.Expr]:
        """The axes' values for a row of the tile."""
        at = {self._row: self.top + row.astype(self.problem.index)}
        return {var: substitute(value, at) for var, value in self.for_rows().items()}

    def for_keys(self) -> dict[ir.Var, ir.Expr]:
        return self.fixed | {self.problem.axes.head: self.first_head}

    def first_key(self, step: ir.Expr | int) -> ir.Expr:
        return (self.first_step + step) * self.depth
