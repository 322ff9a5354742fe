"""Makes the loads of concurrently written buffers coherent."""

from dataclasses import replace
from typing import Any

from tvm import ir, s_tir, tirx

from ...core.errors import MemaccessError
from ...core.policy import SCOPES, Policy, decode, made_safe
from ...ir import ops
from ...ir.build import mutated
from ...ir.nodes import calls_in, loads_in, name_of, nodes_in
from ..context import Context
from ..requests import BufferRequests


class Concurrent(set[str]):
    """The names of the buffers, and of their views, that others may write while a kernel runs."""


def coherence(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Runs early, while every access still names its buffer or a view of it."""
    scopes = _declared(func, context.get(BufferRequests).concurrent)
    context.put(Concurrent(buffer.name for buffer in scopes))
    if not scopes:
        return func
    if not context.arch.is_cuda:
        raise MemaccessError(
            f"concurrent on {next(iter(scopes)).name}: only CUDA has coherent loads, and coherence "
            f"never falls back. Drop the declaration for a {context.target.kind.name} target."
        )

    def on_call(call: ir.Call, mutator: Any) -> ir.Expr:
        name = name_of(call)
        if name == ops.CONCURRENT:
            return tirx.const(0)
        loads = loads_in(call.args[0]) if name in _ON_A_LOAD else []
        if not loads or (buffer := loads[-1].source) not in scopes:
            return mutator.default_mutate(call)
        if name in _NEVER_COHERENT:
            raise _incoherent(buffer, _NEVER_COHERENT[name], "Use ma.load")
        load = mutator.default_mutate(loads[-1])
        if name == "tirx.address_of":
            return tirx.address_of(load)
        policy = _coherent(decode(call.args[1].value), buffer, scopes[buffer], context)
        return ops.call(ops.LOAD, load, policy, *call.args[2:], dtype=call.ty)

    def on_load(load: ir.TensorLoad, mutator: Any) -> ir.Expr:
        load, scope = mutator.default_mutate(load), scopes.get(load.source)
        return ops.hinted(ops.LOAD, load, Policy(order="relaxed", scope=scope)) if scope else load

    for block in nodes_in(func.body, s_tir.SBlock):
        for buffer in (match.source.source for match in block.match_buffers if match.source.source in scopes):
            raise _incoherent(buffer, "a load through a matched buffer", "Stage it with cache_read first")
    return mutated(func, [(ir.Call, on_call), (ir.TensorLoad, on_load)])


_NEVER_COHERENT = {ops.ASYNC_COPY: "cp.async", ops.STAGED: "warp_stage's copy in registers"}
_ON_A_LOAD = (*_NEVER_COHERENT, ops.LOAD, "tirx.address_of")


def _declared(func: tirx.PrimFunc, asked: dict[str, str]) -> dict[ir.Var, str]:
    """The scope of each declared buffer, and of every other view of the same memory."""
    calls = calls_in(func.body, ops.CONCURRENT)
    if not calls and not asked:
        return {}
    named = [(v, asked[v.name]) for v in _buffers_in(func.body) if v.name in asked]
    for name in sorted(asked.keys() - {buffer.name for buffer, _ in named}):
        raise MemaccessError(f"concurrent on {name}: the function no longer has a buffer of that name.")
    named += [(_buffers_in(call)[0], str(call.args[1].value)) for call in calls]
    scopes = dict(sorted(named, key=lambda pair: SCOPES.index(pair[1])))
    views = [[view.buffer, *_buffers_in(view.data)[:1]] for view in nodes_in(func.body, tirx.DeclBuffer)]
    for pair in [*reversed(views), *views]:
        found = [scopes[buffer] for buffer in pair if buffer in scopes]
        scopes |= dict.fromkeys(pair, max(found, key=SCOPES.index)) if found else {}
    return scopes


def _buffers_in(node: Any) -> list[ir.Var]:
    return [var for var in nodes_in(node, ir.Var) if tirx.is_buffer_var(var) and var.scope() == "global"]


def _coherent(policy: Policy, buffer: ir.Var, scope: str, context: Context) -> Policy:
    if policy.nc == "unsafe":
        return made_safe(policy, scope) if context.options.safe else policy
    if policy.nc:
        fix = 'Drop nc, or accept that with nc="unsafe"'
        raise _incoherent(buffer, "a .nc load, which may return a stale line from L1 for ever,", fix)
    if policy.cache:
        raise _incoherent(buffer, f"a load with .{policy.cache}, which ptxas may hoist,", "Drop cache")
    if policy.order == "volatile":
        return policy
    scope = max(scope, policy.scope or ("gpu" if policy.order else scope), key=SCOPES.index)
    return replace(policy, order=policy.order or "relaxed", scope=scope)


def _incoherent(buffer: ir.Var, what: str, fix: str) -> MemaccessError:
    return MemaccessError(
        f"{buffer.name} is declared as written concurrently, and {what} is not coherent. {fix}."
    )
