"""Keeps each launch within what CUDA allows, whatever the sizes are at run time."""

import math

import tvm
import tvm_ffi
from tvm import ir, tirx

from ...core.arch import MAX_GRID, STATIC_SHARED_BYTES
from ...core.decisions import SCHEDULE
from ...core.errors import MemaccessError
from ...ir.build import mapped, sequence, serial, substitute, without_variables
from ...ir.depth import require_shallow
from ...ir.nodes import allocated_in, attributes_in, is_launch, stores_on_host
from ..context import Context
from ..pipeline.shared_limit import allocated_bytes
from ..rewrite import map_launches

_MAX_DEPTH = 64  # of a block, along z
_LOCAL_ELEMENTS = 1 << 14  # CUDA sets a thread's local memory aside for every thread that the GPU can hold.
_MOST_ELEMENTS = (1 << 39) - 1  # in one array: more bytes than any GPU has


@tvm_ffi.register_error
class CannotLaunch(RuntimeError):
    """A schedule that `ma.compile` chose needs more than a block may have."""


def require_kernels(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Raises for a store outside any kernel. TVM would run it on the host, which would crash."""
    if not context.is_automatic:  # Else it was checked before it was scheduled.
        require_shallow(context.name, func)
    if context.target.host is not None and "global_symbol" in func.attrs:
        for buffer in set(func.params).intersection(stores_on_host(func.body)):
            raise MemaccessError(
                f"{context.name} stores to {buffer.name} outside any kernel. Bind the loops around it "
                "to threads, or leave tirx.is_scheduled unset and call ma.compile, which does it for you."
            )
    return func


def fit_launches(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    return map_launches(func, lambda launch: _fitted(launch, func, context))


def _fitted(launch: tirx.AttrStmt, func: tirx.PrimFunc, context: Context) -> tirx.Stmt:
    """The launch, sliced if its grid may be too long, and skipped if empty: TVM would launch one block."""
    bindings = attributes_in(launch, "thread_extent")
    extents = {str(stmt.node.thread_tag): without_variables(stmt.value, launch) for stmt in bindings}
    grid = {tag: extents[tag] for tag in MAX_GRID if tag in extents}
    stmt = launch
    if context.is_automatic:
        if not str(func.attrs[SCHEDULE]).startswith("plain "):  # That keeps the function's own kernels.
            _require_threads(extents, context)
        _require_room(launch, context)
        if long := {tag: n for tag, n in grid.items() if not _is_short(n, tag, func)}:
            stmt = _in_slices(launch, long)
    doubts = [n > 0 for n in grid.values() if tvm.sym.Analyzer().const_int_bound(n).min_value < 1]
    return tirx.IfThenElse(tirx.all(*doubts), stmt, None) if doubts else stmt


def _is_short(extent: ir.Expr, tag: str, func: tirx.PrimFunc) -> bool:
    """Whether the extent fits that axis of the grid for all arguments that fit in memory."""
    extent = without_variables(extent, func.body)
    ranges = tvm.sym.Analyzer()
    most: dict[ir.Var, int] = {}
    for buffer in filter(tirx.is_buffer_var, func.params):
        sizes = [n for n in buffer.shape if not isinstance(n, tirx.IntImm)]
        others = math.prod(int(n) for n in buffer.shape if isinstance(n, tirx.IntImm))
        if len(sizes) == 1 and isinstance(sizes[0], ir.Var) and others:
            most[sizes[0]] = min(most.get(sizes[0], _MOST_ELEMENTS), _MOST_ELEMENTS // others)
    for var, size in most.items():
        ranges.update(var, tvm.sym.ConstIntBound(0, size))

    def largest(n: ir.Expr) -> int:
        if (
            isinstance(n, tirx.Select)
            and isinstance(test := n.condition, tirx.LT)
            and tvm_ffi.structural_equal(test.a, n.true_value)
        ):
            return max(largest(test.b), largest(n.false_value))
        each = int(n.b) if isinstance(n, tirx.FloorDiv) and isinstance(n.b, tirx.IntImm) else 1
        by_type = (1 << n.ty.dtype.bits - 1) - 1
        return int(min(ranges.const_int_bound(n).max_value, _MOST_ELEMENTS // each, by_type))

    return largest(extent) <= MAX_GRID[tag]


def _require_threads(extents: dict[str, ir.Expr], context: Context) -> None:
    block = [extents.get(f"threadIdx.{axis}", tirx.const(1)) for axis in "xyz"]
    if not all(isinstance(n, tirx.IntImm) for n in block):
        raise CannotLaunch("its blocks have a symbolic number of threads")
    threads = math.prod(map(int, block))
    most = context.arch.threads
    if threads > most or int(block[2]) > _MAX_DEPTH:
        raise CannotLaunch(f"its blocks have {threads} threads, and the target allows {most}")


def _require_room(launch: tirx.Stmt, context: Context) -> None:
    for buffer in allocated_in(launch):
        if not all(isinstance(n, tirx.IntImm) for n in buffer.shape):
            raise CannotLaunch(f"it keeps {buffer.name}, whose size is symbolic, on the chip")
        if not buffer.scope().startswith("shared") and math.prod(map(int, buffer.shape)) > _LOCAL_ELEMENTS:
            raise CannotLaunch(f"each thread would hold all of {buffer.name}")
    opts_in = allocated_bytes(launch, "shared.dyn") >= STATIC_SHARED_BYTES  # TVM does not look at the rest.
    in_all = context.arch.opt_in_shared if opts_in else context.arch.static_shared
    for scopes, limit in (["shared"], context.arch.static_shared), (["shared", "shared.dyn"], in_all):
        if (size := allocated_bytes(launch, *scopes)) > limit:
            raise CannotLaunch(f"its buffers take {size} bytes of shared memory, where {limit} are allowed")


def _in_slices(launch: tirx.AttrStmt, grid: dict[str, ir.Expr]) -> tirx.Stmt:
    """The launch inside a host loop for each of these axes, so that each launch's grid is within limits."""
    starts = {tag: ir.Var(f"first_block_{tag[-1]}", n.ty) for tag, n in grid.items()}

    def sliced(stmt: tirx.AttrStmt) -> tirx.Stmt:
        if not is_launch(stmt) or (tag := str(stmt.node.thread_tag)) not in starts:
            return stmt
        var = stmt.node.var
        first = starts[tag]
        extent = tirx.min(grid[tag] - first, tirx.const(MAX_GRID[tag], first.ty.dtype))
        whole = ir.Var(f"block_{tag[-1]}", var.ty)
        body = [tirx.Bind(whole, var + first.astype(var.ty.dtype)), substitute(stmt.body, {var: whole})]
        return tirx.AttrStmt(stmt.node, stmt.attr_key, extent, sequence(body))

    stmt = mapped(launch, (tirx.AttrStmt, sliced))
    for tag, first in starts.items():
        turn = ir.Var("turn", first.ty)
        count = (grid[tag] - 1) // MAX_GRID[tag] + 1
        stmt = serial(turn, count, sequence([tirx.Bind(first, turn * MAX_GRID[tag]), stmt]))
    return stmt
