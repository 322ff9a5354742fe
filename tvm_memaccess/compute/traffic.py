"""Counts what formulas ask of a GPU, from the addresses that a few blocks of threads would access."""

import math
import operator
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

import numpy as np
import tvm_ffi
from tvm import ir, tirx

from ..core.arch import MAX_ACCESS_BYTES, WARP_SIZE
from ..ir.nodes import constant, nodes_in
from .computation import Axes, Computation
from .samples import RUN, RUNS, applied, looked_up, operands_of, sample_points, short_name

_SECTOR_BYTES, _LINE_BYTES = 32, 128
_IN_L1 = 32 << 10  # bytes of a buffer that each SM reads only once
_DIVISIONS = tirx.FloorDiv, tirx.FloorMod, tirx.Div, tirx.Mod
# Instructions. A division of integers takes more in 64 bits, and more again by a symbolic size.
_FLOAT_DIVISION, _DIVISION, _WIDE, _SYMBOLIC, _BRANCH = 9, 3, 3, 5, 2
_OTHER_CALL = 10
_CALLS = {"if_then_else": 1, "maximum": 1, "minimum": 1, "fabs": 1, "floor": 2, "reinterpret": 0, "exp": 5}
_CALLS |= {"rsqrt": 5, "erf": 18, "pow": 40, "sin": 20, "cos": 20, "checked_index": 4, "routine": 0}


@dataclass(frozen=True)
class Traffic:
    """What a kernel moves and computes.

    Attributes:
        memory: Bytes, each counted once.
        sectors: Bytes between L2 and the SMs. Blocks repeat some, and may use only a part of a sector.
        requests: The cache lines that each warp's accesses touch, added up.
        instructions: Of all threads.
    """

    memory: float
    sectors: float
    requests: float
    instructions: float

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(*map(operator.add, astuple(self), astuple(other)))


