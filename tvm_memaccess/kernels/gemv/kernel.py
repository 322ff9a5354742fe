"""Products of matrices with a few vectors, as in decoding, together with the norm that makes a lone vector.

Each block computes that norm again, which costs less than another launch. Several matrices each get a range
of one kernel's blocks.
"""

from collections import Counter

from tvm import ir

from ...compute.computation import Computation, unsuited
from ...compute.plans import Cost, Plan, memory_nanos
from ...core.decisions import Refusal
from ...ir.build import side_by_side
from ..reduction.match import in_batches
from .by_fma import by_fma
from .by_mma import by_mma
from .match import Product, Products, read_products

_MERGE_NANOS = 300  # for each reduction that the next waits for
_FACTOR = 1.15  # on the time of the matrices' bytes
_LONG_NANOS, _LONG_PACKED_NANOS = 50_000, 20_000  # of a product beside which a norm's own launch costs less
_LONG_ROW = 1024
_LEAST_BYTES, _MOST_BYTES = 16 << 10, 512 << 10  # of a lone matrix, for each SM
_WEIGHTS = 60  # quantised ones, that an SM unpacks in a nanosecond


def gemv(computation: Computation) -> Plan:
    products = read_products(computation)
    cost = _cost(computation, products)
    first, *others = products.all
    is_lone = not (others or products.norm or first.packing or first.tokens)
    if is_lone and not _suits_registers(computation, first):
        raise unsuited("it is one plain product with a vector, which the rule for rows takes as well")
    if products.norm and cost.memory > (_LONG_PACKED_NANOS if first.packing else _LONG_NANOS) * _FACTOR:
        raise unsuited("so many blocks would each repeat the norm")
    try:
        write = by_mma(computation, products)
    except Refusal:
        write = by_fma(computation, products)
    return Plan((cost,), lambda: side_by_side([write(part) for part in products.parts]))


def _suits_registers(computation: Computation, product: Product) -> bool:
    """Whether the matrix fills the GPU, but is so small that loading a part of it early counts."""
    formula = product.formula
    size = computation.count(formula.axes | formula.reduced) * product.matrix.ty.dtype.itemsize
    is_long = computation.count(formula.reduced) >= _LONG_ROW
    return is_long and _LEAST_BYTES <= size / computation.arch.device.sm_count <= _MOST_BYTES


def _cost(computation: Computation, products: Products) -> Cost:
    device = computation.arch.device
    sizes: Counter[ir.Var] = Counter()
    unpacked = 0
    for part in products.parts:
        weights = computation.count(part.rows | products.columns)
        for product in part.products:
            if packing := product.packing:
                sizes[packing.first.source] += weights * packing.bits // 8
                unpacked += weights
            else:
                sizes[product.matrix.source] += weights * product.matrix.ty.dtype.itemsize
    steps = 1 + sum(bool(batch[0].combine) for batch in in_batches(products.norm))
    return Cost(
        memory=sum(memory_nanos(size, device) for size in sizes.values()) * _FACTOR,
        instructions=unpacked / (_WEIGHTS * device.sm_count),
        start=steps * _MERGE_NANOS,
    )
