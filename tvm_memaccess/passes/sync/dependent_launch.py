"""Lets a model's kernel start while the one before it drains.

The kernel asks for its weights, and then waits for that one to end. It loads the weights that no kernel in
flight writes, and prefetches the rest into L2. A function's first kernel lets the next one start only after
its wait, which bounds what can be in flight. The others are mostly too short to hide a launch, so they do it
at once.
"""

import math

from tvm import ir, tirx

from ...analysis.estimates.reuse import usable_l2
from ...core.decisions import DEPENDENT, SETTLED, UNCALLED
from ...ir import ops
from ...ir.build import sequence, when, without_variables
from ...ir.foreign_calls import asks_for_nc
from ...ir.nodes import (
    RINGS,
    STORAGE_SYNC,
    attributes_in,
    bytes_of,
    constant,
    global_loads_in,
    innermost,
    is_launch,
    kernels_in,
    name_of,
    nodes_in,
    thread_axes,
    views_of,
)
from ..context import Context
from ..remap.launches import replace_body
from ..rewrite import map_launches
from .early_loads import with_early_loads, with_early_roles
from .extra_warp import flat_thread
from .spreading import spread_over_sms

_PARAMETERS, _FLAG = "tirx.kernel_launch_params", "tirx.use_programtic_dependent_launch"  # sic
_SMALL_BYTES = 64 << 10  # up to which one block prefetches a whole array
_LEAST_SHARE, _MOST_SHARE = 1 << 10, 128 << 10  # bytes that each block prefetches of a larger one
_L1_BYTES = 48 << 10  # of weights for each SM, beyond which their loads need the L1 that spreading would take
_GRANULE = 16  # bytes, of which a bulk prefetch's address and size are multiples


def launch_dependently(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    if DEPENDENT not in func.attrs or context.untouched or not kernels_in(func.body):
        return func
    if any(map(asks_for_nc, nodes_in(func.body, ir.Call))):  # The assembler would move it above the wait.
        return func
    weights = {func.params[int(i)] for i in func.attrs[DEPENDENT]}
    views = views_of(func.body, weights)
    roots = {func.params[int(i)] for i in func.attrs.get(SETTLED, ())}
    settled = {view for view, root in views.items() if root in roots}

    after_others = _after_others(func.body)

    def dependent(launch: tirx.AttrStmt) -> tirx.Stmt:
        inner = next(iter(attributes_in(launch, RINGS)), innermost(launch))
        trigger = ops.statement(ops.GRID_TRIGGER)
        wait = [ops.statement(ops.GRID_WAIT), trigger]
        at_once = UNCALLED in func.attrs or after_others.get(launch, False)
        moved: set[ir.Var] = set()
        stmts = tirx.stmt_list(inner.body)
        if inner.attr_key == RINGS:  # Its mbarriers are made first. That touches only shared memory.
            names = (name_of(getattr(stmt, "value", None)) for stmt in stmts)
            at = next((i + 1 for i, name in enumerate(names) if name in (STORAGE_SYNC, ops.CLUSTER_WAIT)), 0)
            at = 0 if global_loads_in(list(stmts[:at])) else at
            before, after = stmts[:at], [with_early_roles(stmts[at:], wait, settled, moved)]
        else:
            blocks = {axis.node.var for axis in _grid_axes(launch)}
            before, after = [], [with_early_loads(inner.body, wait, settled, blocks, moved)]
        if at_once is not False:
            before = [when(at_once, trigger), *before]
        used = {views[var]: var for var in nodes_in(launch, ir.Var) if var in views and var not in moved}
        early = (stmt for view in used.values() for stmt in _bulk_prefetch(launch, view, context))
        waiting = replace_body(launch, inner, sequence([*before, *early, *after]))
        for name in sorted({view.name for view in moved}):
            context.did(
                "launch", name, "early", "it is loaded before the wait, since no kernel in flight writes it"
            )
        early_bytes = sum(map(bytes_of, moved)) / context.arch.device.sm_count
        return waiting if early_bytes > _L1_BYTES else spread_over_sms(waiting, context.arch)

    words = "it may start before the kernel before it ends, and waits for that before it uses its results"
    context.did("launch", "kernel", "dependent", words, "griddepcontrol.wait")
    return map_launches(func, dependent).with_attr(_PARAMETERS, [*func.attrs.get(_PARAMETERS, ()), _FLAG])


def _after_others(body: tirx.Stmt) -> dict[tirx.Stmt, ir.Expr | bool]:
    """For each launch that follows another of its function, the condition that that one has any blocks."""
    found: dict[tirx.Stmt, ir.Expr | bool] = {}
    for stmts in nodes_in(body, tirx.SeqStmt):
        first = next((i for i, each in enumerate(stmts.seq) if is_launch(each)), None)
        if first is not None:
            sizes = (without_variables(axis.value, stmts.seq[first]) for axis in _grid_axes(stmts.seq[first]))
            tests = [size > 0 for size in sizes if not constant(size)]
            later = kernels_in(sequence(stmts.seq[first + 1 :]))
            found |= dict.fromkeys(later, tirx.all(*tests) if tests else True)
    return found


def _grid_axes(launch: tirx.AttrStmt) -> list[tirx.AttrStmt]:
    axes = attributes_in(launch, "thread_extent")
    return [axis for axis in axes if str(axis.node.thread_tag).startswith("blockIdx")]


def _bulk_prefetch(launch: tirx.AttrStmt, view: ir.Var, context: Context) -> list[tirx.Stmt]:
    """Prefetches a weight into L2. The first block asks for all of a small array, such as a norm's gain.

    Of a larger one each block asks for its share, which in a product with a vector is its own rows. That does
    not pay where blocks take tiles, nor if the array would fill L2.
    """
    axes, grid = attributes_in(launch, "thread_extent"), _grid_axes(launch)
    size = bytes_of(view)
    if not _GRANULE <= size < math.inf or len(view.shape) != 1 or view.data_alignment % _GRANULE:
        return []
    if size <= _SMALL_BYTES:
        whole = int(size) // _GRANULE * _GRANULE
        return [_in_first_thread(axes, ops.statement(ops.BULK_PREFETCH, tirx.address_of(view[0]), whole))]
    blocks = math.prod(constant(axis.value) or math.inf for axis in grid)
    share = int(size // blocks) // _GRANULE * _GRANULE
    is_shared_out = _LEAST_SHARE <= share <= _MOST_SHARE and not attributes_in(launch, RINGS)
    if not is_shared_out or size > usable_l2(context.arch.device):
        return []
    first = flat_thread(grid).astype("int64") * (share // view.dtype.itemsize)
    prefetch = ops.statement(ops.BULK_PREFETCH, tirx.address_of(view[first]), share)
    return [_in_first_thread(thread_axes(launch), prefetch)]


def _in_first_thread(axes: list[tirx.AttrStmt], stmt: tirx.Stmt) -> tirx.Stmt:
    return when(not axes or tirx.all(*(axis.node.var.equal(0) for axis in axes)), stmt)
