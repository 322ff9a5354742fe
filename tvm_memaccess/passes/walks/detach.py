"""Moves the walk with which cooperating threads begin into a kernel of its own, where they are independent.

That kernel leaves each thread's registers in a workspace. The old one then reads them in place of walking.
"""

import math
from dataclasses import dataclass

from tvm import ir, tirx

from ...analysis.estimates.banks_and_sectors import stride_along
from ...analysis.kernel import Loop, Node, Storage, accesses_in, ungrouped
from ...analysis.terms import Symbol, flat_index, term
from ...analysis.values import to_expr
from ...core.arch import WARP_SIZE, Arch
from ...core.decisions import Refusal
from ...ir import build
from ...ir.foreign_calls import POINTER_OPS
from ...ir.nodes import name_of, nodes_in
from ..remap.independence import is_arithmetic, require_independent_blocks, require_no_global_exchange
from ..remap.launches import build_launch, split_launch
from ..remap.on_host import extent_on_host
from ..remap.widen_plan import digits
from ..rewrite import rebuild
from .walk import Walk

_FEW_THREADS = 64  # for each SM
_LONG = 1024  # iterations, from which the gain outweighs a second launch
_MOST_BYTES = 32  # of a thread's registers


@dataclass(frozen=True)
class DetachPlan:
    """Numbers the grid's threads by `axes`, the fastest first, so that neighbours read adjacent elements.

    Attributes:
        later: The statements that follow the walk.
        totals: The registers that the walk writes.
        conditions: On the host's values. Calls that fail one run the kernel as it was.
    """

    walk: Walk
    axes: tuple[Symbol, ...]
    later: frozenset[Node]
    totals: tuple[Storage, ...]
    conditions: tuple[ir.Expr, ...]


@dataclass(frozen=True)
class Detached:
    workspaces: list[tirx.Stmt]
    walking: tirx.AttrStmt
    rest: tirx.Stmt


def plan_detaching(found: Walk, arch: Arch) -> DetachPlan:
    kernel, loop = found.kernel, found.loop
    launch = kernel.launch
    if not launch.blocks or found.threads > _FEW_THREADS * arch.device.sm_count or loop.trips.hi < _LONG:
        raise Refusal("unprofitable", "its threads work together, and a second kernel would not pay")
    nodes = _in_order(kernel.root.body)
    if loop not in nodes:
        raise Refusal("divergent", "not all threads are sure to run the loop alike")
    earlier, later = nodes[: nodes.index(loop)], nodes[nodes.index(loop) + 1 :]
    walked = [access for access in loop.accesses if not access.storage.is_global or access.writes]
    calls = nodes_in([node.stmt for node in (*earlier, loop)], ir.Call)
    is_private = all(access.storage.scope == "local" for access in (*accesses_in(earlier), *walked))
    if not is_private or not all(is_arithmetic(call) or name_of(call) in POINTER_OPS for call in calls):
        raise Refusal("cooperates", "up to the end of the loop, its threads do more than fill registers")
    written = (access.storage for access in walked if access.writes)
    totals = tuple(s for s in dict.fromkeys(written) if s not in _allocated_in(found))
    sizes = [kernel.sizes.get(s, math.inf) if kernel.is_viewed_plainly(s) else math.inf for s in totals]
    if not 0 < sum(sizes) <= _MOST_BYTES or any(arch.emulates(_buffer(s).dtype) for s in totals):
        raise Refusal("not-plain", "the loop's results are not a few plain registers")
    require_independent_blocks(kernel)
    require_no_global_exchange(kernel)
    varying = (axis for axis in (*launch.threads, *launch.grid) if axis.hi)
    axes = tuple(sorted(varying, key=lambda axis: stride_along(found.loads[0], axis)))
    conditions = () if loop.constant_trips else (extent_on_host(kernel, loop) >= _LONG,)
    return DetachPlan(found, axes, frozenset(later), totals, conditions)


def _in_order(nodes: list[Node]) -> list[Node]:
    """The nodes that run one after another, with each loop of one iteration replaced by its body."""
    found = []
    for node in ungrouped(nodes):
        if isinstance(node, Loop) and node.constant_trips == 1:
            found += _in_order(node.body[:-1])
        else:
            found.append(node)
    return found


def _allocated_in(found: Walk) -> set[Storage]:
    return {storage for storage, step in found.kernel.allocations.items() if found.loop in step.loops}


def _buffer(storage: Storage) -> ir.Var:
    assert storage.root is not None
    return storage.root


def detached(plan: DetachPlan) -> Detached:
    found = plan.walk
    blocks = -(-found.threads // WARP_SIZE)
    block, lane = ir.Var("block", "int32"), ir.Var("lane", "int32")
    item = block * WARP_SIZE + lane
    old_item = to_expr(flat_index(reversed(plan.axes))).astype("int32")
    workspaces, saves, loads = [], [], []
    for register in map(_buffer, plan.totals):
        count = int(register.shape[0])
        saved = build.new_buffer(f"{register.name}_all", count * blocks * WARP_SIZE, register.dtype, "global")
        workspaces.append(tirx.AllocBuffer(saved))
        for i in range(count):
            saves.append(tirx.BufferStore(saved, register[i], [i * blocks * WARP_SIZE + item]))
            loads.append(tirx.BufferStore(register, saved[i * blocks * WARP_SIZE + old_item], [i]))

    def only_the_walk(node: Node, stmt: tirx.Stmt) -> list[tirx.Stmt]:
        if node is found.loop:
            exists = found.threads % WARP_SIZE == 0 or item < found.threads
            return [build.loop_like(stmt, body=build.when(exists, stmt.body)), *saves]
        return [] if plan.later.issuperset(_in_order([node])) else [stmt]

    old_axes, body = split_launch(rebuild([found.kernel.root], only_the_walk)[0])
    mapping = {var: build.zero(var.ty.dtype) for var, _ in old_axes.values()}
    values = (
        digits(plan.axes, term(Symbol("item", 0, blocks * WARP_SIZE - 1, expr=item))) if plan.axes else {}
    )
    mapping |= {axis.expr: to_expr(value).astype(axis.expr.ty.dtype) for axis, value in values.items()}
    axes = {"blockIdx.x": (block, tirx.const(blocks)), "threadIdx.x": (lane, tirx.const(WARP_SIZE))}
    walking = build_launch(axes, build.renewed(build.substitute(body, mapping)))
    rest = rebuild([found.kernel.root], lambda node, stmt: loads if node is found.loop else [stmt])[0]
    return Detached(workspaces, walking, _with_new_names(rest))


def _with_new_names(launch: tirx.Stmt) -> tirx.Stmt:
    """A copy that can stand beside the old launch."""
    axes, body = split_launch(launch)
    twins = {var: build.twin(var) for var, _ in axes.values()}
    new_axes = {tag: (twins[var], extent) for tag, (var, extent) in axes.items()}
    return build_launch(new_axes, build.renewed(build.substitute(body, twins)))
