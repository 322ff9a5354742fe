"""Finds the accesses to global memory that may be made at another point, or as part of a vector."""

from collections.abc import Iterator

import tvm_ffi
from tvm import ir, tirx

from ...analysis.kernel import Access, Kernel, Step
from ...core.arch import Arch
from ...ir import ops
from ...ir.nodes import name_of
from .independence import is_arithmetic


def _certain_loads(stmt: tirx.Stmt) -> set[ir.TensorLoad]:
    """The loads in a statement's value that it is sure to make, and that are no part of an index."""
    found, passed = set(), set()

    def visit(node: ir.Expr) -> tvm_ffi.WalkResult:
        is_eager = isinstance(node, ir.Call) and name_of(node) not in ("prim.if_then_else", ops.LOAD)
        if isinstance(node, ir.TensorLoad):
            found.add(node)
        elif (is_eager and is_arithmetic(node)) or ops.speed_hint(node):
            return tvm_ffi.WalkResult.ADVANCE
        # Elsewhere the same node may stand under a condition, or for an instruction of the user's choice.
        tvm_ffi.structural_walk(node, (ir.TensorLoad, lambda n: None if n.same_as(node) else passed.add(n)))
        return tvm_ffi.WalkResult.SKIP

    kinds = (ir.TensorLoad, ir.Call, tirx.Select, tirx.And, tirx.Or, tirx.Let)
    tvm_ffi.structural_walk(stmt.value, (kinds, visit), order="pre")
    return found - passed


def movable(kernel: Kernel) -> Iterator[Access]:
    """The loads and stores of adjacent elements that their statements always make, in order."""
    certain: dict[Step, set[ir.TensorLoad]] = {}
    for access in kernel.accesses:
        stmt = access.step.stmt
        if not access.storage.is_global or access.node is None or access.step.owner:
            continue
        if access.marked and not access.hint:
            continue
        if not isinstance(stmt, tirx.BufferStore | tirx.Bind) or len(access.node.indices) != 1:
            continue
        dtype = access.buffer.dtype
        is_ramp = isinstance(access.node.indices[0], tirx.Ramp)
        is_run = access.length == 1 or (is_ramp and access.element not in access.pattern.address.symbols)
        if dtype.lanes > 1 or dtype.bits % 8 or not is_run:
            continue
        if not access.writes and access.step not in certain:
            certain[access.step] = _certain_loads(stmt)
        if access.writes or access.node in certain[access.step]:
            yield access


def is_joinable(access: Access, arch: Arch) -> bool:
    """Whether TVM has vectors of the access's type on this target."""
    dtype = access.buffer.dtype
    return dtype != "bool" and not arch.emulates(dtype)
