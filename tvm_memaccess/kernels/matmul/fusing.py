"""Tells whether a matmul gains from taking in a neighbour: a transpose, an unpacking, or what follows it."""

import contextlib

from tvm import ir

from ...compute.computation import Computation, advances
from ...core.decisions import Refusal
from ...ir.nodes import HALVES, constant, loads_in
from .hopper_plan import plan_for_hopper
from .kernel import read_products
from .match import Operand, is_expanded
from .packing import has_windows

_LEAST_RUN = 16  # adjacent results


def uncoalesced_params(computation: Computation) -> set[ir.Var] | None:
    """The parameters that the matmul rule would load or store uncoalesced. None if the rule declines."""
    with contextlib.suppress(Refusal):
        products, outputs = read_products(computation)
        needs_hopper = products[1:] or constant(products[0].sizes[1]) == 1
        if needs_hopper and plan_for_hopper(computation, products, outputs).conditions:
            return None
        last, extent = list(outputs[0].axes.items())[-1]
        inputs = (x for x in loads_in([formula.value for formula in outputs]) if not loads_in(x.indices))
        slow = {x.source for x in inputs if not advances(x, last, 0) and not advances(x, last, 1)}
        if (constant(extent) or _LEAST_RUN) < _LEAST_RUN and last in products[0].batch:
            slow |= {formula.target.source for formula in outputs}
        for operand in (products[0].left, *(product.right for product in products)):
            if not _has_wide_loads(computation, operand, products[0].is_tf32):
                slow |= {x.source for x in loads_in(operand.value)}
        return {param for param, view in computation.views.items() if view in slow}
    return None


def _has_wide_loads(computation: Computation, operand: Operand, is_tf32: bool) -> bool:
    value = operand.value
    if has_windows(operand):  # It is copied anyway, unless its channels are contiguous.
        is_gathered = operand.is_load and operand.vector * value.ty.dtype.itemsize >= 16
        suits_wgmma = computation.may_use_wgmma and (value.ty.dtype in HALVES or is_tf32)
        return suits_wgmma and (operand.vector == 1 or is_gathered)
    if not isinstance(value, ir.TensorLoad) or loads_in(value.indices):
        return is_expanded(value)
    is_matrix = len(operand.axes) == len(operand.k_axes) == 1
    is_contiguous = any(advances(value, list(axes)[-1], 1) for axes in (operand.axes, operand.k_axes))
    return operand.vector * value.ty.dtype.itemsize >= 16 or (is_matrix and is_contiguous)
