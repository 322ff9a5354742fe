"""Folds threads, where that is requested or expected to pay. Every value is computed as it was."""

import tvm
from tvm import ir, tirx

from ...analysis.kernel import Access, Barrier, Kernel, Loop, Node
from ...analysis.reader import read_kernel
from ...analysis.terms import Symbol, Term, apply, substitute, symbols_of, term
from ...analysis.values import to_expr
from ...core.arch import ALL_LANES, MAX_ACCESS_BYTES, WARP_SIZE
from ...core.decisions import Refusal
from ...core.errors import MemaccessError
from ...ir import build
from ...ir.foreign_calls import ALLREDUCE
from ...ir.nodes import allocated_in, attributes_in, buffer_of, calls_in, innermost, nodes_in
from ...ir.requests import FOLD
from ..context import Context
from ..remap.launches import LaunchAxes, build_launch, packed_axis, replace_body, split_launch
from ..remap.on_host import chosen_on_host
from ..remap.room import shared_bytes, shared_limit
from ..remap.scope import has_requests, is_automatic
from ..remap.widen_plan import digits
from ..requests import BufferRequests
from ..rewrite import map_launches, rebuild
from ..warp.reductions_plan import ReductionPlan
from .exchanges import Exchanges
from .plan import FoldPlan, plan_unasked, plan_with_factor
from .proof import WARP_CALLS, cooperates, require_foldable, teams_of
from .threads import Threads, key_of

_TREE_STEPS = 10  # iterations, up to which a loop of exchanges is unrolled


