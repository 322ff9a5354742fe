"""Adds to a tile's own estimate what it leaves out: the accesses of the epilogue, and awkward operands."""

import math
from dataclasses import replace

from ...compute.computation import Computation, Formula, expressions_of
from ...compute.plans import Cost, cost_of, memory_nanos
from ...compute.traffic import Traffic, traffic_of
from ...core.arch import MAX_ACCESS_BYTES
from ...ir.nodes import constant, loads_in
from .loop import Tiling
from .match import Matmul

_LOOP_SHARE = 0.9  # of a tile's estimate, without the accesses that are counted here
_FLOAT32_NANOS = 400  # more, to fill the first stage and to store the last tile
_VECTOR = 8  # results that a thread stores together
# Factors on costs: an SM has few warps for the epilogue, and a loop must wait for loads that it computes on.
_FEW_WARPS, _THROUGH_REGISTERS = 1.6, 1.7
_MOST_LOADS = 8  # of an element, that each cost the latter factor


def cost_of_product(
    computation: Computation, product: Matmul, tiling: Tiling, outputs: list[Formula], nanos: float
) -> Cost:
    """`nanos` is the time of the loop, for operands that arrive in whole vectors."""
    rows, columns = tiling.results
    batch = {} if product.segments else product.batch
    vector = math.gcd(_VECTOR, constant(list(columns.values())[-1]) or 1)
    last = traffic_of(computation, expressions_of(outputs), batch | rows | columns, vector)
    parts = [replace(last, requests=last.requests * _FEW_WARPS, instructions=last.instructions * _FEW_WARPS)]
    lines = [computation.count(side) for side in tiling.results]
    steps = (tiling.rows, tiling.columns)[:: -1 if tiling.swapped else 1]
    tiles = [-(-n // step) for n, step in zip(lines, steps, strict=True)]
    for number, (operand, route) in enumerate(zip(tiling.operands, tiling.routes, strict=True)):
        is_wide = operand.is_load and operand.vector * operand.value.ty.dtype.itemsize >= MAX_ACCESS_BYTES
        if route.get("route") or is_wide or operand.across:
            buffers = {load.source for load in loads_in(operand.value)}
            most = computation.count(product.batch | operand.axes | operand.k_axes)
            size = sum(min(computation.usual(x.shape[0]), most) * x.dtype.itemsize for x in buffers)
            parts.append(Traffic(size, 0, 0, 0))
            continue
        order = operand.axes | operand.k_axes if operand.k_major else operand.k_axes | operand.axes
        own = traffic_of(
            computation, [operand.value], (product.batch if number else batch) | order, operand.vector
        )
        if not operand.is_asynchronous:
            nanos *= _THROUGH_REGISTERS ** min(len(loads_in(operand.value)), _MOST_LOADS)
        uses = tiles[0 if number else 1]
        parts.append(Traffic(own.memory, own.sectors * uses, own.requests * uses, own.instructions * uses))
    total = sum(parts[1:], parts[0])
    blocks = computation.count(batch) * math.prod(tiles) * tiling.splits
    start = _FLOAT32_NANOS if product.left.value.ty.dtype == "float32" else 0
    device = computation.arch.device
    gate = sum(part.memory for part in parts[3:])  # In a pair, it is no less likely to be in L2 than alone.
    memory = memory_nanos(total.memory - gate, device) + memory_nanos(gate, device)
    return replace(
        cost_of(total, device, blocks, 0), memory=memory, products=nanos * _LOOP_SHARE, start=start
    )
