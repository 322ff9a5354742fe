"""The script intrinsics for Hopper's copy engine: rings, the roles of warps, and tensor copies."""

from typing import Any

from tvm import ir, tirx
from tvm.script import tirx as T

from ..core.decisions import Refusal
from ..core.errors import MemaccessError
from ..core.policy import Policy
from ..ir import ops, rings
from ..ir.nodes import constant

_PLAIN = Policy()


def _at_least(least: int, number: Any, what: str) -> int:
    value = constant(number)
    if type(value) is not int or value < least:
        raise MemaccessError(f"{what} must be a constant of at least {least}, and is {number}.")
    return value


def _tile(tile: Any, call: str) -> ir.Var:
    is_shared = tirx.is_buffer_var(tile) and tile.scope().startswith("shared")
    if not is_shared or not all(map(constant, tile.shape)):
        name = getattr(tile, "name", tile)
        raise MemaccessError(f"ma.{call} takes a whole shared buffer of constant shape, and got {name}.")
    return tile


class Ring:
    """What `ma.ring` returns. Each method is a statement that all threads of a role must reach together."""

    def __init__(self, ring: rings.Ring) -> None:
        self._ring = ring

    def fill(self) -> ir.Expr:
        """Waits until the next stage is free. Until `commit`, the tiles refer to it, and may be written."""
        return self._ring.step("fill").value

    def commit(self) -> ir.Expr:
        """Hands the stage to the warps that use it. It counts as full once its copies have landed."""
        return self._ring.step("commit").value

    def use(self) -> ir.Expr:
        """Waits until the next stage is full. Until `release`, the tiles refer to it, and may be read."""
        return self._ring.use().value

    def release(self) -> ir.Expr:
        """Lets the stage be filled again."""
        return self._ring.release().value


def ring(*tiles: ir.Var, stages: int) -> Any:
    """Gives shared buffers `stages` copies, which some warps fill in turn and others use. It needs sm_90.

    Write ``ring = ma.ring(A_tile, B_tile, stages=4)``, and then call its `fill`, `commit`, `use` and
    `release`. Compiling raises unless it is proved that a tile is only accessed while its stage is held.
    """
    buffers = [_tile(tile, "ring") for tile in tiles or [None]]
    made = rings.Ring(buffers, _at_least(1, stages, "ma.ring: stages"))
    T.evaluate(made.declared().value)
    return T.meta_var(Ring(made))


def role(first: int, warps: int = 1) -> ir.Expr:
    """The condition for what only some warps do: ``if ma.role(0):`` and then ``if ma.role(1, 4):``.

    Such branches end the kernel. They run at once, and pass data to one another through rings.
    """
    return ops.call(ops.ROLE, _at_least(0, first, "ma.role: first"), _at_least(1, warps, "ma.role: warps"), 0)


def copy_tensor(tile: ir.Var, corner: ir.TensorLoad, policy: Policy = _PLAIN) -> ir.Expr:
    """A statement that fills a ring's tile by TMA: ``ma.copy_tensor(A_tile, A[i * 64, k * 32])``.

    It copies a box of the tile's shape, from the element `corner` on, over the array's last axes. What lies
    outside the array becomes zeros. The corner must be the same in all threads of the role.

    Args:
        policy: An L2 priority, such as `ma.KEEP`, or `ma.STREAM`, which here means evict-first in L2.
    """
    tile = _tile(tile, "copy_tensor")
    is_element = isinstance(corner, ir.TensorLoad) and len(corner.indices) >= len(tile.shape)
    if not is_element or corner.source.dtype != tile.dtype or tile.strides:
        raise MemaccessError(
            f"Cannot copy to {tile.name} by TMA: it must be compact, and the corner one element of an array "
            f"of {tile.dtype} with at least {len(tile.shape)} axes, such as A[i, j]."
        )
    if not isinstance(policy, Policy) or (hint := rings.l2_policy(policy)) is None:
        raise MemaccessError(f"A tensor copy to {tile.name} takes only an L2 priority, and got {policy}.")
    box = [1] * (len(corner.indices) - len(tile.shape)) + list(map(int, tile.shape))
    try:
        axes = rings.axes_of_box(corner.source, list(corner.indices), box)
    except Refusal as why:
        raise MemaccessError(f"Cannot fill {tile.name}: {why.message}.") from None
    return rings.tensor_copy(rings.start_of(tile), rings.start_of(corner.source), axes, hint).value
