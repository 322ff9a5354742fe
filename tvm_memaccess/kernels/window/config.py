"""The tile of results that a thread computes. These are heuristics: they never decide what is right."""

import itertools
import math
from dataclasses import dataclass, replace

from tvm import ir

from ...compute.axes import stride_of
from ...compute.computation import Axes, Computation, Formula, expressions_of, size_of
from ...compute.plans import Cost, cost_of
from ...compute.traffic import Traffic, traffic_of
from ...ir.nodes import constant, loads_in
from .match import Offsets, WindowOperand, lead_of

_HEIGHTS = (2, 3, 4, 5, 7, 8)
_MOST_SIDE = 8  # points of a tile along one axis
_SYMBOLIC_HEIGHT = 4  # the most points along a symbolic axis
_WIDE_WINDOW = 7  # adjacent terms, from which sharing a halo saves more than scattered stores cost
_LONG_ROW = 256  # results, from which a thread may take several that are far apart
_MOST_TERMS = 1024  # in straight-line code
_MOST_UNSHARED = 128  # bytes of terms in a tile whose results share none
_HEAVY = 25  # terms, from which arithmetic matters more than the threads on an SM
_REGISTERS, _HEAVY_REGISTERS = 96, 200
_SECTOR_BYTES = 32
_THREAD_BYTES = 64  # of results
_THREAD_COST = 8  # of finding a thread's place, counted in loads
_LOOP_FACTOR = 1.3  # on the cost of a small pooling that is walked in a loop, whose loads wait for each other
_SHRINKING = 2  # source elements for each result, from which loads hide the arithmetic on indices
_OWN_SHARE = 0.6  # of the arithmetic on a load's index, which its neighbours in the tile do not share
_LOOPS_IN_FLIGHT = 4  # iterations whose loads overlap
_THREADS_PER_SM = 512  # that larger tiles must leave


@dataclass(frozen=True)
class Side:
    """A thread takes `count` points of an axis, `step` apart. With a step of 1 they share their halos."""

    count: int
    step: int = 1


@dataclass(frozen=True)
class WindowConfig:
    """A thread's `tile`, and the innermost reduced axes, which are `unrolled`. The others are loops."""

    tile: dict[ir.Var, Side]
    unrolled: dict[ir.Var, int]
    threads: int = 128

    @property
    def places(self) -> list[Offsets]:
        return _every({var: side.count for var, side in self.tile.items()})

    @property
    def taps(self) -> list[Offsets]:
        return _every(self.unrolled)

    def apart(self, axes: Axes) -> set[ir.Var]:
        """The tile's axes along which its points are not at fixed distances from each other."""
        return {var for var, side in self.tile.items() if side.step > 1 or constant(axes[var]) is None}

    def values_of(self, operand: WindowOperand, axes: Axes) -> int:
        """How many of the operand's values a thread holds."""
        counts = {var: side.count for var, side in self.tile.items()}
        return operand.count(counts | self.unrolled, self.apart(axes))


def _every(counts: dict[ir.Var, int]) -> list[Offsets]:
    return [dict(zip(counts, at, strict=True)) for at in itertools.product(*map(range, counts.values()))]


def choose_config(
    computation: Computation, formulas: list[Formula], operands: list[WindowOperand]
) -> WindowConfig:
    """The config with the fewest loads a result, among those that fit the registers and fill the GPU."""
    axes, reduced = formulas[0].axes, formulas[0].reduced
    terms = math.prod(constant(n) or 1 for n in reduced.values())
    results = constant(size_of(axes, computation.index)) or math.inf
    most = max(results / (_THREADS_PER_SM * computation.arch.device.sm_count), 1)
    itemsize = max((load.ty.dtype.itemsize for load in loads_in(formulas[0].value)), default=1)
    best = math.inf, WindowConfig({}, {})
    for tile, first in itertools.product(_tiles(computation, formulas), range(len(reduced) + 1)):
        unrolled = {var: constant(n) or _MOST_TERMS + 1 for var, n in list(reduced.items())[first:]}
        size = math.prod(side.count for side in tile.values())
        taps = math.prod(unrolled.values())
        spans = [(constant(axes[var]), side.count) for var, side in tile.items()]
        is_exact = all(n and n % count == 0 for n, count in spans)
        if size > most or size * taps > _MOST_TERMS or (computation.may_alias and not is_exact):
            continue
        config = WindowConfig(tile, unrolled)
        held = sum(config.values_of(operand, axes) for operand in operands)
        if size > 1 and held >= size * taps and size * terms * itemsize > _MOST_UNSHARED:
            continue
        waste = math.prod((n + -n % count) / n for n, count in spans if n)
        cost = ((held + 1) * terms / taps + _THREAD_COST) / size * waste ** (2 if terms >= _HEAVY else 1)
        cost *= _LOOP_FACTOR if first and terms < _HEAVY and len(operands) == 1 else 1
        if held + size <= (_REGISTERS if terms < _HEAVY else _HEAVY_REGISTERS) and cost < best[0]:
            best = cost, config
    return best[1]


