"""Estimates coalescing and bank conflicts, from the addresses of a block's first warp."""

import math

import numpy as np

from ...core.arch import MAX_ACCESS_BYTES, WARP_SIZE
from ..kernel import Access, Launch
from ..space import Points, axes_of
from ..terms import Symbol, Term, drift, evaluate, substitute, term

SECTOR_BYTES = 32
ASSUMED_SIZE = 1 << 12  # where one is symbolic
_BANKS, _BANK_BYTES = 32, 4
ROW_BYTES = _BANKS * _BANK_BYTES


def is_scattered(access: Access) -> bool:
    """Whether each thread's address depends on data that it loaded."""
    return any(not s.uniform and not s.exhaustive for s in access.pattern.address.symbols)


def stride_along(access: Access, axis: Symbol) -> float:
    """The mean bytes by which the address moves for one step of `axis`. Infinite if zero or irregular."""
    found = drift(access.pattern.address, axis)
    return abs(found[1]) / found[0] if found and found[1] else math.inf


def _thread_guards(launch: Launch, access: Access) -> list[Term]:
    return [guard for guard in access.pattern.guards if set(launch.threads).issuperset(guard.symbols)]


def active_share(launch: Launch, access: Access) -> float:
    """The fraction of the block's threads that make the access, counting only conditions on threadIdx."""
    guards = _thread_guards(launch, access)
    return float(Points(launch.domains).active(guards).mean()) if guards else 1


def starts_of(launch: Launch, access: Access) -> np.ndarray:
    """Each active lane's first byte, in the first block and iteration, and for a vector's first element."""
    lane = Symbol("lane", 0, WARP_SIZE)
    count = min(launch.size, WARP_SIZE)
    axes = axes_of(launch, term(lane))
    address = substitute(access.pattern.address, axes)
    guards = [substitute(guard, axes) for guard in _thread_guards(launch, access)]
    values = {s: 0 if math.isfinite(s.lo) or s.expr is None else ASSUMED_SIZE for s in address.symbols}
    values[lane] = np.arange(count)  # type: ignore[assignment]
    active = np.ones(count, bool)
    for guard in guards:
        active &= evaluate(guard, values) != 0
    return np.broadcast_to(evaluate(address, values), count)[active if active.any() else slice(None)]


def coalescing(launch: Launch, access: Access) -> float | None:
    """The fewest sectors that could hold a warp's bytes, over those that it touches. None for a gather."""
    if is_scattered(access):
        return None
    used = np.unique(starts_of(launch, access)[:, None] + np.arange(access.pattern.width))
    return float(-(-used.size // SECTOR_BYTES) / np.unique(used // SECTOR_BYTES).size)


def bank_conflicts(launch: Launch, access: Access) -> int | None:
    """The most words that one bank serves in turn. The hardware splits a wide access by lanes."""
    if is_scattered(access):
        return None
    return max(_turns(starts_of(launch, access), min(access.pattern.width, MAX_ACCESS_BYTES)))


def wavefronts(starts: np.ndarray, width: int) -> int:
    """The turns that the banks take in all, for a warp whose lanes touch `width` bytes from `starts`."""
    return sum(_turns(starts, width))


def _turns(starts: np.ndarray, width: int) -> list[int]:
    lanes = ROW_BYTES // max(width, _BANK_BYTES)
    groups = (starts[i : i + lanes, None] + np.arange(width) for i in range(0, starts.size, lanes))
    return [int(np.bincount(np.unique(group // _BANK_BYTES) % _BANKS).max()) for group in groups]