def traffic_of(
    computation: Computation,
    exprs: Sequence[ir.Expr],
    axes: Axes,
    vector: int,
    staged: Collection[ir.Var] = (),
    sharers: int = 1,
) -> Traffic:
    """The traffic if threads evaluate `exprs` in the order of `axes`, each for `vector` adjacent points.

    Args:
        exprs: Values, and the targets that they are stored in.
        staged: The buffers that the kernel reads in their own order, however the formulas index them.
        sharers: How many of a thread's vectors share the arithmetic on their indices.
    """
    extents = {var: computation.usual(n) for var, n in axes.items()}
    counter = _Counter(computation, extents, math.gcd(vector, RUN // WARP_SIZE), staged, sharers)
    everywhere = np.ones((RUNS, RUN), bool)
    for expr in exprs:
        counter.visit(expr, everywhere)
    points = math.prod(extents.values())
    memory = sectors = 0.0
    for buffer, accesses in counter.sectors.items():
        size = computation.usual(buffer.shape[0]) * buffer.dtype.itemsize
        touched = _distinct(np.concatenate(accesses, 1)) * _SECTOR_BYTES * max(points / RUN, 1)
        touched = min(touched, points * buffer.dtype.itemsize) if buffer in staged else touched
        sectors += min(touched, size * computation.arch.device.sm_count) if size <= _IN_L1 else touched
        memory += min(touched, size)
    unravelling = (len(axes) - 1) * _DIVISION * (_WIDE if computation.index == "int64" else 1)
    instructions = counter.instructions + unravelling / (vector * sharers)
    return Traffic(memory, sectors, counter.requests * points, instructions * points)


def _distinct(rows: Any) -> float:
    """The mean number of different values in a row, without -1."""
    rows = np.sort(rows, -1)
    return float(np.count_nonzero(rows[:, 1:] != rows[:, :-1]) + np.count_nonzero(rows[:, 0] >= 0)) / len(
        rows
    )


class _Value(NamedTuple):
    """`samples` is None for what depends on floats in memory. `varies` means within a thread's vector."""

    samples: Any
    varies: bool


class _Counter:
    """Adds up the instructions and the requests for one point. A repeated expression counts once."""

    def __init__(
        self,
        computation: Computation,
        extents: dict[ir.Var, int],
        vector: int,
        staged: Collection[ir.Var],
        sharers: int,
    ) -> None:
        self.computation = computation
        self.vector = vector
        self.staged = staged
        self.sharers = sharers
        self.points = sample_points(extents)
        self.inner = {f.target.source for f in computation.formulas if not f.is_output}
        self.known: dict[int, _Value] = {}
        self.sectors: dict[ir.Var, list[Any]] = defaultdict(list)
        self.requests = 0.0
        self.instructions = 0.0

    def visit(self, node: ir.Expr, active: Any) -> _Value:
        """`active` has the points at which the node is evaluated."""
        kind = type(node)
        if kind in (tirx.IntImm, tirx.FloatImm):
            return _Value(np.array(node.value), False)
        if (key := tvm_ffi.structural_hash(node)) not in self.known:
            if isinstance(node, ir.Var):
                self.known[key] = self._variable(node)
            elif kind is ir.TensorLoad:
                self.known[key] = self._access(node, active)
            else:
                self.known[key] = self._operation(node, active)
        return self.known[key]

    def _variable(self, var: ir.Var) -> _Value:
        if var in self.points:
            return _Value(self.points[var], bool(self._steps(self.points[var]).any()))
        is_size = str(var.ty) in ("int32", "int64") or var.name in self.computation.hints
        return _Value(np.array(self.computation.usual(var)), False) if is_size else _Value(None, True)

    def _steps(self, samples: Any) -> Any:
        """The differences between the neighbours in each vector."""
        vectors = np.broadcast_to(samples, (RUNS, RUN)).reshape(-1, self.vector)
        return np.diff(vectors if vectors.dtype.kind == "i" else np.where(np.isfinite(vectors), vectors, 0.0))

    def _share(self, active: Any) -> float:
        """The share of warps in which any thread is active."""
        return float(active.reshape(-1, WARP_SIZE * self.vector).any(1).mean())

    def _operation(self, node: ir.Expr, active: Any) -> _Value:
        operands = operands_of(node)
        values = [self.visit(operand, active) for operand in operands[:1]]
        masks = [active] * len(operands)
        if type(node) is ir.Call and short_name(node) == "if_then_else" and values[0].samples is not None:
            taken = values[0].samples.astype(bool)
            masks[1:] = active & taken, active & ~taken
        values += map(self.visit, operands[1:], masks[1:])
        varies = any(value.varies for value in values)
        if any(value.samples is None for value in values):
            cost = self._instructions(node)
            self.instructions += cost * self._share(active) / (1 if varies else self.vector)
            return _Value(None, varies)
        samples = applied(node, [value.samples for value in values])
        if samples.ndim:
            steps = self._steps(samples) if varies else np.zeros(1)
            is_even = not steps.any() or (samples.dtype.kind == "i" and (steps == steps.flat[0]).all())
            varies = bool(steps.any())
            each = self._instructions(node) * self._share(active) / self.sharers
            self.instructions += each / self.vector if is_even else each
        return _Value(samples, varies)

    def _instructions(self, node: ir.Expr) -> float:
        if type(node) is ir.Call and short_name(node) == "routine":
            steps = [value for _, value in self.computation.routines[int(node.args[0])].steps]
            return sum(self._instructions(each) for each in nodes_in(steps, ir.Expr) if operands_of(each))
        if type(node) is ir.Call:
            return _CALLS.get(short_name(node), _OTHER_CALL)
        kind = str(node.ty)
        wide = _WIDE if "64" in kind else 1
        if not isinstance(node, _DIVISIONS):
            return wide
        if "float" in kind:
            return _FLOAT_DIVISION * wide
        by = constant(node.b)
        return wide if by and not by & (by - 1) else _DIVISION * wide * (1 if by else _SYMBOLIC)

    def _access(self, load: ir.TensorLoad, active: Any) -> _Value:
        index = self.visit(load.indices[0], active).samples
        if index is None:  # It is computed from floats, which are assumed to follow the points.
            index = np.arange(RUNS * RUN).reshape(RUNS, RUN) * 2
        index = np.broadcast_to(index, (RUNS, RUN)).astype("int64")
        steps = self._steps(index)
        if load.source not in self.inner:
            self._count_access(load.source, index, steps, active)
        is_index = str(load.ty) in ("int32", "int64")
        return _Value(looked_up(index) if is_index else None, bool(steps.any()))

    def _count_access(self, buffer: ir.Var, index: Any, steps: Any, active: Any) -> None:
        size = buffer.dtype.itemsize
        self.sectors[buffer].append(np.where(active, np.abs(index) * size // _SECTOR_BYTES, -1))
        firsts = index[:, :: self.vector]
        if buffer in self.staged:
            pieces, lines = 1.0, float(WARP_SIZE * self.vector * size / _LINE_BYTES)
        else:
            width = min(self.vector, MAX_ACCESS_BYTES // size)
            aligned = math.gcd(width, int(np.gcd.reduce(firsts, None)))
            pieces = self.vector / aligned if (steps == 1).all() else self.vector if steps.any() else 1
            lines = _distinct((np.abs(firsts) * size // _LINE_BYTES).reshape(-1, WARP_SIZE))
        each = pieces * self._share(active) / self.vector
        self.requests += each * lines / WARP_SIZE
        self.instructions += each * (1 if active.all() else 1 + _BRANCH)
