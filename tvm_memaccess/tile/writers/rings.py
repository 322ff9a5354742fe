"""The rings of a kernel with roles: which loads get one, how it is filled, and how many stages each has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tvm import ir, tirx

from ...compute.computation import unsuited
from ...core.arch import WARPGROUP
from ...ir.nodes import bytes_of, constant
from ...ir.rings import Ring
from ..parts.fetch import Matrix, by_cp_async, by_tma
from ..parts.panels import PanelTile, panel_tile
from ..parts.quantised import Quantised
from ..parts.unpacking import Unpacker
from ..planning.plan import Plan
from ..planning.roles import BARRIER_BYTES, Roles, stage_bytes
from ..program import Dot, Load, Loop, Op, every, of_kind

_MOST_STAGES = 4
_LEAST_SIDE = 16  # of a tile that is no factor


class Rings:
    """A loop that only multiplies has one ring for each role that fetches. Every other factor has its own.

    Attributes:
        users: For each load, the operations of its own scope that read it, or have one inside that does.
        others: The rings through which warps hand values to each other.
    """

    def __init__(self, plan: Plan, roles: Roles, scopes: Mapping[Op, Op]) -> None:
        self.plan, self.roles = plan, roles
        loads = of_kind(plan.walk.body, Load)
        self._in_loops = {load for load in loads if isinstance(scopes[load], Loop)}
        self._room = plan.arch.opt_in_shared - BARRIER_BYTES
        self.tiles = {load: _tile(load) for load in loads if plan.is_fetched(load)}
        self.of = {load: Ring(_buffers(tile), 0) for load, tile in self.tiles.items()}
        for loop in filter(plan.is_product_loop, of_kind(plan.walk.body, Loop)):
            for own in filter(None, self.by_fetcher(loop)):
                buffers = [buffer for load in own for buffer in _buffers(self.tiles[load])]
                self.of |= dict.fromkeys(own, Ring(buffers, roles.stages, roles.cluster))
        self._add_boxes([load for load in loads if load in self._in_loops and load not in self.tiles])
        self.users = {load: [op for op in scopes[load].body if _reads(op, load)] for load in self.of}
        self.others: list[Ring] = []

    def by_fetcher(self, loop: Loop) -> tuple[list[Load], list[Load]]:
        """The loads of a loop of products that the runners fetch, and the others."""
        rows = [self.plan.factors[dot][0].load for dot in of_kind(loop.body, Dot) if self.roles.runners]
        loads = of_kind(loop.body, Load)
        return [x for x in loads if x in rows], [x for x in loads if x not in rows]

    def _add_boxes(self, loads: list[Load]) -> None:
        """TMA also fetches the other loads of loops, while there is room for two stages."""
        room = self._room
        for load, tile in self.tiles.items():
            room -= _size(_buffers(tile)) * (2 if load in self._in_loops else 1)
        for load in loads:
            is_box = isinstance(load.placed.route, Matrix) and min(load.shape) >= _LEAST_SIDE
            if not is_box or load.result.dtype == "bool" or not self.plan.fills_with_zeros(load):
                continue
            tile = _tile(load)
            if (size := 2 * _size([tile.buffer])) <= room:
                room -= size
                self.tiles[load], self.of[load] = tile, Ring([tile.buffer], 2)

    def copy(self, load: Load, thread: ir.Expr) -> tirx.Stmt:
        place, tile = load.placed, self.tiles[load]
        window = place.window
        if isinstance(tile, Unpacker):
            return tile.fetched(window.corner, window.fixed, place.policy)
        if isinstance(place.route, Matrix):
            shared = (self.plan.walk.vars[1], self.roles.cluster) if place.is_multicast else ()
            return by_tma(tile, place.route, window.corner, window.fixed, place.policy, *shared)
        value, _, guard = load.args
        if constant(guard) != 1:
            value = tirx.if_then_else(guard, value, tirx.const(0, value.ty.dtype))
        return by_cp_async(tile, value, window, place.vector, thread % WARPGROUP, place.across)

    def with_stages(self) -> list[Ring]:
        """All rings. If there is room, a task's tiles get a second stage, and then a loop's get more."""
        rings = {ring.tiles[0]: (ring, load in self._in_loops) for load, ring in self.of.items()}.values()
        settled = [*(ring for ring, _ in rings if ring.stages), *self.others]
        once = [ring for ring, in_loop in rings if not ring.stages and not in_loop]
        often = [ring for ring, in_loop in rings if not ring.stages and in_loop]
        task, trip = (sum(_size(ring.tiles) for ring in group) for group in (once, often))
        stated = self.plan.walk.settings.stages
        room = self._room - sum(_size(ring.tiles) * ring.stages for ring in settled)
        room -= task + (stated or 2) * trip
        if room < 0:
            raise unsuited("its tiles do not fit in shared memory")
        spare = int(room >= task)
        stages = stated or min(2 + (room - spare * task) // max(trip, 1), _MOST_STAGES)
        once = [replace(ring, stages=1 + spare) for ring in once]
        return [*once, *(replace(ring, stages=stages) for ring in often), *settled]


def _tile(load: Load) -> Any:
    place = load.placed
    if isinstance(place.route, Quantised):
        return Unpacker(place.route, *load.shape)
    shape = place.room or load.shape
    return panel_tile(f"{load.result.name}_tile", load.result.dtype, shape, place.contiguous)


def _buffers(tile: PanelTile | Unpacker) -> list[ir.Var]:
    return [each.buffer for each in tile.tiles.values()] if isinstance(tile, Unpacker) else [tile.buffer]


def _size(buffers: Sequence[ir.Var]) -> int:
    return stage_bytes(map(bytes_of, buffers))


def _reads(op: Op, load: Load) -> bool:
    return any(load.result in set(inner.sources) for inner in every([op]))
