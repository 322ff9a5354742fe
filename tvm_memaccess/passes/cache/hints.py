"""Chooses cache hints. A stream gets one only to protect reused data, since a hint can also be slower."""

import math
from typing import Any

from tvm import ir, tirx

from ...analysis.estimates.banks_and_sectors import coalescing
from ...analysis.estimates.reuse import find_reuse, usable_l2
from ...analysis.kernel import Kernel, Storage
from ...core.choices import STREAM_POLICIES
from ...core.decisions import DEPENDENT
from ...core.policy import L2_ONLY, STREAM, Policy, decode, for_copy, supported, takes
from ...ir import ops
from ...ir.build import mapped, mutated
from ...ir.nodes import bytes_of, calls_in, loads_in, name_of, nodes_in, views_of
from ..context import Context
from ..rewrite import replace_kernel

_L2_PARTS_FOR_WEIGHTS = 64  # A large weight fills one of so many.
_WEIGHTS_FACTOR = 16  # by which large weights exceed a function's other arrays
_BYPASS_PAYS_ON = 80  # It is reported for A100. On Hopper it makes no difference.


def choose_hints(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    if not context.options.hints or context.choice.streams == "plain":
        return func
    declared = [stmt.buffer for stmt in nodes_in(func.body, tirx.AllocBuffer, tirx.DeclBuffer)]
    buffers = [x for x in (*func.params, *declared) if tirx.is_buffer_var(x) and x.scope() == "global"]
    weights = _large_weights(func, context)
    if weights or _may_pay(buffers, context):
        for kernel in context.kernels(func):
            own = [buffer for buffer, storage in kernel.storages.items() if storage.is_global]
            policies = _policies(kernel, context) if _may_pay(own, context) else {}
            if policies := policies or _for_weights(kernel, weights, context):
                func = replace_kernel(func, kernel, [_marked(kernel.root.stmt, kernel, policies)])
    if calls_in(func.body, ops.ASYNC_COPY):
        for kernel in context.kernels(func):
            if not (body := _through_l1(kernel, context)).same_as(kernel.root.stmt):
                func = replace_kernel(func, kernel, [body])
    return func


def _may_pay(buffers: list[ir.Var], context: Context) -> bool:
    """Whether one buffer is small enough to stay in a cache, and all are large enough to push it out."""
    device = context.arch.device
    sizes = list(map(bytes_of, buffers))
    has_table = any(device.shared_bytes_per_sm // 2 < size <= device.l2_bytes for size in sizes)
    return bool(context.choice.streams) or (has_table and sum(sizes) > usable_l2(device))


def _large_weights(func: tirx.PrimFunc, context: Context) -> set[ir.Var]:
    """The views of a model's weights, if those are nearly all that the function moves, as in decoding."""
    least = context.arch.device.l2_bytes // _L2_PARTS_FOR_WEIGHTS
    weights = {func.params[int(i)] for i in func.attrs.get(DEPENDENT, ())}
    large = {weight for weight in weights if least <= bytes_of(weight) < math.inf}
    others = (x for x in func.params if tirx.is_buffer_var(x) and x not in weights)
    is_most = sum(map(bytes_of, large)) > _WEIGHTS_FACTOR * sum(map(bytes_of, others))
    return set(views_of(func.body, large)) if is_most else set()


def _for_weights(
    kernel: Kernel, weights: set[ir.Var], context: Context
) -> dict[Storage, tuple[Policy, Policy]]:
    """Such weights would push out of L2 what each later kernel waits for: its code, and small arrays."""
    own = {storage: buffer for buffer, storage in kernel.storages.items() if buffer in weights}
    streams = find_reuse(kernel, context.arch.device).streams if own else ()
    taken = _spoken_for(kernel)
    policies = {}
    for storage in (x for x in streams if x in own and x not in taken):
        policies[storage] = supported(STREAM, context.arch), Policy()
        words = "it is a weight that is used once, and would push the next kernels' code and inputs out of L2"
        context.did("hint", own[storage].name, "protects-reuse", words)
    return policies


def _through_l1(kernel: Kernel, context: Context) -> tirx.Stmt:
    """A copy that bypasses L1 and takes half of each sector would fetch every sector from L2 twice."""
    reads = {access.node: access for access in kernel.accesses if not access.writes}
    names: set[str] = set()

    def on_call(call: ir.Call) -> ir.Expr:
        if name_of(call) != ops.ASYNC_COPY or call.args[3] or decode(call.args[2].value) != Policy():
            return call
        access = reads.get(call.args[0])
        if not access or access.pattern.width != 16 or (coalescing(kernel.launch, access) or 1) > 0.5:
            return call
        names.add(access.name)
        return ops.call(ops.ASYNC_COPY, *call.args[:2], Policy(cache="ca"), False)

    body = mapped(kernel.root.stmt, (ir.Call, on_call))
    for name in sorted(names):
        context.did("hint", name, "through-l1", "its copies take half of each sector, and L1 keeps the rest")
    return body if names else kernel.root.stmt


def _spoken_for(kernel: Kernel) -> set[Storage | None]:
    """The buffers that have a policy from the user, or that cannot take one."""
    plain = (a for a in kernel.accesses if a.node is not None)
    found: set[Storage | None] = {a.storage for a in plain if a.marked or a.buffer.dtype.bits < 8}
    for copy in calls_in(kernel.root.stmt, ops.ASYNC_COPY):
        source, _, policy, by_hand = copy.args
        if by_hand or decode(policy.value) != Policy():
            found.update(kernel.storages.get(load.source) for load in loads_in(source))
    return found


def _policies(kernel: Kernel, context: Context) -> dict[Storage, tuple[Policy, Policy]]:
    """The policy for each buffer's loads, and that for its stores."""
    reuse = find_reuse(kernel, context.arch.device)
    taken = _spoken_for(kernel)
    taken |= {
        a.storage for a in kernel.accesses if a.node is not None and context.arch.emulates(a.buffer.dtype)
    }
    l2 = context.arch.device.l2_bytes
    streams = context.choice.streams
    names = {access.storage: access.name for access in kernel.accesses}
    policies = {}
    victims = [f"{names[s]} ({size >> 10} KB) out of L2" for s, size in reuse.evicted.items()]
    victims += [f"{names[s]} ({size >> 10} KB) out of L1" for s, size in reuse.crowded.items()]
    code, cause = "protects-reuse", f"it would push {' and '.join(victims)}"
    if streams:
        code, cause = "tuned", "that measured fastest"
    load, store = (supported(p, context.arch) for p in STREAM_POLICIES[streams or "evict_first"])
    for storage in reuse.streams:
        if (victims or streams) and storage not in taken:
            policies[storage] = load, store
            context.did("hint", names[storage], code, f"it is used once, and is marked because {cause}")
    for storage, size in reuse.hot.items():
        if context.arch.sm == _BYPASS_PAYS_ON and l2 // 2 < size <= l2 and storage not in taken:
            policies[storage] = L2_ONLY, Policy()
            context.did("hint", names[storage], "bypasses-l1", "it is hot, and takes over half of L2")
    return policies


def _marked(body: tirx.Stmt, kernel: Kernel, policies: dict[Storage, tuple[Policy, Policy]]) -> tirx.Stmt:
    def policy_of(buffer: ir.Var, way: int) -> Policy:
        return policies.get(kernel.storages[buffer], (Policy(), Policy()))[way]

    def on_load(load: ir.TensorLoad, mutator: Any) -> ir.Expr:
        policy = policy_of(load.source, 0)
        load = mutator.default_mutate(load)
        return load if policy == Policy() else ops.hinted(ops.LOAD, load, policy)

    def on_store(store: tirx.BufferStore, mutator: Any) -> tirx.Stmt:
        policy = policy_of(store.buffer, 1)
        store = mutator.default_mutate(store)
        if policy == Policy():
            return store
        return tirx.BufferStore(store.buffer, ops.hinted(ops.STORE, store.value, policy), store.indices)

    def on_call(call: ir.Call, mutator: Any) -> ir.Expr:
        if name_of(call) == ops.ASYNC_COPY and isinstance(source := call.args[0], ir.TensorLoad):
            policy = for_copy(policy_of(source.source, 0))
            possible = policy != Policy() and takes(policy, "copy") and not policy.cache
            return ops.call(ops.ASYNC_COPY, source, call.args[1], policy, False) if possible else call
        return call if name_of(call) in (ops.ASYNC_COPY, "tirx.address_of") else mutator.default_mutate(call)

    callbacks = [(ir.TensorLoad, on_load), (tirx.BufferStore, on_store), (ir.Call, on_call)]
    return mutated(body, callbacks)
