"""Walks over a grid of tasks, and loops within a task."""

import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tvm import ir, tirx

from ..program import Settings, Walk
from .arrays import Array, scalar
from .recording import recorder, refused
from .values import Tile, as_tuple, computed

_WARPS = 1, 2, 4, 8, 16, 32


@dataclass(frozen=True)
class Task:
    """One block's piece of a walk.

    Attributes:
        corner: Where it starts along each axis. With cuts, the first is counted from its segment's start.
        segment: With cuts, the number of its segment.
        span: With cuts, the slice of the first axis that its segment is.
    """

    corner: tuple[Tile, ...]
    segment: Tile | None = None
    span: slice | None = None


def _step(step: Any) -> int:
    if not isinstance(step, numbers.Integral) or int(step) < 1:
        raise refused(f"a step must be a positive Python integer, and is {step!r}. Use a constant")
    return int(step)


def _settings(warps: Any, stages: Any, roles: Any) -> Settings:
    is_pair = isinstance(warps, tuple) and len(warps) == 2 and all(n in _WARPS for n in warps)
    if warps is not None and (warps[0] * warps[1] if is_pair else warps) not in _WARPS:
        raise refused(f"warps={warps!r} must be a power of two up to 32, or a pair with such a product")
    if stages is not None and (type(stages) is not int or stages < 1):
        raise refused(f"stages={stages!r} must be a positive integer")
    if roles not in (None, True, False):
        raise refused(f"roles={roles!r} must be True, False or None")
    return Settings(warps, stages, roles, is_strict=stages is not None)


def walk(
    shape: Any,
    steps: Any,
    *,
    cuts: Array | None = None,
    warps: int | tuple[int, int] | None = None,
    stages: int | None = None,
    roles: bool | None = None,
) -> Iterator[Task]:
    """Starts a kernel. It cuts `shape` into tasks of `steps`, which blocks take in any order.

    Args:
        steps: A task's side along each of the last axes. Along the others it is 1.
        cuts: An array of ascending offsets, which cut the first axis into segments. No task crosses one.
        warps: How many warps compute, or how many lie along a product's rows and along its columns.
        stages: How many trips' tiles a loop keeps in shared memory.
        roles: Whether products use wgmma, with further warps that fetch their tiles.
    """
    sizes = [scalar(n, "a walk's size") for n in as_tuple(shape)]
    sides = list(map(_step, as_tuple(steps)))
    if not sizes or len(sides) > len(sizes):
        raise refused(f"a walk over {len(sizes)} axes gets {len(sides)} steps. Give at most one for each")
    sides = [1] * (len(sizes) - len(sides)) + sides
    counts = [tirx.ceildiv(size, side) for size, side in zip(sizes, sides, strict=True)]
    names = ["task"] * len(sizes)
    offsets = None
    if cuts is not None:
        offsets = cuts.whole() if isinstance(cuts, Array) else None
        if offsets is None or len(offsets.shape) != 1 or offsets.dtype not in ("int32", "int64"):
            raise refused(f"cuts must be a whole array of int32 or int64 with one axis, and is {cuts!r}")
        names += ["segment", "first", "end"]
        counts += [offsets.shape[0] - 1, sizes[0] + 1, sizes[0] + 1]
    variables = [ir.Var(name, count.ty) for name, count in zip(names, counts, strict=True)]
    settings = _settings(warps, stages, roles)
    op = Walk(args=counts, vars=variables, steps=tuple(sides), cuts=offsets, settings=settings)
    for _ in recorder().walk(op):
        corner = tuple(computed((), var * side) for var, side in zip(variables, sides, strict=False))
        if cuts is None:
            yield Task(corner)
        else:
            segment, first, end = (computed((), var) for var in variables[-3:])
            yield Task(corner, segment, slice(first, end))


def loop(*bounds: Any, step: int | None = None) -> Iterator[Tile]:
    """A loop of the kernel: `loop(stop)`, `loop(start, stop, step)` or `loop(stop, step=64)`, as in `range`.

    Its variable is a scalar tile. A variable that holds a tile before the loop, and that the body reads and
    then sets, is carried from trip to trip and out of the loop.
    """
    if len(bounds) not in ((1, 3) if step is None else (1, 2)):
        forms = "tile.loop(stop), tile.loop(stop, step=64) or tile.loop(start, stop, step)"
        raise refused(f"tile.loop cannot tell what its {len(bounds)} bounds mean. Write {forms}")
    start, stop = bounds[:2] if bounds[1:] else (0, *bounds)
    step = _step(bounds[2] if bounds[2:] else 1 if step is None else step)
    if not recorder().in_walk:
        raise refused("tile.loop stands outside a walk. Move it into one, or use Python's range")
    first, end = scalar(start, "a loop's start"), scalar(stop, "a loop's end")
    for trip in recorder().loop(tirx.ceildiv(end - first, step)):
        yield computed((), trip * step + first)
