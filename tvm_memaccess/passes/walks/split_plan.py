"""Proves that a walk only reduces, in a way that is exact in any order, and plans to share it out."""

import math
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ...analysis.estimates.banks_and_sectors import ROW_BYTES, SECTOR_BYTES, stride_along
from ...analysis.kernel import Control, Loop, Node, Step, base_alignment, counters, most_trips, walk
from ...analysis.terms import Apply, term
from ...core.arch import MAX_ACCESS_BYTES, WARP_SIZE, Arch
from ...core.decisions import Refusal
from ...ir.combiners import COMMUTATIVE, is_associative
from ...ir.nodes import defined_in, nodes_in
from ..remap.independence import read_only, require_independent_threads
from .walk import Walk

_ROW_THREADS = 256  # in a block whose threads walk along rows
_LEAST_TRIPS = 4  # that each part keeps
_SHORT = 16  # iterations of any other loop
_NEARLY_ALL = 0.9  # of the SMs


@dataclass(frozen=True)
class Update:
    """A statement `x = operation(x, operand)`. A boolean x is stored as a byte."""

    step: Step
    operation: ir.Expr
    operand: ir.Expr


@dataclass(frozen=True)
class SplitPlan:
    """A block takes `items` of the old threads, and `parts` threads share each one's walk, `run` at a time.

    Attributes:
        starts: The stores that give the totals their first values, before the first update.
        inputs: The statements that give the walk's variables their values, from indices and constant memory.
        conditions: On the host's values. Calls that fail one run the kernel as it was.
    """

    walk: Walk
    updates: tuple[Update, ...]
    starts: frozenset[Step]
    inputs: frozenset[Step]
    items: int
    parts: int
    run: int
    conditions: tuple[ir.Expr, ...]


def plan_split(found: Walk, arch: Arch) -> SplitPlan:
    most_threads = math.inf if found.is_along_rows else arch.device.busy_threads
    found.require_few(most_threads)
    updates, starts, inputs = _updates(found)
    others = (access for access in found.kernel.accesses if found.loop not in access.step.loops)
    if any(most_trips(access.step.loops) > _SHORT for access in others):
        raise Refusal("unprofitable", "only one of the threads would run the kernel's other loops")
    require_independent_threads(found.kernel)
    items, parts, run = _shape(found, arch)
    if parts < 2:
        raise Refusal("unprofitable", "its loop is too short to share")
    return SplitPlan(found, updates, starts, inputs, items, parts, run, tuple(found.conditions(most_threads)))


def _floor_power(most: float) -> int:
    return 1 << int(math.log2(max(most, 1)))


def _shape(found: Walk, arch: Arch) -> tuple[int, int, int]:
    """The items, parts and run that give adjacent lanes adjacent bytes, and every SM a block if possible."""
    lead, counter = found.loads[0], found.loop.counter
    width = lead.pattern.width
    size = found.kernel.launch.size
    wanted = _floor_power(2 * arch.device.busy_threads / found.threads)
    if found.is_along_rows:
        aligned = math.gcd((lead.pattern.address - term(counter) * width).divisor, base_alignment([lead]))
        is_adjacent = stride_along(lead, counter) == width
        run = max(math.gcd(aligned, MAX_ACCESS_BYTES) // width, 1) if is_adjacent else 1
        parts = max(min(wanted, found.trips / run / _LEAST_TRIPS), min(WARP_SIZE, found.trips / run))
        parts = _floor_power(min(parts, arch.threads))
        return min(max(min(_ROW_THREADS, arch.threads) // parts, 1), _floor_power(size)), parts, run
    by_sms = found.threads / (_NEARLY_ALL * arch.device.sm_count)
    items = _floor_power(min(max(by_sms, SECTOR_BYTES / width, 8), ROW_BYTES / width, WARP_SIZE, size))
    return items, _floor_power(min(wanted, found.trips / _LEAST_TRIPS, arch.threads / max(items, 8))), 1


def _updates(found: Walk) -> tuple[tuple[Update, ...], frozenset[Step], frozenset[Step]]:
    kernel, loop = found.kernel, found.loop
    constant = read_only(kernel)
    inputs: set[Step] = set()

    def require_input(expr: Any) -> None:
        """Raises unless the expression has one value wherever in the kernel a thread computes it."""
        for var in dict.fromkeys(nodes_in(expr, ir.Var)):
            if (step := kernel.definitions.get(var)) and step not in inputs:
                inputs.add(step)
                require_input(step.stmt.value)
            elif not step and var in kernel.storages and kernel.storages[var] not in constant:
                raise Refusal("not-a-reduction", f"the loop depends on {var.name}, which the kernel changes")

    updates: list[Update] = []
    starts = set()
    definitions = set(kernel.definitions.values())
    for node in (*loop.ancestors, *walk([loop])):
        if isinstance(node, Control):
            require_input(_header_of(node))
        elif isinstance(node, Step) and node in definitions:
            inputs.add(node)
            require_input(node.stmt.value)
        elif isinstance(node, Step) and not updates and _is_first_store(node, loop):
            starts.add(node)
            require_input([node.stmt.value, node.stmt.indices])
        elif isinstance(node, Step) and not node.owner and not isinstance(node.stmt, tirx.AllocBuffer):
            updates.append(_update(node, loop))
            require_input([updates[-1].operand, node.stmt.indices])
    if not updates:
        raise Refusal("not-a-reduction", "the loop stores nothing")
    kinds = {(kernel.storages[update.step.stmt.buffer], type(update.operation)) for update in updates}
    if len(kinds) > len(dict(kinds)):
        raise Refusal("not-a-reduction", "the loop updates one buffer in two ways")
    return tuple(updates), frozenset(starts), frozenset(inputs)


def _is_first_store(step: Step, loop: Loop) -> bool:
    """Whether only the walk's very first step makes it, as with the `init` of a reduction's block."""
    inner = counters(each for each in step.loops[step.loops.index(loop) :] if each.counter.hi)
    at_zero: set[Any] = set()
    for atom in (guard.atom for guard in step.guards):
        if isinstance(atom, Apply) and atom.name == "zero":
            (total,) = atom.args
            if not total.const and inner.issuperset(total.parts) and min(total.parts.values()) > 0:
                at_zero.update(total.parts)
    return at_zero == inner and isinstance(step.stmt, tirx.BufferStore) and not step.owner


def _header_of(node: Node) -> Any:
    if isinstance(node.stmt, tirx.While):
        raise Refusal("not-a-reduction", "it has a while loop")
    return [node.stmt.min, node.stmt.extent] if isinstance(node, Loop) else node.stmt.condition


def _update(step: Step, loop: Loop) -> Update:
    store = step.stmt
    if isinstance(store, tirx.BufferStore) and store.value.ty.dtype.lanes == 1:
        old = tirx.BufferLoad(store.buffer, store.indices)
        operation = store.value
        if isinstance(operation, tirx.Cast) and operation.value.ty.dtype == "bool":
            operation, old = operation.value, tirx.Cast("bool", old)
        stays = set(defined_in(loop.stmt)).isdisjoint(nodes_in([store.buffer, store.indices], ir.Var))
        if stays and isinstance(operation, COMMUTATIVE) and not operation.ty.dtype.startswith("float8"):
            for own, operand in (operation.a, operation.b), (operation.b, operation.a):
                if not tvm_ffi.structural_equal(own, old):
                    continue
                if not is_associative(operation):
                    raise Refusal("fixed-order", f"another order would round {store.buffer.name} differently")
                return Update(step, operation, operand)
    raise Refusal("not-a-reduction", "the loop does more than take extrema and integer or logical totals")
