"""The order in which resident blocks walk a grid of tiles."""

from collections.abc import Callable

from tvm import ir, tirx

from ...compute.reducers import assign
from ...compute.vector_code import VectorCode
from ...ir.build import in_register, loop_like, sequence, serial
from ...ir.nodes import constant

BAND_ROWS = 2048  # A product's tiles within so many rows run together, so that they share a factor in L2.
SHARED_IN_L2 = 12 << 20  # bytes that the loops of one wave of blocks should stay within
_ANY = {"int32": 1 << 30, "int64": 1 << 40}  # stands for a symbolic bound


def clamped_index(end: ir.Expr | int, name: str, value: ir.Expr, code: VectorCode) -> ir.Expr:
    """Stores `value` in a register, and binds a variable to it, clamped to [0, end).

    A register hides the arithmetic from TVM's simplifier, which overflows unless it is then given a bound.
    """
    most = (constant(end) or _ANY[str(value.ty.dtype)]) - 1
    clamped = tirx.max(tirx.min(in_register(name, value, code.stmts), most), 0) if most else value * 0
    return code.name(name, clamped)


def in_bands(
    tile: ir.Expr, down: ir.Expr, across: ir.Expr, height: int, code: VectorCode
) -> tuple[ir.Expr, ir.Expr]:
    """A tile's row and column, if tiles go by columns through bands of rows. A band shares data in L2."""
    height = min(height, constant(down) or height)
    band = clamped_index(down, "band", tile // (across * height), code)
    within = clamped_index(across * height, "within", tile % (across * height), code)
    is_even = (constant(down) or 1) % height == 0
    own = height if is_even else in_register("height", tirx.min(down - band * height, height), code.stmts)
    row = clamped_index(down, "row", band * height + within % own, code)
    return row, clamped_index(across, "column", within // own, code)


def segment_of(
    start: Callable[[ir.Expr], ir.Expr], segments: ir.Expr, slot: ir.Expr, rows: int, code: VectorCode
) -> tuple[ir.Expr, ir.Expr]:
    """The segment that has a slot, by bisection, and which of its tiles of that many rows the slot is.

    Segment i has the slots from `start(i) // rows + i` on. That is enough for its tiles, and some stay empty.
    """

    def first_slot(each: ir.Expr) -> ir.Expr:
        return start(each) // rows + each

    found, left = in_register("found", slot * 0, code.stmts), in_register("left", segments, code.stmts)
    middle = found + left // 2
    step = assign(found, tirx.Select(first_slot(middle) <= slot, middle, found))
    code.stmts.append(tirx.While(left > 1, sequence([step, assign(left, left - left // 2)])))
    found = clamped_index(segments, "found", found, code)
    return found, clamped_index(_ANY["int32"] // rows, "own_tile", slot - first_slot(found), code)


def rolled(var: ir.Var, extent: ir.Expr | int, body: tirx.Stmt) -> tirx.Stmt:
    """A loop that CUDA does not unroll."""
    return loop_like(serial(var, extent, body), annotations={"disable_unroll": True})


def unrolled_by_cuda(thread: ir.Var, body: tirx.Stmt) -> tirx.Stmt:
    """Leaves it to CUDA to unroll the loops inside, so that the code stays short for passes and readers."""
    return tirx.AttrStmt(thread, "pragma_unroll_explicit", tirx.const(0), body)
