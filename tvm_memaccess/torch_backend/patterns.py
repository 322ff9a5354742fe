"""Writes a constant as a formula of its index, where that needs no load.

Rules can then see through a list of shifts, or through an index that reorders neighbours.
"""

import numpy as np
import torch
from tvm import ir, tirx

from ..graph.elements import flat_index
from . import scalars
from .values import Index, Value, computed, filled

_TABLE_BITS = 62  # of the int64 that holds a pattern
_MOST_ELEMENTS, _LARGEST = 1 << 18, 1 << 30


def as_formula(tensor: torch.Tensor) -> Value | None:
    """For a single number, and for integers that repeat a short pattern at even steps."""
    dtype, shape = scalars.type_name(tensor.dtype), list(tensor.shape)
    if tensor.numel() <= 1:
        return filled(shape, tensor.item() if tensor.numel() else 0, dtype)
    if "int" not in dtype or tensor.numel() > _MOST_ELEMENTS:
        return None
    numbers = tensor.cpu().flatten().double().numpy()
    if np.abs(numbers).max() >= _LARGEST or not (found := _pattern_of(numbers.astype("int64"))):
        return None

    def element(at: Index) -> ir.Expr:
        return scalars.cast(_element(flat_index(at, shape), *found), dtype)

    return computed("pattern", shape, element)


def _pattern_of(numbers: np.ndarray) -> tuple[list[int], int] | None:
    """The first numbers, and how much is added each time that they come again."""
    powers = (1 << bits for bits in range(len(numbers).bit_length()))
    for period in (*powers, len(numbers)):
        steps = numbers[period:] - numbers[:-period]
        if period * int(np.ptp(numbers[:period])).bit_length() <= _TABLE_BITS and (steps == steps[:1]).all():
            return numbers[:period].tolist(), int(steps[:1].sum())
    return None


def _element(i: ir.Expr, pattern: list[int], step: int) -> ir.Expr:
    least, period = min(pattern), len(pattern)
    start = i // period * step + least
    if not (bits := (max(pattern) - least).bit_length()):
        return start
    table = sum(number - least << bits * place for place, number in enumerate(pattern))
    own = scalars.index(table) >> i % period * bits & (1 << bits) - 1
    return start + tirx.Min(own, scalars.index(max(pattern) - least))  # The minimum tells its range.
