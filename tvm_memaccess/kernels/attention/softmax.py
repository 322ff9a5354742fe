"""The online softmax of a block's rows, for any layout in which the lanes of one warp hold a row."""

from collections.abc import Callable, Mapping

from tvm import ir, tirx

from ...ir import ops
from ...ir.arithmetic import flushing_exp2
from ...ir.build import new_buffer, sequence, substitute, unrolled, when
from ..reducers import assign
from ..tile.tiles import Fragment
from .problem import HIDDEN, RAW, TileWork, mask_bit

Inputs = Callable[[ir.Expr, ir.Expr], tuple[list[tirx.Stmt], list[Mapping[ir.Var, ir.Expr]]]]


def shfl_sync(value: ir.Expr, source: ir.Expr | int, mode: str = "xor") -> ir.Expr:
    return ops.call(ops.SHUFFLE, tirx.const(0xFFFFFFFF, "uint32"), value, source, 32, mode)


def across_lanes(register: ir.TensorLoad, lanes: int, combine: Callable[..., ir.Expr]) -> list[tirx.Stmt]:
    """Gives each of that many adjacent lanes the combination of their registers."""
    distances = (1 << bit for bit in range(lanes.bit_length() - 1))
    return [assign(register, combine(register, shfl_sync(register, distance))) for distance in distances]


def or_zero(top: ir.Expr) -> ir.Expr:
    """What to subtract from a row's scores. While all are masked it is 0, which keeps their weights 0."""
    return tirx.Select(top.equal(HIDDEN), tirx.const(0, "float32"), top)


