"""Builds rings, roles and tensor copies, for rules and scripts alike.

A ring passes tiles in shared memory from the warps that fill them to those that use them. A kernel names
only the tile. Which stage that means, and every mbarrier, parity, byte count and proxy fence, is derived.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tvm
from tvm import ir, tirx

from ..core.decisions import Refusal
from ..core.policy import Policy
from . import ops
from .build import sequence
from .nodes import constant

MOST_AXES, MOST_BOX, TENSOR_ALIGNMENT = 5, 256, 16  # TMA's limits; the last is in bytes


def start_of(buffer: ir.Var) -> ir.Expr:
    return tirx.address_of(buffer[tuple(tirx.const(0, n.ty.dtype) for n in buffer.shape)])


@dataclass(frozen=True)
class Ring:
    """In a `cluster` above 1, a stage is filled again only once all its blocks have released it."""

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
        """Waits for the next stage to be full. The tiles then mean that stage."""
        return self.step("use")

    def release(self, keep: int = 0) -> tirx.Stmt:
        return self.step("release", keep)


def role(first: int, warps: int, body: tirx.Stmt, registers: int = 0) -> tirx.Stmt:
    return tirx.IfThenElse(ops.call(ops.ROLE, first, warps, registers), body, None)


class Axis(NamedTuple):
    """One axis of a tensor copy. The stride counts elements."""

    size: Any
    stride: Any
    box: int
    start: Any


def tensor_copy(
    to: ir.Expr,
    source: ir.Expr,
    axes: Sequence[Axis],
    policy: Policy,
    swizzle: int = 0,
    multicast: bool = False,
) -> tirx.Stmt:
    """`to` and `source` are pointers. The axes come innermost first."""
    numbers = (number for axis in axes for number in axis)
    return ops.statement(ops.TENSOR_COPY, to, source, policy, swizzle, int(multicast), *numbers)


def axes_of(copy: Any) -> list[Axis]:
    """The axes in a tensor copy's operands."""
    return [
        Axis(size, stride, int(box), at) for size, stride, box, at in zip(*[iter(copy.rest)] * 4, strict=True)
    ]


def l2_policy(policy: Policy) -> Policy | None:
    """The policy as a tensor copy takes it, which is an L2 priority alone. None if it has more."""
    l2 = policy.l2 or {"cs": "evict_first"}.get(policy.cache or "")
    kept = Policy(cache=policy.cache, l2=policy.l2, fraction=policy.fraction, rest=policy.rest)
    if policy != kept or policy.cache not in (None, "cg", "cs"):
        return None
    return Policy(l2=l2, fraction=policy.fraction, rest=policy.rest)


def axes_of_box(array: ir.Var, corner: Sequence[ir.Expr], box: Sequence[int]) -> list[Axis]:
    """The axes for a box of the array, given outermost first. Raises Refusal if TMA cannot copy it."""
    analyzer, step, shape = tvm.sym.Analyzer(), TENSOR_ALIGNMENT * 8 // array.dtype.bits, list(array.shape)
    strides = list(array.strides) or [
        math.prod(shape[i + 1 :], start=tirx.const(1)) for i in range(len(shape))
    ]
    axes = [Axis(*axis) for axis in zip(shape, strides, box, corner, strict=True)][::-1]

    def is_aligned(number: ir.Expr) -> bool:
        known = analyzer.modular_set(number)
        return not (known.coeff % step or known.base % step)

    is_plain = array.scope() == "global" and array.dtype.lanes == 1 and array.dtype.bits >= 8
    rules = {
        "it must be a global array of scalars, with 1 to 5 axes": is_plain and 0 < len(axes) <= MOST_AXES,
        f"a box has at most {MOST_BOX} elements along an axis. Use a smaller tile": max(box) <= MOST_BOX,
        f"the box must be a multiple of {step} elements wide, and start at one": box[-1] % step == 0
        and is_aligned(corner[-1]),
        f"its rows must be contiguous, and start at multiples of {TENSOR_ALIGNMENT} bytes. Pad them": (
            constant(strides[-1]) == 1
            and all(map(is_aligned, [array.elem_offset, *strides[:-1]]))
            and array.data_alignment % TENSOR_ALIGNMENT == 0
        ),
    }
    for rule in (rule for rule, holds in rules.items() if not holds):
        raise Refusal("not-tensor", f"TMA cannot copy from {array.name}: {rule}")
    return axes
