"""Operations that only carry information between passes. None of them reaches the CUDA.

A hinted access or an asynchronous copy stays an ordinary load or store with a marker around its value, so
that TVM's passes keep seeing, vectorising and moving it. `codegen/instructions` later replaces the marker.
"""

from typing import Any

from tvm import ir, tirx

from ...core.policy import SCOPES, Policy
from ..nodes import name_of
from .definition import cache_policy, call, define, expression, flag, needs_our_pipeline, nothing, one_of


def _plain_if_a_hint(marker: ir.Call) -> ir.Expr:
    return needs_our_pipeline(marker) if cache_policy(marker.args[1]).order else marker.args[0]


_MARKER: Any = {"touches": nothing, "result": lambda o: o.value.ty, "is_marker": True}
# A third operand says that the access must be exactly one instruction.
_HINT: Any = _MARKER | {"operands": {"value": expression, "policy": cache_policy}, "is_variadic": True}
LOAD = define("loaded", **_HINT, in_scripts=True, on_host=_plain_if_a_hint)
STORE = define("stored", **_HINT, in_scripts=True, on_host=_plain_if_a_hint)  # It is the value of a store.
STAGED = define("staged", **_MARKER, operands={"value": expression})  # a load that ma.warp_stage names
# The value of a store to shared memory. Unless `in_bounds` holds, it reads nothing and writes zeros.
ASYNC_COPY = define(
    "async_copy",
    operands={"source": expression, "in_bounds": expression, "policy": cache_policy, "exact": flag},
    touches=nothing,
    result=lambda o: o.source.ty,
    in_scripts=True,
)
# The value of a placeholder store that marks where a pipeline's copy lands, until barriers are placed.
LANDED = define("landed", operands={}, touches=nothing)
# A barrier that may yet be narrowed or removed. `analysis.kernel.Barrier` explains the origins.
# One for "all" holds the whole block, even the threads that a condition around it leaves out.
BARRIER = define(
    "barrier",
    operands={"scope": one_of("warp", "block", "all"), "origin": one_of("user", "pipeline", "tvm", "fixed")},
    touches=None,
)
# The start or the end of a stretch whose shared memory the user orders.
BY_HAND = define("by_hand", operands={"is_start": flag}, touches=nothing)
CONCURRENT = define(
    "concurrent", operands={"pointer": expression, "scope": one_of(*SCOPES)}, touches=None, in_scripts=True
)
# Mentions a buffer, which keeps TVM from shrinking it or reusing its bytes.
PIN = define("pin", operands={"pointer": expression}, touches=nothing)
# A pointer as a number, on the host. It is lowered late: TVM's passes for bfloat16 and fp8 fail on that.
ADDRESS = define(
    "address",
    operands={"pointer": expression},
    touches=nothing,
    result=lambda _: "int64",
    on_host=lambda node: tirx.reinterpret("uint64", node.args[0]).astype("int64"),
)


def address(buffer: ir.Var) -> ir.Call:
    return call(ADDRESS, buffer.data)


def hinted(op: str, value: ir.Expr, hint: Policy, exact: bool = False) -> ir.Call:
    return call(op, value, hint, True) if exact else call(op, value, hint)


def speed_hint(marker: ir.Expr) -> Policy | None:
    """The policy of a hinted access, if it allows the access to be moved and joined as a plain one may be."""
    if name_of(marker) not in (LOAD, STORE) or len(marker.args) > 2:
        return None
    policy = cache_policy(marker.args[1])
    is_direct = name_of(marker) == STORE or isinstance(marker.args[0], ir.TensorLoad)
    return policy if is_direct and not policy.order and policy.cache != "cv" else None
