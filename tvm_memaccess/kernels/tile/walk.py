"""The order in which resident blocks walk a grid of tiles."""

from tvm import ir, tirx

from ...ir.build import in_register, loop_like, serial
from ...ir.nodes import constant
from .vector_code import VectorCode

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


def rolled(var: ir.Var, extent: ir.Expr | int, body: tirx.Stmt) -> tirx.Stmt:
    """A loop that CUDA does not unroll."""
    return loop_like(serial(var, extent, body), annotations={"disable_unroll": True})


def unrolled_by_cuda(thread: ir.Var, body: tirx.Stmt) -> tirx.Stmt:
    """Leaves it to CUDA to unroll the loops inside, so that the code stays short for passes and readers."""
    return tirx.AttrStmt(thread, "pragma_unroll_explicit", tirx.const(0), body)
