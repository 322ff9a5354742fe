"""Builds rings, roles and tensor copies, for rules and scripts alike.

A ring passes tiles in shared memory from the warps that fill them to those that use them. A kernel names
only the tile. Which stage that means, and every mbarrier, parity, byte count and proxy fence, is derived.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tvm
from tvm import ir, tirx

from ..core.decisions import Refusal
from ..core.policy import Policy, for_copy
from . import ops
from .build import sequence
from .nodes import constant
from .ops.definition import Operands

MOST_AXES, MOST_BOX = 5, 256  # TMA's limits on a box: its axes, and its elements along each
TENSOR_ALIGNMENT = 16  # bytes


def start_of(buffer: ir.Var) -> ir.Expr:
    return tirx.address_of(buffer[tuple(tirx.const(0, n.ty.dtype) for n in buffer.shape)])


@dataclass(frozen=True)
class Ring:
    """Builds a ring's statements. In a `cluster` above 1, every block must release a stage to free it."""

    tiles: Sequence[ir.Var]
    stages: int
    cluster: int = 1

    def declared(self) -> tirx.Stmt:
        return ops.statement(ops.RING, self.stages, self.cluster, *map(start_of, self.tiles))

    def allocated(self) -> tirx.Stmt:
        return sequence([*map(tirx.AllocBuffer, self.tiles), self.declared()])

    def step(self, step: str, keep: int = 0) -> tirx.Stmt:
        return ops.statement(ops.RING_STEP, start_of(self.tiles[0]), step, keep)

    def filled(self, stmts: Iterable[tirx.Stmt]) -> tirx.Stmt:
        """Waits for the next stage to be free, runs the statements, and hands the stage over."""
        return sequence([self.step("fill"), *stmts, self.step("commit")])

    def use(self) -> tirx.Stmt:
        """Waits for the next stage to be full. The tiles then refer to that stage."""
        return self.step("use")

    def release(self, keep: int = 0) -> tirx.Stmt:
        return self.step("release", keep)


def role(first: int, warps: int, body: tirx.Stmt, registers: int = 0) -> tirx.Stmt:
    return tirx.IfThenElse(ops.call(ops.ROLE, first, warps, registers), body, None)


class Axis(NamedTuple):
    """One axis of a tensor copy. The stride counts elements."""

    size: ir.Expr
    stride: ir.Expr
    box: int
    start: ir.Expr


def tensor_copy(
    to: ir.Expr,
    source: ir.Expr,
    axes: Sequence[Axis],
    policy: Policy,
    swizzle: int = 0,
    multicast: bool = False,
) -> tirx.Stmt:
    """A TMA copy of a box. `to` and `source` are pointers, and the axes come innermost first."""
    numbers = (number for axis in axes for number in axis)
    return ops.statement(ops.TENSOR_COPY, to, source, policy, swizzle, int(multicast), *numbers)


def axes_of(copy: Operands) -> list[Axis]:
    """The axes in a tensor copy's operands."""
    groups = (copy.rest[i : i + 4] for i in range(0, len(copy.rest), 4))
    return [Axis(size, stride, int(box), start) for size, stride, box, start in groups]


def l2_policy(policy: Policy) -> Policy | None:
    """The policy as a tensor copy takes it, which is an L2 priority alone. None if it has more."""
    l2 = for_copy(policy).l2
    kept = Policy(cache=policy.cache, l2=policy.l2, fraction=policy.fraction, rest=policy.rest)
    if policy != kept or policy.cache not in (None, "cg", "cs"):
        return None
    return Policy(l2=l2, fraction=policy.fraction, rest=policy.rest)


def axes_of_box(array: ir.Var, corner: Sequence[ir.Expr], box: Sequence[int]) -> list[Axis]:
    """The axes for a box of the array, given outermost first. Raises Refusal if TMA cannot copy it."""
    analyzer = tvm.sym.Analyzer()
    step = TENSOR_ALIGNMENT * 8 // array.dtype.bits
    shape = list(array.shape)
    compact = (math.prod(shape[i + 1 :], start=tirx.const(1)) for i in range(len(shape)))
    strides = list(array.strides) or list(compact)
    axes = [Axis(*axis) for axis in zip(shape, strides, box, corner, strict=True)][::-1]

    def is_aligned(number: ir.Expr) -> bool:
        known = analyzer.modular_set(number)
        return not (known.coeff % step or known.base % step)

    is_plain = array.scope() == "global" and array.dtype.lanes == 1 and array.dtype.bits >= 8
    rows_are_aligned = all(map(is_aligned, [array.elem_offset, *strides[:-1]]))
    if not is_plain or not 0 < len(axes) <= MOST_AXES:
        rule = "it must be a global array of scalars, with 1 to 5 axes"
    elif max(box) > MOST_BOX:
        rule = f"a box has at most {MOST_BOX} elements along an axis. Use a smaller tile"
    elif box[-1] % step or not is_aligned(corner[-1]):
        rule = f"the box must be a multiple of {step} elements wide, and start at one"
    elif constant(strides[-1]) != 1 or not rows_are_aligned or array.data_alignment % TENSOR_ALIGNMENT:
        rule = f"its rows must be contiguous, and start at multiples of {TENSOR_ALIGNMENT} bytes. Pad them"
    else:
        return axes
    raise Refusal("not-tensor", f"TMA cannot copy from {array.name}: {rule}")