def choose_planes(computation: Computation, formulas: list[Formula], plane: ir.Var) -> WindowConfig:
    """The config where nothing is reduced: one place in each of a few planes."""
    axes, target = formulas[0].axes, formulas[0].target.source
    last = list(axes)[-1]
    planes = constant(axes[plane])
    vector = math.gcd(constant(axes[last]) or 1, computation.widest(target), _MOST_SIDE)
    count = min(_THREAD_BYTES // (vector * target.dtype.itemsize), _MOST_SIDE, planes or _MOST_SIDE)
    read = max((computation.usual(load.source.shape[0]) for load in loads_in(formulas[0].value)), default=0)
    count = 1 if read >= _SHRINKING * computation.count(axes) else count
    if vector == 1 and target.dtype.itemsize >= 4:  # Each plane is another stream of odd lines.
        count = min(count, _MOST_SIDE // 2)
    count = math.gcd(count, planes or 1) if computation.may_alias else count
    return WindowConfig({plane: Side(count), last: Side(vector)}, {})


def _vector(formulas: list[Formula], config: WindowConfig) -> int:
    side = config.tile.get(next(reversed(formulas[0].axes), None), Side(1))
    return side.count if side.step == 1 else 1


def cost_of_planes(computation: Computation, formulas: list[Formula], config: WindowConfig) -> Cost:
    axes, vector, size = formulas[0].axes, _vector(formulas, config), len(config.places)
    traffic = traffic_of(computation, expressions_of(formulas), axes, vector, sharers=size // vector)
    blocks = computation.count(axes) / (size * config.threads)
    return cost_of(traffic, computation.arch.device, blocks, config.threads)


def cost_of_windows(
    computation: Computation, formulas: list[Formula], operands: list[WindowOperand], config: WindowConfig
) -> Cost:
    """Each operand is evaluated once for all of a thread's points that share its value."""
    axes, reduced, vector = formulas[0].axes, formulas[0].reduced, _vector(formulas, config)
    points = len(config.places) * len(config.taps)
    results, terms = computation.count(axes), computation.count(reduced)
    last = [f.value for f in formulas if not f.combine] + [f.target for f in formulas if f.is_output]
    total = traffic_of(computation, last, axes, vector)
    for operand in operands:
        share = config.values_of(operand, axes) / points
        own = traffic_of(computation, [operand.value], reduced | axes, vector)
        sectors = max(own.sectors / len(config.taps), own.memory)
        total += Traffic(own.memory, sectors, own.requests * share, own.instructions * share * _OWN_SHARE)
    total = replace(total, instructions=total.instructions + results * terms)
    blocks = results / (len(config.places) * config.threads)
    loops = terms / len(config.taps)
    return cost_of(total, computation.arch.device, blocks, config.threads, 1 + loops / _LOOPS_IN_FLIGHT)


def _tiles(computation: Computation, formulas: list[Formula]) -> list[dict[ir.Var, Side]]:
    """The candidate tiles: a vector along the last axis, if aligned, by a few points along one other."""
    if not (axes := formulas[0].axes):
        return [{}]
    *outer, last = axes
    lead = lead_of(formulas[0])
    length = constant(axes[last])
    widest = max(computation.widest(formula.target.source) for formula in formulas if formula.is_output)
    vector = math.gcd(length or 1, widest, _MOST_SIDE)
    step = (stride_of(lead.indices[0], last) or 1) * lead.ty.dtype.itemsize if lead is not None else 1
    while vector > 1 and vector * step > _SECTOR_BYTES:  # A warp's loads would be too far apart.
        vector //= 2
    wide = (var for var, n in formulas[0].reduced.items() if (constant(n) or 0) >= _WIDE_WINDOW)
    has_wide_halo = lead is not None and any(stride_of(lead.indices[0], var) == 1 for var in wide)
    if vector == 1 and length and length >= _MOST_SIDE and step <= 4 and has_wide_halo:
        vector = 4
    widths = [Side(vector), Side(vector // 2)] if vector > 2 else [Side(vector)]
    if vector == 1 and length and length >= _LONG_ROW:
        widths.append(Side(_MOST_SIDE, -(-length // _MOST_SIDE)))
    most = {var: constant(axes[var]) or _SYMBOLIC_HEIGHT for var in outer[::-1][:2]}
    heights = [{var: Side(n)} for var in most for n in _HEIGHTS if n <= most[var]]
    tiles = [height | {last: width} for width in widths for height in [{}, *heights]]
    return [*({var: side for var, side in tile.items() if side.count > 1} for tile in tiles), {}]
