"""Lowers rings to mbarriers, roles to branches on the warp's number, and tensor copies to TMA.

A ring has a "full" and an "empty" mbarrier for each stage. Its producer waits for empty and arrives at full,
and its consumer does the reverse. Each side counts its own stage and parity in registers.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from typing import Any

from tvm import ir, tirx

from ...analysis.kernel import SHARED_ALIGNMENT, aligned_size
from ...core.arch import STATIC_SHARED_BYTES, WARP_SIZE, Feature
from ...core.decisions import Refusal
from ...core.errors import MemaccessError
from ...ir import ops
from ...ir.build import (
    buffer_like,
    first_of,
    in_register,
    lane_id,
    loop_like,
    mapped,
    new_buffer,
    sequence,
    shifted,
    shuffle,
    substitute,
    sync_block,
    when,
    with_body,
)
from ...ir.nodes import (
    ACCESS_PTR,
    NOALIAS,
    RESIDENT_BLOCKS,
    RINGS,
    allocated_in,
    buffer_of,
    bytes_of,
    calls_in,
    innermost,
    name_of,
    thread_axes,
)
from ...ir.rings import axes_of
from ..context import OBSTACLE, Context
from ..remap.launches import replace_body
from ..rewrite import map_launches
from .extra_warp import EXTRA_WARP, flat_thread
from .mbarriers import Mbarriers, mbarrier_buffer
from .rings_plan import RingPlan, RingsPlan, Role, buffer_at, plan_rings, require_read_only
from .tensor_maps import TensorMaps

_SWIZZLED_ALIGNMENT = 1024  # bytes
_FULL_MASK = 0xFFFFFFFF
_INSTRUCTIONS = {"tensor": "cp.async.bulk.tensor", "cp.async": "cp.async"}
_ROUTES = {"tensor": "TMA", "cp.async": "cp.async", "store": "stores"}


def lower_rings(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    def lowered(launch: tirx.AttrStmt) -> tirx.Stmt:
        if not calls_in(launch, ops.RING, ops.RING_STEP, ops.ROLE, ops.TENSOR_COPY):
            return launch
        try:
            if not context.by_a_rule:
                require_read_only(launch, bool(func.attrs.get(NOALIAS)))
            return _Lowering(launch, context).result()
        except Refusal as refusal:
            if context.by_a_rule:
                raise
            raise MemaccessError(f"Cannot order the rings of {context.name}: {refusal.message}.") from None

    return map_launches(func, lowered)


class _Position:
    """The registers of a ring's producer or consumer: its newest stage, and that stage's phase parity."""

    def __init__(self, name: str, stages: int, stmts: list[tirx.Stmt]) -> None:
        self.stages = stages
        self.stage = in_register(f"{name}_stage", tirx.const(stages - 1), stmts)
        self.parity = in_register(f"{name}_parity", tirx.const(1), stmts)

    def advance(self) -> list[tirx.Stmt]:
        wraps = self.stage.equal(self.stages - 1)
        parity = tirx.Select(wraps, 1 - self.parity, self.parity)
        return [_set(self.parity, parity), _set(self.stage, tirx.Select(wraps, 0, self.stage + 1))]

    def back(self, count: int) -> ir.Expr:
        if not count:
            return self.stage
        return tirx.Select(self.stage < count, self.stage + (self.stages - count), self.stage - count)


def _set(register: ir.TensorLoad, value: ir.Expr | int) -> tirx.Stmt:
    return tirx.BufferStore(register.source, tirx.const(value) if isinstance(value, int) else value, [0])


def _sync_warp() -> tirx.Stmt:
    return ops.statement(ops.SYNC_WARP, tirx.const(_FULL_MASK, "uint32"))


class _Ring:
    """Emits the steps of one ring, for the `lowering` of its kernel.

    Usually one lane arrives for its warp, after a `__syncwarp`. In simple kernels racecheck overlooks that
    barrier and reports a race, so in a user's ring that threads fill, `every_lane` arrives for itself.
    """

    def __init__(self, plan: RingPlan, full: Mbarriers, lowering: _Lowering) -> None:
        assert plan.producer and plan.consumer
        self.plan = plan
        self.lane = lowering.lane
        self.full, self.empty = full, replace(full, first=full.first + plan.stages)
        self.filled = _Position(f"{plan.name}_fill", plan.stages, lowering.start)
        self.used = _Position(f"{plan.name}_use", plan.stages, lowering.start)
        self.held = in_register(f"{plan.name}_held", tirx.const(0), lowering.start)
        self.bytes = in_register(f"{plan.name}_bytes", tirx.const(0), lowering.start)
        self.first_warp = plan.producer.warps == 1 or lowering.warp.equal(plan.producer.first)
        self.every_lane = not lowering.context.by_a_rule and plan.writes != {"tensor"} and plan.cluster == 1
        warps = plan.producer.warps
        lanes = WARP_SIZE if self.every_lane else 1
        counts = {"tensor": 1, "store": warps * lanes, "cp.async": warps * WARP_SIZE}
        self.full_arrivals = sum(counts[kind] for kind in plan.writes)
        self.empty_arrivals = plan.consumer.warps * lanes * plan.cluster

    def mbarrier_init(self) -> list[tirx.Stmt]:
        return [self.full.init(self.full_arrivals), self.empty.init(self.empty_arrivals)]

    def in_one_thread(self, stmt: tirx.Stmt) -> tirx.Stmt:
        return when(self.first_warp, when(self.lane.equal(0), stmt))

    def for_the_warp(self, arrival: tirx.Stmt, test: ir.Expr) -> list[tirx.Stmt]:
        return [_sync_warp(), when(self.every_lane or test, arrival)]

    def fill(self) -> list[tirx.Stmt]:
        """Waits for an empty stage. Only warps that go on to arrive may wait, or the ring could lap them."""
        wait = [self.empty.wait(self.filled.stage, 1 - self.filled.parity), _sync_warp()]
        if "tensor" in self.plan.writes and (len(self.plan.writes) > 1 or "load" in self.plan.reads):
            wait.append(ops.statement(ops.PROXY_FENCE, True))
        waits = self.plan.writes != {"tensor"} or self.first_warp
        return [*self.filled.advance(), when(waits, sequence(wait)), _set(self.bytes, 0)]

    def commit(self) -> list[tirx.Stmt]:
        stage = self.filled.stage
        arrivals = {
            "cp.async": [self.full.arrive(stage, "copies")],
            "store": self.for_the_warp(self.full.arrive(stage), self.lane.equal(0)),
            "tensor": [self.in_one_thread(self.full.arrive(stage, "expect", self.bytes))],
        }
        return [stmt for kind, stmts in arrivals.items() if kind in self.plan.writes for stmt in stmts]

    def use(self) -> list[tirx.Stmt]:
        stmts = [*self.used.advance(), self.full.wait(self.used.stage, self.used.parity)]
        if "wgmma" in self.plan.reads and self.plan.writes != {"tensor"}:
            stmts.append(ops.statement(ops.PROXY_FENCE, True))
        return [*stmts, _set(self.held, self.held + 1)]

    def release(self, keep: int, counts: set[int]) -> list[tirx.Stmt]:
        arrivals = []
        how = ("arrive_at", self.lane) if self.plan.cluster > 1 else ()
        for age in reversed(range(keep, max(counts))):
            is_held = min(counts) > age or self.held > age
            arrivals.append(when(is_held, self.empty.arrive(self.used.back(age), *how)))
        stmts = self.for_the_warp(sequence(arrivals), self.lane < self.plan.cluster) if arrivals else []
        return [*stmts, _set(self.held, tirx.min(self.held, keep))]


class _Lowering:
    def __init__(self, launch: tirx.AttrStmt, context: Context) -> None:
        self.launch, self.context = launch, context
        self.body = innermost(launch).body
        axes = thread_axes(launch)
        if not all(isinstance(axis.value, tirx.IntImm) for axis in axes):
            raise Refusal("ring", "a block has a symbolic number of threads. Make it a constant")
        threads = math.prod(int(axis.value) for axis in axes)
        self.plan: RingsPlan = plan_rings(self.body, threads, (axis.node.var for axis in axes))
        self.thread = flat_thread(axes)
        self.start: list[tirx.Stmt] = []
        # Through a shuffle, the assembler knows that it is the same in all lanes.
        warp = shuffle(tirx.const(_FULL_MASK, "uint32"), self.thread // WARP_SIZE, 0)
        self.warp = in_register("warp", warp, self.start)
        self.lane = in_register("lane", lane_id(), self.start)
        self.maps = TensorMaps()
        products = (ops.operands_of(ops.WGMMA, call.args) for call in calls_in(launch, ops.WGMMA))
        self.tf32 = {buffer_at(x) for o in products if o.b_type == "float32" for x in (o.a, o.b)}
        swizzles = any(call.args[3] for call in calls_in(launch, ops.TENSOR_COPY))
        self.alignment = _SWIZZLED_ALIGNMENT if swizzles or calls_in(launch, ops.WGMMA) else SHARED_ALIGNMENT
        *firsts, count = itertools.accumulate((2 * ring.stages for ring in self.plan.rings), initial=0)
        self.mbarriers = mbarrier_buffer("mbarriers", count, "shared.dyn", self.alignment)
        self.rings = {
            ring: _Ring(ring, Mbarriers(self.mbarriers, ring.stages, first), self)
            for ring, first in zip(self.plan.rings, firsts, strict=True)
        }
        self.staged = {tile: self._with_stages(tile, ring) for tile, ring in self.plan.of_tile.items()}

    def _with_stages(self, tile: ir.Var, ring: RingPlan) -> ir.Var:
        size = int(tile.strides[0] * tile.shape[0]) if tile.strides else math.prod(map(int, tile.shape))
        size += -size % (self.alignment // tile.dtype.itemsize)
        placement = {"scope": "shared.dyn", "data_alignment": self.alignment}
        return tirx.decl_buffer((ring.stages * size,), tile.dtype, tile.name, **placement)

    def result(self) -> tirx.Stmt:
        work = self._rewritten(self.body)
        shared = [buffer for buffer in allocated_in(work) if buffer.scope().startswith("shared")]
        others = {b: buffer_like(b, b.shape, "shared") for b in shared if b.scope() == "shared.dyn"}
        buffers = self._buffers(_total_bytes(shared))
        # TVM shares bytes between buffers by the order of the text, and roles run at once.
        pins = [ops.statement(ops.PIN, buffer.data) for buffer in buffers]
        setup = [*self.maps.prefetch(), *(s for ring in self.rings.values() for s in ring.mbarrier_init())]
        if self.maps.on_host:
            setup.append(ops.statement(ops.PROXY_FENCE, True))
        cluster_sync = []  # A block must also outlive the arrivals that the others send it.
        if any(ring.cluster > 1 for ring in self.plan.rings):
            cluster_sync = [ops.statement(ops.CLUSTER_ARRIVE), ops.statement(ops.CLUSTER_WAIT)]
        start = [*map(tirx.AllocBuffer, buffers), *pins, *self.start]
        start += [when(self.thread.equal(0), sequence(setup)), *(cluster_sync or [sync_block()])]
        body = sequence([*start, substitute(work, others), *cluster_sync, *pins])
        if any(role.registers for role in self.plan.roles.values()):
            body = tirx.AttrStmt(0, RESIDENT_BLOCKS, tirx.const(1), body)
        has_roles = bool(calls_in(self.body, ops.ROLE))
        code, words = ("roles", "its warps have roles") if has_roles else ("ring", "it has a ring")
        body = tirx.AttrStmt(0, RINGS, tirx.const(self.alignment), body)
        body = tirx.AttrStmt(code, OBSTACLE, ir.StringImm(words), body)
        self._report()
        return sequence([*self.maps.on_host, replace_body(self.launch, innermost(self.launch), body)])

    def _buffers(self, static: int) -> list[ir.Var]:
        """The tiles and mbarriers, and any padding that makes TVM opt in to their shared memory."""
        buffers = [*self.staged.values(), self.mbarriers]
        size, most = _total_bytes(buffers), self.context.arch.opt_in_shared
        if size < STATIC_SHARED_BYTES < size + static + self.alignment:
            buffers.append(new_buffer("padding", STATIC_SHARED_BYTES - size, "uint8", "shared.dyn"))
            size = STATIC_SHARED_BYTES
        if size + static > most or static > STATIC_SHARED_BYTES:
            words = f"its rings take {size} bytes of shared memory and its other buffers {static}"
            raise Refusal("no-room", f"{words}, where {most} are allowed. Use fewer stages")
        return buffers

    def _report(self) -> None:
        for ring in self.plan.rings:
            assert ring.producer and ring.consumer
            routes = " and ".join(words for kind, words in _ROUTES.items() if kind in ring.writes)
            words = f"{ring.stages} stages, filled by {routes} in {_warps(ring.producer)}"
            words += f" for {'wgmma in ' if 'wgmma' in ring.reads else ''}{_warps(ring.consumer)}"
            if ring.cluster > 1:
                words += f", in clusters of {ring.cluster} blocks"
            expect = next((ptx for kind, ptx in _INSTRUCTIONS.items() if kind in ring.writes), None)
            self.context.did("pipeline", ", ".join(tile.name for tile in ring.tiles), "ring", words, expect)

    def _rewritten(self, stmt: tirx.Stmt) -> tirx.Stmt:
        match stmt:
            case tirx.SeqStmt():
                roles = (i for i, inner in enumerate(stmt.seq) if inner in self.plan.roles)
                return sequence(map(self._rewritten, stmt.seq[: next(roles, len(stmt.seq)) + 1]))
            case tirx.IfThenElse() if stmt in self.plan.roles:
                return self._roles(stmt)
            case tirx.IfThenElse():
                orelse = None if stmt.else_case is None else self._rewritten(stmt.else_case)
                condition = self._in_stage(stmt.condition, stmt)
                return tirx.IfThenElse(condition, self._rewritten(stmt.then_case), orelse)
            case tirx.For():
                first, extent = self._in_stage([stmt.min, stmt.extent], stmt)
                return loop_like(stmt, min=first, extent=extent, body=self._rewritten(stmt.body))
            case tirx.While():
                return tirx.While(self._in_stage(stmt.condition, stmt), self._rewritten(stmt.body))
            case tirx.AttrStmt():
                return with_body(stmt, self._rewritten(stmt.body))
            case tirx.AllocBuffer():
                return sequence([] if stmt.buffer in self.staged else [stmt])
            case tirx.Evaluate() if name_of(stmt.value) == ops.RING:
                return sequence([])
            case tirx.Evaluate() if name_of(stmt.value) == ops.RING_STEP:
                o = ops.operands_of(ops.RING_STEP, stmt.value.args)
                args = (o.keep, self.plan.held[stmt]) if o.step == "release" else ()
                return sequence(getattr(self.rings[self.plan.named_by(o.ring)], o.step)(*args))
            case tirx.Evaluate() if name_of(stmt.value) == ops.TENSOR_COPY:
                return self._cp_async_bulk_tensor(stmt)
        return self._in_stage(stmt, stmt)

    def _roles(self, first: tirx.IfThenElse) -> tirx.Stmt:
        """Builds the roles as one chain of branches, without which the assembler ignores setmaxnreg."""
        if name_of(first.condition) == ops.EXTRA_WARP:
            own = tirx.AttrStmt(0, EXTRA_WARP, tirx.const(1), self._rewritten(first.then_case))
            return sequence([own, self._rewritten(first.else_case)])
        arms = []
        end = 0
        for branch, role in sorted(self.plan.roles.items(), key=lambda pair: pair[1]):
            stmts = [self._rewritten(branch.then_case)]
            if role.registers and self.context.arch.has(Feature.WGMMA):
                change = "dec" if role.registers < self.plan.registers_at_launch else "inc"
                stmts.insert(0, ops.statement(ops.SET_REGISTERS, change, role.registers))
            if role.first > end:
                arms.append((self.warp < role.first, sequence([])))
            end = role.first + role.warps
            arms.append((self.warp < end, sequence(stmts)))
        if end < self.plan.warps:
            arms.append((True, sequence([])))
        return first_of(arms)

    def _cp_async_bulk_tensor(self, stmt: tirx.Evaluate) -> tirx.Stmt:
        o = ops.operands_of(ops.TENSOR_COPY, self._in_stage(list(stmt.value.args), stmt))
        ring = self.rings[self.plan.named_by(stmt.value.args[0])]
        axes = axes_of(o)
        size = math.prod(axis.box for axis in axes) * buffer_at(o.to).dtype.itemsize
        blocks = ring.plan.cluster if o.multicast else 1
        arrived = ring.full.at(ring.filled.stage)
        tensor = self.maps.of(o.source, axes, o.swizzle, buffer_at(stmt.value.args[0]) in self.tf32)
        operands = o.to, o.source, size, tensor, arrived, o.policy, blocks
        copy = ops.statement(ops.TENSOR_LOAD, *operands, *(axis.start.astype("int32") for axis in axes))
        return sequence([ring.in_one_thread(copy), _set(ring.bytes, ring.bytes + size * blocks)])

    def _in_stage(self, node: Any, stmt: tirx.Stmt) -> Any:
        """The node with each tile replaced by the stage that it means in `stmt`."""
        if stmt not in self.plan.filling:
            return node

        def start(tile: ir.Var) -> ir.Expr:
            ring = self.rings[self.plan.of_tile[tile]]
            position = ring.filled if ring.plan in self.plan.filling[stmt] else ring.used
            return position.stage * (int(self.staged[tile].shape[0]) // ring.plan.stages)

        def on_access(access: ir.TensorLoad | tirx.BufferStore) -> ir.TensorLoad | tirx.BufferStore:
            tile = buffer_of(access)
            if tile not in self.staged:
                return access
            *outer, last = access.indices
            strides = tile.strides or [math.prod(map(int, tile.shape[i + 1 :])) for i in range(len(outer))]
            rows = (i.astype("int32") * int(stride) for i, stride in zip(outer, strides, strict=False))
            index = [shifted(last, sum(rows, start(tile)))]
            if isinstance(access, ir.TensorLoad):
                return tirx.BufferLoad(self.staged[tile], index)
            return tirx.BufferStore(self.staged[tile], access.value, index)

        def on_call(call: ir.Call) -> ir.Expr:
            if name_of(call) != ACCESS_PTR or name_of(call.args[1]) != "tirx.buffer_data":
                return call
            kind, data, offset, *rest = call.args
            tile = data.args[0]
            if tile not in self.staged:
                return call
            offset = shifted(offset, start(tile))
            return ir.Call(call.op, [kind, self.staged[tile].data, offset, *rest], ret_ty=call.ty)

        return mapped(node, [((ir.TensorLoad, tirx.BufferStore), on_access), (ir.Call, on_call)])


def _total_bytes(buffers: list[ir.Var]) -> int:
    return sum(aligned_size(bytes_of(buffer)) for buffer in buffers)


def _warps(role: Role) -> str:
    return f"warp {role.first}" if role.warps == 1 else f"warps {role.first} to {role.first + role.warps - 1}"
