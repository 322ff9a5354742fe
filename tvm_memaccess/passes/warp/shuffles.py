"""Moves shared buffers whose values stay in a warp into registers, and exchanges them by shuffles."""

import contextlib
import math
from collections import defaultdict
from typing import Any

from tvm import ir, tirx

from ...analysis.estimates.occupancy import register_limit
from ...analysis.kernel import Access, Branch, Kernel, Loop, Node, Step, Storage
from ...analysis.terms import Term, substitute
from ...analysis.values import to_expr
from ...core.arch import Arch, Feature
from ...core.decisions import Refusal
from ...core.errors import MemaccessError
from ...ir.build import loop_like, mutated, new_buffer, ramp, shuffle
from ...ir.nodes import allocated_in, kernels_in, nodes_in
from ..context import Context
from ..pipeline.loop_plan import plan_staging, staged_loops
from ..requests import BufferRequests
from ..rewrite import prepend, rebuild, replace_kernel, warp_mask
from .shuffles_plan import ExchangePlan, Fetch, plan_exchange, register_budget, require_profit
from .warp_buffers import WarpBuffers

_LONG = 8  # iterations of a staged loop


def shuffles(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    forwarded = context.get(BufferRequests).forwarded
    unmet = dict.fromkeys(forwarded, "no kernel has a shared buffer of that name any more")
    for launch in kernels_in(func.body):
        if why := context.obstacle(launch):
            for name in forwarded.intersection(buffer.name for buffer in allocated_in(launch)):
                raise _not_forwarded(name, why.message)
    for number, kernel in enumerate(context.kernels(func)):
        used = 0
        for root in [storage.root for storage in kernel.allocations if storage.shared]:
            storage = kernel.storages[root]
            try:
                plan = _plan(kernel, storage, used, context)
            except Refusal as refusal:
                if storage.name in forwarded:
                    raise _not_forwarded(storage.name, refusal.message) from None
                context.declined("shuffle", storage.name, refusal)
                continue
            used += plan.register_bytes
            unmet.pop(storage.name, None)
            _record(context, plan)
            func = replace_kernel(func, kernel, rebuild([kernel.root], _Rewrite(kernel, plan).edit))
            kernel = context.kernels(func)[number]
    for name, cause in sorted(unmet.items()):
        raise _not_forwarded(name, cause)
    return func


def _plan(kernel: Kernel, storage: Storage, used: int, context: Context) -> ExchangePlan:
    if storage.name in context.get(BufferRequests).forwarded or storage.root in context.get(WarpBuffers):
        return plan_exchange(kernel, storage, register_limit(kernel) - used)
    if not context.options.shuffles:
        raise Refusal("switched-off", "Options(shuffles=False)")
    plan = plan_exchange(kernel, storage, register_budget(kernel) - used)
    require_profit(plan)
    if context.options.pipelines and _joins_a_pipeline(kernel, storage, context.arch):
        raise Refusal(
            "unprofitable", "its loop can fetch it ahead with other tiles, and SMs have few threads"
        )
    return plan


def _joins_a_pipeline(kernel: Kernel, storage: Storage, arch: Arch) -> bool:
    """Whether a long loop can fill it by cp.async, beside a tile that has to stay in shared memory."""
    launch = kernel.launch
    if (
        not arch.has(Feature.CP_ASYNC)
        or (launch.blocks or math.inf) * launch.size >= arch.device.busy_threads
    ):
        return False
    for loop, tiles in staged_loops(kernel).items():
        if storage in tiles and loop.trips.hi >= _LONG and not all(_can_go(kernel, tile) for tile in tiles):
            with contextlib.suppress(Refusal):
                copies = plan_staging(kernel, loop, tiles).every_copy
                return all(copy.piece for copy in copies if copy.store.storage is storage)
    return False


def _can_go(kernel: Kernel, storage: Storage) -> bool:
    try:
        plan_exchange(kernel, storage, register_budget(kernel))
    except Refusal:
        return False
    return True


def _not_forwarded(name: str, cause: str) -> MemaccessError:
    fix = "Let each thread copy just the elements that it reads, or drop the call"
    return MemaccessError(f"forward on {name}: {cause}. {fix}.")


def _record(context: Context, plan: ExchangePlan) -> None:
    name = plan.storage.name
    held = f"{plan.register_bytes} bytes of registers a thread replace it"
    if any(fetch.lane is not None for fetch in plan.fetches):
        words = f"its values stay in a warp: shuffles and {held}"
        context.did("shuffle", name, "shuffled", words, expect="shfl.sync")
    else:
        context.did("shuffle", name, "forwarded", f"each thread reads only its own values: {held}")


def _at_element(value: Term, access: Access, i: int) -> ir.Expr:
    return to_expr(substitute(value, {access.element: Term(i)}) if access.element else value)


class _Rewrite:
    def __init__(self, kernel: Kernel, plan: ExchangePlan) -> None:
        self.kernel, self.plan = kernel, plan
        self.registers = {h: new_buffer(f"{plan.storage.name}_reg", h.size, plan.dtype) for h in plan.homes}
        self.before: dict[Node, list[tirx.Stmt]] = defaultdict(list)
        self.values: dict[Step, list[tuple[Fetch, ir.Expr]]] = defaultdict(list)
        for fetch in plan.fetches:  # Inner loads come first, as an index needs them.
            self.values[fetch.load.step].append((fetch, self._value(fetch)))
        slots = [fetch.slot for fetch in plan.fetches] + [slot for home in plan.homes for slot in home.slots]
        self.unrolled = {symbol for slot in slots for symbol in slot.symbols}

    def _value(self, fetch: Fetch) -> ir.Expr:
        load, length = fetch.load, fetch.load.length
        parts = [self.registers[fetch.home][_at_element(fetch.slot, load, i)] for i in range(length)]
        if fetch.lane is None and length == 1:
            return parts[0]
        if fetch.lane is not None:
            mask = warp_mask(self.kernel.launch)
            sources = [_at_element(fetch.lane, load, i) for i in range(length)]
            if fetch.indirect:
                index = self._swap_loads(load.step, load.node.indices[0]).astype("int32")
                sources = [sources[0] + tirx.truncdiv(index - to_expr(fetch.indirect[0]), fetch.indirect[1])]
            parts = [shuffle(mask, part, source) for part, source in zip(parts, sources, strict=True)]
        received = new_buffer(f"{self.plan.storage.name}_value", length, self.plan.dtype)
        stores = (tirx.BufferStore(received, part, [i]) for i, part in enumerate(parts))
        self.before[fetch.anchor or load.step.owner or load.step] += [tirx.AllocBuffer(received), *stores]
        return tirx.BufferLoad(received, [ramp(0, length)])

    def _swap_loads(self, step: Step, node: ir.Expr | tirx.Stmt) -> ir.Expr | tirx.Stmt:
        def swap(load: ir.TensorLoad, mutator: Any) -> ir.Expr:
            values = [value for fetch, value in self.values[step] if fetch.load.node.same_as(load)]
            return values[0] if values else mutator.default_mutate(load)

        return mutated(node, (ir.TensorLoad, swap))

    def edit(self, node: Node, stmt: tirx.Stmt) -> list[tirx.Stmt]:
        if node is self.kernel.body:
            return [prepend(stmt, [tirx.AllocBuffer(buffer) for buffer in self.registers.values()])]
        if isinstance(node, Loop) and node.counter in self.unrolled:
            stmt = loop_like(stmt, kind=tirx.ForKind.UNROLLED)
        elif isinstance(node, Branch):
            condition = self._swap_loads(node.header, stmt.condition)
            stmt = tirx.IfThenElse(condition, stmt.then_case, stmt.else_case)
        elif isinstance(node, Step):
            stmt = self._swap_loads(node, stmt) if node in self.values else stmt
            if self.kernel.is_about(stmt, self.plan.storage):
                return self.before[node] + (self._store(node, stmt) if type(stmt) is tirx.BufferStore else [])
        return [*self.before[node], stmt]

    def _store(self, step: Step, stmt: tirx.BufferStore) -> list[tirx.Stmt]:
        """Stores to each register array that mirrors this store, computing the value once."""
        length = stmt.value.ty.dtype.lanes
        stores = []
        for home, buffer in self.registers.items():
            for store, slot in zip(home.stores, home.slots, strict=True):
                if store.step is step:
                    stores.append((buffer, [ramp(_at_element(slot, store, 0), length)]))
        if not stores:  # Nothing reads it, but computing it may have an effect.
            return [tirx.Evaluate(stmt.value)] if nodes_in(stmt.value, ir.Call) else []
        # Not through a variable: TVM cannot merge shared buffers in a kernel that binds one to a load.
        (first, place), *others = stores
        mirrored = (tirx.BufferStore(b, tirx.BufferLoad(first, place), index) for b, index in others)
        return [tirx.BufferStore(first, stmt.value, place), *mirrored]
