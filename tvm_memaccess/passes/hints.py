"""Attaches a schedule's cache hints to the accesses that they name, as a script would have."""

from __future__ import annotations

from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from ..decisions import Refusal
from ..errors import MemaccessError
from ..intrinsics import ops
from ..intrinsics.requests import HintRequest, requests_in
from ..policy import Direction, Policy, decode
from .context import Context
from .rewrite import with_block_body

# What decompose_reduction and the lowering of reductions add to a block's name.
_DERIVED = ("", "_init", "_update", "_in_thread", "_in_thread_init", "_cross_thread")


def attach_hints(func: tirx.PrimFunc, context: Context) -> tirx.PrimFunc:
    """Runs after reductions are lowered, whose pattern matching a marker would break."""
    root = func.body.block if isinstance(func.body, s_tir.SBlockRealize) else None
    requests = requests_in(root.annotations) if root is not None else []
    if requests:
        marking = _Marker(requests)
        func = func.with_body(marking.mark(func.body, ()))
        for request in requests:
            if request not in marking.matched:
                where = f"block {request.block}" if request.block else "the function"
                raise MemaccessError(
                    f"cache_hint on {request.buffer}: {where} no longer has a {request.direction} of it. "
                    "Hint the block that now accesses it, after the primitive that moved the access."
                )
    if context.sm:
        return func
    for marker in ops.calls_in(func.body, ops.LOAD, ops.STORE):
        subject = "load" if ops.name_of(marker) == ops.LOAD else "store"
        fall_back(
            context, subject, f"a {context.target.kind.name} target has no {decode(marker.args[1].value)}"
        )
    return without_hints(func)


class _Marker:
    def __init__(self, requests: list[HintRequest]) -> None:
        # The narrowest request wins, and then the latest.
        self.requests = sorted(requests, key=lambda request: request.block is not None)
        self.matched: set[HintRequest] = set()

    def _policy(self, buffer: ir.Var, direction: Direction, blocks: tuple[str, ...]) -> Policy | None:
        found = [
            request
            for request in self.requests
            if (request.buffer, request.direction, "global") == (buffer.name, direction, buffer.scope())
            and (request.block is None or any(request.block + suffix in blocks for suffix in _DERIVED))
        ]
        self.matched.update(found)
        return found[-1].policy if found else None

    def mark(self, node: Any, blocks: tuple[str, ...]) -> Any:
        def on_block(block: s_tir.SBlock, _: Any) -> s_tir.SBlock:
            for match in block.match_buffers:
                if any(
                    self._policy(match.source.source, d, (*blocks, block.name_hint))
                    for d in ("load", "store")
                ):
                    raise MemaccessError(
                        f"cache_hint on {match.source.source.name}: block {block.name_hint} accesses it "
                        "through a matched buffer, which takes no hint. Stage it with cache_read or "
                        "cache_write first."
                    )
            return with_block_body(block, self.mark(block.body, (*blocks, block.name_hint)))

        def on_call(call: ir.Call, mutator: Any) -> ir.Expr:
            if ops.name_of(call) in (ops.LOAD, "tirx.address_of") and isinstance(call.args[0], ir.TensorLoad):
                if ops.name_of(call) == ops.LOAD:  # The script's own hint is the narrower request.
                    self._policy(call.args[0].source, "load", blocks)
                return call
            return mutator.default_mutate(call)

        def on_load(load: ir.TensorLoad, mutator: Any) -> ir.Expr:
            policy, load = self._policy(load.source, "load", blocks), mutator.default_mutate(load)
            return load if policy is None else ops.hinted(ops.LOAD, load, policy)

        def on_store(store: tirx.BufferStore, mutator: Any) -> tirx.Stmt:
            policy, store = self._policy(store.buffer, "store", blocks), mutator.default_mutate(store)
            if policy is None or ops.name_of(store.value) == ops.STORE:
                return store
            return tirx.BufferStore(store.buffer, ops.hinted(ops.STORE, store.value, policy), store.indices)

        callbacks = [(s_tir.SBlock, on_block), (ir.Call, on_call), (ir.TensorLoad, on_load)]
        return tvm_ffi.structural_mutate(node, [*callbacks, (tirx.BufferStore, on_store)])


def fall_back(context: Context, subject: str, message: str) -> None:
    """A speed hint that the target lacks is reported, or in strict mode refused."""
    if context.options.strict:
        raise MemaccessError(
            f"Cannot hint the {subject}: {message}. Drop the hint, or pass Options(strict=False)."
        )
    context.declined("hint", subject, Refusal("architecture", message))


def without_hints(func: tirx.PrimFunc) -> tirx.PrimFunc:
    return func.with_body(unmarked(func.body, ops.LOAD, ops.STORE))


def unmarked(node: Any, *markers: str) -> Any:
    return tvm_ffi.structural_map(node, (ir.Call, lambda c: c.args[0] if ops.name_of(c) in markers else c))
