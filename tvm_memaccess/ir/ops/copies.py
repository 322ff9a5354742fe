"""Asynchronous copies from global to shared memory: cp.async and its groups, bulk and tensor copies."""

from typing import Any

from tvm import ir, tirx

from ...core.arch import Feature
from ...core.policy import Policy
from ..nodes import constant
from ..ptx import SHARED, Helper, bare, dotted, helper
from .accesses import L2Operand, l2_qualifiers
from .definition import Operands, Touch, cache_policy, count, define, expression, nothing


def copy_instruction(policy: Policy, size: int) -> str:
    """The cp.async instruction for a policy. Only 16-byte copies can bypass L1."""
    cache = policy.cache or ("cg" if size == 16 else "ca")
    return dotted("cp.async", cache, "shared.global", l2_qualifiers(policy))


def cp_async(policy: Policy, size: int, zero_fill: bool) -> Helper:
    spelled = copy_instruction(policy, size)
    l2 = L2Operand(policy)
    operands, inputs = f"[%0], [%1], {size}", '"r"(address), "l"(from)'
    if zero_fill:
        operands += ", %2"
        inputs += f', "r"(in_bounds ? {size} : 0)'
    lines = ["unsigned address = __cvta_generic_to_shared((const void*)to);", *l2.lines]
    if policy.l2:
        # ptxas 13.0 gives a hinted copy a wrong descriptor if this address has a uniform-register part.
        lines.append('asm("prmt.b32 %0, %0, 0, 0x3210;" : "+r"(address));')
    operands += l2.operand(3 if zero_fill else 2)
    lines.append(f'asm volatile("{spelled} {operands};" :: {inputs}{l2.input} : "memory");')
    flag = ", bool in_bounds" if zero_fill else ""
    signature = f"void {{}}(volatile void* to, const void* from{flag}{l2.parameters})"
    return helper(spelled, [str(size), l2.variant, "or zeros" if zero_fill else ""], signature, lines)


def _cp_async(o: Operands) -> ir.Expr:
    test = [] if constant(o.in_bounds) else [o.in_bounds]
    return cp_async(o.policy, o.size, bool(test))(o.to, o.source, *test, *o.rest)


def _cp_async_bulk(o: Operands) -> ir.Expr:
    spelled = "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes"
    spelled = dotted(spelled, o.policy.l2 and "L2::cache_hint")
    l2 = L2Operand(o.policy)
    inputs = f'{SHARED.format("to")}, "l"(from), "r"(bytes), {SHARED.format("mbarrier")}{l2.input}'
    line = f'asm volatile("{spelled} [%0], [%1], %2, [%3]{l2.operand(4)};" :: {inputs} : "memory");'
    signature = "void {}(volatile void* to, const void* from, int bytes, volatile void* mbarrier)"
    function = helper("cp.async.bulk", [l2.variant], signature, [*l2.lines, line])
    return function(o.to, o.source, tirx.const(o.size), o.mbarrier)


def _cp_async_bulk_tensor(o: Operands) -> ir.Expr:
    rank = len(o.rest)
    l2 = L2Operand(o.policy)
    is_multicast = o.blocks > 1
    spelled = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    spelled = dotted(spelled, is_multicast and "multicast::cluster", o.policy.l2 and "L2::cache_hint")
    inputs = [SHARED.format("to"), '"l"(map)', SHARED.format("mbarrier")]
    inputs += [f'"r"(i{i})' for i in range(rank)]
    operands = "[%0], [%1, {" + ", ".join(f"%{3 + i}" for i in range(rank)) + "}], [%2]"
    if is_multicast:
        operands += f", %{len(inputs)}"
        inputs.append(f'"h"((unsigned short){(1 << o.blocks) - 1})')
    operands += l2.operand(len(inputs))
    line = f'asm volatile("{spelled} {operands};" :: {", ".join(inputs)}{l2.input} : "memory");'
    corner = "".join(f", int i{i}" for i in range(rank))
    signature = f"void {{}}(volatile void* to, const CUtensorMap& tensor, volatile void* mbarrier{corner})"
    variant = [f"{rank}d", f"to {o.blocks}" if is_multicast else "", l2.variant]
    function = helper("cp.async.bulk.tensor", variant, signature, ["auto* map = &tensor;", *l2.lines, line])
    return function(o.to, o.map, o.mbarrier, *o.rest)


def _prefetch_tensormap(o: Operands) -> ir.Expr:
    line = 'asm volatile("prefetch.tensormap [%0];" :: "l"(&tensor) : "memory");'
    return helper("prefetch.tensormap", [], "void {}(const CUtensorMap& tensor)", [line])(o.map)


_ENDS = {"to": expression, "source": expression, "size": count}
_GROUPS: Any = {"touches": nothing, "needs": Feature.CP_ASYNC, "fallback": "drop", "in_scripts": True}
CP_ASYNC = define(
    "cp_async",
    operands=_ENDS | {"in_bounds": expression, "policy": cache_policy},
    is_variadic=True,
    touches=None,
    ptx=_cp_async,
    sass={"cp.async": r"LDGSTS\S*"},
)
COMMIT = define("commit", **_GROUPS, operands={}, ptx=lambda _: bare("cp.async.commit_group"))
WAIT = define(
    "wait", **_GROUPS, operands={"pending": count}, ptx=lambda o: bare(f"cp.async.wait_group {o.pending}")
)
BULK_COPY = define(
    "bulk_copy",
    operands=_ENDS | {"mbarrier": expression, "policy": cache_policy},
    touches=lambda o: [Touch("read", o.source, o.size), Touch("write", o.to, o.size)],
    ptx=_cp_async_bulk,
    sass={"cp.async.bulk": r"UBLKCP\S*"},
    needs=Feature.BULK_COPY,
)
# A TMA load. Further operands give the box's start, innermost first. It fills the cluster's first `blocks`.
# `source` and `size` only say what it touches: the tensor map has the array and the box.
TENSOR_LOAD = define(
    "tensor_load",
    operands=_ENDS | {"map": expression, "mbarrier": expression, "policy": cache_policy, "blocks": count},
    is_variadic=True,
    touches=lambda o: [Touch("read", o.source, 1), Touch("write", o.to, o.size)],
    ptx=_cp_async_bulk_tensor,
    sass={"cp.async.bulk.tensor": r"UTMALDG\S*"},
    needs=Feature.BULK_COPY,
)
PREFETCH_MAP = define("prefetch_map", operands={"map": expression}, touches=nothing, ptx=_prefetch_tensormap)
