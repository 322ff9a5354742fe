"""Tells whether fusing pays: whether one rule takes a computation whole, with coalesced accesses."""

from tvm import ir, tirx

from ..compute.axes import in_memory_order
from ..compute.computation import Axes, Computation, Formula
from ..core.decisions import Refusal
from ..ir.nodes import loads_in, nodes_in
from .elementwise import aligned_outputs
from .matmul.match import own_axes
from .reduction.match import aligned_rows, in_batches
from .scan.match import is_scan, read_scan
from .window.match import is_window, lead_of


def is_memory_bound(computation: Computation) -> bool:
    return not any(all(own_axes(formula)) for formula in computation.formulas)


def only_casts(computation: Computation) -> bool:
    """Whether each result is an element of an input in another type, which costs nothing to compute again."""
    return all(
        not f.combine and isinstance(f.value, tirx.Cast) and isinstance(f.value.value, ir.TensorLoad)
        for f in computation.formulas
    )


def reuses(computation: Computation, param: ir.Var) -> bool:
    """Whether the computation reads the parameter's elements repeatedly, so they are best computed before."""
    view = computation.views.get(param)
    for formula in computation.formulas:
        axes = {*formula.axes, *formula.reduced}
        for load in (load for load in loads_in(formula.value) if load.source.same_as(view)):
            if len(axes - set(nodes_in(load.indices, ir.Var))) > (1 if is_scan(formula) else 0):
                return True
    return False


def fits_one_kernel(computation: Computation) -> bool:
    formulas = computation.formulas
    try:
        if not any(formula.combine for formula in formulas):
            return bool(aligned_outputs(formulas))
        if any(map(is_scan, formulas)):
            scan = read_scan(formulas)
            total = scan.total
            axes = total.reduced | total.axes if scan.is_interleaved else total.axes | total.reduced
            return _agree(axes, [total], scan.outputs, list(axes)[-1:])
        formulas = aligned_rows(formulas)
    except Refusal:
        return False
    reductions, outputs = [f for f in formulas if f.combine], [f for f in formulas if f.is_output]
    first = reductions[0]
    if not is_memory_bound(computation):
        return False
    if any(is_window(formula, computation.index) for formula in reductions):
        walks = sum(bool(batch[0].reduced) for batch in in_batches(formulas))
        return walks == 1 and _agree(first.axes, reductions, outputs)
    return _agree(first.axes | first.reduced, reductions, [f for f in outputs if f.reduced and not f.combine])


def _agree(
    axes: Axes, reductions: list[Formula], outputs: list[Formula], also: list[ir.Var] | None = None
) -> bool:
    """Whether the reductions' data and the outputs have the same axis last in memory."""
    accesses = [*map(lead_of, reductions), *(formula.target for formula in outputs)]
    lasts = (list(in_memory_order(axes, access))[-1:] for access in accesses if access is not None)
    return len({*(also or ()), *(var for last in lasts for var in last)}) <= 1
