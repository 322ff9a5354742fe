"""Applies dlight's schedules, and refuses them for the functions that it gets wrong.

Its rules take more than they can schedule. They put a reduction's results in registers or shared memory
without asking which thread reads them, and they drop some guards at ragged edges.
"""

import contextlib
import math
from typing import Any

import tvm
from tvm import ir, s_tir, tirx
from tvm.s_tir import dlight
from tvm.target import Target

from ..compute.computation import Formula, unsuited
from ..compute.vector_code import certain_loads
from ..core.arch import Device
from ..ir.nodes import buffer_of, constant, has_kernels, loads_in, nodes_in, stores_on_host
from ..kernels.flattening import flattened
from ..kernels.inlining import inlined, require_small_trees
from ..kernels.reading import read_formulas
from ..kernels.reduction.match import aligned_rows
from ..kernels.scatter import SCATTER
from ..passes.workarounds.reversed_indices import is_reversed, runs_backwards

_MAX_LOADS = 1 << 12  # in one inlined expression


def dlight_rules(in_relax: bool) -> list[Any]:
    """dlight's rules, in the order in which TVM tries them. Relax leaves out the one for transposes."""
    gpu = dlight.gpu
    kinds = gpu.Matmul, gpu.GEMV, gpu.Reduction, gpu.Transpose, gpu.GeneralReduction, gpu.Fallback
    return [kind() for kind in kinds if not (in_relax and kind is gpu.Transpose)]


def for_dlight(target: Target) -> Target:
    """The target to give dlight: sm_90 in place of sm_90a, on which it uses no tensor cores."""
    return Target({**target.export(), "arch": "sm_90"}) if target.attrs.get("arch") == "sm_90a" else target


def by_dlight(func: tirx.PrimFunc, target: Target, in_relax: bool) -> tirx.PrimFunc:
    """The function as dlight schedules it. Raises Refusal if there is no schedule, or it may be wrong."""
    formulas = read_formulas(func)
    require_small_trees(formulas)
    _require_forward_indices(func)
    if _inlining_may_abort(func):
        raise unsuited("it may abort on an unsigned index into a reversed tensor")
    plain = for_dlight(target)
    for rule in dlight_rules(in_relax):
        try:
            with plain:
                sch = rule.apply(func, plain, False)
        except Exception as error:
            raise unsuited(f"its {type(rule).__name__} rule raises {type(error).__name__}") from error
        if sch is not None:
            if not isinstance(rule, dlight.gpu.Fallback):
                _require_usual_form(func, formulas)
            scheduled = sch.mod["main"]
            if stores_on_host(scheduled.body):
                raise unsuited("it leaves a loop without threads")
            _require_forward_indices(scheduled)
            _require_in_bounds(scheduled.body, tvm.sym.Analyzer())
            return scheduled
    raise unsuited("none of its rules takes it")


def share_of_the_gpu(scheduled: tirx.PrimFunc, device: Device) -> str:
    """Says for the report what share of the GPU's threads the function's smallest kernel uses."""
    counts = []
    for nest in filter(has_kernels, tirx.stmt_list(scheduled.body.block.body)):
        bound = (loop for loop in nodes_in(nest, tirx.For) if loop.thread_binding is not None)
        extents = {str(loop.thread_binding.thread_tag): constant(loop.extent) for loop in bound}
        counts.append(math.prod(math.inf if n is None else n for tag, n in extents.items() if "Idx" in tag))
    share = min(counts, default=0) / (device.sm_count * device.threads_per_sm)
    if share == math.inf:
        return "its share of the GPU's threads depends on the sizes"
    return f"it uses about {min(share, 1):.1%} of the GPU's threads"


def flat_formulas(func: tirx.PrimFunc) -> list[Formula]:
    return flattened(inlined(read_formulas(func), _MAX_LOADS), [], "int64")[0]


def _require_usual_form(func: tirx.PrimFunc, formulas: list[Formula]) -> None:
    """Requires one output, and that all reductions run over the rows which that output uses."""
    if any(formula.is_output for formula in formulas[:-1]):
        raise unsuited("it has several outputs")
    if any(formula.reduced for formula in formulas):
        aligned_rows(flat_formulas(func))


def _require_forward_indices(func: tirx.PrimFunc) -> None:
    """Refuses a load at a quotient or remainder of an index that runs backwards."""
    indices = [load.indices for load in loads_in(func.body)]
    if any(map(is_reversed, nodes_in(indices, tirx.FloorDiv, tirx.FloorMod))):
        raise unsuited("it may miscompute an index that runs backwards")


def _inlining_may_abort(func: tirx.PrimFunc) -> bool:
    """Whether inlining may negate an unsigned index. TVM then ends the process, and raises nothing."""
    indices = [index for load in loads_in(func.body) for index in load.indices]
    return any(index.ty.dtype in ("uint32", "uint64") for index in indices) and runs_backwards(indices)


def _require_in_bounds(node: tirx.Stmt, ranges: tvm.sym.Analyzer) -> None:
    """Refuses a schedule unless each global access at a block's axis is proved to be in bounds."""
    match node:
        case tirx.For():
            ranges.bind(node.loop_var, ir.Range.from_min_extent(node.min, node.extent), True)
            _require_in_bounds(node.body, ranges)
        case tirx.SeqStmt():
            for stmt in node.seq:
                _require_in_bounds(stmt, ranges)
        case s_tir.SBlockRealize():
            block = node.block
            with ranges.constraint_scope(node.predicate):
                for axis, value in zip(block.iter_vars, node.iter_values, strict=True):
                    for buffer, end in _ends_along(axis.var, block):
                        if not ranges.can_prove(value < end, tvm.sym.ProofStrength.SYMBOLIC_BOUND):
                            raise unsuited(f"its schedule may reach past the end of {buffer.name}")
                    ranges.bind(axis.var, value, True)
                _require_in_bounds(block.body, ranges)


def _ends_along(axis: ir.Var, block: s_tir.SBlock) -> list[tuple[ir.Var, ir.Expr]]:
    """The global buffers that the block is sure to index by this axis, with their extents there."""
    stores = [stmt for stmt in tirx.stmt_list(block.body) if isinstance(stmt, tirx.BufferStore)]
    accesses = [(buffer_of(a), a.indices) for a in (*stores, *certain_loads([s.value for s in stores]))]
    ends = ((buffer, i, end) for buffer, at in accesses for i, end in zip(at, buffer.shape, strict=True))
    return [(buffer, end) for buffer, i, end in ends if buffer.scope() == "global" and i.same_as(axis)]


def as_reshape(func: tirx.PrimFunc, target: Target) -> tirx.PrimFunc | None:
    """The function in a form that Relax takes for a reshape, if it is one. Fused reshapes must be inlined."""
    stores = nodes_in(func.body, tirx.BufferStore)
    if SCATTER in func.attrs or len({store.buffer for store in stores} & set(func.params)) > 1:
        return None
    if not all(isinstance(store.value, ir.TensorLoad) for store in stores) or _inlining_may_abort(func):
        return None
    with target, contextlib.suppress(RuntimeError):
        func = dlight.ApplyDefaultSchedule(dlight.gpu.Fallback())(tvm.IRModule({"main": func}))["main"]
    return func if tvm.relax.analysis.has_reshape_pattern(func) else None