def fold_threads(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    def change(launch: tirx.AttrStmt) -> tirx.Stmt:
        if marks := attributes_in(launch, FOLD):
            return _as_requested(func, build.without_attributes(launch, FOLD), int(marks[0].value), context)
        if not is_automatic(context) or context.obstacle(launch):
            return launch
        kernel = context.read(func, launch)
        try:
            return _unasked(func, kernel, context) if cooperates(kernel) else launch
        except Refusal as refusal:
            if refusal.code != "unprofitable" or calls_in(launch, ALLREDUCE):  # Most others only stage tiles.
                context.declined("remap", "teams", Refusal(refusal.code, f"not folded: {refusal.message}"))
            return launch

    return map_launches(func, change)


def _as_requested(func: tirx.PrimFunc, launch: tirx.Stmt, factor: int, context: Context) -> tirx.Stmt:
    if factor == 1:
        context.did("remap", "teams", "requested", "each thread keeps its own work")
        return launch
    try:
        if why := context.obstacle(launch):
            raise why
        kernel = read_kernel(func, _with_own_buffers(func, launch))
        plan = plan_with_factor(kernel, teams_of(kernel), factor, context.arch)
        return _applied(func, kernel, plan, context)
    except Refusal as why:
        is_about_factor = why.code in ("factor", "no-room")
        fix = "Choose another factor" if is_about_factor else "Drop the request, or its cause"
        raise MemaccessError(f"fold({factor}) in {context.name}: {why.message}. {fix}.") from None


def _with_own_buffers(func: tirx.PrimFunc, launch: tirx.AttrStmt) -> tirx.Stmt:
    """TVM allocates the registers and shared memory of a kernel with no grid outside its launch."""
    outside = set(allocated_in(func.body)).difference(allocated_in(launch))
    used = (var for var in nodes_in(launch, ir.Var) if var in outside)
    twins = {buffer: build.twin(buffer) for buffer in used if not buffer.scope().startswith("global")}
    launch = build.substitute(launch, twins)
    inner = innermost(launch)
    return replace_body(launch, inner, build.sequence([*map(tirx.AllocBuffer, twins.values()), inner.body]))


def _unasked(func: tirx.PrimFunc, kernel: Kernel, context: Context) -> tirx.Stmt:
    choice = context.choice
    if not (context.options.barriers and context.options.shuffles):
        raise Refusal("switched-off", "Options(barriers=False) or Options(shuffles=False)")
    if choice.fold == 1 or (choice.merge and not choice.fold):
        raise Refusal("tuned", "it measured faster without")
    requests = context.get(BufferRequests)
    names = {storage.name for storage in kernel.allocations}
    if names & (requests.forwarded | requests.swizzled) or has_requests(kernel.root.stmt, context):
        raise Refusal("requested", "another request chose how its threads work")
    teams = teams_of(kernel)
    if choice.fold:
        return _applied(func, kernel, plan_with_factor(kernel, teams, choice.fold, context.arch), context)
    plans = plan_unasked(kernel, teams, context.arch)
    forms = [_applied(func, kernel, plan, context) for plan in plans]
    result = kernel.root.stmt
    for plan, form in reversed(list(zip(plans, forms, strict=True))):
        result = chosen_on_host(plan.conditions, form, result)
    return result


def _applied(func: tirx.PrimFunc, kernel: Kernel, plan: FoldPlan, context: Context) -> tirx.Stmt:
    require_foldable(kernel, plan.teams)
    folded = _folded(kernel, plan)
    if plan.layout.lanes > WARP_SIZE or any(storage.shared for storage in kernel.allocations):
        result = read_kernel(func, folded)
        size, limit = shared_bytes(result), shared_limit(result, context.arch, False)
        if size > limit:
            words = f"folded, a block needs {size} bytes of shared memory, and may use {limit}"
            raise Refusal("no-room", words)
    layout = plan.layout
    words = f"{layout.lanes} threads do the work of {layout.size}"
    words += f", {layout.run} neighbours at a time" if layout.run > 1 else ""
    words += f", and {plan.blocks} blocks become one" if plan.blocks > 1 else ""
    words += ", in calls whose sizes suit that" if plan.conditions else ""
    context.did("remap", "teams", "folded", words)
    return folded


def _folded(kernel: Kernel, plan: FoldPlan) -> tirx.Stmt:
    teams, layout = plan.teams, plan.layout
    axes, body = split_launch(rebuild([kernel.root], _prepared)[0])
    var, copy = ir.Var("thread", "int32"), ir.Var("copy", "int32")
    thread = term(Symbol("thread", 0, plan.threads - 1, expr=var))
    lane, team = (apply(name, thread, Term(layout.lanes)) for name in ("mod", "div"))
    old_team, slot = (apply(name, team, Term(teams.count)) for name in ("mod", "div"))

    mapping = {old: build.zero(old.ty.dtype) for tag, (old, _) in axes.items() if tag.startswith("thread")}
    member = term(Symbol("member", 0, teams.size - 1, expr=to_expr(lane * layout.run) + copy))
    for group, number in (teams.axes, member), (teams.others, old_team):
        values = digits(group, number).items() if group else ()
        mapping |= {axis.expr: to_expr(value).astype(axis.expr.ty.dtype) for axis, value in values}
    grid, indices, exists = _grid(axes, plan.blocks, to_expr(slot))

    analyzer = tvm.sym.Analyzer()
    analyzer.bind(var, ir.Range(0, plan.threads))
    for loop in nodes_in(body, tirx.For):
        if isinstance(loop.min, tirx.IntImm) and isinstance(loop.extent, tirx.IntImm):
            analyzer.bind(loop.loop_var, ir.Range.from_min_extent(loop.min, loop.extent), True)
    mask = _mask(plan, thread, exists is True)
    exchanges = Exchanges(layout, lane, team, plan.blocks * teams.count, mask)
    body = build.substitute(_sliced(body, plan.blocks, to_expr(slot)), mapping | indices)
    reductions = {key_of(r.reduction.values): (r, _idle(kernel, plan, r)) for r in teams.reductions}
    firsts = [layout.first(number) for number in range(layout.factor)]
    body = Threads(body, copy, firsts, exchanges, reductions, analyzer).interleaved()
    body = build.renewed(build.when(exists, body))
    return build_launch(grid | {"threadIdx.x": (var, tirx.const(plan.threads))}, body)


def _prepared(node: Node, stmt: tirx.Stmt) -> list[tirx.Stmt]:
    """Drops barriers, which are placed anew, and unrolls a tree, so that each step's partners are known."""
    if isinstance(node, Barrier):
        return []
    if not isinstance(node, Loop) or not 1 < (node.constant_trips or 0) <= _TREE_STEPS:
        return [stmt]
    is_private = not any(access.storage.is_global for access in node.accesses)
    exchanges = any(a.storage.shared and a.writes for a in node.accesses) or calls_in(stmt, *WARP_CALLS)
    if not (is_private and exchanges) or attributes_in(stmt, "reduce_scope"):
        return [stmt]
    steps = ({stmt.loop_var: stmt.min + step} for step in range(int(node.trips.hi)))
    return [build.renewed(build.substitute(stmt.body, step)) for step in steps]


def _grid(
    axes: LaunchAxes, blocks: int, slot: ir.Expr
) -> tuple[LaunchAxes, dict[ir.Var, ir.Expr], ir.Expr | bool]:
    """The new grid, the old blocks' indices in it, and whether the thread's old block exists."""
    grid = {tag: (build.twin(var), extent) for tag, (var, extent) in axes.items() if tag.startswith("block")}
    indices = {axes[tag][0]: var for tag, (var, _) in grid.items()}
    if blocks == 1:
        return grid, indices, True
    axis = axes["blockIdx.x"]
    grid["blockIdx.x"], indices[axis[0]], exists = packed_axis(axis, blocks, slot)
    return grid, indices, exists


def _mask(plan: FoldPlan, thread: Term, is_whole: bool) -> ir.Expr:
    """The whole warp if its teams are sure to run each exchange together, and else the thread's own team."""
    lanes = plan.layout.lanes
    symbols = symbols_of(guard for step in plan.teams.steps for guard in step.guards)
    is_convergent = is_whole and plan.threads % WARP_SIZE == 0 and set(plan.teams.axes).issuperset(symbols)
    if lanes >= WARP_SIZE or is_convergent:
        return tirx.const(ALL_LANES, "uint32")
    first = apply("mod", thread, Term(WARP_SIZE)) - apply("mod", thread, Term(lanes))
    return tirx.const((1 << lanes) - 1, "uint32") << to_expr(first).astype("uint32")


def _sliced(body: tirx.Stmt, blocks: int, slot: ir.Expr) -> tirx.Stmt:
    """Gives each of a block's old blocks its own part of each shared buffer."""
    if blocks == 1:
        return body
    sizes = {}
    new = {}
    for buffer in (buffer for buffer in allocated_in(body) if buffer.scope().startswith("shared")):
        vector = max(MAX_ACCESS_BYTES // buffer.dtype.itemsize, 1)
        sizes[buffer] = -(-int(buffer.shape[0]) // vector) * vector
        new[buffer] = build.buffer_like(buffer, [sizes[buffer] * blocks], buffer.scope())

    def moved(access: ir.TensorLoad | tirx.BufferStore) -> ir.TensorLoad | tirx.BufferStore:
        if (size := sizes.get(buffer_of(access))) is None:
            return access
        return build.at_index(access, build.shifted(access.indices[0], slot * size))

    return build.substitute(build.mapped(body, ((ir.TensorLoad, tirx.BufferStore), moved)), new)


def _literal(store: Access) -> str | None:
    """The constant that it stores, as text, so that 0.0 and -0.0 differ."""
    value = getattr(store.node, "value", None)
    return repr(value.value) if isinstance(value, tirx.IntImm | tirx.FloatImm) else None


def _idle(kernel: Kernel, plan: FoldPlan, reduction: ReductionPlan) -> set[int]:
    """The copies that bring to the reduction only the constants with which its registers were filled."""
    guards = []
    for value in reduction.reduction.values:
        if type(value) is not ir.TensorLoad or value.source.scope() != "local":
            return set()
        stores = [access for access in kernel.accesses_to(kernel.storages[value.source]) if access.writes]
        fills = [_literal(store) for store in stores]
        if not fills or fills[0] is None:
            return set()
        guards += [store.step.guards for store, fill in zip(stores, fills, strict=True) if fill != fills[0]]

    def is_idle(copy: int) -> bool:
        member = plan.layout.member(copy, term(Symbol("lane", 0, plan.layout.lanes - 1)))
        axes = digits(plan.teams.axes, member)
        return all(any(substitute(guard, axes).hi == 0 for guard in each) for each in guards)

    return set(filter(is_idle, range(plan.layout.factor)))
