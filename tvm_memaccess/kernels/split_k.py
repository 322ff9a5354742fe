"""A matmul whose K is split, and what follows it, such as a norm. That adds up the parts as it reads them."""

from collections.abc import Callable
from dataclasses import replace

from tvm import ir

from ..compute.computation import Computation, size_of, unsuited
from ..compute.plans import Plan
from ..ir.build import mapped
from ..ir.nodes import constant
from .elementwise import elementwise
from .matmul.kernel import matmul_with
from .matmul.match import own_axes
from .reduction.kernel import rows

MOST_RESULTS = 1 << 19  # With more, tiles fill the GPU without a split.


def split_k(computation: Computation) -> Plan:
    product, *rest = computation.formulas
    results = constant(size_of(product.axes, computation.index))
    is_small = results is not None and results <= MOST_RESULTS and all(own_axes(product))
    if not is_small or not rest or product.is_output or any(all(own_axes(formula)) for formula in rest):
        raise unsuited("it is not one small matmul and what follows it")

    def finish(whole: Callable[[ir.Expr], ir.Expr]) -> Plan:
        def summed(load: ir.TensorLoad) -> ir.Expr:
            is_result = load.source.same_as(product.target.source)
            return whole(load.indices[0]).astype(load.ty.dtype) if is_result else load

        formulas = [
            replace(formula, value=mapped(formula.value, (ir.TensorLoad, summed))) for formula in rest
        ]
        after = replace(computation, formulas=formulas)
        return rows(after) if any(formula.reduced for formula in rest) else elementwise(after)

    return matmul_with(replace(computation, formulas=[replace(product, is_output=True)]), finish)
