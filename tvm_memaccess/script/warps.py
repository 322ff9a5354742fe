"""The script intrinsics for what the lanes of a warp do together.

Without a `mask`, all the lanes that exist in the warp take part, and compilation raises where only some can.
"""

from typing import Any

from tvm import ir, tirx
from tvm.backend.cuda import op as cuda

from ..core.arch import MAX_ACCESS_BYTES
from ..core.errors import MemaccessError
from ..ir import ops
from ..ir.ops.definition import expression
from ..ir.ops.warps import BITWISE, COMBINERS


def _mask(mask: Any, call: str) -> ir.Expr:
    if mask is None:
        return ops.call(ops.WHOLE_WARP)
    if type(mask) is int and 0 < mask < 1 << 32:
        return tirx.const(mask, "uint32")
    if not (ir.is_prim_expr(mask) and mask.ty.dtype in ("int32", "uint32")):
        raise MemaccessError(
            f"ma.{call}: mask must be a 32-bit integer with a bit for each lane, and is {mask}."
        )
    return mask.astype("uint32")


def _operand(value: Any, width: Any, call: str) -> ir.Expr:
    if type(width) is not int or width not in (1, 2, 4, 8, 16, 32):
        raise MemaccessError(f"ma.{call}: width counts lanes, and must be 1, 2, 4, 8, 16 or 32, not {width}.")
    value = expression(value)
    if not ir.is_prim_expr(value) or value.ty.dtype.bits < 8 or value.ty.dtype.itemsize > MAX_ACCESS_BYTES:
        raise MemaccessError(f"ma.{call} takes a number or a vector of 1 to 16 bytes, and got {value}.")
    return value


def lane_id() -> ir.Expr:
    """The calling thread's place in its warp, from 0 to 31."""
    return cuda.cuda_mov_sreg(32, "laneid")


def sync_warp(mask: Any = None) -> ir.Expr:
    """A statement at which the lanes in `mask` wait for each other. It orders their memory accesses."""
    return cuda.cuda_warp_sync() if mask is None else ops.call(ops.SYNC_WARP, _mask(mask, "sync_warp"))


def shuffle(
    value: Any,
    lane: Any = None,
    *,
    up: Any = None,
    down: Any = None,
    xor: Any = None,
    width: int = 32,
    mask: Any = None,
) -> ir.Expr:
    """The `value` of another lane in the caller's group of `width` lanes. Name it in one of four ways.

    Args:
        lane: Its place in the group.
        up: How far below the caller it is. A lane with none that far below keeps its own value.
        down: How far above, likewise.
        xor: The bits in which its place differs from the caller's.
    """
    given = {mode: n for mode, n in dict(lane=lane, up=up, down=down, xor=xor).items() if n is not None}
    if len(given) != 1:
        raise MemaccessError("ma.shuffle takes exactly one of lane, up, down and xor.")
    ((mode, operand),) = given.items()
    is_integer = ir.is_prim_expr(operand) and operand.ty.dtype.startswith(("int", "uint"))
    if type(operand) is not int and not is_integer:
        raise MemaccessError(f"ma.shuffle: {mode} must be an integer, and is {operand}.")
    value = _operand(value, width, "shuffle")
    return ops.call(ops.SHUFFLE, _mask(mask, "shuffle"), value, operand, width, mode)


def warp_reduce(value: Any, operation: str = "sum", *, width: int = 32, mask: Any = None) -> ir.Expr:
    """Gives each lane the "sum", "max", "min", "and", "or" or "xor" of its group of `width` lanes.

    With a `mask`, only the lanes in it count.
    """
    value = _operand(value, width, "warp_reduce")
    dtype = value.ty.dtype
    known = [*COMBINERS, *(BITWISE if dtype.startswith(("int", "uint")) else ())]
    if dtype.lanes > 1 or dtype.startswith(("float8", "bool")):
        raise MemaccessError(
            f"ma.warp_reduce has no arithmetic for {dtype}. Reduce a scalar of a wider type."
        )
    if operation not in known:
        raise MemaccessError(
            f"ma.warp_reduce: for {dtype}, operation must be one of {known}, not {operation!r}."
        )
    return ops.call(ops.REDUCE, _mask(mask, "warp_reduce"), value, width, operation)