class Softmax:
    """Keeps each row's largest score so far, and its sum of weights and its output relative to that.

    A thread's sum covers only its own columns until `finished`.
    """

    def __init__(self, work: TileWork, scores: Fragment, output: Fragment, thread: ir.Expr) -> None:
        self.work = work
        self.scores, self.output = scores, output
        self.thread = thread
        self.rows, self.columns = scores.layout.own_shape
        self.lanes = scores.layout.shape[1] // self.columns
        names = "top", "total", "rescale", "base"
        self.top, self.total, self.rescale, self._base = (new_buffer(n, self.rows, "float32") for n in names)
        self._kept = new_buffer("kept", self.rows, "uint32")

    def _each_row(self, body: Callable[[ir.Var], list[tirx.Stmt]]) -> tirx.Stmt:
        row = ir.Var("r", "int32")
        return unrolled(row, self.rows, sequence(body(row)))

    @staticmethod
    def _each(
        fragment: Fragment, row: ir.Var, body: Callable[[ir.TensorLoad, ir.Var], tirx.Stmt]
    ) -> tirx.Stmt:
        column = ir.Var("c", "int32")
        return unrolled(column, fragment.layout.own_shape[1], body(fragment.load((row, column)), column))

    def started(self) -> tirx.Stmt:
        buffers: tuple[ir.Var, ...] = self.top, self.total, self.rescale, self._base, self.scores.buffer
        if self.work.problem.kept is not None:
            buffers += (self._kept,)
        zero = tirx.const(0, "float32")
        start = self._each_row(lambda r: [assign(self.top[r], HIDDEN), assign(self.total[r], zero)])
        return sequence([*map(tirx.AllocBuffer, buffers), start, self.output.allocate()])

    def _first_own_key(self, first: ir.Expr) -> ir.Expr:
        own = self.scores.layout.own_element(self.thread, (0, 0))[1]
        return first + own.astype(first.ty.dtype)

    def mask_loaded(self, first: ir.Expr) -> tirx.Stmt:
        """Loads the mask's words for the keys from `first` on. It goes before their dot products."""
        work, axes = self.work, self.work.problem.axes
        if work.problem.kept is None:
            return sequence([])

        def loading(r: ir.Var) -> list[tirx.Stmt]:
            at = work.at_row(self.scores.layout.own_element(self.thread, (r, 0))[0])
            at[axes.query] = tirx.min(at[axes.query], work.queries - 1)
            at[axes.key] = tirx.min(self._first_own_key(first), work.keys - 1)
            return [assign(self._kept[r], substitute(work.problem.kept, at))]

        return self._each_row(loading)

    def scored(self, first: ir.Expr, score: ir.Expr, inputs: Inputs | None = None) -> tirx.Stmt:
        """Turns the dot products with the keys from `first` on into scores, and masks those.

        `inputs` gives statements and values for the score's further variables, at two adjacent elements.
        """
        work, axes = self.work, self.work.problem.axes
        layout = self.scores.layout
        width = layout.adjacent(1)

        def scoring(r: ir.Var, bits: ir.Expr | None = None) -> list[tirx.Stmt]:
            pair = ir.Var("c", "int32")
            row, column = layout.own_element(self.thread, (r, pair * width))
            at = work.at_row(row)
            stmts, more = inputs(row, column) if inputs else ([], [{}] * width)
            at[axes.query] = tirx.min(at[axes.query], work.queries - 1)
            for i in range(width):
                key = tirx.min(first + (column + i).astype(first.ty.dtype), work.keys - 1)
                raw = self.scores.load((r, pair * width + i))
                value = score
                if bits is not None:
                    bit = tirx.const(1, "uint32") << (pair * width + i).astype("uint32")
                    value = tirx.Select((bits & bit).equal(0), work.problem.hidden, score)
                stmts.append(assign(raw, substitute(value, {**at, **more[i], axes.key: key, RAW: raw})))
            return [unrolled(pair, self.columns // width, sequence(stmts))]

        def by_bits(r: ir.Var) -> list[tirx.Stmt]:
            """In most steps, all of a thread's bits are set."""
            bits, every = self._kept[r], tirx.const((1 << self.columns) - 1, "uint32")
            shift = assign(bits, bits >> mask_bit(self._first_own_key(first)).astype("uint32") & every)
            otherwise = None if score.same_as(RAW) else sequence(scoring(r))
            return [shift, tirx.IfThenElse(tirx.NE(bits, every), sequence(scoring(r, bits)), otherwise)]

        def masking(r: ir.Var) -> list[tirx.Stmt]:
            row, own = layout.own_element(self.thread, (r, 0))
            query = work.at_row(row)[axes.query]
            start = first + own.astype(first.ty.dtype)
            ends = {
                "last": work.keys - 1 if work.high is None else tirx.min(work.keys - 1, query + work.high)
            }
            if work.low is not None:
                ends["least"] = query + work.low
            limits = [ir.Var(name, "int32") for name in ends]
            near = (tirx.max(tirx.min(end - start, work.depth), -1).astype("int32") for end in ends.values())

            def masked(raw: ir.TensorLoad, c: ir.Var) -> tirx.Stmt:
                offset = layout.own_element(tirx.const(0), (0, c))[1]
                tests = offset <= limits[0], *(offset >= least for least in limits[1:])
                return assign(raw, tirx.Select(tirx.all(*tests), raw, HIDDEN))

            return [*map(tirx.Bind, limits, near), self._each(self.scores, r, masked)]

        stmts = [] if score.same_as(RAW) else [self._each_row(scoring)]
        if work.problem.kept is not None:
            stmts = [self._each_row(by_bits)]
        if (needed := work.needs_mask(first)) is not False:
            stmts.append(when(needed, self._each_row(masking)))
        return sequence(stmts)

    def weighed(self) -> tirx.Stmt:
        """Turns the scores into weights. The output must then be `rescaled` before they are added to it."""
        problem = self.work.problem
        unit = tirx.const(problem.unit, "float32")

        def exponent(score: ir.Expr, base: ir.Expr) -> ir.Expr:
            if problem.unit == 1:
                return score - base
            # One multiply-add will do, unless a mask may have made the score so low that scaling overflows.
            if problem.score.same_as(RAW) and problem.hidden.same_as(HIDDEN):
                return score * unit + base * -problem.unit
            return (score - base) * unit

        def row(r: ir.Var) -> list[tirx.Stmt]:
            top, total, rescale, base = self.top[r], self.total[r], self.rescale[r], self._base[r]
            return [
                assign(rescale, top),
                self._each(self.scores, r, lambda score, _: assign(top, tirx.max(top, score))),
                *across_lanes(top, self.lanes, tirx.max),
                assign(base, or_zero(top)),
                assign(rescale, flushing_exp2((rescale - base) * unit)),
                assign(total, total * rescale),
                self._each(self.scores, r, lambda x, _: assign(x, flushing_exp2(exponent(x, base)))),
                self._each(self.scores, r, lambda weight, _: assign(total, total + weight)),
            ]

        return self._each_row(row)

    def rescaled(self) -> tirx.Stmt:
        return self._each_row(
            lambda r: [self._each(self.output, r, lambda x, _: assign(x, x * self.rescale[r]))]
        )

    def finished(self) -> tirx.Stmt:
        """Gives every lane of a row its whole sum."""
        return self._each_row(lambda r: across_lanes(self.total[r], self.lanes, tirx.Add))
